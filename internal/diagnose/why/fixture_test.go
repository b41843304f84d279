package why

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// at returns a time in a fixture, in minutes from the creation of its pods.
func at(minutes float64) metav1.Time {
	return metav1.NewTime(time.Date(2024, 3, 1, 8, 0, 0, 0, time.UTC).Add(time.Duration(minutes * float64(time.Minute))))
}

func uuid(gpu int) string { return fmt.Sprintf("GPU-%08x-0000-4000-8000-000000000000", gpu) }

// A fixture is saved objects. It starts with the node n1, and on it the healthy GPU
// pod ml/chat, which is also the fixture's own testPod.
type fixture struct {
	*testPod
	t     *testing.T
	facts Facts
	node  *corev1.Node
	pods  []*testPod
}

type testPod struct {
	*corev1.Pod
	fixture *fixture
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	s := &fixture{t: t, facts: Facts{Logs: map[Log]string{}, Agents: map[string][]api.GPU{}}}
	s.node = &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n1", Labels: map[string]string{}}, Status: corev1.NodeStatus{
		Capacity:   corev1.ResourceList{"nvidia.com/gpu": resource.MustParse("8")},
		Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
	}}
	s.testPod = s.addPod("chat")
	return s
}

func (s *fixture) addPod(name string) *testPod {
	p := &testPod{fixture: s, Pod: &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: name, UID: types.UID(name + "-uid"), CreationTimestamp: at(0)},
		Spec: corev1.PodSpec{NodeName: "n1", Containers: []corev1.Container{{
			Name: "main", Image: "example.com/chat:1",
			Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{"nvidia.com/gpu": resource.MustParse("1")}},
			Env:       []corev1.EnvVar{{Name: "GPUWITNESS_HOST", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "status.hostIP"}}}},
			LivenessProbe: &corev1.Probe{TimeoutSeconds: 5, ProbeHandler: corev1.ProbeHandler{
				Exec: &corev1.ExecAction{Command: []string{"/usr/local/bin/gpuwitness-probe", "live"}},
			}},
		}}},
		Status: corev1.PodStatus{Phase: corev1.PodRunning, ContainerStatuses: []corev1.ContainerStatus{{Name: "main"}}},
	}}
	s.pods = append(s.pods, p)
	return p.runsSince(1)
}

func (p *testPod) spec() *corev1.Container         { return &p.Spec.Containers[0] }
func (p *testPod) status() *corev1.ContainerStatus { return &p.Status.ContainerStatuses[0] }

func (p *testPod) runsSince(start float64) *testPod {
	p.status().State, p.status().Ready = corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: at(start)}}, true
	return p
}

func (p *testPod) waits(reason, message string) *testPod {
	p.status().State, p.status().Ready = corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason, Message: message}}, false
	if p.status().RestartCount == 0 {
		p.Status.Phase = corev1.PodPending
	}
	return p
}

// crashed leaves the container in back-off, and returns the end of its run.
func (p *testPod) crashed(code int32, start, end float64) *corev1.ContainerStateTerminated {
	ended := &corev1.ContainerStateTerminated{ExitCode: code, Reason: "Error", StartedAt: at(start), FinishedAt: at(end)}
	p.status().LastTerminationState.Terminated, p.status().RestartCount = ended, 1
	p.waits("CrashLoopBackOff", "")
	return ended
}

func (p *testPod) finished(code int32, end float64) *testPod {
	p.Spec.RestartPolicy, p.Status.Phase, p.status().Ready = corev1.RestartPolicyNever, corev1.PodFailed, false
	p.status().State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: code, StartedAt: at(1), FinishedAt: at(end)}}
	if code == 0 {
		p.Status.Phase = corev1.PodSucceeded
	}
	return p
}

func (p *testPod) refused(reason, message string) {
	p.Status = corev1.PodStatus{Phase: corev1.PodFailed, Reason: reason, Message: message}
}

func (p *testPod) logged(text string) {
	p.fixture.facts.Logs[Log{"ml", p.Name, "main", p.status().State.Waiting != nil}] = text
}

