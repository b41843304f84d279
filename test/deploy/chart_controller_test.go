//go:build deploy

package deploy

import (
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
)

const inlineJob = `--set-json=repair.jobs.reset={"kind": "Job", "spec": {"template": {"spec": {"containers": [{"name": "main", "image": "mine"}]}}}}`

func controllerTemplate(t *testing.T, flags ...string) corev1.PodTemplateSpec {
	t.Helper()
	return objectsOf[*appsv1.Deployment](chartObjects(t, flags...))[0].Spec.Template
}

// writesOf lists, in order, what the roles whose names pass isChosen allow besides reading.
func writesOf(objects []runtime.Object, isChosen func(name string) bool) (writes []string) {
	add := func(name string, rules []rbacv1.PolicyRule) {
		for _, rule := range rules {
			for _, verb := range rule.Verbs {
				if isChosen(name) && !slices.Contains([]string{"get", "list", "watch"}, verb) {
					writes = append(writes, strings.TrimSpace(verb+" "+strings.Join(rule.Resources, "+")+" "+strings.Join(rule.ResourceNames, "+")))
				}
			}
		}
	}
	for _, role := range objectsOf[*rbacv1.ClusterRole](objects) {
		add(role.Name, role.Rules)
	}
	for _, role := range objectsOf[*rbacv1.Role](objects) {
		add(role.Name, role.Rules)
	}
	slices.Sort(writes)
	return writes
}

func TestControllerGetsTheRightsOfRepairOnlyWithIt(t *testing.T) {
	const (
		always  = "create leases, update leases gpuwitness-controller, delete gpuincidents, update gpuincidents/status"
		reports = always + ", create events"
		repairs = reports + ", patch nodes+nodes/status, patch gpuincidents, create devicetaintrules, delete devicetaintrules, update leases, delete leases"
	)
	for _, c := range []struct{ values, job, want string }{
		{"remedy.taint=true", inlineJob, always},
		{"repair.enabled=true,repair.dryRun=true", inlineJob, reports},
		{"repair.enabled=true,remedy.dryRun=true", inlineJob, reports},
		{"repair.enabled=true", "--set=repair.jobs=null", repairs},
		{"repair.enabled=true", inlineJob, repairs + ", create jobs, delete jobs"},
	} {
		writes := writesOf(chartObjects(t, "--set="+c.values, c.job), func(name string) bool { return name == "gpuwitness-controller" })
		if !slices.Equal(writes, slices.Sorted(strings.SplitSeq(c.want, ", "))) {
			t.Errorf("with %s %s the controller may %q, want %s", c.values, c.job, writes, c.want)
		}
	}
}

func TestControllerIsUnprivilegedAndNoValueMakesItAnAgent(t *testing.T) {
	pod := controllerTemplate(t, `--set=controller.podLabels.app\.kubernetes\.io/name=gpuwitness,commonLabels.app\.kubernetes\.io/name=gpuwitness`)
	if (labels.Set{"app.kubernetes.io/name": "gpuwitness"}).AsSelector().Matches(labels.Set(pod.Labels)) {
		t.Errorf("its labels are %v", pod.Labels)
	}
	spec, container := pod.Spec, pod.Spec.Containers[0].SecurityContext
	usesHost := spec.HostNetwork || spec.HostPID || len(spec.Volumes) > 0
	if usesHost || !*spec.SecurityContext.RunAsNonRoot || *container.AllowPrivilegeEscalation || spec.ServiceAccountName != "gpuwitness-controller" {
		t.Errorf("its pod is %v", &spec)
	}
}

func TestRepairGivesTheControllerAndTheAgentOneBudget(t *testing.T) {
	const values = "--set=repair.enabled=true,repair.drainNode=true,remedy.budget=5%,remedy.statusTaint=true,controller.keepDays=2,controller.keepIncidents=1000000"
	want := []string{
		"--keep-for=48h", "--keep-incidents=1000000", "--repair=on", "--remedy-budget=5%", "--remedy-status-taint=true", "--drain-node=true",
		"--reset-job=/etc/gpuwitness/jobs/reset",
	}
	if got := controllerTemplate(t, values, inlineJob).Spec.Containers[0].Args; slices.ContainsFunc(want, func(arg string) bool { return !slices.Contains(got, arg) }) {
		t.Errorf("the controller's arguments are %q, want among them %q", got, want)
	}
	want = []string{"agent", "--remedy=evict", "--remedy-budget=5%", "--remedy-dry-run=false", "--remedy-status-taint=true"}
	if got := agentTemplate(t, values).Spec.Containers[0].Args; !slices.Equal(got, want) {
		t.Errorf("the agent's arguments are %q, want %q", got, want)
	}
	if got := agentTemplate(t, "--set=repair.enabled=true,repair.dryRun=true").Spec.Containers[0].Args; got != nil {
		t.Errorf("in a dry run of repair, the agent's arguments are %q", got)
	}
}

func TestJobFileArrivesWholeAndANewOneReplacesTheController(t *testing.T) {
	text := []byte("\xff\xfek\x00i\x00n\x00d\x00:\x00 \x00J\x00o\x00b\x00\r\x00\n\x00") // as Windows saves it
	path := filepath.Join(t.TempDir(), "job.yaml")
	noError(t, os.WriteFile(path, text, 0o600))
	const on = "--set=repair.enabled=true"
	fromFile := "--set-file=repair.jobs.reset=" + path
	if got := objectsOf[*corev1.ConfigMap](chartObjects(t, on, fromFile))[0].BinaryData["reset"]; !bytes.Equal(got, text) {
		t.Errorf("the controller gets %q, want %q", got, text)
	}
	if maps.Equal(controllerTemplate(t, on, fromFile).Annotations, controllerTemplate(t, on, inlineJob).Annotations) {
		t.Error("two Jobs give the same pod")
	}
}

// `helm upgrade --reuse-values` brings only the values of the release before.
func TestChartRendersWithoutTheControllersValues(t *testing.T) {
	if found := objectsOf[*appsv1.Deployment](chartObjects(t, "--set=controller=null,repair=null,crds=null")); len(found) > 0 {
		t.Errorf("it makes %s", found[0].Name)
	}
}
