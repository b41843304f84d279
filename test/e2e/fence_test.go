//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/test/await"
)

const (
	fenceManifest = "../../deploy/fence.yaml"
	fenceMessage  = "requests no GPU, but tolerates"

	fenceGPUToleration = "tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]"
	fenceBlanket       = "tolerations: [{operator: Exists}]"
	fenceContainers    = "containers: [{name: a, image: 'pause:e2e'}]"
)

// A fenceCase is a pod, and who creates it where. By default that is an
// administrator, in an ordinary namespace.
type fenceCase struct {
	name, namespace string
	as              rest.ImpersonationConfig
	metadata, spec  string
	refused         bool
}

func fenceCases(t *testing.T, exemptNamespace string) []fenceCase {
	t.Helper()
	limits := func(list string) string {
		return fenceGPUToleration + ", containers: [{name: a, image: a, resources: {limits: {" + list + "}}}]"
	}
	tolerating := func(toleration string) string { return "tolerations: [{" + toleration + "}], " + fenceContainers }
	controller := func(name string) rest.ImpersonationConfig {
		return rest.ImpersonationConfig{UserName: "system:serviceaccount:kube-system:" + name + "-controller"}
	}
	const ownedByDaemonSet = "ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: a, uid: a, controller: true}]"
	mirror := fmt.Sprintf("annotations: {kubernetes.io/config.mirror: a}, ownerReferences: [{apiVersion: v1, kind: Node, name: %s, uid: %s, controller: true}]", nodeName, readNode(t).UID)
	kubelet := rest.ImpersonationConfig{UserName: "system:node:" + nodeName, Groups: []string{"system:nodes"}}
	blanket := fenceBlanket + ", " + fenceContainers
	bound := "nodeName: " + nodeName + ", " + blanket

	return []fenceCase{
		{name: "no toleration", spec: fenceContainers},
		{name: "another taint", spec: tolerating("key: team, value: a")},
		{name: "only NoExecute", spec: tolerating("operator: Exists, effect: NoExecute")},
		{name: "only PreferNoSchedule", spec: tolerating("key: nvidia.com/gpu, operator: Exists, effect: PreferNoSchedule")},
		{name: "the GPU taint", spec: fenceGPUToleration + ", " + fenceContainers, refused: true},
		{name: "its value", spec: tolerating("key: nvidia.com/gpu, value: present"), refused: true},
		{name: "a MIG taint", spec: tolerating("key: nvidia.com/mig-1g.10gb, operator: Exists"), refused: true},
		{name: "every taint", spec: blanket, refused: true},
		{name: "every NoSchedule", spec: tolerating("operator: Exists, effect: NoSchedule"), refused: true},

		{name: "a GPU", spec: limits("nvidia.com/gpu: 1")},
		{name: "MIG", spec: limits("nvidia.com/mig-1g.10gb: 2")},
		{name: "a shared GPU", spec: limits("nvidia.com/gpu.shared: 1")},
		{name: "a renamed GPU", spec: limits("nvidia.com/a100: 1")},
		{name: "an init container's GPU", spec: blanket + ", initContainers: [{name: b, image: a, resources: {limits: {nvidia.com/gpu: 1}}}]"},
		{name: "a DRA claim", spec: blanket + ", resourceClaims: [{name: gpu, resourceClaimTemplateName: a}]"},
		{name: "a limit of 0", spec: limits("nvidia.com/gpu: 0, cpu: 1"), refused: true},
		{name: "a network device", spec: limits("nvidia.com/hostdev: 1"), refused: true},

		{name: "kube-system", namespace: "kube-system", spec: blanket},
		{name: "the agent's namespace", namespace: agentNamespace, spec: blanket},
		{name: "the GPU Operator's", namespace: "gpu-operator", spec: blanket},
		{name: "the GPU Operator's on OpenShift", namespace: "nvidia-gpu-operator", spec: blanket},
		{name: "a chosen namespace", namespace: exemptNamespace, spec: blanket},
		{name: "a DaemonSet's pod", as: controller("daemon-set"), metadata: ownedByDaemonSet, spec: blanket},
		{name: "a mirror pod", as: kubelet, metadata: mirror, spec: bound},

		{name: "the namespace's label on a pod", metadata: "labels: {gpuwitness.io/fence: exempt}", spec: blanket, refused: true},
		{name: "a forged owner", metadata: ownedByDaemonSet, spec: blanket, refused: true},
		{name: "a forged mirror", metadata: mirror, spec: bound, refused: true},
		{name: "a forged mirror in a template", as: controller("replicaset"), metadata: mirror, spec: bound, refused: true},
	}
}

