package blackbox

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	onFault = "gpuwitness.io/on-fault"
	failOn  = "gpuwitness.io/fail-on"
)

var asksForRestart = map[string]string{onFault: "restart"}

// A labelled is a node with an API server and a runtime. Pod i has GPU i to itself.
type labelled struct {
	*node
	cluster *apiServer
	runtime *containerRuntime
	pids    map[string]int
	gpuOf   map[string]int
}

// The last pod is "marker". Once a later fault has had it stopped, the agent has been through all earlier ones.
func newLabelled(t *testing.T, labels map[string]string, pods ...corev1.Pod) *labelled {
	t.Helper()
	l := &labelled{node: newNode(t, simnode.Options{LogFile: true}), pids: map[string]int{}, gpuOf: map[string]int{}}
	pods = append(pods, runningPod("marker", map[string]string{onFault: "restart", failOn: "fatal"}))
	for i, pod := range pods {
		l.pids[pod.Name], l.gpuOf[pod.Name] = l.addPod(pod.Name, l.GPUs[i].UUID), i
	}
	l.cluster = l.startAPIServer(nil, pods...)
	l.cluster.labelNamespace(labels)
	l.runtime = l.newRuntime(l.cluster, pods...)
	return l
}

func (l *labelled) run(flags ...string) {
	l.t.Helper()
	l.startReady(allSources, slices.Concat(l.cluster.flags, []string{"--cri-socket=unix://" + l.runtime.socket}, flags)...)
}

func (l *labelled) raise(code int, pods ...string) {
	l.t.Helper()
	for _, pod := range pods {
		l.must(l.Raise(simnode.Xid{GPU: l.gpuOf[pod], Code: code, PID: l.pids[pod], Via: simnode.ViaLog}))
	}
}

func (l *labelled) awaitStop(pod string) {
	l.t.Helper()
	l.await(pod+" to be stopped", func() bool { return slices.Contains(l.runtime.called(), "stop "+pod+"/main") })
}

// wantCalls uses up the marker, and checks all else that the runtime was told.
func (l *labelled) wantCalls(want ...string) {
	l.t.Helper()
	const last = "stop marker/main"
	l.raise(31, "marker")
	l.awaitStop("marker")
	l.awaitEvent("marker", "GPUContainerRestarted")
	if got := slices.DeleteFunc(l.runtime.called(), func(call string) bool { return call == last }); !slices.Equal(got, want) {
		l.t.Errorf("the runtime was told %q, want %q", got, want)
	}
}

func (l *labelled) awaitEvent(name, reason string, words ...string) {
	l.t.Helper()
	l.await(reason+" on "+name, func() bool { return len(l.cluster.eventsOn(name, reason)) > 0 })
	events := l.cluster.eventsOn(name, reason)
	if wantContains(l.t, events[0].Message, words...); len(events) != 1 {
		l.t.Errorf("%s has %+v", name, events)
	}
}

func (l *labelled) awaitProblem(code string, isWanted bool) {
	l.t.Helper()
	l.await(fmt.Sprint(code, " to be ", isWanted), func() bool {
		return isWanted == slices.ContainsFunc(l.gpus().Problems, func(problem api.Problem) bool { return problem.Code == code })
	})
}

func firstRunOf(pod string) string { return simnode.ContainerID(simnode.PodUID(namespace, pod)) }

