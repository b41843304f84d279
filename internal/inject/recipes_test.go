package inject

import (
	"slices"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

const deployDir = "../../deploy/"

func readRecipe[T any](t *testing.T, name string, unmarshal func([]byte, any, ...yaml.JSONOpt) error) (recipe T) {
	t.Helper()
	if err := unmarshal([]byte(read(t, deployDir+"recipes/"+name)), &recipe); err != nil {
		t.Fatalf("%s: %v", name, err)
	}
	return recipe
}

func TestManifestsThatHaveTheProbeAreLeftAlone(t *testing.T) {
	for _, name := range []string{"exec-probe.yaml", "httpget-probe.yaml", "job-failure-policy.yaml"} {
		text := read(t, deployDir+"examples/"+name)
		if got := mustFilter(t, text, Options{Image: "a"}); got.Text != text || got.GPUContainers != 1 || len(got.Warnings) > 0 {
			t.Errorf("%s: got %+v, want it unchanged", name, got)
		}
	}
}

func TestNoShippedProbeDependsOnTheRuntimesSpeedOrTheKubeletsDisk(t *testing.T) {
	added := Options{Image: "gpuwitness:" + version.Version, Readiness: true}
	pods := map[string]corev1.PodSpec{
		"a new probe":    filterPod(t, gpuPod("", ""), added).Spec,
		"a folded probe": filterPod(t, gpuPod("livenessProbe: {httpGet: {port: 80}}\n    readinessProbe: {exec: {command: [a]}}", ""), added).Spec,
	}
	for _, name := range []string{"exec-probe.yaml", "job-failure-policy.yaml"} {
		var example struct {
			Spec struct{ Template corev1.PodTemplateSpec }
		}
		if err := yaml.Unmarshal([]byte(read(t, deployDir+"examples/"+name)), &example); err != nil {
			t.Fatal(err)
		}
		pods[name] = example.Spec.Template.Spec
	}
	for name, pod := range pods {
		container := &pod.Containers[0]
		if w := wiring.Of(container); !w.Liveness || len(w.Flaws) > 0 || pod.InitContainers[installerIndex(&pod)].Image != added.Image {
			t.Errorf("%s is wired as %+v, by %+v", name, w, pod.InitContainers)
		}
		if _, isSure := wiring.QuestionOf(&corev1.Pod{Spec: pod}, container); !isSure {
			t.Errorf("the agent cannot tell that %s stops its container, so a fault could complete a Job", name)
		}
		for _, probe := range []*corev1.Probe{container.LivenessProbe, container.ReadinessProbe} {
			if probe != nil && probe.TimeoutSeconds < wiring.SafeTimeoutSeconds {
				t.Errorf("%s times out after %d s", name, probe.TimeoutSeconds)
			}
		}
		if medium := pod.Volumes[0].EmptyDir.Medium; medium != corev1.StorageMediumMemory {
			t.Errorf("%s is on the medium %q", name, medium)
		}
	}
}

func TestTheTrainingRecipeAsksForRestarts(t *testing.T) {
	job := readRecipe[batchv1.Job](t, "training-job.yaml", yaml.UnmarshalStrict)
	if policy := api.PolicyOf(job.Spec.Template.Annotations, nil, api.Policy{}); !policy.OnFault.Restarts() {
		t.Errorf("its policy is %+v", policy)
	}
}

func TestNetworkRecipesOpenTheAgentsPort(t *testing.T) {
	policy := readRecipe[networkingv1.NetworkPolicy](t, "networkpolicy.yaml", yaml.UnmarshalStrict)
	patch := readRecipe[appsv1.Deployment](t, "istio-patch.yaml", yaml.UnmarshalStrict)
	ports := []string{policy.Spec.Egress[0].Ports[0].Port.String(), patch.Spec.Template.Annotations["traffic.sidecar.istio.io/excludeOutboundPorts"]}
	if !slices.Equal(ports, []string{"9479", "9479"}) {
		t.Errorf("the ports are %q", ports)
	}
}
