package inject

import (
	"bufio"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"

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
	for _, name := range []string{
		"examples/exec-probe.yaml", "examples/httpget-probe.yaml", "examples/job-failure-policy.yaml",
		"recipes/vllm.yaml", "recipes/kuberay.yaml", "recipes/training-job.yaml",
	} {
		text := read(t, deployDir+name)
		if got := mustFilter(t, text, Options{Image: "a"}); got.Text != text || got.GPUContainers != 1 || len(got.Warnings) > 0 {
			t.Errorf("%s: got %+v, want it unchanged", name, got)
		}
	}
}

// recipePods assembles each recipe's pod as its operator or chart would.
func recipePods(t *testing.T) map[string]corev1.PodSpec {
	t.Helper()
	ray := readRecipe[struct {
		Spec struct {
			WorkerGroupSpecs []struct{ Template corev1.PodTemplateSpec }
		}
	}](t, "kuberay.yaml", yaml.Unmarshal)
	kserve := readRecipe[struct {
		Spec struct {
			Predictor struct {
				corev1.PodSpec
				Model corev1.Container
			}
		}
	}](t, "kserve.yaml", yaml.Unmarshal).Spec.Predictor
	kserve.Containers = []corev1.Container{kserve.Model}
	hub := readRecipe[struct {
		Singleuser struct {
			InitContainers []corev1.Container
			ExtraEnv       map[string]corev1.EnvVar
			Storage        struct {
				ExtraVolumes      []corev1.Volume
				ExtraVolumeMounts []corev1.VolumeMount
			}
		}
		Hub struct {
			Config map[string]map[string]corev1.Container
		}
	}](t, "jupyterhub-values.yaml", yaml.Unmarshal)
	notebook := hub.Hub.Config["KubeSpawner"]["extra_container_config"]
	notebook.VolumeMounts = hub.Singleuser.Storage.ExtraVolumeMounts
	for name, variable := range hub.Singleuser.ExtraEnv {
		notebook.Env = append(notebook.Env, corev1.EnvVar{Name: name, ValueFrom: variable.ValueFrom})
	}
	return map[string]corev1.PodSpec{
		"vLLM":       readRecipe[appsv1.Deployment](t, "vllm.yaml", yaml.UnmarshalStrict).Spec.Template.Spec,
		"training":   readRecipe[batchv1.Job](t, "training-job.yaml", yaml.UnmarshalStrict).Spec.Template.Spec,
		"KubeRay":    ray.Spec.WorkerGroupSpecs[0].Template.Spec,
		"KServe":     kserve.PodSpec,
		"JupyterHub": {InitContainers: hub.Singleuser.InitContainers, Containers: []corev1.Container{notebook}, Volumes: hub.Singleuser.Storage.ExtraVolumes},
	}
}

func TestRecipesAreWiredUp(t *testing.T) {
	for name, pod := range recipePods(t) {
		if w := wiring.Of(&pod.Containers[0]); !w.Liveness || len(w.Flaws) > 0 {
			t.Errorf("%s is wired as %+v", name, w)
		}
		installer := pod.InitContainers[installerIndex(&pod)]
		if !hasVolume(&pod) || !slices.ContainsFunc(installer.VolumeMounts, isOurMount) || installer.Image != "gpuwitness:"+version.Version {
			t.Errorf("%s does not install this version's probe: %+v", name, pod)
		}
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

func TestATrainerThatIsStoppedNeverCompletesItsJob(t *testing.T) {
	wrapper := recipePods(t)["training"].Containers[0].Command
	wrap := func(trainer string) *exec.Cmd {
		return exec.CommandContext(t.Context(), wrapper[0], append(slices.Clone(wrapper[1:]), "sh", "-c", trainer)...)
	}
	for trainer, want := range map[string]int{"exit 0": 0, "exit 3": 3} {
		cmd := wrap(trainer)
		if err := cmd.Run(); cmd.ProcessState.ExitCode() != want {
			t.Errorf("%s: %v, want status %d", trainer, err, want)
		}
	}

	cmd := wrap("trap 'echo saved; exit 0' TERM; echo started; while sleep 0.05; do :; done")
	pipe, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	var said []string
	for lines := bufio.NewScanner(pipe); lines.Scan(); {
		if said = append(said, lines.Text()); len(said) == 1 {
			_ = cmd.Process.Signal(syscall.SIGTERM)
		}
	}
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 143 || strings.Join(said, " ") != "started saved" {
		t.Errorf("it said %q and ended with %v; want it to save, and then status 143", said, err)
	}
}
