//go:build e2e

package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	chartDir        = "../../deploy/chart"
	uninstallScript = "../../deploy/uninstall.sh"
	statusTaint     = "status-taint.cluster-autoscaler.kubernetes.io/gpuwitness-gpu-failed"
	injectLabel     = "gpuwitness.io/inject"

	// Neither is the plain manifest's, whose other objects stay meanwhile.
	helmRelease, helmNamespace = "watch", "platform"
	helmDaemonSet              = "daemonset/watch-gpuwitness"
)

// A chartNode is a node whose agent comes from the packaged chart.
type chartNode struct {
	*node
	archive string
}

func newChartNode(t *testing.T, options nodeOptions) chartNode {
	t.Helper()
	sim, err := simnode.Create(t.TempDir(), simnode.Options{GPUs: options.gpus, LogFile: !options.logIsPipe})
	if err != nil {
		t.Fatal(err)
	}
	packaged := strings.Fields(mustRun(t, "helm", "package", chartDir, "--destination", t.TempDir()))
	n := chartNode{&node{t: t, sim: sim}, packaged[len(packaged)-1]}
	// A node has room for one agent. Each test that needs this one applies it again.
	kubectl(t, "delete", "-n", agentNamespace, agentDaemonSet, "--ignore-not-found")
	n.startPlugin(max(options.replicas, 1))
	n.createNamespace(cmp.Or(options.podSecurity, "restricted"))
	kubectl(t, "label", "node", nodeName, "nvidia.com/gpu.present=true")
	t.Cleanup(n.tearDown)
	return n
}

func (n chartNode) tearDown() {
	if n.t.Failed() || os.Getenv("E2E_EXPLAIN") != "" {
		for _, args := range []string{"logs -n platform " + helmDaemonSet, "describe pods -n platform", "describe pods -n " + n.namespace, "events -A"} {
			output, err := run(nil, strings.Fields("kubectl "+args)...)
			n.t.Logf("$ kubectl %s\n%s%v", args, output, err)
		}
	}
	for _, namespace := range n.namespaces {
		kubectl(n.t, "delete", "deployments,jobs,pods", "-n", namespace, "--all", "--wait=false")
	}
	mustRun(n.t, "helm", "uninstall", helmRelease, "-n", helmNamespace, "--ignore-not-found")
	kubectl(n.t, "label", "node", nodeName, "nvidia.com/gpu.present-")
	mustRun(n.t, uninstallScript, "--keep-state", "--delete-incidents")
	for _, namespace := range n.namespaces {
		waitForNoPods(n.t, namespace)
	}
	kubectl(n.t, "delete", "namespace", helmNamespace, "--ignore-not-found")
	kubectl(n.t, "delete", "--raw", "/api/v1/namespaces/default/events")
	if err := os.RemoveAll(agentStateDir); err != nil {
		n.t.Error(err)
	}
}

func (n chartNode) agentPod() corev1.Pod {
	n.t.Helper()
	return agentPodIn(n.t, helmNamespace)
}

// install gives only the stand-ins' paths, and makes no policy that mutates pods. The
// agent finds the runtime by itself: the node's /run is the cluster's own.
func (n chartNode) install(flags ...string) string {
	n.t.Helper()
	notes, err := n.helm("install", append([]string{
		"--create-namespace", "--set=injection.enabled=false,kmsg.path=/host" + n.sim.Kmsg() + ",nvml.library=/host" + n.sim.Library(),
	}, flags...)...)
	if err != nil {
		n.t.Fatal(err)
	}
	n.waitForAgent()
	return notes
}

// unprivileged returns Helm's flags. The mount stands in for NVIDIA's runtime, which would add the library.
func (n chartNode) unprivileged() []string {
	driver := strconv.Quote(n.sim.Dir)
	return []string{
		"--set=privileged=false,nvml.library=" + n.sim.Library(),
		`--set-json=extraVolumes=[{"name": "driver", "hostPath": {"path": ` + driver + `}}]`,
		`--set-json=extraVolumeMounts=[{"name": "driver", "mountPath": ` + driver + `}]`,
	}
}

// helm installs or upgrades the release. To save time, it probes every second.
func (n chartNode) helm(verb string, flags ...string) (string, error) {
	return run(nil, append([]string{"helm", verb, helmRelease, n.archive, "-n", helmNamespace, "--set=injection.periodSeconds=1"}, flags...)...)
}

func (n chartNode) mustHelm(verb string, flags ...string) string {
	n.t.Helper()
	notes, err := n.helm(verb, flags...)
	if err != nil {
		n.t.Fatal(err)
	}
	kubectl(n.t, "rollout", "status", "-n", helmNamespace, helmDaemonSet)
	return notes
}

