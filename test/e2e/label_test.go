//go:build e2e

package e2e

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	onFaultKey = "gpuwitness.io/on-fault"
	failOnKey  = "gpuwitness.io/fail-on"
)

// newSharedGPU returns a node with one time-sliced GPU, and no agent yet.
func newSharedGPU(t *testing.T) chartNode {
	t.Helper()
	return newChartNode(t, nodeOptions{gpus: 1, replicas: 16, podSecurity: "privileged"})
}

// protect labels a namespace, as the chart's notes say to.
func protect(t *testing.T, namespace string, moreLabels ...string) {
	t.Helper()
	kubectl(t, append([]string{"label", "namespace", namespace, onFaultKey + "=restart"}, moreLabels...)...)
}

// newProgramWithSidecars has a container of each kind beside main, and a command for a preStop hook.
func (n *node) newProgramWithSidecars(name string) *program {
	p := n.newProgram(name)
	p.main().Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{"sh", "-c", "echo hook >>$DIARY"}}}}
	sidecar := diarist("sidecar")
	sidecar.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
	p.template.Spec.InitContainers = []corev1.Container{sidecar}
	p.template.Spec.Containers = append(p.template.Spec.Containers, diarist("proxy"))
	return p
}

// newServer has a liveness probe of its own, and a request for a preStop hook.
func (n *node) newServer(name string) *program {
	const serve = `
		mkdir -p /www/cgi-bin && echo well >/www/index.html
		printf '#!/bin/sh\necho hook >>%s\necho\n' $DIARY >/www/cgi-bin/drain && chmod +x /www/cgi-bin/drain
		httpd -p 8080 -h /www`
	p := n.newProgram(name)
	main, port := p.main(), intstr.FromString("web")
	main.Command = []string{"sh", "-c", serve + savesAndExits}
	main.Ports = []corev1.ContainerPort{{Name: "web", ContainerPort: 8080}}
	main.LivenessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Port: port}}, PeriodSeconds: 1, FailureThreshold: 60}
	main.Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{Port: port, Path: "/cgi-bin/drain"}}}
	return p
}

// newHungProgram saves its checkpoint, and then does not exit.
func (n *node) newHungProgram(name string, graceSeconds int64) *program {
	p := n.newProgram(name)
	p.main().Command = []string{"sh", "-c", strings.Replace(savesAndExits, "exit 0", "sleep 3600", 1)}
	p.template.Spec.TerminationGracePeriodSeconds = &graceSeconds
	return p
}

func TestLabelProtectsRunningPodsAndRestartsOnlyWhatWasHit(t *testing.T) {
	const grace = 10 // enough for its checkpoint on a loaded machine
	n := newSharedGPU(t)
	elsewhere, notebooks := n.addNamespace("privileged"), n.addNamespace("privileged")
	var (
		culprit   = n.newProgramWithSidecars("culprit")
		server    = n.newServer("server")
		hung      = n.newHungProgram("hung", grace)
		drilled   = n.newProgram("drilled")
		neighbour = n.newProgram("neighbour")
		exempt    = n.newProgram("exempt").annotated(onFaultKey, "none")
		mistyped  = n.newProgram("mistyped").annotated(onFaultKey, "ingore")
		stranger  = n.newProgram("stranger").in(elsewhere)
		notebook  = n.newProgram("notebook").in(notebooks)

		spared = []*program{exempt, mistyped, stranger, notebook}
		all    = slices.Concat(spared, []*program{culprit, server, hung, drilled, neighbour})
	)
	startPods(t, all...)
	if notes := n.install(); !hasLine(notes, "kubectl label namespace", onFaultKey+"=restart") {
		t.Errorf("the notes do not say how to protect a namespace:\n%s", notes)
	}
	protect(t, n.namespace)
	protect(t, notebooks, failOnKey+"=hardware")
	n.awaitHolders(all...)
	mistyped.wantDescribed("GPUSettingInvalid", `"ingore"`)

	t.Log("faults in pods that have not asked for a restart, and then in those that have")
	for _, p := range spared {
		n.fault(p)
	}
	hungAt := time.Now()
	for _, p := range []*program{hung, culprit, server} {
		n.fault(p)
	}
	kubectl(t, "exec", "-n", helmNamespace, n.agentPod().Name, "--", "gpuwitness", "drill", n.namespace+"/"+drilled.pod)

	for p, cause := range map[*program]string{culprit: "Xid 31", server: "Xid 31", hung: "Xid 31", drilled: "Drill"} {
		if reason := p.wantRestart(); !hasLine(reason, "gpuwitness", cause) {
			t.Errorf("the Last State of %s says %q", p.name, reason)
		}
		p.wantOneEvent("GPUContainerRestarted", cause)
	}
	if last := hung.status().LastTerminationState.Terminated; last.ExitCode != 137 || last.FinishedAt.Unix() < hungAt.Unix()+grace {
		t.Errorf("the hung program was hit at %v, and should be killed after %d s: %v", hungAt, grace, last)
	}
	culprit.wantDescribed("Message:", "Xid 31")
	notebook.wantUntouched("main")

	t.Log("a hardware fault, once only the notebooks ask for restarts")
	// The agent's Event shows when it has heard of the change.
	kubectl(t, "label", "namespace", n.namespace, "--overwrite", onFaultKey+"=off")
	neighbour.wantDescribed("GPUSettingInvalid", "namespace's label", `"off"`)
	n.raise(notebook.gpu(), 95, 0)
	if reason := notebook.wantRestart(); !hasLine(reason, "Xid 95") {
		t.Errorf("the notebook's Last State says %q", reason)
	}

	for _, p := range []*program{hung, drilled, notebook} {
		p.wantDiary(restartedOnce...)
	}
	for _, p := range []*program{culprit, server} {
		p.wantDiary("start", "hook", "signal", "checkpoint", "start")
	}
	culprit.wantUntouched("sidecar", "proxy")
	for _, p := range []*program{neighbour, exempt, mistyped, stranger} {
		p.wantUntouched("main")
	}
}