func TestALabelRestartsOnlyTheContainerThatWasHitWithItsHookAndGrace(t *testing.T) {
	chat := runningPod("chat", nil)
	chat.Spec.TerminationGracePeriodSeconds = new(int64(45))
	chat.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{"drain"}}}}
	sidecar := chat.Status.ContainerStatuses[0]
	sidecar.Name, sidecar.ContainerID = "proxy", "containerd://"+simnode.ContainerID("proxy")
	chat.Spec.Containers = append(chat.Spec.Containers, corev1.Container{Name: "proxy"})
	chat.Status.ContainerStatuses = append(chat.Status.ContainerStatuses, sidecar)
	l := newLabelled(t, nil, chat, runningPod("idle", nil),
		runningPod("exempt", map[string]string{onFault: "none"}), runningPod("typo", map[string]string{onFault: "ignroe"}))
	l.runtime.listen()
	l.run()

	l.raise(31, "chat", "exempt", "typo")
	l.awaitFailure("typo")
	if calls := l.runtime.called(); len(calls) > 0 {
		t.Fatalf("with no label, the runtime was told %q", calls)
	}
	l.cluster.labelNamespace(asksForRestart)
	l.awaitEvent("chat", "GPUContainerRestarted", "Restarting container ml/chat/main", "Xid 31", "own code. xid=31 role=culprit")
	l.await("the hook and the stop", func() bool { return len(l.runtime.called()) == 2 })
	message, err := os.ReadFile(l.runtime.messageFile(firstRunOf("chat")))
	l.must(err)
	wantContains(t, string(message), "gpuwitness: Xid 31 on GPU 0", "own code. xid=31") // with no advice to restart it

	l.runtime.startAgain("chat")
	l.awaitEvent("typo", "GPUSettingInvalid", `"ignroe" is not one of`)
	l.wantCalls("exec chat/main drain", "stop chat/main")
	if grace := l.runtime.graceOf(0); grace <= 30 || grace > 45 { // less the hook's time
		t.Errorf("it was given %d s", grace)
	}
}

func TestASleepHookComesBeforeTheSignalAndOutOfTheGracePeriod(t *testing.T) {
	sleeper := func(name string, grace int64) corev1.Pod {
		pod := runningPod(name, nil)
		pod.Spec.TerminationGracePeriodSeconds = &grace
		pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 2}}}
		return pod
	}
	l := newLabelled(t, asksForRestart, sleeper("patient", 3600), sleeper("hasty", 2))
	l.runtime.listen()
	l.run()
	for _, pod := range []string{"patient", "hasty"} {
		l.raise(31, pod)
		l.awaitStop(pod)
	}
	l.wantCalls("stop patient/main", "stop hasty/main")
	// As with the kubelet, a process gets two seconds even if its hook has left none.
	if patient, hasty := l.runtime.graceOf(0), l.runtime.graceOf(1); patient > 3598 || patient < 3000 || hasty != 2 {
		t.Errorf("they were given %d s and %d s", patient, hasty)
	}
}

func TestAProbeIsHeldBackOnceTheAgentHasSaidThatItWillStopTheRun(t *testing.T) {
	l := newLabelled(t, asksForRestart, probed(runningPod("chat", nil)))
	l.runtime.isSlow = func(id string) bool {
		reason, _ := os.ReadFile(l.runtime.messageFile(id))
		return len(reason) > 0
	}
	l.runtime.listen()
	l.run()
	l.raise(31, "chat")
	l.awaitEvent("chat", "GPUContainerRestarted")
	l.want("unknown", "live", "chat", oldRun) // or both the kubelet and the agent would run its hook
}

func TestANotebookSurvivesItsOwnBugEvenWhileTheAPIServerIsAway(t *testing.T) {
	l := newLabelled(t, map[string]string{onFault: "restart", failOn: "hardware"}, runningPod("notebook", nil), runningPod("other", nil))
	l.runtime.listen()
	l.run()
	l.raise(31, "notebook")
	l.raise(95, "other")
	l.awaitStop("other")
	l.wantCalls("stop other/main")
	l.want("ok", "live", "notebook", oldRun)

	l.stop()
	l.cluster.pods.refuse(http.StatusServiceUnavailable)
	l.startReady(bothSources, l.cluster.flags...)
	l.want("fail", "live", "notebook", oldRun, "fail-on=fatal")
	l.want("ok", "live", "notebook", oldRun)
}

func TestWhatAPodAskedToBeSparedOutlastsTheRightToReadIt(t *testing.T) {
	scripted := probed(runningPod("scripted", map[string]string{onFault: "restart", failOn: "fatal"}))
	scripted.Spec.Containers[0].LivenessProbe.Exec.Command = []string{"sh", "-c", "set -e; gpuwitness-probe live --fail-on=hardware"}
	l := newLabelled(t, map[string]string{failOn: "hardware"},
		runningPod("notebook", asksForRestart), inJob(probed(runningPod("job", nil))), scripted, runningPod("other", asksForRestart))
	l.runtime.listen()
	l.run()
	l.raise(31, "notebook", "job", "scripted")
	l.raise(95, "other")
	l.awaitStop("other")
	l.stop()

	l.cluster.namespaces.refuse(http.StatusForbidden)
	l.run()
	if l.wantCalls("stop other/main"); l.isExpired("job") {
		t.Error("the Job's pod has expired")
	}
}

