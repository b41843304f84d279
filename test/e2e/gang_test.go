//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/test/await"
)

// trainsUntilDone is one rank, which is done when its port is called. Like savesAndExits, it exits 0 on SIGTERM.
const trainsUntilDone = `
	diary=/diaries/$JOB_COMPLETION_INDEX
	trap 'echo signal >>$diary; sleep 1; echo checkpoint >>$diary; exit 0' TERM
	echo start >>$diary
	nc -l -p 9000 & wait`

// A training is the recipe's Job, with a stand-in for the trainer.
type training struct {
	n     chartNode
	ranks []*program
	job   *batchv1.Job
}

func (n chartNode) newTraining(name string, ranks, retries int32) *training {
	n.t.Helper()
	text, err := os.ReadFile("../../deploy/recipes/training-indexed-job.yaml")
	if err != nil {
		n.t.Fatal(err)
	}
	var job batchv1.Job
	first, _, _ := strings.Cut(string(text), "\n---\n")
	if err := yaml.UnmarshalStrict([]byte(first), &job); err != nil {
		n.t.Fatal(err)
	}
	p := n.newProgram(name)
	p.main().Command[2], p.template.Annotations = trainsUntilDone, job.Spec.Template.Annotations
	job.ObjectMeta, job.Spec.Template = p.asJob(corev1.RestartPolicyNever).ObjectMeta, p.template
	job.Spec.Completions, job.Spec.Parallelism, job.Spec.BackoffLimitPerIndex, job.Spec.BackoffLimit = &ranks, &ranks, &retries, &retries
	j := &training{n: n, job: &job}
	for range ranks {
		// awaitHolders adds app= to the name, and so selects one rank.
		selector := fmt.Sprintf("%s,%s=%d", name, batchv1.JobCompletionIndexAnnotation, len(j.ranks))
		j.ranks = append(j.ranks, &program{workload: &workload{t: n.t, namespace: n.namespace, name: selector}, diaries: p.diaries})
	}
	return j
}

// awaitRun waits until every rank has saved its work each time it was stopped, and is in its nth run.
func (j *training) awaitRun(nth int) {
	j.n.t.Helper()
	want := append(slices.Repeat([]string{"start", "signal", "checkpoint"}, nth-1), "start")
	waitFor(j.n.t, fmt.Sprint("run ", nth, " of ", j.job.Name), func() error {
		for i, rank := range j.ranks {
			if got := rank.diary(strconv.Itoa(i)); len(got) > len(want) {
				return await.Hopeless(fmt.Errorf("rank %d has %q", i, got))
			} else if !slices.Equal(got, want) {
				return fmt.Errorf("rank %d has %q", i, got)
			}
		}
		return nil
	})
}

// rank returns one that a fault would count for.
func (j *training) rank(i int) *program {
	j.n.t.Helper()
	j.n.awaitHolders(j.ranks[i])
	return j.ranks[i]
}

func (j *training) status() batchv1.JobStatus {
	j.n.t.Helper()
	return decode[batchv1.Job](j.n.t, kubectl(j.n.t, "get", "job", "-n", j.n.namespace, j.job.Name, "-o", "json")).Status
}

// conditions counts our conditions on the Job's pods.
func (j *training) conditions() map[string]int {
	j.n.t.Helper()
	counts := map[string]int{}
	for _, pod := range listPods(j.n.t, j.n.namespace, "-l", "app="+j.job.Name) {
		for _, condition := range pod.Status.Conditions {
			if name, ok := strings.CutPrefix(string(condition.Type), "gpuwitness.io/"); ok {
				counts[name]++
			}
		}
	}
	return counts
}

