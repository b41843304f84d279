package cluster

import (
	"encoding/json"
	"testing"
)

// The fields are those of the GPU Operator's ClusterPolicy, where its chart's gpuPodDeletion is podDeletion.
func TestADriverUpgradeStopsAtAnEmptyDirUnlessItMayDeleteIt(t *testing.T) {
	for upgrade, want := range map[string]bool{
		`"autoUpgrade": true, "podDeletion": {"deleteEmptyDir": false}`:           true,
		`"autoUpgrade": true, "drain": {"enable": true}`:                          true,
		`"autoUpgrade": true, "drain": {"enable": false, "deleteEmptyDir": true}`: true,
		`"autoUpgrade": true, "drain": {"enable": true, "deleteEmptyDir": true}`:  false,
		`"autoUpgrade": true, "podDeletion": {"deleteEmptyDir": true}`:            false,
		`"autoUpgrade": false`: false,
	} {
		var policy OperatorPolicy
		if err := json.Unmarshal([]byte(`{"spec": {"driver": {"upgradePolicy": {`+upgrade+`}}}}`), &policy); err != nil {
			t.Fatal(err)
		}
		if got := policy.StopsAtEmptyDir(); got != want {
			t.Errorf("%s: got %t", upgrade, got)
		}
	}
}