// deleted gives the pod until minute 10 to stop.
func (p *testPod) deleted() {
	p.DeletionTimestamp, p.DeletionGracePeriodSeconds = new(at(10)), new(int64(30))
}

func (p *testPod) ownedBy(kind, name string) *testPod {
	p.OwnerReferences = []metav1.OwnerReference{{Kind: kind, Name: name, Controller: new(true)}}
	return p
}

func (p *testPod) event(minute float64, reason, message string) *corev1.Event {
	return p.fixture.eventOn(corev1.ObjectReference{Kind: "Pod", Namespace: "ml", Name: p.Name, UID: p.UID}, minute, reason, message)
}

func (s *fixture) nodeEvent(minute float64, reason, message string) {
	s.eventOn(corev1.ObjectReference{Kind: "Node", Name: "n1"}, minute, reason, message)
}

// eventOn returns an Event that may be changed until the next is added.
func (s *fixture) eventOn(object corev1.ObjectReference, minute float64, reason, message string) *corev1.Event {
	s.facts.Events = append(s.facts.Events, corev1.Event{InvolvedObject: object, Reason: reason, Message: message, FirstTimestamp: at(minute), LastTimestamp: at(minute)})
	return &s.facts.Events[len(s.facts.Events)-1]
}

func (s *fixture) savedAt(minute float64) { s.node.Status.Conditions[0].LastHeartbeatTime = at(minute) }

func (s *fixture) nodeHas(condition corev1.NodeConditionType, message string) {
	s.node.Status.Conditions = append(s.node.Status.Conditions, corev1.NodeCondition{Type: condition, Status: corev1.ConditionTrue, Message: message, LastTransitionTime: at(2)})
}

// A testFault is an Xid's effect on one pod. Its methods report it through each source.
type testFault struct {
	pod    *testPod
	minute float64
	gpu    int
	cause  model.Diagnosis
	role   model.Role
}

func (p *testPod) hit(minute float64, code, gpu int, role model.Role) testFault {
	return testFault{p, minute, gpu, xid.Policy{}.Diagnose(model.Fault{Signal: model.Signal{Kind: model.Xid, Code: code}}, ""), role}
}

func (b testFault) incident() api.Incident {
	who := api.Container{Namespace: "ml", Pod: b.pod.Name, UID: string(b.pod.UID), Container: "main"}
	for _, owner := range b.pod.OwnerReferences {
		who.Owner = owner.Kind + "/" + owner.Name
	}
	return api.Incident{
		ID: fmt.Sprint(b.gpu, b.minute), FirstSeen: at(b.minute).Time, LastSeen: at(b.minute).Time, GPU: uuid(b.gpu), GPUIndex: &b.gpu,
		Codes: []int{b.cause.Code}, Cause: b.cause.Title(), Reach: b.cause.Reach.String(), State: b.cause.State.String(), Action: b.cause.Action.String(),
		Containers: []api.Involved{{Container: who, Role: b.role.String()}},
	}
}

// message is in Flyte's grammar, as another program writes it.
func (b testFault) message() string {
	severity := map[model.Role]string{model.Culprit: "user", model.Victim: "critical"}[b.role]
	return fmt.Sprintf("[gpu-health] [%s] %s on GPU %d %s. xid=%d severity=%s gpu_uuid=%[4]s gpu_index=%[3]d node=n1",
		strings.ToUpper(severity), b.cause.Title(), b.gpu, uuid(b.gpu), b.cause.Code, severity)
}

// probeReason has none of the agent's sentences, since only its fields may be read.
func (b testFault) probeReason() string {
	fields := model.HitFields{Signal: b.cause.Signal, Role: b.role, Action: b.cause.Action, GPUUUID: uuid(b.gpu)}
	return fmt.Sprintf("Reworded, about GPU %d. %s", b.gpu, fields)
}

