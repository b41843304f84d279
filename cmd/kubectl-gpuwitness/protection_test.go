package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/audit"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/fleet"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/protection"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

// A scene is the node a, whose agent has nothing to report. Its one GPU pod, ml/chat,
// has run for 20 hours and is Ready, in a namespace that asks for restarts. There is no Event.
type scene struct {
	node       *corev1.Node
	namespace  *corev1.Namespace
	pod, agent *corev1.Pod
	gpus       api.GPUs
	incidents  api.Incidents
	others     []runtime.Object
}

var chat = api.Container{Namespace: "ml", Pod: "chat", UID: "uid-chat", Container: "main"}

func newScene() *scene {
	s := &scene{node: fleetNode("a", 8), pod: fleetPod(chat.Namespace, chat.Pod, "a", 1), agent: fakecluster.AgentPod("a")}
	s.namespace = &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "ml", Labels: map[string]string{api.KeyOnFault: "restart"}}}
	s.pod.UID, s.pod.Annotations, s.pod.Status = types.UID(chat.UID), map[string]string{}, *s.agent.Status.DeepCopy()
	s.run().Name, s.run().State.Running.StartedAt = chat.Container, s.pod.CreationTimestamp
	s.gpus.GPUs = []api.GPU{{Index: new(0), State: "healthy", Holders: []api.Holder{{Container: chat}}}, {Index: new(1), State: "healthy"}}
	return s
}

func (s *scene) run() *corev1.ContainerStatus { return &s.pod.Status.ContainerStatuses[0] }

func (s *scene) agentHas(args ...string) { s.agent.Spec.Containers[0].Args = args }

func (s *scene) hasProbe(args ...string) {
	command := append([]string{"gpuwitness-probe", "live", "--agent=node"}, args...)
	s.pod.Spec.Containers[0].LivenessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: command}}, TimeoutSeconds: 600}
}

// wasHit gives the agent an Xid 31 of three hours ago.
func (s *scene) wasHit(role string) *api.Incident {
	s.incidents.Incidents = []api.Incident{pastIncident("bug", 3, 0, 31)}
	s.incidents.Incidents[0].Containers = []api.Involved{{Container: chat, Role: role}}
	return &s.incidents.Incidents[0]
}

func (s *scene) restartedAt(at time.Time) {
	s.run().RestartCount, s.run().State.Running.StartedAt = 1, metav1.NewTime(at)
	s.run().LastTerminationState.Terminated = &corev1.ContainerStateTerminated{FinishedAt: metav1.NewTime(at)}
}

func (s *scene) hasProblem(code, kind, id string) {
	s.gpus.Problems = append(s.gpus.Problems, api.Problem{Code: code, Subject: api.Subject{Kind: kind, ID: id}, State: "healthy", Message: "Here is the cure."})
}

func (s *scene) start(t *testing.T) *fakecluster.Cluster {
	t.Helper()
	objects := append([]runtime.Object{s.node, s.namespace, s.pod}, s.others...)
	if s.agent != nil {
		objects = append(objects, s.agent)
	}
	c := fakecluster.Start(t, objects...)
	routes := http.NewServeMux()
	routes.Handle("/gpus", answering(s.gpus))
	routes.Handle("/incidents", answering(s.incidents))
	c.Agents["agent-a"] = routes
	return c
}

// auditOf leaves out the checks of the pool, which a scene does not pass.
func auditOf(t *testing.T, c *fakecluster.Cluster, flags ...string) (report audit.Report, checks string) {
	t.Helper()
	var output bytes.Buffer
	args := []string{"audit", "-o", "json", "--skip", "untainted-gpu-node,no-memory-request,bare-pod"}
	execute(t.Context(), slices.Concat(args, flags, c.Flags()), &output, &output)
	if err := json.Unmarshal(output.Bytes(), &report); err != nil {
		t.Fatalf("%v in %s", err, &output)
	}
	for _, finding := range report.Findings {
		checks += " " + finding.Check
	}
	return report, strings.TrimSpace(checks)
}

