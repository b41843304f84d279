// Package pytorch tries `why` on the logs of real PyTorch jobs in which rank 2 of four goes wrong.
// It reads those in testdata, unless `make test-pytorch` has it run the jobs.
package pytorch

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/saved"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/why"
)

var (
	prefix = flag.String("pytorch", "", "run the jobs with the PyTorch of this `environment`")
	record = flag.Bool("record", false, "keep the jobs' logs in testdata")
)

type job struct {
	fault string
	pods  int
	// isChecked has PyTorch compare each collective across the ranks.
	isChecked bool
	// cause is empty where no rank can be named.
	cause string
}

func (j job) name() string {
	name := fmt.Sprintf("%s-in-%d-pods", j.fault, j.pods)
	if j.isChecked {
		return "checked-" + name
	}
	return name
}

func TestWhyNamesTheRankAtFaultOrNobody(t *testing.T) {
	for _, j := range []job{
		{"sleep", 4, false, "rank-never-joined"},
		{"sleep", 2, false, "rank-never-joined"},
		{"raise", 4, false, "exit-error"},
		{"kill", 4, false, "worker-killed"},
		{"kill", 2, false, "worker-killed"},
		{"mismatch", 4, false, ""}, // Gloo's errors do not say which collective it was
		{"mismatch", 4, true, "collective-mismatch"},
	} {
		t.Run(j.name(), func(t *testing.T) {
			first := j.ask(t, j.logs(t)).Findings[0]
			t.Log(first.Summary)
			want := []finding.Suspect{}
			if index := 2 * j.pods / 4; j.cause != "" {
				want = append(want, finding.Suspect{Pod: fmt.Sprint("train-", index), Rank: new(2), Node: fmt.Sprint("n", index)})
			}
			if diff := cmp.Diff(want, first.Suspects); diff != "" || j.cause != "" && first.Cause != j.cause {
				t.Errorf("want the cause %q and other suspects (-want +got):\n%s\n%+v", j.cause, diff, first)
			}
		})
	}
}

// logs returns the directory that has the job's logs.
func (j job) logs(t *testing.T) string {
	t.Helper()
	directory := filepath.Join("testdata", j.name())
	if *prefix == "" {
		return directory
	}
	if !*record {
		directory = t.TempDir()
	}
	run := exec.CommandContext(t.Context(), "./job.sh", *prefix, directory, strconv.Itoa(j.pods), j.fault)
	if j.isChecked {
		run.Env = append(os.Environ(), "TORCH_DISTRIBUTED_DEBUG=DETAIL")
	}
	if output, err := run.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return directory
}

func (j job) ask(t *testing.T, directory string) why.Answer {
	t.Helper()
	exits, err := os.ReadFile(filepath.Join(directory, "exits.txt"))
	if err != nil {
		t.Fatal(err)
	}
	var objects bytes.Buffer
	for index := range j.pods {
		if err := json.NewEncoder(&objects).Encode(j.pod(t, index, string(exits))); err != nil {
			t.Fatal(err)
		}
	}
	question, err := why.ParseQuestion([]string{"job/train"}, []string{"-"})
	if err != nil {
		t.Fatal(err)
	}
	if question.Logs, err = saved.ReadLogs(directory, io.Discard); err != nil {
		t.Fatal(err)
	}
	answer, err := question.AskFiles("", &objects)
	if err != nil || len(answer.Findings) == 0 {
		t.Fatalf("got %+v, %v", answer, err)
	}
	return answer
}

// pod is as an indexed Job would have made it. Each line of exits has a pod, its exit code and the time.
func (j job) pod(t *testing.T, index int, exits string) *corev1.Pod {
	t.Helper()
	pod := &corev1.Pod{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "ml", Name: fmt.Sprint("train-", index), Annotations: map[string]string{batchv1.JobCompletionIndexAnnotation: strconv.Itoa(index)},
			OwnerReferences: []metav1.OwnerReference{{Kind: "Job", Name: "train", Controller: new(true)}},
		},
		Spec: corev1.PodSpec{NodeName: fmt.Sprint("n", index), RestartPolicy: corev1.RestartPolicyNever, Containers: []corev1.Container{{
			Name: "main", Command: []string{"torchrun", fmt.Sprint("--nnodes=", j.pods), fmt.Sprint("--nproc-per-node=", 4/j.pods), "train.py"},
		}}},
		Status: corev1.PodStatus{Phase: corev1.PodRunning, PodIP: fmt.Sprint("10.244.0.1", index)},
	}
	status := corev1.ContainerStatus{Name: "main", Ready: true, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}
	for line := range strings.Lines(exits) {
		var name, at string
		var code int32
		_, scanErr := fmt.Sscan(line, &name, &code, &at)
		end, err := time.Parse(time.RFC3339, at)
		if scanErr != nil || err != nil {
			t.Fatalf("cannot read the exit %q", line)
		}
		if name == pod.Name {
			pod.Status.Phase, status.Ready = corev1.PodFailed, false
			status.State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: code, FinishedAt: metav1.NewTime(end)}}
		}
	}
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{status}
	return pod
}