// reasonWithoutFields is a probe's message from the first release.
func (b testFault) reasonWithoutFields() string {
	return fmt.Sprintf("%s on GPU %d: %s. %s GPU %[2]d is %[5]s.", b.cause.Signal, b.gpu, b.cause.Name, b.cause.Meaning, uuid(b.gpu))
}

func (b testFault) toAgent() {
	b.pod.fixture.facts.Incidents = append(b.pod.fixture.facts.Incidents, cluster.Incident{Node: "n1", Incident: b.incident()})
}

func (b testFault) onPod() *corev1.Event { return b.pod.event(b.minute, api.ReasonXid, b.message()) }

func (b testFault) onNode() { b.annotatedOn(corev1.ObjectReference{Kind: "Node", Name: "n1"}) }

func (b testFault) annotated() {
	b.annotatedOn(corev1.ObjectReference{Kind: "Pod", Namespace: "ml", Name: b.pod.Name, UID: b.pod.UID})
}

func (b testFault) annotatedOn(object corev1.ObjectReference) {
	text, _ := json.Marshal(b.incident())
	event := b.pod.fixture.eventOn(object, b.minute, api.ReasonXid, "Reworded.")
	event.Annotations, event.Source.Host = map[string]string{api.AnnotationIncident: string(text)}, "n1"
}

// holds makes the agent say that the pod holds a GPU in some state.
func (p *testPod) holds(gpu int, state model.State, reason string) {
	agents := p.fixture.facts.Agents
	agents["n1"] = append(agents["n1"], api.GPU{
		Index: &gpu, UUID: uuid(gpu), State: state.String(), Action: model.Inspect.String(), Reasons: []string{reason},
		Holders: []api.Holder{{Container: api.Container{Namespace: "ml", Pod: p.Name}}},
	})
}

func (s *fixture) remove(pods ...*testPod) {
	s.pods = slices.DeleteFunc(s.pods, func(p *testPod) bool { return slices.Contains(pods, p) })
}

func (s *fixture) gather() *Facts {
	facts := s.facts
	for _, p := range s.pods {
		facts.Pods = append(facts.Pods, *p.Pod)
	}
	if s.node != nil {
		facts.Nodes = []corev1.Node{*s.node}
	}
	return &facts
}

// want checks the first finding, as "LAYER CAUSE", or else the verdict; and that
// the answer has all the words somewhere.
func (s *fixture) want(target Target, first string, words ...string) {
	s.t.Helper()
	answer, err := Explain(target, s.gather())
	if err != nil {
		s.t.Fatal(err)
	}
	text, _ := json.MarshalIndent(answer, "", " ")
	got := string(answer.Verdict)
	if answer.Verdict == Explained {
		got = string(answer.Findings[0].Layer) + " " + answer.Findings[0].Cause
	}
	if got != first {
		s.t.Errorf("got %s, want %s:\n%s", got, first, text)
	}
	for _, word := range words {
		if unwanted, ok := strings.CutPrefix(word, "!"); ok == strings.Contains(string(text), unwanted) {
			s.t.Errorf("want %q:\n%s", word, text)
		}
	}
	s.checkPromises()
	isBare := func(f finding.Finding) bool { return len(f.Evidence) == 0 || len(f.Fix) == 0 }
	if strings.Contains(string(text), ": null") || unfilled.isIn(string(text)) || slices.ContainsFunc(answer.Findings, isBare) {
		s.t.Errorf("the answer has a null, a blank, or a finding with no evidence or fix:\n%s", text)
	}
}

var (
	chat     = Target{kindPod, "ml", "chat"}
	unfilled = anyOf(`\{[a-z]+\}`, `%!`)
)

// A story is a change to a new fixture, and the answer about chat that follows. A
// word after "!" must not be in it.
type testCase struct {
	name  string
	act   func(*fixture)
	first string
	words []string
}

func runCases(t *testing.T, target Target, cases []testCase) {
	t.Helper()
	for _, testCase := range cases {
		t.Run(testCase.name, func(t *testing.T) {
			s := newFixture(t)
			testCase.act(s)
			s.want(target, testCase.first, testCase.words...)
		})
	}
}