// leadingController waits until the chart's controller is at work on gangs, and returns its pid.
func leadingController(t *testing.T) (pid int) {
	t.Helper()
	waitFor(t, "the controller", func() error {
		for _, pod := range listPods(t, helmNamespace, "--field-selector=status.phase=Running") {
			if status := pod.Status.ContainerStatuses[0]; strings.Contains(pod.Name, "-controller-") && status.State.Running != nil {
				_, alive := run(nil, "kubectl", "exec", "-n", helmNamespace, pod.Name, "--", "gpuwitness-controller", "--version")
				if log, _ := run(nil, "kubectl", "logs", "-n", helmNamespace, pod.Name); alive == nil && strings.Contains(log, "watching for gangs") {
					pid = hostPID(t, status)
					return nil
				}
			}
		}
		return errors.New("none watches for gangs")
	})
	return pid
}

func TestAGangRestartsOnceAndForFreeAndABrokenOneStillEnds(t *testing.T) {
	n := newChartNode(t, nodeOptions{gpus: 26, podSecurity: "privileged"})
	n.install()
	unlucky, buggy := n.newTraining("unlucky", 4, 0), n.newTraining("buggy", 4, 1)
	large, other := n.newTraining("large", 16, 0), n.newTraining("other", 2, 0)
	if err := submitObjects([]*batchv1.Job{unlucky.job, buggy.job, large.job, other.job}, "create"); err != nil {
		t.Fatal(err)
	}
	for _, j := range []*training{unlucky, buggy, large, other} {
		j.awaitRun(1)
	}
	leadingController(t)
	wantGangRightsConfined(t, n, other.rank(0).pod)

	t.Log("16 ranks")
	gpu := large.rank(9).gpu()
	began := time.Now()
	n.raise(gpu, 79, 0)
	large.awaitRun(2)
	t.Logf("all were running again after %s", time.Since(began).Round(time.Second))
	wantBackOffOfOneFailure(t, listPods(t, n.namespace, "-l", "app=large"))

	t.Log("the controller is killed with two signals unanswered")
	hit, culprit := unlucky.rank(2), buggy.rank(1)
	controller := leadingController(t) // under that load it may have lost its Lease, and started again
	if err := syscall.Kill(controller, syscall.SIGSTOP); err != nil {
		t.Fatal(err)
	}
	n.raise(hit.gpu(), 79, 0)
	n.fault(culprit)
	kubectl(t, "wait", "-n", n.namespace, "pod/"+hit.pod, "pod/"+culprit.pod, "--for=condition=gpuwitness.io/GangFault", "--timeout=100s")
	if err := syscall.Kill(controller, syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	unlucky.awaitRun(2)
	buggy.awaitRun(2)
	wantDescribed(t, n.namespace, "job/unlucky", "GPUGangRestarted", "Xid 79", "rank 2", hit.pod, nodeName, hit.gpu().UUID)

	n.fault(buggy.rank(1))
	for i := range unlucky.ranks {
		unlucky.ranks[i].waitForPod()
		unlucky.ranks[i].exec("sh", "-c", "(sleep 1; nc 127.0.0.1 9000) </dev/null >/dev/null 2>&1 &")
	}
	kubectl(t, "wait", "-n", n.namespace, "job/unlucky", "--for=condition=Complete", "--timeout=100s")
	kubectl(t, "wait", "-n", n.namespace, "job/buggy", "--for=condition=Failed", "--timeout=100s")

	unlucky.awaitRun(2)
	large.awaitRun(2)
	other.awaitRun(1)
	if status, marks := unlucky.status(), unlucky.conditions(); status.Failed != 0 || marks["GPUFault"] != 4 || marks["GangCulprit"] != 0 {
		t.Errorf("after a hardware fault the Job has %v, and its pods %v", &status, marks)
	}
	if status, marks := buggy.status(), buggy.conditions(); status.Succeeded != 0 || marks["GPUFault"] != 0 || marks["GangCulprit"] != 2 {
		t.Errorf("after its own bugs the Job has %v, and its pods %v", &status, marks)
	}
	if marks := other.conditions(); len(marks) > 0 {
		t.Errorf("the other Job's pods have %v", marks)
	}
}

// wantBackOffOfOneFailure checks that no rank waited for the others' failures, which for 16 would take ten minutes.
func wantBackOffOfOneFailure(t *testing.T, pods []corev1.Pod) {
	t.Helper()
	for _, pod := range pods {
		if ignored := pod.Annotations[batchv1.JobIndexIgnoredFailureCountAnnotation]; pod.Status.Phase != corev1.PodFailed && ignored != "1" {
			t.Errorf("%s has waited for %q failures", pod.Name, ignored)
		}
	}
}

// wantGangRightsConfined tries dry runs as the controller, and as a tenant who may write only one pod and make others.
func wantGangRightsConfined(t *testing.T, n chartNode, rank string) {
	t.Helper()
	const account = "system:serviceaccount:" + helmNamespace + ":" + helmRelease + "-gpuwitness-controller"
	const controller = "--as=" + account
	kubectl(t, "create", "role", "read", "-n", n.namespace, "--verb=get", "--resource=pods/status") // kubectl reads before it patches
	kubectl(t, "create", "rolebinding", "read", "-n", n.namespace, "--role=read", "--user="+account)
	kubectl(t, "create", "role", "own", "-n", n.namespace, "--verb=get,patch,create", "--resource=pods,pods/status,jobs.batch")
	kubectl(t, "create", "rolebinding", "own", "-n", n.namespace, "--role=own", "--user=tenant")
	condition := func(name string) string {
		return `{"status": {"conditions": [{"type": "` + name + `", "status": "True"}]}}`
	}
	pod := func(annotation string) string {
		return `{"metadata": {"name": "new", "annotations": {"gpuwitness.io/on-fault": "` + annotation + `"}},
			"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "none"}]}`
	}
	const (
		deadline = `{"spec": {"activeDeadlineSeconds": 1}}`
		status   = " --subresource=status"
		onlyThat = "nothing in a pod but"
		isPod    = `, "apiVersion": "v1", "kind": "Pod"}`
		owner    = `"ownerReferences": [{"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "name": "theirs", "uid": "theirs"}]`
	)
	patch, create := " patch pod -n "+n.namespace+" "+rank, " create --validate=false -f - -n "+n.namespace
	for _, write := range []tokenWrite{
		{controller + patch, deadline, ""},
		{controller + patch + status, condition("gpuwitness.io/GangPeer"), ""},
		{controller + patch, `{"spec": {"containers": [{"name": "main", "image": "another"}]}}`, onlyThat},
		{controller + patch, `{"metadata": {"labels": {"app": "web"}}}`, onlyThat},
		{controller + patch + status, condition("example.com/Gate"), onlyThat},
		{controller + patch + status, condition("gpuwitness.io/GangFault"), onlyThat},
		{controller + patch + status, `{"status": {"phase": "Succeeded"}}`, onlyThat},
		{controller + " patch pod -n " + helmNamespace + " " + listPods(t, helmNamespace)[0].Name, deadline, "only a pod that asks for restart-gang"},
		{"--as=tenant" + patch, `{"metadata": {"labels": {"team": "a"}}}`, ""},
		{"--as=tenant" + patch + status, condition("example.com/Gate"), ""},
		{"--as=tenant" + patch + status, condition("gpuwitness.io/GangFault"), "only the agent may write"},
		{"--as=tenant" + patch, `{"metadata": {` + owner + `}}`, "into a gang"},
		{"--as=tenant" + create, pod("restart") + isPod, ""},
		{"--as=tenant" + create, pod(" Restart-Gang") + isPod, "into a gang"},
		{"--as=tenant" + create, `{"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "new", ` + owner + `},
			"spec": {"template": ` + pod("restart-gang") + `}}}`, "into a gang"},
	} {
		waitFor(t, "admission's verdict", func() error { return write.try(os.Getenv("KUBECONFIG")) })
	}
}
