package cluster

import (
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

func parsePod(t *testing.T, text string) *corev1.Pod {
	t.Helper()
	var pod corev1.Pod
	if err := yaml.UnmarshalStrict([]byte(text), &pod); err != nil {
		t.Fatal(err)
	}
	return &pod
}

func readBack(t *testing.T, query Query, stored ...runtime.Object) (found Objects) {
	t.Helper()
	if err := connectTo(t, fakecluster.Start(t, stored...), "2m").Read(t.Context(), &found, query); err != nil {
		t.Fatal(err)
	}
	return found
}

const (
	detailedPod = `
metadata: {namespace: ml, name: train, labels: {app: train}}
spec:
  nodeName: n0
  nodeSelector: {pool: h100}
  volumes: [{name: shm, emptyDir: {}}]
  initContainers: [{name: sidecar, env: [{name: A}]}]
  containers: [{name: main, args: [train], env: [{name: A}], ports: [{hostPort: 80}], volumeMounts: [{name: shm}], resources: {limits: {cpu: 1}}}]
status:
  conditions: [{type: Initialized}, {type: Ready}, {type: PodResizePending}]
  containerStatuses: [{name: main, imageID: sha256, state: {running: {}}, allocatedResources: {cpu: 2}}]`
	trimmedPod = `
metadata: {namespace: ml, name: train, labels: {app: train}}
spec:
  nodeName: n0
  initContainers: [{name: sidecar}]
  containers: [{name: main, args: [train], ports: [{hostPort: 80}], resources: {limits: {cpu: 1}}}]
status:
  conditions: [{type: Ready}, {type: PodResizePending}]
  containerStatuses: [{name: main, state: {running: {}}, allocatedResources: {cpu: 2}}]`
)

func TestAPodLosesItsDetailsOnlyWhereNothingNeedsThem(t *testing.T) {
	detailed, trimmed := parsePod(t, detailedPod), parsePod(t, trimmedPod)
	withVolumes, agent, probed, probedSidecar := trimmed.DeepCopy(), detailed.DeepCopy(), detailed.DeepCopy(), detailed.DeepCopy()
	withVolumes.Spec.Volumes = detailed.Spec.Volumes
	agent.Labels[agentLabel] = agentName
	probe := &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{"gpuwitness-probe", "live"}}}}
	probed.Spec.Containers[0].LivenessProbe, probedSidecar.Spec.InitContainers[0].ReadinessProbe = probe, probe
	named := func(name string) Query {
		return UnfinishedPods.WholeIf(func(pod *corev1.Pod) bool { return pod.Name == name })
	}
	for name, c := range map[string]struct {
		query        Query
		stored, want *corev1.Pod
	}{
		"any pod":          {UnfinishedPods, detailed, trimmed},
		"with volumes":     {UnfinishedPods.WithVolumes(), detailed, withVolumes},
		"another query":    {Pods, detailed, detailed},
		"the subject":      {named("train"), detailed, detailed},
		"another subject":  {named("chat"), detailed, trimmed},
		"an agent":         {UnfinishedPods, agent, agent},
		"with the probe":   {UnfinishedPods, probed, probed},
		"a probed sidecar": {UnfinishedPods, probedSidecar, probedSidecar},
	} {
		if diff := cmp.Diff([]corev1.Pod{*c.want}, readBack(t, c.query, c.stored).Pods); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestANodeLosesOnlyItsImagesAndManagedFields(t *testing.T) {
	want := corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n0"}, Status: corev1.NodeStatus{VolumesInUse: []corev1.UniqueVolumeName{"data"}}}
	stored := want.DeepCopy()
	stored.ManagedFields, stored.Status.Images = []metav1.ManagedFieldsEntry{{Manager: "kubelet"}}, []corev1.ContainerImage{{SizeBytes: 1}}
	if diff := cmp.Diff([]corev1.Node{want}, readBack(t, Nodes, stored).Nodes); diff != "" {
		t.Error(diff)
	}
}

func TestPodsThatAreAlikeKeepTheirDifferences(t *testing.T) {
	const alike = `
metadata: {name: train-%d, labels: {app: train, rank: "%d"}, annotations: {key-%d: ""}}
spec: {containers: [{resources: {requests: {cpu: %d}, limits: {cpu: %d}}}]}
status: {containerStatuses: [{allocatedResources: {cpu: %[5]d}, resources: {requests: {cpu: %[4]d, memory: 1}}}]}`
	var stored []runtime.Object
	var want []corev1.Pod
	for i := range 60 {
		pod := parsePod(t, fmt.Sprintf(alike, i, i/2, i/3, i%20, i%3))
		stored, want = append(stored, pod), append(want, *pod)
	}
	if diff := cmp.Diff(want, readBack(t, Pods, stored...).Pods); diff != "" {
		t.Error(diff)
	}
}