type fenceWarnings []string

func (w *fenceWarnings) HandleWarningHeader(_ int, _, text string) { *w = append(*w, text) }

// answer tries a pod on the API server, and says "allowed", "warned" or "denied".
func (c fenceCase) answer(t *testing.T) string {
	t.Helper()
	var pod corev1.Pod
	if err := yaml.UnmarshalStrict([]byte("{metadata: {"+c.metadata+"}, spec: {"+c.spec+"}}"), &pod); err != nil {
		t.Fatalf("%s: %v", c.name, err)
	}
	pod.Name = "tried"
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		t.Fatal(err)
	}
	var warnings fenceWarnings
	config.Impersonate, config.WarningHandler = c.as, &warnings
	err = corev1client.NewForConfigOrDie(config).RESTClient().Post().
		Namespace(c.namespace).Resource("pods").Param("dryRun", "All").Body(&pod).Do(t.Context()).Error()
	switch {
	case err == nil && len(warnings) == 0:
		return "allowed"
	case err == nil && hasLine(strings.Join(warnings, "\n"), fenceMessage):
		return "warned"
	case err != nil && hasLine(err.Error(), fenceMessage):
		return "denied"
	default:
		return fmt.Sprintf("error %v, warnings %q", err, warnings)
	}
}

func applyText(text string, flags ...string) (string, error) {
	return run(strings.NewReader(text), append([]string{"kubectl", "apply", "-f", "-"}, flags...)...)
}

func mustApplyText(t *testing.T, text string, flags ...string) {
	t.Helper()
	if _, err := applyText(text, flags...); err != nil {
		t.Fatal(err)
	}
}

// borrowNamespace makes a namespace that can take pods, and removes it with the
// test unless it was there before.
func borrowNamespace(t *testing.T, name string) string {
	t.Helper()
	if _, err := run(nil, "kubectl", "create", "namespace", name); err == nil {
		t.Cleanup(func() { kubectl(t, "delete", "namespace", name, "--wait=false") })
	}
	waitFor(t, "the service account of "+name, func() error {
		_, err := run(nil, "kubectl", "get", "-n", name, "serviceaccount", "default")
		return err
	})
	return name
}

func TestFenceWarnsAndThenRefusesTolerationsWithNoGPU(t *testing.T) {
	tenant, chosen := borrowNamespace(t, "tenant-"+rand.String(5)), borrowNamespace(t, "chosen-"+rand.String(5))
	kubectl(t, "label", "namespace", chosen, "gpuwitness.io/fence=exempt")
	// The agent's namespace is left, as other tests leave it: one that is being deleted takes no agent.
	mustApplyText(t, "{apiVersion: v1, kind: Namespace, metadata: {name: "+agentNamespace+"}}", "--server-side", "--field-manager=fence-test")
	for _, name := range []string{agentNamespace, "gpu-operator", "nvidia-gpu-operator"} {
		borrowNamespace(t, name)
	}
	const parked = "nodeSelector: {pool: none}, " + fenceContainers
	mustApplyText(t, "{apiVersion: v1, kind: Pod, metadata: {name: old, finalizers: [example.com/hold]}, spec: {"+fenceBlanket+", "+parked+"}}", "-n", tenant)
	mustApplyText(t, "{apiVersion: v1, kind: Pod, metadata: {name: plain}, spec: {"+parked+"}}", "-n", tenant)

	offender := fenceCase{namespace: tenant, spec: fenceBlanket + ", " + fenceContainers}
	awaitAnswer := func(want string) {
		waitFor(t, "the fence's new mode", func() error {
			if got := offender.answer(t); got != want {
				return fmt.Errorf("a pod is %s, want %s", got, want)
			}
			return nil
		})
	}
	checkCases := func(refusal string) {
		awaitAnswer(refusal)
		for _, c := range fenceCases(t, chosen) {
			if c.namespace == "" {
				c.namespace = tenant
			}
			if got, want := c.answer(t), map[bool]string{false: "allowed", true: refusal}[c.refused]; got != want {
				t.Errorf("%s: %s, want %s", c.name, got, want)
			}
		}
		wantWorkloadsWarned(t, tenant)
	}

	kubectl(t, "apply", "-f", fenceManifest)
	defer func() {
		kubectl(t, "delete", "-f", fenceManifest)
		awaitAnswer("allowed")
	}()
	checkCases("warned")

	kubectl(t, "patch", "validatingadmissionpolicybinding", "gpuwitness-fence", "--type=merge", "-p", `{"spec":{"validationActions":["Deny","Audit"]}}`)
	checkCases("denied")
	wantOnlyNewTolerationsRefused(t, tenant)
	wantDaemonSetAdmitted(t, tenant)
	if warnings := kubectl(t, "get", "validatingadmissionpolicy", "gpuwitness-fence", "-o", "jsonpath={.status.typeChecking.expressionWarnings}"); warnings != "" {
		t.Errorf("the API server doubts the policy's types: %s", warnings)
	}
}

