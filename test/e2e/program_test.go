//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/test/await"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// savesAndExits is a training program. On SIGTERM it takes a moment to save a
// checkpoint, and exits 0. A second signal would show in its diary.
const savesAndExits = `
	trap 'echo signal >>$DIARY' TERM
	echo start >>$DIARY
	sleep 3600 & wait
	sleep 1
	echo checkpoint >>$DIARY
	exit 0`

// oldEnough is past the age at which a run is spared, as one that may have begun after a fault.
const oldEnough = 4 * time.Second

// restartedOnce is the diary of savesAndExits, once it has been stopped and started again.
var restartedOnce = []string{"start", "signal", "checkpoint", "start"}

// A program is a pod that knows nothing of gpuwitness. Each of its containers keeps
// a diary on the node, so that a test can see exactly what was done to it.
type program struct {
	*workload
	diaries string
	// template may be changed until the program is started.
	template corev1.PodTemplateSpec
}

// newProgram has one container, main, with a GPU. Its namespace must allow a hostPath.
func (n *node) newProgram(name string) *program {
	p := &program{workload: &workload{t: n.t, namespace: n.namespace, name: name}, diaries: n.t.TempDir()}
	p.template.Labels = map[string]string{"app": name}
	p.template.Spec = corev1.PodSpec{
		Containers: []corev1.Container{diarist("main")},
		Volumes:    []corev1.Volume{{Name: "diaries", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: p.diaries}}}},

		AutomountServiceAccountToken: new(false),
	}
	p.main().Resources.Limits = corev1.ResourceList{simnode.GPUResource: resource.MustParse("1")}
	return p
}

func diarist(name string) corev1.Container {
	return corev1.Container{
		Name: name, Image: "busybox:e2e", Command: []string{"sh", "-c", savesAndExits},
		Env:          []corev1.EnvVar{{Name: "DIARY", Value: "/diaries/" + name}},
		VolumeMounts: []corev1.VolumeMount{{Name: "diaries", MountPath: "/diaries"}},
	}
}

func (p *program) main() *corev1.Container { return &p.template.Spec.Containers[0] }

func (p *program) annotated(key, value string) *program {
	metav1.SetMetaDataAnnotation(&p.template.ObjectMeta, key, value)
	return p
}

func (p *program) in(namespace string) *program {
	p.namespace = namespace
	return p
}

func (p *program) asJob(restarts corev1.RestartPolicy) *batchv1.Job {
	p.template.Spec.RestartPolicy = restarts
	return &batchv1.Job{
		TypeMeta:   metav1.TypeMeta{APIVersion: "batch/v1", Kind: "Job"},
		ObjectMeta: metav1.ObjectMeta{Namespace: p.namespace, Name: p.name},
		Spec:       batchv1.JobSpec{Template: p.template, PodReplacementPolicy: new(batchv1.Failed)},
	}
}

// startPods runs each program as a bare pod, and waits until all have started.
func startPods(t *testing.T, programs ...*program) {
	t.Helper()
	var pods []*corev1.Pod
	for _, p := range programs {
		pod := &corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, ObjectMeta: p.template.ObjectMeta, Spec: p.template.Spec}
		pod.Namespace, pod.Name, p.pod = p.namespace, p.name, p.name
		pods = append(pods, pod)
	}
	if err := submitObjects(pods, "create"); err != nil {
		t.Fatal(err)
	}
	for _, p := range programs {
		p.wantDiary("start")
	}
}

// awaitHolders waits until the agent knows each program's GPU, and a fault would count for its run.
func (n *node) awaitHolders(programs ...*program) {
	n.t.Helper()
	for _, p := range programs {
		p.waitForPod()
		waitFor(n.t, p.name+" to hold a GPU", func() error {
			if running := p.status().State.Running; running == nil || time.Since(running.StartedAt.Time) < oldEnough {
				return errors.New("its run is too young")
			}
			reply, err := n.gpus()
			for _, shown := range reply.GPUs {
				if slices.ContainsFunc(shown.Holders, func(h holderReply) bool { return h.Namespace == p.namespace && h.Pod == p.pod && h.UID != "" }) {
					gpu, err := n.sim.FindGPU(shown.UUID)
					p.gpus = []simnode.GPU{gpu}
					return err
				}
			}
			return errors.Join(err, errors.New("/gpus does not name it"))
		})
	}
}

// fault has a program's own code cause a page fault on its GPU.
func (n *node) fault(p *program) {
	n.t.Helper()
	n.raise(p.gpu(), 31, p.pid())
}

func (p *program) diary(container string) []string {
	p.t.Helper()
	text, err := os.ReadFile(filepath.Join(p.diaries, container))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		p.t.Fatal(err)
	}
	return strings.Fields(string(text))
}

// wantDiary waits until main has written just these entries.
func (p *program) wantDiary(want ...string) {
	p.t.Helper()
	waitFor(p.t, p.name+"'s diary", func() error {
		got := p.diary("main")
		if slices.Equal(got, want) {
			return nil
		}
		err := fmt.Errorf("it has %q, want %q", got, want)
		if len(got) > len(want) || !slices.Equal(got, want[:len(got)]) {
			return await.Hopeless(err)
		}
		return err
	})
}

// wantUntouched means something only once the agent has acted on a later fault.
func (p *program) wantUntouched(containers ...string) {
	p.t.Helper()
	for _, container := range containers {
		if got := p.diary(container); !slices.Equal(got, []string{"start"}) {
			p.t.Errorf("the diary of %s/%s has %q", p.name, container, got)
		}
	}
	if deadline := p.getPod().Spec.ActiveDeadlineSeconds; deadline != nil {
		p.t.Errorf("%s has been given a deadline of %d s", p.name, *deadline)
	}
}

// wantOneEvent waits for an Event on the pod with all the words, and objects to a second of that reason.
func (p *program) wantOneEvent(reason string, words ...string) {
	p.t.Helper()
	waitFor(p.t, "an Event "+reason+" on "+p.pod, func() error {
		selector := "--field-selector=involvedObject.name=" + p.pod + ",reason=" + reason
		switch events := decode[corev1.EventList](p.t, kubectl(p.t, "get", "events", "-n", p.namespace, selector, "-o", "json")).Items; {
		case len(events) == 0:
			return errors.New("there is none")
		case len(events) > 1 || events[0].Count > 1 || !hasLine(events[0].Message, words...):
			return await.Hopeless(fmt.Errorf("want one with %q, got %v", words, events))
		}
		return nil
	})
}
