package audit

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/saved"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

var now = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)

// sound reads testdata/sound.yaml, after replacing each old text with a new one.
func sound(t *testing.T, oldAndNew ...string) *cluster.Objects {
	t.Helper()
	file, err := os.ReadFile("testdata/sound.yaml")
	if err != nil {
		t.Fatal(err)
	}
	text := string(file)
	for pair := range slices.Chunk(oldAndNew, 2) {
		if !strings.Contains(text, pair[0]) {
			t.Fatalf("the file has no %q", pair[0])
		}
		text = strings.Replace(text, pair[0], pair[1], 1)
	}
	contents, err := saved.Read([]string{"-"}, strings.NewReader(text))
	if err != nil {
		t.Fatal(err)
	}
	return &contents.Objects
}

func brief(report *Report) string {
	var lines []string
	for _, finding := range report.Findings {
		for _, s := range finding.Subjects {
			lines = append(lines, fmt.Sprintf("%s %s %s/%s", finding.Severity, finding.Check, s.Kind, s.Name))
		}
	}
	return strings.Join(lines, "; ")
}

func TestEachHoleIsFoundAndNothingElse(t *testing.T) {
	const (
		taint      = "{key: nvidia.com/gpu, value: present, effect: NoSchedule}"
		webNode    = "nodeName: cpu-1"
		webDefault = "{key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}"
		healthy    = "{type: GPUProblem, status: 'False'}"
		failed     = "{type: GPUProblem, status: 'True'}"
		chatOwner  = "ownerReferences: [{kind: ReplicaSet, name: chat-5d9, controller: true}]"
		slack      = "disruptionsAllowed: 1, desiredHealthy: 1"
		noSlack    = "disruptionsAllowed: 0, desiredHealthy: 2"
		pluginPool = "{key: nvidia.com/gpu, operator: Exists},"
		pluginOurs = "{key: gpuwitness.io/gpu-failed, operator: Exists},"
		serverGPU  = "{limits: {nvidia.com/gpu: 1, memory: 8Gi}}"
		claimedGPU = "{claims: [{name: gpu}], limits: {memory: 8Gi}}"
		agentUp    = "{name: agent, state: {running: {}}}"
		probe      = "[gpuwitness-probe, live]"
		chatReady  = "{type: Ready, status: 'True'}] # chat"
		chatSpec   = "  initContainers:"
		chatJob    = "ownerReferences: [{apiVersion: batch/v1, kind: Job, name: train, controller: true}]"
		restarts   = "gpuwitness.io/on-fault: restart"
		chatRuns   = "\n  containerStatuses: [{name: server, state: {running: {startedAt: '2026-01-01T10:00:00Z'}}}]"
		victim     = `{type: gpuwitness.io/GPUFault, status: 'True', lastTransitionTime: '2026-01-01T11:00:00Z', message: '%s'}]`
		ourVolume  = "  volumes: [{name: gpuwitness, emptyDir: {}}]\n" + chatSpec
		upgraded   = "pool: gpu, nvidia.com/gpu-driver-upgrade-state: upgrade-done"
		webPod     = "containers: [{name: web,"
		autoscaler = "containers: [{name: web, image: registry.k8s.io/autoscaling/cluster-autoscaler,"
		first      = "apiVersion: v1\nkind: Node"
	)
	marked := fmt.Sprintf(victim, "Hit. "+model.HitFields{Signal: model.Signal{Kind: model.Xid, Code: 95}, Role: model.Victim, Container: "server"}.String())
	event := func(kind, uid, reason string) string {
		return fmt.Sprintf("{kind: Event, involvedObject: {kind: %s, uid: %s}, reason: %s, source: {host: gpu-1}}\n---\n", kind, uid, reason) + first
	}
	installer := func(state string) string {
		return chatReady + "\n  initContainerStatuses: [{name: install-gpuwitness-probe, " + state + "}]"
	}
	kubelet := func(version string) string { return "*all\n  nodeInfo: {kubeletVersion: " + version + "}" }
	seen := map[string]bool{}
	for _, c := range []struct {
		edits []string
		want  string
	}{
		{nil, ""},
		{[]string{taint, "{key: node.kubernetes.io/unschedulable, effect: NoSchedule}"}, "warning untainted-gpu-node Node/gpu-1"},
		{[]string{taint, "{key: nvidia.com/gpu, effect: PreferNoSchedule}"}, "warning untainted-gpu-node Node/gpu-1"},
		{
			[]string{taint, "", "{name: cpu-1}", "{name: cpu-1, labels: {nvidia.com/gpu.present: 'true'}, creationTimestamp: '2026-01-01T11:59:00Z'}"},
			"note untainted-gpu-node Node/cpu-1; note untainted-gpu-node Node/gpu-1; note no-agent Node/cpu-1",
		},
		{[]string{taint, "{key: nvidia.com/gpu, effect: NoExecute}"}, "warning taint-key-mismatch Node/gpu-1"},
		{[]string{"{nvidia.com/gpu: 4,", "{nvidia.com/gpu.shared: 4,"}, "warning taint-key-mismatch Node/gpu-1"},
		{[]string{"{nvidia.com/gpu: 4,", "{nvidia.com/mig-1g.5gb: 4, nvidia.com/mig-2g.10gb: 1,"}, ""},
		{
			[]string{taint, "{key: sku, value: gpu, effect: NoSchedule}", webDefault, "{key: sku, value: gpu}"},
			"error daemonset-lacks-pool-toleration DaemonSet/plugin; warning taint-key-mismatch Node/gpu-1; warning toleration-without-gpu StatefulSet/web",
		},
		{[]string{webNode, "nodeName: gpu-1"}, "warning cpu-pod-on-gpu-node StatefulSet/web"},
		{[]string{webNode, "nodeName: gpu-1", "team: a", "gpuwitness.io/fence: exempt", webDefault, "{operator: Exists}"}, ""},
		{[]string{webNode, "nodeName: gpu-1", "cpu: 100m", "cpu: 31"}, "error stranded-gpus Node/gpu-1; warning cpu-pod-on-gpu-node StatefulSet/web"},
		{[]string{webDefault, "{operator: Exists}"}, "warning toleration-without-gpu StatefulSet/web"},
		{[]string{webDefault, "{key: nvidia.com/gpu, operator: Exists}"}, "warning toleration-without-gpu StatefulSet/web"},
		{[]string{webDefault, "{operator: Exists, effect: NoExecute}"}, ""},
		{[]string{pluginPool, ""}, "error daemonset-lacks-pool-toleration DaemonSet/plugin"},
		{[]string{pluginPool, "", taint, ""}, "warning untainted-gpu-node Node/gpu-1; note daemonset-lacks-pool-toleration DaemonSet/plugin"},
		{[]string{pluginOurs, ""}, "note daemonset-lacks-failure-toleration DaemonSet/plugin"},
		{[]string{pluginOurs, "", "value: evict", "value: 'evict,taint'"}, "warning daemonset-lacks-failure-toleration DaemonSet/plugin"},
		{[]string{pluginOurs, "", taint, taint + ", {key: gpuwitness.io/gpu-failed, effect: NoSchedule}"}, "error daemonset-lacks-failure-toleration DaemonSet/plugin"},
		{[]string{"name: cache-warmer", "name: fluent-bit"}, "error daemonset-lacks-pool-toleration DaemonSet/fluent-bit; note daemonset-lacks-failure-toleration DaemonSet/fluent-bit"},
		{[]string{agentUp, "{name: agent, state: {waiting: {}}}"}, "error no-agent Node/gpu-1"},
		{[]string{"app.kubernetes.io/name: gpuwitness", "app: other"}, "error no-agent Node/gpu-1"},
		{[]string{serverGPU, claimedGPU, "*all", kubelet("v1.33.5-eks-113cf36")}, "warning dra-not-listed Node/gpu-1"},
		{[]string{serverGPU, claimedGPU, "*all", kubelet("v1.34.0-rc.1")}, ""},
		{[]string{serverGPU, "{claims: [{name: imex}], limits: {nvidia.com/gpu: 1, memory: 8Gi}}", "*all", kubelet("v1.33.5")}, ""},
		{
			[]string{webNode, "nodeName: gpu-1", "name: web-0", "name: web-0\n  annotations: {gpu-fraction: '0.5'}", "cpu: 100m", "cpu: 31, memory: 1Gi"},
			"warning no-probe StatefulSet/web",
		},
		{
			[]string{webNode, "nodeName: gpu-1", "cpu: 100m", "deviceclass.resource.kubernetes.io/gpu.nvidia.com: 1, memory: 1Gi"},
			"warning no-probe StatefulSet/web",
		},
		{[]string{"[gpuwitness-probe, live]", "[check]"}, "warning no-probe Deployment/chat"},
		{[]string{"[gpuwitness-probe, live]", "[check]", "name: chat-5d9-a", "name: chat-5d9-a\n  annotations: {gpuwitness.io/on-fault: evict}"}, ""},
		{[]string{probe, "[check]", "team: a", restarts}, ""},
		{[]string{probe, "[check]", "team: a", restarts + "s"}, "error setting-invalid Deployment/chat"},
		{[]string{probe, "[check]", "team: a", restarts, "REMEDY, value: evict", "REMEDY_DRY_RUN, value: 'true'"}, "warning protection-idle Deployment/chat"},
		{[]string{probe, "[check]", "team: a", restarts, first, event("Node", "a", "GPURestartFailed")}, "error runtime-unreachable Node/gpu-1"},
		{[]string{first, event("Pod", "chat-uid", "GPURestartFailed")}, "error restart-stuck Pod/chat-5d9-a"},
		{[]string{first, event("Pod", "chat-uid", "GPURestartLimited")}, "warning restart-limited Pod/chat-5d9-a"},
		{[]string{first, event("Pod", "gone", "GPURestartLimited")}, ""},
		{[]string{chatReady, marked + chatRuns}, "error hit-still-running Pod/chat-5d9-a"},
		{[]string{chatReady, marked + strings.Replace(chatRuns, "10:00:00", "11:00:05", 1)}, ""},
		{[]string{healthy, failed}, ""},
		{[]string{healthy, failed, serverGPU, "{limits: {nvidia.com/gpu: 4, memory: 8Gi}}"}, "error ready-on-failed-gpu Pod/chat-5d9-a"},
		{[]string{chatOwner, chatJob}, ""},
		{[]string{chatOwner, chatJob, probe, "[sh, -c, 'gpuwitness-probe live || exit 1']"}, "warning job-can-complete Job/train"},
		{[]string{webPod, autoscaler}, ""},
		{[]string{webPod, autoscaler, "value: evict", "value: taint"}, "warning taint-stops-autoscaler DaemonSet/gpuwitness"},
		{[]string{webPod, autoscaler + " args: [--status-taint=gpuwitness.io/gpu-failed],", "value: evict", "value: taint"}, ""},
		{
			[]string{webPod, autoscaler, "value: evict}]", "value: taint}], args: [--remedy-status-taint]"},
			"warning daemonset-lacks-failure-toleration DaemonSet/plugin",
		},
		{[]string{"value: evict", "value: taint-degraded"}, "warning daemonset-lacks-failure-toleration DaemonSet/plugin"},
		{
			[]string{chatOwner, "", taint, taint + ", {key: " + api.StatusTaintGPUFailed + ", effect: NoSchedule}"},
			"error daemonset-lacks-failure-toleration DaemonSet/plugin; error bare-pod Pod/chat-5d9-a",
		},
		{[]string{chatSpec, ourVolume}, ""},
		{[]string{chatSpec, ourVolume, "pool: gpu", upgraded}, "warning probe-blocks-driver-upgrade Deployment/chat"},
		{[]string{chatSpec, ourVolume, "pool: gpu", upgraded, "volumes: [", "volumes: [{name: shm, emptyDir: {}}, "}, ""},
		{[]string{chatReady, installer("state: {waiting: {reason: ImagePullBackOff}}")}, "error probe-blocks-start Deployment/chat"},
		{[]string{chatReady, installer("state: {waiting: {}}, lastState: {terminated: {exitCode: 1}}")}, "error probe-blocks-start Deployment/chat"},
		{[]string{chatReady, installer("state: {terminated: {exitCode: 0}}, lastState: {terminated: {exitCode: 1}}")}, ""},
		{[]string{"timeoutSeconds: 600", "timeoutSeconds: 5"}, "note probe-impatient Deployment/chat"},
		{[]string{"timeoutSeconds: 600", "timeoutSeconds: 4"}, "error probe-timeout Deployment/chat"},
		{[]string{"name: GPUWITNESS_HOST", "name: OTHER"}, "error probe-miswired Deployment/chat"},
		{[]string{", memory: 8Gi", ""}, "warning no-memory-request Deployment/chat"},
		{[]string{slack, noSlack}, "warning budget-blocks-drain PodDisruptionBudget/chat"},
		{[]string{slack, "disruptionsAllowed: 0, desiredHealthy: 1"}, "note budget-blocks-drain PodDisruptionBudget/chat"},
		{[]string{slack, noSlack, healthy, failed}, "error budget-blocks-drain PodDisruptionBudget/chat"},
		{[]string{slack, noSlack, healthy, failed, "{type: Ready, status: 'True'}] # chat", "]"}, ""},
		{[]string{"{matchLabels: {app: web}}", "{}"}, "warning budget-blocks-drain PodDisruptionBudget/chat; warning budget-blocks-drain PodDisruptionBudget/web"},
		{[]string{chatOwner, ""}, "note bare-pod Pod/chat-5d9-a"},
		{[]string{chatOwner, "", healthy, failed}, "error bare-pod Pod/chat-5d9-a"},
	} {
		report := Run(sound(t, c.edits...), Options{Saved: true, Now: now})
		if got := brief(report); got != c.want || len(report.Incomplete) > 0 {
			t.Errorf("%q\n got %s, incomplete %v\nwant %s", c.edits, got, report.Incomplete, c.want)
		}
		for _, finding := range report.Findings {
			seen[finding.Check] = true
		}
	}
	manual, _ := os.ReadFile("../../../docs/diagnose.md")
	for _, name := range CheckNames() {
		if !seen[name] || !strings.Contains(string(manual), "`"+name+"`") {
			t.Errorf("%s lacks a case here, or a row in the manual", name)
		}
	}
}