func TestTheDefaultStopsNothingWhileTheLabelsThatCouldExemptAPodCannotBeRead(t *testing.T) {
	l := newLabelled(t, map[string]string{onFault: "none"}, runningPod("chat", nil))
	l.cluster.namespaces.refuse(http.StatusForbidden)
	l.runtime.listen()
	l.run("--on-fault=restart")
	wantContains(t, l.awaitSource("kubernetes", "ok").Detail, "may not list and watch namespaces")
	l.raise(31, "chat")
	l.wantCalls()

	l.cluster.labelNamespace(nil)
	l.cluster.namespaces.refuse(0)
	l.awaitStop("chat")
}

func TestLateNewsStopsTheRunThatWasHitAndNeverItsSuccessor(t *testing.T) {
	l := newLabelled(t, asksForRestart, runningPod("replaced", nil), runningPod("lagging", nil), runningPod("stuck", nil))
	l.runtime.listen()
	l.run()
	l.stop()

	l.raise(79, "replaced", "lagging", "stuck")
	for _, pod := range []string{"replaced", "lagging"} {
		l.runtime.exit(firstRunOf(pod))
		l.must(l.EndProcess(l.pids[pod]))
	}
	l.runtime.startAgain("replaced")
	l.runtime.add("lagging", container, simnode.ContainerID("not in its status yet"))
	l.run()
	l.awaitStop("stuck")
	l.wantCalls("stop stuck/main")
}

// Until the API server shows a pod, the agent cannot know that it has not been exempted.
func TestAPodThatWasHitBeforeTheAgentHeardOfItIsJudgedOnceItDoes(t *testing.T) {
	l := newLabelled(t, asksForRestart)
	l.runtime.listen()
	l.run()
	unheard := []corev1.Pod{runningPod("exempt", map[string]string{onFault: "none"}), runningPod("chat", nil)}
	for i, pod := range unheard {
		l.pids[pod.Name], l.gpuOf[pod.Name] = l.addPod(pod.Name, l.GPUs[1+i].UUID), 1+i
		l.runtime.add(pod.Name, container, firstRunOf(pod.Name))
		l.await(pod.Name+" to hold its GPU", func() bool { return len(l.gpus().GPUs[1+i].Holders) > 0 })
		l.raise(31, pod.Name)
	}
	l.wantCalls()

	for _, pod := range unheard {
		l.cluster.pods.put(&pod)
	}
	l.awaitStop("chat")
	if calls := l.runtime.called(); len(calls) != 2 {
		t.Errorf("the runtime was told %q", calls)
	}
}

func TestAStopIsSeenThroughAfterACrashWithWhatIsLeftOfItsGraceAndLosesNoEvent(t *testing.T) {
	pod := probed(runningPod("chat", nil))
	pod.Spec.TerminationGracePeriodSeconds = new(int64(3600))
	l := newLabelled(t, asksForRestart, pod)
	l.runtime.whileStopping(func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() })
	l.runtime.listen()
	l.cluster.setAway(true)
	l.run()
	l.raise(31, "chat")
	l.awaitStop("chat")
	l.want("unknown", "live", "chat", oldRun) // or the kubelet would signal it too
	l.kill()

	l.runtime.whileStopping(nil)
	l.cluster.setAway(false)
	l.run()
	l.awaitEvent("chat", "GPUContainerRestarted", "Xid 31")
	l.wantCalls("stop chat/main", "stop chat/main")
	if first, second := l.runtime.graceOf(0), l.runtime.graceOf(1); first > 3600 || second > first || second < 3000 {
		t.Errorf("it was given %d s, and then %d s", first, second)
	}
}