func TestStatusAndAuditTellTheTruthAboutAPod(t *testing.T) {
	protected, exempt, unprotected := protection.Counts{Protected: 1}, protection.Counts{Exempt: 1}, protection.Counts{Unprotected: 1}
	const hit, ready = "hit-still-running", "ready-on-failed-gpu"
	unlabel := func(s *scene) { s.namespace.Labels = nil }
	for _, c := range []struct {
		name                 string
		change               func(*scene)
		counts               protection.Counts
		causes, checks, says string
	}{
		{"the label", func(*scene) {}, protected, "", "", "No problems seen"},
		{"nothing", unlabel, unprotected, "", "no-probe", "Pods 0 protected, 1 not"},
		{"the annotation", func(s *scene) { unlabel(s); s.pod.Annotations[api.KeyOnFault] = "Restart" }, protected, "", "", ""},
		{"the agent's flag", func(s *scene) { unlabel(s); s.agentHas("agent", "--standby", "--on-fault", "restart") }, protected, "", "", ""},
		{"the agent's variable", func(s *scene) {
			unlabel(s)
			s.agent.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "GPUWITNESS_ON_FAULT", Value: "restart"}, {Name: "GPUWITNESS_REMEDY_DRY_RUN", Value: "true"}}
			s.agentHas("--remedy-dry-run=false")
		}, protected, "", "", ""},
		{"an exempt pod", func(s *scene) { s.pod.Annotations[api.KeyOnFault] = "ignore" }, exempt, "", "", "1 exempt"},
		{"an exempt namespace", func(s *scene) { s.namespace.Labels[api.KeyOnFault] = "none" }, exempt, "", "", ""},
		{"fail-on none", func(s *scene) { s.namespace.Labels[api.KeyFailOn] = "none" }, exempt, "", "", ""},
		{"a dry run", func(s *scene) { s.agentHas("--remedy-dry-run") }, unprotected, "", "protection-idle", "remedy.dryRun=false"},
		{"a probe in a dry run", func(s *scene) { s.agentHas("--remedy-dry-run"); s.hasProbe() }, protected, "", "", ""},
		{"a typo", func(s *scene) { s.namespace.Labels[api.KeyOnFault] = "restrat" }, unprotected, "setting-invalid", "setting-invalid", `"restrat" is not one of restart`},
		{"a typo in fail-on", func(s *scene) { s.hasProbe(); s.pod.Annotations[api.KeyFailOn] = "hw" }, unprotected, "setting-invalid", "setting-invalid", ""},
		{"a typo beside a probe", func(s *scene) { s.hasProbe(); s.pod.Annotations[api.KeyOnFault] = "yes" }, protected, "setting-invalid", "setting-invalid", ""},
		{"evict with no remedy", func(s *scene) { s.pod.Annotations[api.KeyOnFault] = "evict" }, unprotected, "setting-invalid", "setting-invalid", "remedy.evict"},
		{"evict", func(s *scene) { s.pod.Annotations[api.KeyOnFault] = "evict"; s.agentHas("--remedy=taint,evict") }, protected, "", "", ""},
		{"no agent", func(s *scene) { s.agent = nil }, unprotected, "agent-missing", "no-agent", ""},
		{"no socket", func(s *scene) { s.agentHas("--cri-socket=off") }, unprotected, "runtime-unreachable", "runtime-unreachable", "cri.enabled"},
		{"no runtime", func(s *scene) { s.hasProblem("runtime-unreachable", "node", "a") }, unprotected, "runtime-unreachable", "runtime-unreachable", "Here is the cure."},
		{"a stuck container", func(s *scene) { s.hasProblem("restart-stuck", "pod", chat.UID) }, protected, "restart-stuck", "restart-stuck", "ml/chat: Here is the cure."},
		{"the limit", func(s *scene) { s.hasProblem("restart-limited", "pod", chat.UID) }, protected, "restart-limited", "restart-limited", "Here is the cure."},

		{"a culprit", func(s *scene) { s.wasHit("culprit") }, protected, hit, hit, "ml/chat: container main was hit by Xid 31"},
		{"a bystander", func(s *scene) { s.wasHit("bystander") }, protected, "", "", ""},
		{"a drill", func(s *scene) { s.wasHit("victim").Drill = true }, protected, "", "", ""},
		{"a namesake", func(s *scene) { s.wasHit("victim").Containers[0].UID = "another" }, protected, "", "", ""},
		{"a sibling", func(s *scene) { s.wasHit("victim").Containers[0].Container.Container = "another" }, protected, "", "", ""},
		{"a notebook's own bug", func(s *scene) { s.wasHit("culprit"); s.namespace.Labels[api.KeyFailOn] = "hardware" }, protected, "", "", ""},
		{"a notebook that is a victim", func(s *scene) { s.wasHit("victim"); s.hasProbe("--fail-on=hardware") }, protected, hit, hit, ""},
		{"a successor", func(s *scene) { s.restartedAt(s.wasHit("culprit").FirstSeen) }, protected, "", "", ""},
		{"a successor within the incident", func(s *scene) {
			incident := s.wasHit("culprit")
			incident.LastSeen = incident.FirstSeen.Add(time.Minute)
			s.restartedAt(incident.FirstSeen.Add(5 * time.Second))
		}, protected, "", "", ""},
		{"a second run that was hit", func(s *scene) { s.restartedAt(s.wasHit("culprit").FirstSeen.Add(-time.Hour)) }, protected, hit, hit, ""},

		{"a failed GPU", func(s *scene) { s.gpus.GPUs[0].State = "failed" }, protected, "gpu-failed " + ready, ready, "ml/chat: it is Ready, though its GPU 0 has failed"},
		{"unready on a failed GPU", func(s *scene) { s.gpus.GPUs[0].State, s.pod.Status.Conditions = "failed", nil }, protected, "gpu-failed", "", ""},
		{"beside a failed GPU", func(s *scene) { s.gpus.GPUs[1].State = "failed" }, protected, "gpu-failed", "", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newScene()
			c.change(s)
			cluster := s.start(t)
			status := answerOf[fleet.Status](t, cluster, "status")
			if causes := strings.Join(status.Nodes[0].Problems, " "); causes != c.causes || *status.Pods != c.counts {
				t.Errorf("status has %q and %v, want %q and %v", causes, status.Pods, c.causes, c.counts)
			}
			wantInOrder(t, outputOf(t, cluster, "status"), c.says)
			if report, checks := auditOf(t, cluster); checks != c.checks || report.Pods != c.counts {
				t.Errorf("audit has %q and %v, want %q and %v", checks, report.Pods, c.checks, c.counts)
			}
			want := strings.Replace(c.checks, "no-agent", "protection-idle", 1)
			if report, checks := auditOf(t, cluster, "-n", "ml"); checks != want || report.Pods != c.counts {
				t.Errorf("audit -n has %q and %v, want %q and %v", checks, report.Pods, want, c.counts)
			}
		})
	}
}