func wantWorkloadsWarned(t *testing.T, namespace string) {
	t.Helper()
	const template = "template: {metadata: {labels: {a: b}}, spec: {" + fenceGPUToleration + ", " + fenceContainers
	for _, workload := range []string{
		"apiVersion: apps/v1, kind: Deployment, spec: {selector: {matchLabels: {a: b}}, " + template + "}}}",
		"apiVersion: batch/v1, kind: CronJob, spec: {schedule: '@daily', jobTemplate: {spec: {" + template + ", restartPolicy: Never}}}}}",
	} {
		// The API server may hear of this binding later than of the one for pods.
		waitFor(t, "a warning on "+workload, func() error {
			_, err := applyText("{metadata: {name: a}, "+workload+"}", "-n", namespace, "--dry-run=server", "--warnings-as-errors")
			if err == nil {
				return errors.New("there is none")
			}
			if !hasLine(err.Error(), "Warning:", fenceMessage+" the taint nvidia.com/gpu") {
				return await.Hopeless(err)
			}
			return nil
		})
	}
}

func wantOnlyNewTolerationsRefused(t *testing.T, namespace string) {
	t.Helper()
	tolerate := func(pod, toleration string) error {
		_, err := run(nil, "kubectl", "patch", "-n", namespace, "pod", pod, "--type=json", "-p", `[{"op":"add","path":"/spec/tolerations/-","value":`+toleration+`}]`)
		return err
	}
	if err := tolerate("plain", `{"operator":"Exists"}`); err == nil || !hasLine(err.Error(), fenceMessage) {
		t.Errorf("adding the toleration to a pod: got %v, want it refused", err)
	}
	if err := tolerate("old", `{"key":"team","operator":"Exists"}`); err != nil {
		t.Errorf("adding another toleration to a pod from before the fence: %v", err)
	}
	kubectl(t, "delete", "-n", namespace, "pod", "old", "--wait=false")
	kubectl(t, "patch", "-n", namespace, "pod", "old", "--type=merge", "-p", `{"metadata":{"finalizers":null}}`)
}

// wantDaemonSetAdmitted goes through the real controller, whose name the policy must know.
func wantDaemonSetAdmitted(t *testing.T, namespace string) {
	t.Helper()
	mustApplyText(t, "{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: a}, spec: {selector: {matchLabels: {a: b}}, "+
		"template: {metadata: {labels: {a: b}}, spec: {"+fenceBlanket+", "+fenceContainers+"}}}}", "-n", namespace)
	waitFor(t, "the DaemonSet's pod", func() error {
		if len(listPods(t, namespace, "-l", "a=b")) == 0 {
			return errors.New("there is none")
		}
		return nil
	})
	kubectl(t, "delete", "-n", namespace, "daemonset,pods", "--all")
}
