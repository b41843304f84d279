//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// startRanks starts a Job with no probe, whose pods each hold a GPU, and returns the
// way to wait for them. A rank ends as the file /end in it says.
func (n *node) startRanks(name string, ranks int) (await func() []*workload) {
	n.t.Helper()
	n.applyText(fmt.Sprintf(`
apiVersion: batch/v1
kind: Job
metadata: {name: %s}
spec:
  completionMode: Indexed
  completions: %[2]d
  parallelism: %[2]d
  backoffLimitPerIndex: 0
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
        - name: trainer
          image: busybox:e2e
          command: [sh, -c, "until [ -e /end ]; do sleep 1; done; . /end"]
          resources: {limits: {nvidia.com/gpu: 1}}
`, name, ranks))
	return func() []*workload { return n.awaitRanks(name, ranks) }
}

func (n *node) awaitRanks(name string, ranks int) (pods []*workload) {
	n.t.Helper()
	waitFor(n.t, name+" to run", func() error {
		pods = nil
		for _, pod := range listPods(n.t, n.namespace, "-l", "job-name="+name, "--field-selector=status.phase=Running") {
			pods = append(pods, &workload{t: n.t, namespace: n.namespace, name: name, pod: pod.Name})
		}
		if len(pods) < ranks {
			return fmt.Errorf("%d of its pods do", len(pods))
		}
		return nil
	})
	for _, w := range pods {
		gpu, err := n.sim.FindGPU(strings.TrimSpace(w.exec("sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES")))
		if err != nil {
			n.t.Fatal(err)
		}
		w.gpus = append(w.gpus, gpu)
		n.wantHolder(w)
	}
	return pods
}

func (w *workload) endWith(script string) {
	w.t.Helper()
	// The container's end may kill this command before it has exited.
	if _, err := run(nil, "kubectl", "exec", "-n", w.namespace, w.pod, "--", "sh", "-c", `echo "$0" > /ending && mv /ending /end`, script); err != nil {
		w.t.Log(err)
	}
	kubectl(w.t, "wait", "-n", w.namespace, "pod/"+w.pod, "--for=jsonpath={.status.containerStatuses[0].state.terminated.finishedAt}", "--timeout=100s")
}

// tenantFlags returns the flags of a user who may read the test's namespace, and no more.
func (n *node) tenantFlags() string {
	n.t.Helper()
	kubectl(n.t, "create", "serviceaccount", "-n", n.namespace, "tenant")
	kubectl(n.t, "create", "rolebinding", "-n", n.namespace, "tenant", "--clusterrole=view", "--serviceaccount="+n.namespace+":tenant")
	config := n.t.TempDir() + "/kubeconfig"
	mustRun(n.t, "sh", "-c", `kubectl config view --raw --flatten > "$0"`, config)
	kubectl(n.t, "--kubeconfig", config, "config", "set-credentials", "tenant", "--token", strings.TrimSpace(kubectl(n.t, "create", "token", "-n", n.namespace, "tenant")))
	return " --kubeconfig=" + config + " --user=tenant"
}

func TestWhyTellsOwnBugFromHardwareEvenAfterEventsAndPodsAreGone(t *testing.T) {
	forgetConditions(t)
	n := newNode(t, nodeOptions{gpus: 9, podSecurity: "privileged"})
	t.Cleanup(func() { kubectl(t, "delete", "jobs", "-n", n.namespace, "--all", "--wait=false") })
	buggy, unlucky, drilled := n.deploy("buggy"), n.deploy("unlucky"), n.deploy("drilled")
	awaitTrain, awaitSweep, awaitQuitter := n.startRanks("train", 3), n.startRanks("sweep", 2), n.startRanks("quitter", 1)
	ranks, sweep, quitter := awaitTrain(), awaitSweep(), awaitQuitter()[0]
	n.settle(buggy, unlucky, drilled)
	n.wantExplained("deployment/drilled", "healthy")

	n.raise(buggy.gpu(), 31, buggy.pid())
	n.raise(unlucky.gpu(), 48, 0)
	n.raise(quitter.gpu(), 31, quitter.pid())
	n.raise(ranks[1].gpu(), 79, 0)
	n.raise(ranks[2].gpu(), 92, 0)
	for _, rank := range sweep {
		n.raise(rank.gpu(), 31, rank.pid())
	}

	t.Log("a pod with no probe runs on, and its neighbours are not blamed")
	n.wantExplained(ranks[1].pod, "hardware hardware-fault", "Xid 79", "still running")
	n.wantExplained(ranks[0].pod, "application no-probe")
	n.wantExplained(ranks[2].pod, "hardware gpu-degraded")
	n.wantExplained(drilled.pod, "healthy")
	n.wantExplained("job/sweep", "application workload-faults-on-many-gpus", "2 GPUs")

	kubectl(t, "exec", "-n", agentNamespace, n.agentPod().Name, "--", "gpuwitness", "drill", n.namespace+"/"+drilled.pod)
	quitter.endWith("exit 0")
	for _, rank := range []*workload{ranks[0], ranks[2]} {
		rank.endWith("echo 'ncclRemoteError: a peer has gone'; exit 1")
	}
	ranks[1].endWith("exit 1")
	for _, restarted := range []*workload{buggy, unlucky, drilled} {
		restarted.wantRestart()
	}
	wantAll := func(flags string) {
		t.Helper()
		n.wantExplained(buggy.pod+flags, "application own-gpu-fault", "Xid 31")
		n.wantExplained("deploy/unlucky"+flags, "hardware hardware-fault", "Xid 48")
		n.wantExplained(drilled.pod+flags, "kubelet drill")
		n.wantExplained("job/quitter"+flags, "application completed-after-fault", "Xid 31")
		n.wantExplained("job/train"+flags, "hardware hardware-fault", ranks[1].pod, fmt.Sprint("GPU ", ranks[1].gpu().Index, " of node ", nodeName), "2 other pods only followed")
	}
	wantAll("")

	t.Log("the Events alone do, with one namespace's rights or from a file")
	tenant := n.tenantFlags()
	wantAll(tenant) // first, since it waits for the Events, and a file cannot
	wantAll(" -f " + n.saveObjects("yaml"))
	unread := n.wantExplained(unlucky.pod+tenant, "hardware hardware-fault").Unread
	for _, what := range []string{"nodes", "the agents"} {
		if !slices.ContainsFunc(unread, func(note string) bool { return strings.HasPrefix(note, what) }) {
			t.Errorf("a tenant is not told that it could not read %s: %q", what, unread)
		}
	}

	t.Log("the agent alone does, once the Events have expired and the pods are gone")
	kubectl(t, "delete", "jobs", "-n", n.namespace, "train", "--cascade=foreground")
	for _, namespace := range []string{n.namespace, "default"} {
		kubectl(t, "delete", "--raw", "/api/v1/namespaces/"+namespace+"/events")
	}
	n.wantExplained("job/quitter", "application completed-after-fault")
	n.wantExplained("job/train", "hardware hardware-fault", ranks[1].pod, "Xid 79", "gone")
	n.wantExplained(ranks[1].pod, "hardware hardware-fault", "Xid 79", "gone")
}