func TestTheLimitHoldsAcrossRestartsOfTheAgent(t *testing.T) {
	l := newLabelled(t, map[string]string{onFault: "restart", failOn: "any"}, runningPod("chat", nil))
	l.runtime.listen()
	l.run()
	// A fault counts against a run only once the agent is sure of their order.
	raiseUntil := func(what string, holds func() bool) {
		l.await(what, func() bool {
			l.raise(13, "chat")
			return holds()
		})
	}
	for stops := 1; stops <= 5; stops++ {
		raiseUntil(fmt.Sprint("stop ", stops), func() bool { return len(l.runtime.called()) == stops })
		l.must(l.EndProcess(l.pids["chat"]))
		l.pids["chat"] = l.runtime.startAgain("chat")
	}
	l.kill()
	l.run()
	raiseUntil("the limit", func() bool { return len(l.cluster.eventsOn("chat", "GPURestartLimited")) > 0 })
	l.awaitProblem("restart-limited", true)
	l.wantCalls(slices.Repeat([]string{"stop chat/main"}, 5)...)
}

func TestAMissingSocketAndAContainerThatWillNotDieAreReportedUntilTheyMend(t *testing.T) {
	pod := runningPod("chat", nil)
	pod.Spec.TerminationGracePeriodSeconds = new(int64(1))
	l := newLabelled(t, asksForRestart, pod)
	l.run()
	l.awaitEvent(simnode.Name, "GPURestartFailed", "no socket at "+l.runtime.socket, "--cri-socket")

	l.raise(31, "chat")
	l.runtime.whileStopping(func(context.Context) error { return errors.New("failed to kill container") })
	l.runtime.listen()
	l.awaitProblem("runtime-unreachable", false)
	l.awaitEvent("chat", "GPURestartFailed", "does not stop", "reboot", "failed to kill container")

	l.runtime.exit(firstRunOf("chat"))
	l.runtime.startAgain("chat")
	l.awaitProblem("restart-stuck", false)
}

func TestADryRunStopsNothingAndADrillStopsItsOneRun(t *testing.T) {
	l := newLabelled(t, asksForRestart, runningPod("chat", nil))
	l.runtime.listen()
	l.run("--remedy-dry-run")
	l.order(0, "drill", "ml/chat")
	l.awaitEvent("chat", "GPURemedyDryRun", "Would restart container ml/chat/main", "Drill")
	l.stop()

	l.run()
	l.order(0, "drill", "ml/chat")
	l.awaitEvent("chat", "GPUContainerRestarted", "Drill")
	l.awaitStop("chat")
	l.runtime.startAgain("chat")
	l.wantCalls("stop chat/main")
}

func inJob(pod corev1.Pod) corev1.Pod {
	pod.Spec.RestartPolicy = corev1.RestartPolicyNever
	pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "batch/v1", Kind: "Job", Name: "train", UID: "job", Controller: new(true)}}
	return pod
}

func probed(pod corev1.Pod, flags ...string) corev1.Pod {
	command := append([]string{"/bin/gpuwitness-probe", "live", "--agent=node"}, flags...)
	pod.Spec.Containers[0].LivenessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: command}}}
	return pod
}

func (l *labelled) isExpired(pod string) bool {
	return l.cluster.pods.get(pod).Spec.ActiveDeadlineSeconds != nil
}

func TestOnlyAJobsPodThatIsToBeStoppedAnywayGetsTheDeadline(t *testing.T) {
	l := newLabelled(t, nil,
		inJob(runningPod("unprotected", nil)), inJob(probed(runningPod("tolerant", nil), "--fail-on=hardware")),
		probed(runningPod("server", nil)), inJob(probed(runningPod("replaced", nil))),
		inJob(probed(runningPod("probed", nil))), inJob(runningPod("labelled", asksForRestart)))
	l.runtime.listen()
	l.run()
	l.runtime.exit(firstRunOf("replaced"))
	l.raise(31, "unprotected", "tolerant", "server", "replaced")
	l.awaitFailure("server")
	l.want("fail", "live", "unprotected", oldRun, "fail-on=any")
	l.want("fail", "live", "tolerant", oldRun, "fail-on=fatal")

	l.raise(79, "probed", "labelled")
	l.awaitEvent("probed", "GPUJobPodFailed", "Job/train", "Xid 79")
	l.awaitEvent("labelled", "GPUContainerRestarted", "Job/train", "Xid 79")
	for _, pod := range []string{"probed", "labelled"} {
		l.await(pod+" to expire", func() bool { return l.isExpired(pod) })
		if l.cluster.conditions.get(pod, "gpuwitness.io/GPUFault").Status != "True" {
			t.Errorf("%s expired before it had its condition", pod)
		}
	}
	// No kubelet ends them here, so the probe and the agent go on to.
	l.awaitFailure("probed")
	l.awaitStop("labelled")
	if asked := l.cluster.answerPatches(0); asked != 2 {
		t.Errorf("%d pods were patched", asked)
	}
}