func TestWhatAFileLacksIsSaidAndRaisesNoAlarm(t *testing.T) {
	objects := sound(t)
	report := Run(&cluster.Objects{Nodes: objects.Nodes}, Options{Saved: true, Now: now, Skip: []string{"stranded-gpus"}})
	var reasons []string
	for _, gap := range report.Incomplete {
		reasons = append(reasons, strings.TrimPrefix(gap.Reason, "the file does not have "))
	}
	if diff := cmp.Diff([]string{"pods", "daemonsets", "the pods of every namespace", "poddisruptionbudgets"}, reasons); diff != "" || brief(report) != "" {
		t.Errorf("found %q; gaps (-want +got):\n%s", brief(report), diff)
	}
}

func TestALargeFleetStaysReadable(t *testing.T) {
	one := sound(t, "{key: nvidia.com/gpu, value: present, effect: NoSchedule}", "", "timeoutSeconds: 600", "timeoutSeconds: 1", "disruptionsAllowed: 1", "disruptionsAllowed: 0")
	fleet := &cluster.Objects{Nodes: one.Nodes[1:], DaemonSets: one.DaemonSets, HasAllPods: true}
	for i := range 5000 {
		node, budget, app := *one.Nodes[0].DeepCopy(), *one.Budgets[0].DeepCopy(), fmt.Sprint("app-", i)
		node.Name, budget.Name = fmt.Sprint("gpu-", i), app
		budget.Spec.Selector.MatchLabels["app"] = app
		fleet.Nodes, fleet.Budgets = append(fleet.Nodes, node), append(fleet.Budgets, budget)
		for j := range 4 {
			pod := *one.Pods[0].DeepCopy()
			pod.Name, pod.Spec.NodeName, pod.Labels["app"], pod.OwnerReferences[0].Name = fmt.Sprint(app, "-", j), node.Name, app, app+"-5d9"
			fleet.Pods = append(fleet.Pods, pod)
		}
	}
	var screen strings.Builder
	Run(fleet, Options{Now: now}).Print(show.NewPrinter(&screen), false)
	for _, words := range []string{"5000 GPU nodes and 20000 GPU pods", "5000 GPU workloads whose probe", "deployment/app-0 in ml (4 pods)", "5000 PodDisruptionBudgets", "and 4995 more"} {
		if !strings.Contains(screen.String(), words) {
			t.Errorf("the report lacks %q", words)
		}
	}
	if lines := strings.Count(screen.String(), "\n"); lines > 60 {
		t.Errorf("the report has %d lines:\n%s", lines, &screen)
	}
}

func TestTheFenceAndTheAuditAgree(t *testing.T) {
	fence, err := os.ReadFile("../../../deploy/fence.yaml")
	if err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(string(fence), "values: ["+strings.Join(systemNamespaces, ", ")+"]") {
		t.Errorf("the fence does not exempt exactly %v", systemNamespaces)
	}
	notAGPU := regexp.MustCompile(string(regexp.MustCompile(`'(\(\?i\).*)'`).FindSubmatch(fence)[1]))
	for name := range strings.FieldsSeq("gpu gpu.shared mig-1g.5gb a100 GA100_A100 gpumem gpucores vgpu-memory priority hostdev rdma_shared_a mlnxnics ib0 ibex bf_sf nvswitch") {
		if name = "nvidia.com/" + name; notAGPU.MatchString(name) == model.IsGPUResource(name) {
			t.Errorf("they differ on %s", name)
		}
	}
}
