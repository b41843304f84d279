package capacity

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func TestAPodHoldsWhatTheSchedulerCountsDuringAResize(t *testing.T) {
	const spec = `spec:
  containers: [{name: main, resources: {requests: {cpu: 2}, limits: {cpu: 9}}}]
  initContainers: [{name: sidecar, restartPolicy: Always, resources: {limits: {cpu: 1}}}]
status: `
	for status, want := range map[string]int64{
		`{}`: 3,
		`{containerStatuses: [{name: main, allocatedResources: {cpu: 2}, resources: {requests: {cpu: 2}}}]}`: 3,
		`{containerStatuses: [{name: main, allocatedResources: {cpu: 4}}]}`:                                  5,
		`{containerStatuses: [{name: main, resources: {requests: {cpu: 4}}}]}`:                               5,
		`{initContainerStatuses: [{name: sidecar, allocatedResources: {cpu: 4}}]}`:                           6,
		`{containerStatuses: [{name: main, allocatedResources: {cpu: 1}}]}`:                                  3,
		`{conditions: [{type: PodResizePending, reason: Infeasible}],
		  containerStatuses: [{name: main, allocatedResources: {cpu: 1}}], initContainerStatuses: [{name: sidecar, allocatedResources: {cpu: 1}}]}`: 2,
	} {
		var pod corev1.Pod
		if err := yaml.UnmarshalStrict([]byte(spec+status), &pod); err != nil {
			t.Fatal(err)
		}
		if got := Requests(&pod)[corev1.ResourceCPU]; got != 1000*want {
			t.Errorf("%s: got %dm, want %d", status, got, want)
		}
	}
}
