package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/why"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
	"github.com/gpuwitness/gpuwitness/test/fakeras"
)

// rankPods returns the running pods of the indexed Job train, each on a node of its own.
func rankPods(count int) (pods []runtime.Object) {
	for i := range count {
		pod := fleetPod("ml", fmt.Sprint("train-", i), fmt.Sprint("n", i), 1)
		pod.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}
		pod.Annotations = map[string]string{batchv1.JobCompletionIndexAnnotation: strconv.Itoa(i)}
		pod.OwnerReferences = []metav1.OwnerReference{{Kind: "Job", Name: "train", Controller: new(true)}}
		pod.Status = corev1.PodStatus{Phase: corev1.PodRunning, PodIP: fmt.Sprint("10.0.0.", i), ContainerStatuses: []corev1.ContainerStatus{{
			Name: "main", Ready: true, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}},
		}}}
		pods = append(pods, pod)
	}
	return pods
}

func logOfRank(rank, silent int) string {
	if rank == silent {
		return "step 41\n"
	}
	return fmt.Sprintf("step 41\n[rank%d]:[E ProcessGroupNCCL.cpp:563] [Rank %[1]d] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=42, OpType=ALLREDUCE)\n", rank)
}

// wantSuspect takes -1 for nobody.
func wantSuspect(t *testing.T, answer why.Answer, rank int) {
	t.Helper()
	want := "[]"
	if rank >= 0 {
		want = fmt.Sprintf(`[{"pod":"train-%d","rank":%[1]d,"node":"n%[1]d"}]`, rank)
	}
	for _, found := range answer.Findings {
		if got, _ := json.Marshal(found.Suspects); string(got) == want {
			return
		} else if len(found.Suspects) > 0 {
			break
		}
	}
	t.Errorf("want the suspects %s, got %+v", want, answer)
}

func TestWhyReadsEveryRankOfALargeJob(t *testing.T) {
	t.Parallel()
	const size, silent = 300, 277
	c := fakecluster.Start(t, rankPods(size)...)
	for rank := range size {
		c.Logs[fmt.Sprintf("train-%d/main", rank)] = logOfRank(rank, silent)
	}
	wantSuspect(t, answerOf[why.Answer](t, c, "why", "-n", "ml", "job/train"), silent)
}

func TestWhyNamesTheRankFromADirectoryOfLogs(t *testing.T) {
	t.Parallel()
	directory := t.TempDir()
	var objects []string
	save := func(rank int, log string) {
		if err := os.WriteFile(filepath.Join(directory, fmt.Sprintf("train-%d.log", rank)), []byte(log), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for rank, pod := range rankPods(4) {
		text, _ := json.Marshal(pod)
		objects = append(objects, string(text))
		save(rank, "\ufeff"+strings.ReplaceAll(logOfRank(rank, 2), "\n", "\r\n"))
	}
	c, file := fakecluster.Start(t), saveFile(t, strings.Join(objects, "\n"))
	ask := func() why.Answer {
		return answerOf[why.Answer](t, c, "why", "job/train", "-f", file, "--logs", directory)
	}
	wantSuspect(t, ask(), 2)

	save(2, "Error from server: Get \"https://n2:10250/containerLogs\": i/o timeout\n")
	wantSuspect(t, ask(), -1)
	if err := os.Remove(filepath.Join(directory, "train-2.log")); err != nil {
		t.Fatal(err)
	}
	answer := ask()
	wantSuspect(t, answer, -1)
	wantInOrder(t, strings.Join(answer.Unread, " "), "train-2.log: not in the directory")

	wantOneError(t, "save each pod's as POD.log", "why", "job/train", "-f", file, "--logs", t.TempDir())
	wantOneError(t, "cannot go with -f", "why", "job/train", "-f", file, "--ask-nccl")
	wantOneError(t, "can crash NCCL before 2.29.2", "why", "job/train", "--ask-nccl", "--nccl-version", "2.27.5")
}

func TestNCCLIsAskedOnlyOnRequestAndWhereThatIsSafe(t *testing.T) {
	t.Parallel()
	const safe, notAsked = "NCCL version 2.30.7+cuda12.9\n", -2
	behind := func(s *fakeras.Server) { s.Ranks[2].AllReduces-- }
	for name, c := range map[string]struct {
		flags, banner string
		isHostNetwork bool
		change        func(*fakeras.Server)
		want          int
	}{
		"a rank that is behind":        {"--ask-nccl", safe, false, behind, 2},
		"a stopped rank that it meets": {"--ask-nccl", safe, false, func(s *fakeras.Server) { s.Ranks[0].IsStopped, s.Unanswered = true, 1 }, 0},
		"a version from the user":      {"--ask-nccl --nccl-version 2.30.7", "", false, behind, 2},
		"ranks that move on":           {"--ask-nccl", safe, false, func(s *fakeras.Server) { behind(s); s.Pace = 3 }, -1},
		"ranks that are level":         {"--ask-nccl", safe, false, func(*fakeras.Server) {}, -1},
		"two that are behind":          {"--ask-nccl", safe, false, func(s *fakeras.Server) { behind(s); s.Ranks[1].AllReduces-- }, -1},
		"no flag":                      {"", safe, false, behind, notAsked},
		"no version":                   {"--ask-nccl", "", false, behind, notAsked},
		"an old version":               {"--ask-nccl --nccl-version 2.30.7", "NCCL version 2.27.5+cuda12.9\n", false, behind, notAsked},
		"a port that others may share": {"--ask-nccl", safe, true, behind, notAsked},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pods, server := rankPods(4), &fakeras.Server{Version: "2.30.7"}
			for _, pod := range pods {
				pod.(*corev1.Pod).Spec.HostNetwork = c.isHostNetwork
			}
			cluster := fakecluster.Start(t, pods...)
			for rank := range pods {
				server.Ranks = append(server.Ranks, fakeras.Rank{Host: fmt.Sprint("10.0.0.", rank), AllReduces: 42})
				cluster.Ports[fmt.Sprintf("train-%d:28028", rank)], cluster.Logs[fmt.Sprintf("train-%d/main", rank)] = server.Serve, "step 41\n"
			}
			c.change(server)
			cluster.Logs["train-0/main"] = c.banner + strings.Repeat("step\n", 3000) // more than the tail that is read
			answer := answerOf[why.Answer](t, cluster, append([]string{"why", "-n", "ml", "job/train"}, strings.Fields(c.flags)...)...)
			if c.want != notAsked {
				wantSuspect(t, answer, c.want)
				return
			}
			isExplained := strings.Contains(strings.Join(answer.Unread, " "), "which was not asked")
			if slices.ContainsFunc(cluster.Requests(), func(r fakecluster.Request) bool { return r.Subresource == "portforward" }) || isExplained != (c.flags != "") {
				t.Errorf("it sent %q, and says %q", server.Commands(), answer.Unread)
			}
		})
	}
}
