package blackbox

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
)

const (
	gangFault   = "gpuwitness.io/GangFault"
	gangCulprit = "gpuwitness.io/GangCulprit"
)

// rank returns the pod of a Job of its own.
func rank(name, failsOn string) corev1.Pod {
	pod := inJob(runningPod(name, map[string]string{onFault: "restart-gang", failOn: failsOn}))
	pod.OwnerReferences[0].Name = name
	return pod
}

func (l *labelled) awaitSignal(pod, reason string, isCulprit bool, words ...string) {
	l.t.Helper()
	l.await("a signal on "+pod, func() bool { return l.cluster.conditions.get(pod, gangFault).Status == "True" })
	signal, culprit := l.cluster.conditions.get(pod, gangFault), l.cluster.conditions.get(pod, gangCulprit)
	if wantContains(l.t, signal.Message, append(words, " age=")...); signal.Reason != reason || (culprit.Status == "True") != isCulprit {
		l.t.Errorf("%s has %+v and %+v", pod, signal, culprit)
	}
}

func (l *labelled) wantNoSignal(pods ...string) {
	l.t.Helper()
	for _, pod := range pods {
		if signal := l.cluster.conditions.get(pod, gangFault); signal.Status != "" {
			l.t.Errorf("%s has %+v", pod, signal)
		}
	}
}

func TestOnlyARankThatIsReallyEndedSignalsItsGang(t *testing.T) {
	l := newLabelled(t, nil, rank("victim", ""), rank("culprit", ""), rank("drilled", ""),
		rank("observer", "none"), rank("tolerant", "hardware"), inJob(runningPod("alone", asksForRestart)))
	l.runtime.listen()
	l.run()
	l.raise(79, "observer", "alone", "victim")
	l.raise(31, "tolerant", "culprit")
	l.order(0, "drill", "ml/drilled")

	l.awaitSignal("victim", "HardwareFault", false, "xid=79 role=victim", l.GPUs[0].UUID)
	l.awaitSignal("culprit", "ApplicationFault", true, "xid=31 role=culprit")
	l.awaitSignal("drilled", "Drill", true)
	// No controller answers, so the agent ends each as it would for restart.
	l.await("their deadlines", func() bool { return l.isExpired("victim") && l.isExpired("culprit") && l.isExpired("drilled") })
	l.wantNoSignal("observer", "tolerant", "alone")
	if free := l.cluster.conditions.get("drilled", "gpuwitness.io/GPUFault"); free.Status != "" {
		t.Errorf("a drill gave %+v", free)
	}
}

// A JobSet's peers are only marked, and run on until the pod that was hit has failed.
func TestAPeerThatFaultsOnceItIsMarkedIsNoCulprit(t *testing.T) {
	peer := rank("peer", "")
	peer.Status.Conditions = append(peer.Status.Conditions, corev1.PodCondition{Type: "gpuwitness.io/GangPeer", Status: corev1.ConditionTrue})
	l := newLabelled(t, nil, peer)
	l.runtime.listen()
	l.run()
	l.raise(31, "peer")
	l.await("its deadline", func() bool { return l.isExpired("peer") })
	l.wantNoSignal("peer")
}

// dieOfFault has a run end before the agent can stop it.
func (l *labelled) dieOfFault(pod string) {
	l.t.Helper()
	l.runtime.exit(firstRunOf(pod))
	l.raise(79, pod)
	l.awaitFailure(pod)
	l.cluster.pods.edit(pod, func(pod *corev1.Pod) {
		pod.Status.Phase = corev1.PodFailed
		pod.Status.ContainerStatuses[0].State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: 1}}
	})
}

func TestARankThatDiesOfItsFaultSignalsButNotInADryRun(t *testing.T) {
	l := newLabelled(t, nil, rank("rehearsed", ""), rank("running", ""), rank("quick", ""))
	l.runtime.listen()
	l.run("--remedy-dry-run")
	l.dieOfFault("rehearsed")
	l.raise(31, "running")
	l.awaitEvent("running", "GPURemedyDryRun")
	l.stop()
	l.wantNoSignal("rehearsed", "running")

	l.run()
	l.awaitSignal("running", "ApplicationFault", true) // so it has seen the pods
	l.dieOfFault("quick")
	l.awaitSignal("quick", "HardwareFault", false)
}