// deployOrdinary labels the namespace, and runs a Deployment that knows nothing of gpuwitness.
func (n chartNode) deployOrdinary(name string) *workload {
	n.t.Helper()
	const spec = `{"securityContext": {"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
		"containers": [{"name": "main", "image": "busybox:e2e", "command": ["sh", "-c", "trap 'exit 143' TERM; sleep 3600 & wait"],
			"resources": {"limits": {"nvidia.com/gpu": 1}},
			"securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}}]}`
	kubectl(n.t, "label", "namespace", n.namespace, injectLabel+"=true")
	awaitInjection(n.t, n.namespace, spec)
	deployment := fmt.Sprintf(`{"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": %[1]q}, "spec": {
		"selector": {"matchLabels": {"app": %[1]q}}, "template": {"metadata": {"labels": {"app": %[1]q}}, "spec": %s}}}`, name, spec)
	if _, err := run(strings.NewReader(deployment), "kubectl", "apply", "-n", n.namespace, "-f", "-"); err != nil {
		n.t.Fatal(err)
	}
	return &workload{t: n.t, namespace: n.namespace, name: name}
}

func TestHelmProtectsAnOrdinaryDeploymentAndLeavesWithoutATrace(t *testing.T) {
	n := newChartNode(t, nodeOptions{gpus: 2})
	addForeignMarks(t)
	addStandInNodes(t, "spare")
	notes := n.install("--set=injection.enabled=auto")
	if !hasLine(notes, "kubectl label namespace", injectLabel+"=true") {
		t.Errorf("the notes do not say how to turn on injection:\n%s", notes)
	}
	server := n.deployOrdinary("server")
	n.settle(server)

	n.raise(server.gpu(), 31, server.pid())
	if reason := server.wantRestart(); !strings.Contains(reason, "Xid 31") {
		t.Errorf("the run ended with %q", reason)
	}
	server.wantDescribed("GPUXidError", "Xid 31")

	t.Log("upgrading, to an agent with a policy, a remedy and a repair condition")
	old := n.agentPod().UID
	n.mustHelm("upgrade", "--reuse-values", "--set=policy.xids.92=reset-gpu,remedy.taint=true,remedy.statusTaint=true,repairCondition=GPUReady=False")
	n.waitForAgent()
	if n.agentPod().UID == old {
		t.Fatal("the upgrade did not replace the agent")
	}
	n.raise(n.sim.GPUs[1-server.gpu().Index], 92, 0) // harmless, but for the policy
	awaitCondition(t, "GPUReady", "False")
	wantDescribed(t, n.namespace, "node/"+nodeName, statusTaint+":NoSchedule")
	awaitSlots(t, helmNamespace, 1)
	wantUndisturbed(t, enoughProbes, server)

	t.Log("uninstalling")
	if _, err := run(nil, uninstallScript); err == nil || !strings.Contains(err.Error(), "still installed") {
		t.Errorf("with the agent installed, uninstall.sh says: %v", err)
	}
	kubectl(t, "patch", "pod", "-n", n.namespace, server.pod, "--subresource=status",
		"-p", `{"status": {"conditions": [{"type": "gpuwitness.io/GPUFault", "status": "True"}]}}`)
	mustRun(t, "helm", "uninstall", helmRelease, "-n", helmNamespace)
	t.Log(mustRun(t, uninstallScript, "--image=busybox:e2e"))
	wantUndisturbed(t, enoughProbes, server)
	wantNoTrace(t, server.getPod())
}

func wantNoTrace(t *testing.T, pod corev1.Pod) {
	t.Helper()
	if node := readNode(t); strings.Contains(fmt.Sprint(node.Spec.Taints), "gpuwitness") || strings.Contains(fmt.Sprint(node.Status.Conditions, pod.Status.Conditions), "GPU") {
		t.Errorf("left: the taints %v, and the conditions %v and %v", node.Spec.Taints, node.Status.Conditions, pod.Status.Conditions)
	}
	const kinds = "daemonsets,deployments,pods,configmaps,secrets,serviceaccounts,resourcequotas,roles,rolebindings,clusterroles,clusterrolebindings," +
		"validatingadmissionpolicies,validatingadmissionpolicybindings,mutatingadmissionpolicies,mutatingadmissionpolicybindings"
	if left := kubectl(t, "get", kinds, "-A", "-l", "app.kubernetes.io/instance="+helmRelease, "-o", "name"); left != "" {
		t.Errorf("left: %s", left)
	}
	awaitSlots(t, helmNamespace, 0)
	if _, err := os.Stat(agentStateDir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%s is left (%v)", agentStateDir, err)
	}
}