func TestKillingTheAgentAroundAFaultStillGivesExactlyOneRestart(t *testing.T) {
	const rounds, faultsInARound = 4, 3
	n := newSharedGPU(t)
	var programs []*program
	for i := range rounds * faultsInARound {
		programs = append(programs, n.newProgram("culprit-"+strconv.Itoa(i)))
	}
	bystander := n.newProgram("bystander")
	startPods(t, append(programs, bystander)...)
	protect(t, n.namespace)
	n.install()
	n.awaitHolders(programs...)

	for hit := range slices.Chunk(programs, faultsInARound) {
		n.killAgentAmidFaults(hit)
	}

	// By now each agent but the last has had successors that could stop a run again.
	for _, p := range programs {
		p.wantRestart()
		p.wantOneEvent("GPUContainerRestarted", "Xid 31")
	}
	for _, p := range programs {
		p.wantDiary(restartedOnce...)
	}
	bystander.wantUntouched("main")
}

// killAgentAmidFaults has SIGKILL meet each fault at another stage: before it is
// logged, while the agent sees to it, or while its program saves a checkpoint.
func (n chartNode) killAgentAmidFaults(hit []*program) {
	n.t.Helper()
	pod := n.agentPod()
	agent := hostPID(n.t, pod.Status.ContainerStatuses[0])
	var steps []func() error
	for _, p := range hit {
		fault := simnode.Xid{GPU: p.gpu().Index, Code: 31, PID: p.pid()}
		steps = append(steps, func() error { return n.sim.Raise(fault) })
	}
	killAt := 1 + rand.N(len(steps))
	steps = slices.Insert(steps, killAt, func() error { return syscall.Kill(agent, syscall.SIGKILL) })
	var gaps []time.Duration
	for _, step := range steps {
		gap := rand.N(time.Millisecond << rand.N(9))
		gaps = append(gaps, gap)
		time.Sleep(gap)
		if err := step(); err != nil {
			n.t.Fatal(err)
		}
	}
	n.t.Logf("killed the agent after %d faults; the gaps were %v", killAt, gaps)
	// A new pod spares the kubelet's growing wait before each restart.
	kubectl(n.t, "delete", "pod", "-n", helmNamespace, pod.Name)
	n.waitForAgent()
}

func TestUnprivilegedAgentRestartsOnlyWithTheSocketAndOutlivesTheRuntime(t *testing.T) {
	n := newSharedGPU(t)
	first, second := n.newProgram("first"), n.newProgram("second")
	startPods(t, first, second)
	protect(t, n.namespace)
	n.install(append(n.unprivileged(), "--set=kmsg.path="+n.sim.Kmsg())...)
	n.awaitHolders(first, second)

	n.fault(first)
	wantDescribed(t, n.namespace, "node/"+nodeName, "GPURestartFailed", "cri.enabled=true")
	first.wantUntouched("main")

	t.Log("giving it the socket, for a dry run")
	n.mustHelm("upgrade", "--reuse-values", "--set=cri.enabled=true,remedy.dryRun=true")
	first.wantDescribed("GPURemedyDryRun", "Would restart", "Xid 31")
	first.wantUntouched("main")

	t.Log("ending the dry run")
	n.mustHelm("upgrade", "--reuse-values", "--set=remedy.dryRun=false")
	if reason := first.wantRestart(); !hasLine(reason, "Xid 31") {
		t.Errorf("the Last State says %q", reason)
	}

	t.Log("restarting the runtime, which makes a new socket")
	agent := n.agentPod().Status.ContainerStatuses[0].ContainerID
	mustRun(t, "./cluster.sh", "restart-containerd")
	n.fault(second)
	second.wantDiary(restartedOnce...)
	first.wantDiary(restartedOnce...)
	if now := n.agentPod().Status.ContainerStatuses[0].ContainerID; now != agent {
		t.Error("the agent was restarted too")
	}
}