func TestAProbeOfTheWholeNodeExpiresItsJobOnlyAtItsThresholdAndHoldsBackNobody(t *testing.T) {
	askingOfNode := func(name string, threshold int32) corev1.Pod {
		pod := inJob(runningPod(name, nil))
		pod.Spec.Containers[0].LivenessProbe = &corev1.Probe{
			ProbeHandler:  corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/probe/live?scope=node"}},
			PeriodSeconds: 3, FailureThreshold: threshold,
		}
		return pod
	}
	l := newLabelled(t, nil, askingOfNode("patient", 1000), askingOfNode("hasty", 2), askingOfNode("hit", 1000))
	l.run()
	l.raise(31, "hit")
	l.await("two pods to expire", func() bool { return l.isExpired("hit") && l.isExpired("hasty") })
	if got := l.get("/probe/live?scope=node"); got.verdict != "fail" || l.isExpired("patient") {
		t.Errorf("the node's verdict is %+v, and the patient pod's expiry %t", got, l.isExpired("patient"))
	}
}

func TestAJobsProbeIsHeldBackWhileThePatchMayStillLandAndNoLonger(t *testing.T) {
	for status, cure := range map[int]string{http.StatusServiceUnavailable: "did not answer", http.StatusForbidden: "right to patch pods"} {
		t.Run(cure, func(t *testing.T) {
			l := newLabelled(t, nil, inJob(probed(runningPod("train", nil))))
			l.cluster.answerPatches(status)
			l.run() // with no runtime
			l.raise(31, "train")
			l.await("a patch", func() bool { return l.cluster.answerPatches(status) > 0 })
			if status == http.StatusServiceUnavailable {
				l.want("unknown", "live", "train", oldRun)
				l.want("fail", "ready", "train", oldRun)
			}
			l.awaitFailure("train")
			l.awaitEvent("train", "GPURemedyRefused", "counts it as a success if it exits 0", cure)
		})
	}
}

// On k3s the runtime and the API server come and go together.
func TestAJobsPodThatOutlastsAnOutageStillGetsItsDeadlineBeforeItIsStopped(t *testing.T) {
	l := newLabelled(t, nil, inJob(probed(runningPod("probed", nil))), inJob(runningPod("labelled", asksForRestart)))
	l.cluster.answerPatches(http.StatusServiceUnavailable)
	l.run()
	l.raise(31, "probed", "labelled")
	for _, pod := range []string{"probed", "labelled"} {
		l.awaitEvent(pod, "GPURemedyRefused", "did not answer")
	}
	l.cluster.answerPatches(0)
	l.runtime.listen()
	l.await("a deadline or a stop", func() bool { return l.isExpired("labelled") || len(l.runtime.called()) > 0 })
	if !l.isExpired("labelled") {
		t.Fatal("it was stopped with no deadline")
	}
	l.await("the probed pod to expire", func() bool { return l.isExpired("probed") })
}

func TestAStandbyTakesOverWhenTheAgentStops(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.startReady(bothSources)
	old := *n
	n.log += ".standby"
	n.launch("--standby", "--listen="+strings.TrimPrefix(n.url, "http://"))
	n.await("it to wait", func() bool { return strings.Contains(n.logged(), "waiting to take over") })
	old.stop()
	n.awaitListening()
	n.awaitSource("kmsg", "ok")
}