func TestUnprivilegedAgentOnAnotherPortStillRestartsWhatAFaultHits(t *testing.T) {
	n := newChartNode(t, nodeOptions{gpus: 1})
	kubectl(t, "create", "namespace", helmNamespace)
	kubectl(t, "label", "namespace", helmNamespace, "--overwrite", "pod-security.kubernetes.io/enforce=baseline")
	_, err := n.helm("install")
	kubectl(t, "label", "namespace", helmNamespace, "--overwrite", "pod-security.kubernetes.io/enforce=privileged")
	if err == nil || !strings.Contains(err.Error(), "kubectl label --overwrite namespace "+helmNamespace) {
		t.Fatalf("in a namespace that refuses the agent, helm says: %v", err)
	}

	addStandInNodes(t, "spare")
	n.mustHelm("install", append(n.unprivileged(), "--set=port=9500,remedy.taint=true,remedy.evict=true,remedy.dryRun=true")...)
	agent := hostPID(t, n.agentPod().Status.ContainerStatuses[0])
	if status := mustRun(t, "cat", filepath.Join("/proc", strconv.Itoa(agent), "status")); !hasLine(status, "CapBnd", "0000000000000000") {
		t.Errorf("the agent has capabilities:\n%s", status)
	}

	server := n.deployOrdinary("server")
	server.waitForPod()
	waitFor(t, "the agent to see the holder", func() error {
		if table := kubectl(t, "exec", "-n", helmNamespace, helmDaemonSet, "--", "gpuwitness", "gpus"); !strings.Contains(table, server.pod) {
			return errors.New(table)
		}
		return nil
	})
	wantUndisturbed(t, enoughProbes, server)
	if err := n.sim.Raise(simnode.Xid{Code: 48}); err != nil {
		t.Fatal(err)
	}
	if reason := server.wantRestart(); !strings.Contains(reason, "Xid 48") {
		t.Errorf("the run ended with %q", reason)
	}
	awaitCondition(t, "GPUProblem", "True")

	t.Log("a dry run, with only the right to read, says what it would do")
	wantDescribed(t, n.namespace, "node/"+nodeName, "GPURemedyDryRun", "Would taint")
	server.wantDescribed("GPURemedyDryRun", "Would evict")
	awaitTaint(t, false)
	awaitSlots(t, helmNamespace, 0)
}

// definePodMonitor adds enough of the Prometheus Operator's definition for Helm to install one.
func definePodMonitor(t *testing.T, schema string) {
	t.Helper()
	const name = "podmonitors.monitoring.coreos.com"
	definition := `{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "` + name + `"},
		"spec": {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": "PodMonitor", "plural": "podmonitors"},
			"versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": ` + schema + `}}]}}`
	if _, err := run(strings.NewReader(definition), "kubectl", "create", "-f", "-"); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { kubectl(t, "delete", "crd", name) })
	// Helm goes by discovery, which lists a definition a moment after it is established.
	waitFor(t, "the API server to list "+name, func() error {
		listed, err := run(nil, "kubectl", "api-resources", "--api-group=monitoring.coreos.com", "-o", "name")
		if err == nil && !strings.Contains(listed, name) {
			return errors.New("it does not")
		}
		return err
	})
}

func TestHelmKeepsTheMetricsTokenAcrossUpgrades(t *testing.T) {
	const namespace, secret = "monitored", "watch-gpuwitness-metrics"
	definePodMonitor(t, `{"type": "object", "x-kubernetes-preserve-unknown-fields": true}`)
	release := newIdleRelease(t, namespace)
	upgrade := func(monitored bool) {
		t.Helper()
		if err := release(fmt.Sprint("confinement.enabled=false,controller.enabled=false,crds.install=false,podMonitor.enabled=", monitored)); err != nil {
			t.Fatal(err)
		}
	}
	token := func() string {
		t.Helper()
		return string(decode[corev1.Secret](t, kubectl(t, "get", "secret", "-n", namespace, secret, "-o", "json")).Data["token"])
	}

	upgrade(true)
	made := token()
	if upgrade(true); made == "" || token() != made {
		t.Errorf("an upgrade changed the token from %q to %q", made, token())
	}

	t.Log("a Secret that was made by hand is used as it is")
	upgrade(false)
	kubectl(t, "create", "secret", "generic", "-n", namespace, secret, "--from-literal=token=mine")
	if upgrade(true); token() != "mine" {
		t.Errorf("the token became %q", token())
	}
}
