//go:build e2e

package e2e

import (
	"os"
	"strings"
	"testing"
)

func TestUpgradeRestartsNoUserOfHTTPGetHoweverSlowThePull(t *testing.T) {
	// At a probe a second, this is a third of the example's own patience.
	const threshold = 10
	n := newChartNode(t, nodeOptions{gpus: 8, podSecurity: "privileged"})
	n.install()
	deployment := n.example(httpGetExample, "trainer")
	deployment.Spec.Template.Spec.Containers[0].LivenessProbe.FailureThreshold = threshold
	trainer := n.apply(deployment)
	n.settle(trainer)
	kubectl(t, "rollout", "status", "-n", helmNamespace, helmDaemonSet)
	old := n.agentPod()

	// The node has no registry, so the pull lasts until the test tags the image.
	const next = "gpuwitness:next"
	if _, err := n.helm("upgrade", "--reuse-values", "--set=image.tag=next,image.pullPolicy=Never"); err != nil {
		t.Fatal(err)
	}
	wantDescribed(t, helmNamespace, "pods", "ErrImageNeverPull")
	wantUndisturbed(t, threshold, trainer)
	mustRun(t, "ctr", "images", "tag", "--force", "docker.io/library/"+old.Spec.Containers[0].Image, "docker.io/library/"+next)
	// A change to the pod spares the wait for the kubelet's next try.
	kubectl(t, "annotate", "pods", "-n", helmNamespace, "--all", "poked=true")
	kubectl(t, "rollout", "status", "-n", helmNamespace, helmDaemonSet)
	n.waitForAgent()
	wantUndisturbed(t, enoughProbes, trainer)
	if pod := n.agentPod(); pod.Spec.Containers[0].Image != next || pod.Status.ContainerStatuses[0].RestartCount > 0 {
		t.Errorf("the agent is %v", &pod.Status.ContainerStatuses[0])
	}

	n.raise(trainer.gpu(), 31, trainer.pid())
	trainer.wantRestart()
}

// newIdleRelease returns what installs or upgrades a release whose agent runs on no node.
func newIdleRelease(t *testing.T, namespace string) (upgrade func(values string) error) {
	t.Helper()
	t.Cleanup(func() {
		mustRun(t, "helm", "uninstall", helmRelease, "-n", namespace, "--ignore-not-found")
		kubectl(t, "delete", "namespace", namespace, "--wait=false", "--ignore-not-found")
	})
	return func(values string) error {
		_, err := run(nil, "helm", "upgrade", "--install", helmRelease, chartDir, "-n", namespace, "--create-namespace",
			"--set=nodeSelector.no=node,injection.enabled=false,controller.enabled=false,crds.install=false,"+values)
		return err
	}
}

func TestUpgradeToAnotherPortStopsTheOldAgentFirst(t *testing.T) {
	const namespace, surges, stops = "moved", `{"maxSurge":"10%","maxUnavailable":0}`, `{"maxSurge":0,"maxUnavailable":"10%"}`
	upgrade := newIdleRelease(t, namespace)
	for _, step := range []struct{ values, want string }{{"port=9479", surges}, {"port=9500", stops}, {"port=9500", surges}} {
		if err := upgrade(step.values); err != nil {
			t.Fatal(err)
		}
		if got := kubectl(t, "get", "-n", namespace, helmDaemonSet, "-o", "jsonpath={..rollingUpdate}"); got != step.want {
			t.Errorf("after an upgrade with %s the strategy is %s, want %s", step.values, got, step.want)
		}
	}
}

func TestUpgradeThatFailsHalfwayLeavesNoUnconfinedRightToPatchPods(t *testing.T) {
	const namespace = "halfway"
	upgrade := newIdleRelease(t, namespace)
	if err := upgrade("confinement.enabled=false"); err != nil {
		t.Fatal(err)
	}
	kubectl(t, "run", "victim", "-n", namespace, "--image=busybox:e2e", `--overrides={"spec": {"schedulerName": "none", "serviceAccountName": "watch-gpuwitness"}}`)
	// kubectl, unlike the agent, reads a pod before it patches it.
	account := "system:serviceaccount:" + namespace + ":watch-gpuwitness"
	kubectl(t, "create", "role", "reader", "-n", namespace, "--verb=get", "--resource=pods")
	kubectl(t, "create", "rolebinding", "reader", "-n", namespace, "--role=reader", "--user="+account)
	wantRefusalBy := func(refuser string) {
		t.Helper()
		write := tokenWrite{"patch pod victim --as=" + account + " -n " + namespace, `{"metadata": {"labels": {"app": "web"}}}`, refuser}
		waitFor(t, "the API server's refusal", func() error { return write.try(os.Getenv("KUBECONFIG")) })
	}
	wantRefusalBy("cannot patch resource")

	t.Log("failing at an object that Helm makes after the rights, and before the policies")
	definePodMonitor(t, `{"type": "object", "required": ["status"], "x-kubernetes-preserve-unknown-fields": true}`)
	if err := upgrade("podMonitor.enabled=true"); err == nil || !strings.Contains(err.Error(), "PodMonitor") {
		t.Fatalf("helm says: %v", err)
	}
	if made := kubectl(t, "get", "validatingadmissionpolicy", "watch-gpuwitness-own-job-pods", "--ignore-not-found"); made != "" {
		t.Fatalf("Helm went on after the failure, and made:\n%s", made)
	}
	wantRefusalBy("stopgap")

	if err := upgrade("podMonitor.enabled=false"); err != nil {
		t.Fatal(err)
	}
	wantRefusalBy("own-job-pods")
	if left := kubectl(t, "get", "validatingadmissionpolicies,validatingadmissionpolicybindings", "-o", "name"); strings.Contains(left, "stopgap") {
		t.Errorf("the policies are:\n%s", left)
	}
}