func TestATenantsAuditGoesByEventsAndSaysSo(t *testing.T) {
	s := newScene()
	s.others = append(s.others, podEventOf(t, "a", *s.wasHit("culprit")))
	c := s.start(t)
	c.Forbids = func(r fakecluster.Request) bool { return r.Namespace != "ml" && r.Name != "ml" }
	report, checks := auditOf(t, c, "-n", "ml")
	if assumed := fmt.Sprint(report.Assumed); checks != "hit-still-running" || report.Pods.Protected != 1 || !strings.Contains(assumed, "the agents cannot be seen") {
		t.Errorf("got %q, %v and %s", checks, report.Pods, assumed)
	}
}

func TestAuditSeesTheVolumesOfAPodWhoseProbeItCannotSee(t *testing.T) {
	s := newScene()
	s.node.Labels["nvidia.com/gpu-driver-upgrade-state"] = "upgrade-done"
	s.pod.Spec.Volumes = []corev1.Volume{{Name: "gpuwitness", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
	if _, checks := auditOf(t, s.start(t)); checks != "probe-blocks-driver-upgrade" {
		t.Errorf("got %q", checks)
	}
}

func TestAuditFindsAManagedAutoscalerByItsConfigMap(t *testing.T) {
	s := newScene()
	s.agentHas("--remedy=taint")
	if _, checks := auditOf(t, s.start(t)); checks != "" {
		t.Errorf("with no autoscaler: %s", checks)
	}
	s.others = append(s.others, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "cluster-autoscaler-status"}})
	if _, checks := auditOf(t, s.start(t)); checks != "taint-stops-autoscaler" {
		t.Errorf("with one: %q", checks)
	}
}

func TestStatusShowsAProblemThatHasOutlastedItsEvent(t *testing.T) {
	condition := func(kind corev1.NodeConditionType) func(*scene) {
		return func(s *scene) {
			s.node = fleetNode("a", 8, corev1.NodeCondition{Type: kind, Message: "So says the condition."})
		}
	}
	nic := func(code, id, state string) api.Problem {
		return api.Problem{Code: code, Layer: "network", Subject: api.Subject{Kind: "nic", ID: id}, State: state, Message: id + " is " + state + "."}
	}
	for says, change := range map[string]func(*scene){
		"GPU degraded: 1 node a: So says the condition.":    condition(api.NodeGPUDegraded),
		"Network problem: 1 node a: So says the condition.": condition(api.NodeNetworkProblem),
		"GPU degraded: 1 node a: GPU 1 is degraded.":        func(s *scene) { s.gpus.GPUs[1].State = "degraded" },
		"Network problem: 1 node a: mlx5_1 is failed. Also nic-retries on mlx5_0. Used by ml/chat.": func(s *scene) {
			s.gpus.Problems = []api.Problem{nic("nic-retries", "mlx5_0", "degraded"), nic("nic-port-down", "mlx5_1", "failed")}
			s.gpus.NICs = []api.NIC{{Name: "mlx5_1", Holders: []api.Container{chat}}}
		},
		"pcie-device-gone: 1 node a: It is gone.": func(s *scene) {
			s.gpus.Problems = []api.Problem{{Code: "pcie-device-gone", Subject: api.Subject{Kind: "gpu"}, State: "degraded", Message: "It is gone."}}
		},
	} {
		s := newScene()
		change(s)
		wantInOrder(t, outputOf(t, s.start(t), "status"), "Problems on 1 of 1", says)
	}
}

