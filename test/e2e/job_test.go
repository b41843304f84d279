//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// createWithProbe passes a Job through add-probe, as a user would.
func (n chartNode) createWithProbe(job *batchv1.Job) {
	n.t.Helper()
	text, err := json.Marshal(job)
	if err != nil {
		n.t.Fatal(err)
	}
	probed, err := run(bytes.NewReader(text), "kubectl", "gpuwitness", "add-probe", "--image", n.agentPod().Spec.Containers[0].Image)
	if err == nil {
		_, err = run(strings.NewReader(probed), "kubectl", "create", "-f", "-")
	}
	if err != nil {
		n.t.Fatal(err)
	}
}

// wantRetried checks that the program saved its work, and that its Job took that for a failure.
func (p *program) wantRetried() {
	p.t.Helper()
	p.wantDiary(restartedOnce...)
	var status batchv1.JobStatus
	waitFor(p.t, "the Job "+p.name+" to count a pod", func() error {
		status = decode[batchv1.Job](p.t, kubectl(p.t, "get", "job", "-n", p.namespace, p.name, "-o", "json")).Status
		if status.Succeeded+status.Failed == 0 {
			return fmt.Errorf("it has %v", &status)
		}
		return nil
	})
	if status.Succeeded != 0 || status.Failed != 1 || len(status.Conditions) > 0 {
		p.t.Errorf("the Job %s has %v", p.name, &status)
	}
}

func TestJobThatExitsZeroOnSIGTERMIsRetriedHoweverItIsStopped(t *testing.T) {
	n := newSharedGPU(t)
	n.install("--set=remedy.evict=true")
	labelled := n.addNamespace("privileged")
	protect(t, labelled)
	var (
		byProbe     = n.newProgram("by-probe")
		byLabel     = n.newProgram("by-label").in(labelled)
		inPlace     = n.newProgram("on-failure").in(labelled)
		byEviction  = n.newProgram("by-eviction").annotated(onFaultKey, "evict")
		unprotected = n.newProgram("unprotected")
	)
	never := corev1.RestartPolicyNever
	n.createWithProbe(byProbe.asJob(never))
	jobs := []*batchv1.Job{byLabel.asJob(never), inPlace.asJob(corev1.RestartPolicyOnFailure), byEviction.asJob(never), unprotected.asJob(never)}
	if err := submitObjects(jobs, "create"); err != nil {
		t.Fatal(err)
	}
	kubectl(t, "create", "pdb", "keep", "-n", n.namespace, "--selector=app="+byEviction.name, "--min-available=1")
	// This claim to the turn has lapsed. It goes only if confinement lets the agent take and end a turn.
	claim := &coordinationv1.Lease{
		TypeMeta: metav1.TypeMeta{APIVersion: "coordination.k8s.io/v1", Kind: "Lease"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace: helmNamespace, Name: "gpuwitness-remedy-eviction-" + nodeName, Labels: map[string]string{"gpuwitness.io/eviction-turn": "gone"},
		},
		Spec: coordinationv1.LeaseSpec{HolderIdentity: new(nodeName)},
	}
	if err := submitObjects([]*coordinationv1.Lease{claim}, "create"); err != nil {
		t.Fatal(err)
	}
	n.awaitHolders(byProbe, byLabel, inPlace, byEviction, unprotected)

	t.Log("neither a disruption budget's pod nor one that is merely asked about gets a deadline")
	n.fault(unprotected)
	question := "localhost:9479/probe/live?container=main&uid=" + string(unprotected.getPod().UID)
	waitFor(t, "the unprotected pod's verdict to fail", func() error {
		if answer := mustRun(t, "curl", "-si", question); !hasLine(answer, "X-Gpuwitness-Verdict: fail") {
			return fmt.Errorf("it is:\n%s", answer)
		}
		return nil
	})
	n.fault(byEviction)
	byEviction.wantDescribed("GPURemedyRefused", "PodDisruptionBudget")
	for _, p := range []*program{byProbe, byLabel, inPlace} {
		n.fault(p)
	}
	byProbe.wantOneEvent("GPUJobPodFailed", "Xid 31")
	byLabel.wantOneEvent("GPUContainerRestarted", "Xid 31")
	byEviction.wantUntouched("main")

	kubectl(t, "delete", "pdb", "keep", "-n", n.namespace)
	for _, p := range []*program{byProbe, byLabel, inPlace, byEviction} {
		p.wantRetried()
	}
	for _, p := range []*program{byProbe, byLabel} {
		status := p.getPod().Status
		if ended := status.ContainerStatuses[0].State.Terminated; status.Phase != corev1.PodFailed || ended.ExitCode != 0 || !hasLine(ended.Message, "Xid 31") {
			t.Errorf("the first pod of %s is %s, and its run ended with %v", p.name, status.Phase, ended)
		}
	}
	wantDescribed(t, n.namespace, "node/"+nodeName, "GPUPodEvicted", byEviction.pod)
	awaitSlots(t, helmNamespace, 0)
	unprotected.wantUntouched("main")
}
