package watch

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func TestAPodPassesTheTaintByATolerationOrByNamingItsNode(t *testing.T) {
	for text, want := range map[string]bool{
		`spec: {nodeName: n1, tolerations: [{key: nvidia.com/gpu, operator: Exists}]}`: false,
		`spec: {tolerations: [{operator: Exists, effect: NoExecute}]}`:                 false,
		`spec: {tolerations: [{operator: Exists}]}`:                                    true,
		`spec: {tolerations: [{key: gpuwitness.io/gpu-failed}]}`:                       true,
		`metadata: {managedFields: [{fieldsV1: {"f:spec": {"f:containers": {}}}}]}`:    false,
		`metadata: {managedFields: [{fieldsV1: {"f:spec": {"f:nodeName": {}}}}]}`:      true,
	} {
		var pod corev1.Pod
		if err := yaml.UnmarshalStrict([]byte(text), &pod); err != nil {
			t.Fatal(err)
		}
		if got := summarize(&pod, "gpuwitness.io/gpu-failed").PassesTaint; got != want {
			t.Errorf("%s: got %t", text, got)
		}
	}
}
