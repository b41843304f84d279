//go:build e2e

package e2e

import "testing"

func TestApplicationFaultRestartsItsContainerOnceAndSaysWhy(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 2})
	culprit, neighbour := n.deploy("culprit"), n.deploy("neighbour")
	n.settle(culprit, neighbour)
	gpu := culprit.gpu()

	n.raise(gpu, 31, culprit.pid())

	if message := culprit.wantRestart(); !hasLine(message, "Xid 31") {
		t.Errorf("the termination message is %q, want it to name Xid 31", message)
	}
	wantUndisturbed(t, enoughProbes, culprit, neighbour)
	culprit.wantReady(true)
	n.wantState(gpu, "healthy")

	culprit.wantDescribed("Unhealthy", "Liveness probe failed", "Xid 31")
	culprit.wantDescribed("GPUXidError", "Xid 31", gpu.UUID)
	wantDescribed(t, n.namespace, "deployment/culprit", "GPUXidError", gpu.UUID)
	wantDescribed(t, n.namespace, "node/"+nodeName, "GPUXidError", gpu.UUID)
	neighbour.wantNeverBlamed()
}

func TestLostGPURestartsItsHolderOnceAndKeepsItUnready(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 2})
	deployment := n.example(execExample, "holder")
	readiness := deployment.Spec.Template.Spec.Containers[0].ReadinessProbe.Exec
	readiness.Command = append(readiness.Command, "--timeout=1m") // a probe that gives up on a slow agent passes
	holder, neighbour := n.apply(deployment), n.deploy("neighbour")
	n.settle(holder, neighbour)

	n.raise(holder.gpu(), 79, 0)

	if message := holder.wantRestart(); !hasLine(message, "Xid 79") {
		t.Errorf("the termination message is %q, want it to name Xid 79", message)
	}
	holder.wantStaysUnready()
	wantUndisturbed(t, enoughProbes, holder, neighbour)
	holder.wantReady(false)
	n.wantState(holder.gpu(), "failed")
	holder.wantDescribed("GPUXidError", "Xid 79", holder.gpu().UUID)

	neighbour.wantReady(true)
	neighbour.wantNeverBlamed()
	n.wantState(neighbour.gpu(), "healthy")
}

func TestOldAndHarmlessXidsRestartNothingUnlessAsked(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 2})
	for _, gpu := range n.sim.GPUs {
		n.raise(gpu, 31, 0)
		n.raise(gpu, 63, 0)
	}
	usual, strict := n.deploy("usual"), n.deploy("strict", "--fail-on=any")
	n.settle(usual, strict)
	wantUndisturbed(t, probesPastBlame-enoughProbes, usual, strict)
	strict.wantNeverBlamed()

	n.raise(usual.gpu(), 45, usual.pid())
	n.raise(usual.gpu(), 63, 0)
	wantUndisturbed(t, probesPastBlame, usual, strict)

	n.raise(strict.gpu(), 63, 0)
	if message := strict.wantRestart(); !hasLine(message, "Xid 63") {
		t.Errorf("the termination message is %q, want it to name Xid 63", message)
	}
	wantUndisturbed(t, enoughProbes, usual, strict)
	usual.wantNeverBlamed()
}

func TestSharedGPURestartsTheCulpritAloneButEveryoneForHardware(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 1, replicas: 2})
	culprit, bystander := n.deploy("culprit"), n.deploy("bystander")
	n.settle(culprit, bystander)
	gpu := n.sim.GPUs[0]

	n.raise(gpu, 31, culprit.pid())
	culprit.wantRestart()
	wantUndisturbed(t, enoughProbes, culprit, bystander)
	bystander.wantNeverBlamed()

	n.raise(gpu, 48, 0)
	for _, victim := range []*workload{bystander, culprit} {
		if message := victim.wantRestart(); !hasLine(message, "Xid 48") {
			t.Errorf("%s's termination message is %q, want it to name Xid 48", victim.name, message)
		}
	}
	wantUndisturbed(t, enoughProbes, culprit, bystander)
	n.wantState(gpu, "failed")
}

func TestPlainHTTPGetRestartsTheNodesOwnerOnce(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 8, podSecurity: "privileged"})
	deployment := n.example(httpGetExample, "trainer")
	// A new run fails this probe until the agent hears of it. At a probe a second, this is a third of the example's own patience.
	deployment.Spec.Template.Spec.Containers[0].LivenessProbe.FailureThreshold = 10
	trainer := n.apply(deployment)
	n.settle(trainer)

	n.raise(n.sim.GPUs[5], 31, trainer.pid())

	trainer.wantRestart()
	wantUndisturbed(t, enoughProbes, trainer)
	trainer.wantDescribed("Unhealthy", "statuscode: 503")
	trainer.wantDescribed("GPUXidError", n.sim.GPUs[5].UUID)
}
