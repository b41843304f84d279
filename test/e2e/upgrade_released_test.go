//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const releasedImage = "gpuwitness:0.1.0"

// loadRelease gives the node the image of the last release, and returns the path of its chart.
func loadRelease(t *testing.T) (chart string) {
	t.Helper()
	images := os.TempDir() // as run.sh sets it
	// Compiling can outlast the patience of run.
	if output, err := exec.CommandContext(t.Context(), "./released.sh", images).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	mustRun(t, "ctr", "images", "import", filepath.Join(images, "released/image.tar"))
	return filepath.Join(images, "released/deploy/chart")
}

func TestUpgradeFromTheLastReleaseRestartsNothingAndForgetsNothing(t *testing.T) {
	released := loadRelease(t)
	n := newChartNode(t, nodeOptions{gpus: 3, podSecurity: "privileged"})
	addStandInNodes(t, "spare")
	chartNode{n.node, released}.install("--set=injection.enabled=auto,remedy.taint=true")

	victim, server := n.deployOrdinary("victim"), n.deployOrdinary("server")
	n.settle(victim, server)
	if agent, probe := n.agentPod().Spec.Containers[0].Image, server.getPod().Spec.InitContainers[0].Image; agent != releasedImage || probe != releasedImage {
		t.Fatalf("the agent is %s and the probe %s, want %s", agent, probe, releasedImage)
	}

	t.Log("losing a GPU under the old agent")
	// Unlike raise, this allows that the old agent counts the Xid once for each channel.
	if err := n.sim.Raise(simnode.Xid{GPU: victim.gpu().Index, Code: 79}); err != nil {
		t.Fatal(err)
	}
	victim.wantRestart()
	victim.wantReady(false)
	victim.wantDescribed("GPUXidError", "Xid 79")
	awaitTaint(t, true)

	// This probe asks about the whole node, so its pod starts after the fault.
	deployment := n.example(httpGetExample, "trainer")
	pod := &deployment.Spec.Template.Spec
	pod.Tolerations = []corev1.Toleration{{Key: ourTaint, Operator: corev1.TolerationOpExists}}
	pod.Containers[0].Resources.Limits[simnode.GPUResource] = resource.MustParse("1")
	pod.Containers[0].LivenessProbe.FailureThreshold = 10 // at a probe a second, a third of the example's own patience
	trainer := n.apply(deployment)
	trainer.waitForPod()
	wantUndisturbed(t, 1, trainer)
	before, toldBefore := n.readMemory(victim.gpu()), n.readEvents()

	notes, err := n.helm("upgrade", "--reuse-values", "--dry-run=server")
	if err != nil || !strings.Contains(notes, "Upgrade once more, with --reset-then-reuse-values") {
		t.Errorf("--reuse-values must work, and say what it leaves out: %v", err)
	}

	t.Log("upgrading")
	n.mustHelm("upgrade", "--reset-then-reuse-values")
	if agent := n.agentPod(); agent.Spec.Containers[0].Image == releasedImage || agent.Status.ContainerStatuses[0].RestartCount > 0 {
		t.Fatalf("the agent is %v", &agent.Status.ContainerStatuses[0])
	}
	n.waitForAgent()
	wantUndisturbed(t, enoughProbes, trainer, victim, server)
	victim.wantReady(false)
	waitFor(t, "the old failure to get its GPUIncident", func() error {
		if table := kubectl(t, "get", "gpuincidents", "--no-headers"); strings.Count(table, "Xid 79") != 1 {
			return fmt.Errorf("there are:\n%s", table)
		}
		return nil
	})

	t.Log("raising a new fault, for the old probe")
	n.raise(server.gpu(), 31, server.pid())
	if reason := server.wantRestart(); !strings.Contains(reason, "Xid 31") {
		t.Errorf("the run ended with %q", reason)
	}
	wantUndisturbed(t, 1, victim)

	// Once it has told of the new fault, the agent has had its chance to repeat the old one.
	server.wantDescribed("GPUXidError", "Xid 31")
	if diff := cmp.Diff(before, n.readMemory(victim.gpu())); diff != "" {
		t.Errorf("the upgrade changed what is known of the lost GPU (-before +after):\n%s", diff)
	}
	told := n.readEvents()
	for subject, count := range toldBefore {
		if told[subject] != count {
			t.Errorf("%s was told %d times before the upgrade, and now %d times", subject, count, told[subject])
		}
	}
}

// A memory is what the agent and the cluster know of a failed GPU.
type memory struct {
	State     string
	Xids      map[string]int
	Incidents []incidentReply
	// The times and the UID show that nothing was taken away and put back.
	ProblemSince string
	Taints       []corev1.Taint
	Slots        string
}

type incidentReply struct {
	ID, FirstSeen, Action string
	Codes                 []int
	Count                 int
	Containers            []struct{ Pod, Role string }
}

func (n chartNode) readMemory(gpu simnode.GPU) (m memory) {
	n.t.Helper()
	n.waitForGPU(gpu, func(shown gpuReply) error {
		m.State, m.Xids = shown.State, shown.Xids
		return nil
	})
	history := mustRun(n.t, "curl", "-fsS", "localhost:9479/incidents?gpu="+gpu.UUID)
	m.Incidents = decode[struct{ Incidents []incidentReply }](n.t, history).Incidents
	m.ProblemSince = awaitCondition(n.t, "GPUProblem", "True").LastTransitionTime.String()
	m.Taints = readNode(n.t).Spec.Taints
	m.Slots = kubectl(n.t, "get", "leases", "-n", helmNamespace, "--field-selector=metadata.name!=gpuwitness-controller",
		"-o", "jsonpath={..uid} {..holderIdentity}")
	if m.State != "failed" || len(m.Incidents) != 1 || !strings.Contains(m.Slots, nodeName) {
		n.t.Fatalf("want a failed GPU with one incident and a slot of the budget, got %+v", m)
	}
	return m
}

// readEvents counts the agent's Events of each reason on each object, but for Xid 31. An Event's
// own count says nothing of repeats, since it is raised late, and a lasting one is renewed.
func (n chartNode) readEvents() map[string]int {
	n.t.Helper()
	told := map[string]int{}
	for _, namespace := range []string{"default", n.namespace} {
		for _, event := range decode[corev1.EventList](n.t, kubectl(n.t, "get", "events", "-n", namespace, "-o", "json")).Items {
			if strings.HasPrefix(event.Reason, "GPU") && !strings.Contains(event.Message, "Xid 31") {
				told[event.Reason+" on "+event.InvolvedObject.Name]++
			}
		}
	}
	return told
}
