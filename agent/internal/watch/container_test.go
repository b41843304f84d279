package watch

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/yaml"
)

func TestAContainerIsDescribedAsTheKubeletWouldStopIt(t *testing.T) {
	var pod corev1.Pod
	if err := yaml.UnmarshalStrict([]byte(`
spec:
  restartPolicy: Never
  initContainers:
    - {name: sidecar, restartPolicy: Always, terminationMessagePath: /etc/x, volumeMounts: [{name: host, mountPath: /etc/x/}]}
  containers:
    - {name: main, ports: [{name: web, containerPort: 80}], lifecycle: {preStop: {httpGet: {port: web}}}}
status:
  initContainerStatuses: [{name: sidecar, containerID: "cri-o://old", state: {terminated: {exitCode: 1}}}]
  containerStatuses: [{name: main, containerID: "cri-o://1f2e", started: false, state: {running: {}}}]
`), &pod); err != nil {
		t.Fatal(err)
	}
	want := []Container{
		{Name: "sidecar", Restarts: corev1.RestartPolicyAlways},
		{
			Name: "main", RunID: "1f2e", Restarts: corev1.RestartPolicyNever, MessagePath: "/dev/termination-log",
			PreStop: &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{Port: intstr.FromInt32(80)}},
		},
	}
	if diff := cmp.Diff(want, containersOf(&pod)); diff != "" {
		t.Error(diff)
	}
}