func TestStatusGivesNoAllClearForAgentsThatItDidNotAsk(t *testing.T) {
	var objects []runtime.Object
	for i := range protection.MostAsked + 1 {
		objects = append(objects, fleetNode(fmt.Sprint("n", i), 8), fakecluster.AgentPod(fmt.Sprint("n", i)))
	}
	c := fakecluster.Start(t, objects...)
	for i := range protection.MostAsked + 1 {
		c.Agents[fmt.Sprint("agent-n", i)] = answering(api.GPUs{})
	}
	wantInOrder(t, outputOf(t, c, "status"), "Not everything could be read", "Only the agents of the 256 worst nodes")
}

func TestStatusKnowsEachTaint(t *testing.T) {
	for _, key := range api.Taints {
		s := newScene()
		s.node.Spec.Taints = []corev1.Taint{{Key: key, Effect: corev1.TaintEffectNoSchedule}}
		if free := *answerOf[fleet.Status](t, s.start(t), "status").GPUs.Free; free != 0 {
			t.Errorf("%d GPUs are free behind %s", free, key)
		}
	}
}

func TestHistoryHasTheProblemsOfGPUsAndNICs(t *testing.T) {
	ago := func(hours int) time.Time { return hoursBack(hours).Time }
	hot := api.Episode{GPUIndex: new(6), Problem: api.Problem{
		Code: "too-hot", Layer: "hardware", Subject: api.Subject{Kind: "gpu", ID: historyUUID(6)}, Message: "It is hot.", Since: ago(24 * 20),
	}}
	down := api.Episode{Until: ago(26), Containers: []api.Container{chat}, Problem: api.Problem{
		Code: "nic-port-down", Layer: "network", Subject: api.Subject{Kind: "nic", ID: "mlx5_0"}, Message: "A port is down.", Since: ago(30),
	}}
	event := func(node, reason string, hours int, key string, annotation json.RawMessage) runtime.Object {
		event := fleetNodeEvent(node, reason, "", time.Since(ago(hours)))
		event.FirstTimestamp = *hoursBack(hours)
		event.LastTimestamp, event.Annotations = event.FirstTimestamp, map[string]string{key: string(annotation)}
		return event
	}
	downText, _ := json.Marshal(down)
	const slow = `{"gpu": "0000:3b:00", "gpuIndex": 2, "state": "degraded", "problems": ["pcie-narrow"], "reasons": ["It is slow."]}`
	s := newScene()
	s.incidents.Problems = []api.Episode{down, hot}
	s.others = []runtime.Object{
		event("a", api.ReasonNetworkRecovered, 26, api.AnnotationProblem, downText), event("a", api.ReasonDegraded, 9, api.AnnotationGPU, []byte(slow)),
		event("gone", api.ReasonDegraded, 9, api.AnnotationGPU, []byte(slow)),
		event("gone", api.ReasonRecovered, 4, api.AnnotationGPU, []byte(`{"gpu": "0000:3b:00", "state": "healthy"}`)),
	}
	c := s.start(t)
	wantInOrder(t, outputOf(t, c, "history"), "3 lasting problems in the last 7d, and no incident.",
		"20d ongoing a GPU 6 hardware too-hot It is hot.", "9h 5h gone GPU 2 hardware pcie-narrow It is slow.", "30h 4h a mlx5_0 network nic-port-down")
	for flags, want := range map[string]string{
		"a --gpu 6": "too-hot", "--since 5h": "pcie-narrow too-hot", "--since 1h": "too-hot", "-n ml pod/chat": "nic-port-down", "-n web": "",
	} {
		var codes []string
		for _, episode := range answerOf[fleet.History](t, c, append([]string{"history"}, strings.Fields(flags)...)...).Problems {
			codes = append(codes, episode.Code)
		}
		if got := strings.Join(codes, " "); got != want {
			t.Errorf("%s: got %q, want %q", flags, got, want)
		}
	}
}
