//go:build deploy

package deploy

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/kubernetes/scheme"
)

const (
	chartSource     = "../../deploy/chart"
	servesInjection = "--api-versions=admissionregistration.k8s.io/v1/MutatingAdmissionPolicy"
)

// helmTemplate renders the chart for Kubernetes 1.34, unless the flags say otherwise.
func helmTemplate(t *testing.T, flags ...string) (string, error) {
	t.Helper()
	args := append([]string{"template", "gpuwitness", chartSource, "--namespace=gpuwitness", "--kube-version=1.34.0"}, flags...)
	output, err := exec.CommandContext(t.Context(), "helm", args...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, output)
	}
	return string(output), nil
}

// chartObjects refuses an unknown or repeated field, as the API server can.
func chartObjects(t *testing.T, flags ...string) (objects []runtime.Object) {
	t.Helper()
	text, err := helmTemplate(t, flags...)
	if err != nil {
		t.Fatal(err)
	}
	types := runtime.NewScheme()
	noError(t, errors.Join(scheme.AddToScheme(types), apiextensionsv1.AddToScheme(types)))
	strict := serializer.NewCodecFactory(types, serializer.EnableStrict).UniversalDeserializer()
	for documents := yaml.NewYAMLReader(bufio.NewReader(strings.NewReader(text))); ; {
		document, err := documents.Read()
		if errors.Is(err, io.EOF) {
			return objects
		}
		object, _, err := strict.Decode(document, nil, nil)
		if err != nil {
			t.Fatalf("%v in:\n%s", err, document)
		}
		objects = append(objects, object)
	}
}

func objectsOf[Kind runtime.Object](objects []runtime.Object) (found []Kind) {
	for _, object := range objects {
		if typed, ok := object.(Kind); ok {
			found = append(found, typed)
		}
	}
	return found
}

func agentTemplate(t *testing.T, flags ...string) corev1.PodTemplateSpec {
	t.Helper()
	return objectsOf[*appsv1.DaemonSet](chartObjects(t, flags...))[0].Spec.Template
}

func variablesOf(pod corev1.PodSpec) map[string]string {
	variables := map[string]string{}
	for _, variable := range pod.Containers[0].Env {
		variables[variable.Name] = variable.Value
	}
	return variables
}

func TestPlainManifestsAreWhatTheChartRenders(t *testing.T) {
	dir := t.TempDir()
	if output, err := exec.CommandContext(t.Context(), "../../deploy/render.sh", dir).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	for _, name := range []string{"gpuwitness.yaml", "crds.yaml", "controller.yaml", "remedies.yaml", "injection.yaml"} {
		if output, err := exec.CommandContext(t.Context(), "diff", "-u", filepath.Join("../../deploy", name), filepath.Join(dir, name)).CombinedOutput(); err != nil {
			t.Errorf("deploy/%s is out of date: run deploy/render.sh\n%s", name, output)
		}
	}
}

func TestChartPassesHelmsLint(t *testing.T) {
	if output, err := exec.CommandContext(t.Context(), "helm", "lint", "--strict", chartSource).CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, output)
	}
}

func TestChartReachesEveryFlagOfTheAgent(t *testing.T) {
	pod := agentTemplate(t, "--set=port=9500,failOn=any,repairCondition=GPUReady=False,metrics.podLabels=false,policy.xids.92=none",
		"--set=remedy.taint=true,remedy.taintDegraded=true,remedy.evict=true,remedy.statusTaint=true,remedy.dryRun=true,remedy.budget=5%",
		"--set=onFault=restart,cri.socket=/var/run/crio/crio.sock",
		"--set=kmsg.path=/k,nvml.library=/n,nvml.driverRoot=/r,dcgm.address=localhost:5555,dcgm.library=/d",
		"--set=extraArgs={--kube=on}").Spec
	want := map[string]string{
		"node-name": "", "standby": "true", "listen": ":9500", "fail-on": "any", "repair-condition": "GPUReady=False", "metrics-pod-labels": "false",
		"policy": "/etc/gpuwitness/policy.yaml", "on-fault": "restart", "cri-socket": "/host/run/crio/crio.sock",
		"kmsg": "/k", "nvml-library": "/n", "driver-root": "/r", "dcgm": "localhost:5555", "dcgm-library": "/d",
	}
	variables := map[string]string{"GPUWITNESS_HOST": ":9500"}
	for flag, value := range want {
		variables["GPUWITNESS_"+strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))] = value
	}
	if got := variablesOf(pod); !maps.Equal(got, variables) {
		t.Errorf("the agent's variables are %v, want %v", got, variables)
	}
	args := []string{"agent", "--kube=on", "--remedy=taint,taint-degraded,evict", "--remedy-budget=5%", "--remedy-dry-run=true", "--remedy-status-taint=true"}
	if got := pod.Containers[0].Args; !slices.Equal(got, args) {
		t.Errorf("the agent's arguments are %q", got)
	}

	// The chart moves a directory by its mount, and the token by its Secret. It leaves the rest to extraArgs.
	known := slices.AppendSeq([]string{
		"pod-resources-dir", "device-plugins-dir", "state-dir", "kube", "kubeconfig", "proc-root", "sys-root", "metrics-token-file", "help",
		"remedy", "remedy-budget", "remedy-dry-run", "remedy-status-taint",
	}, maps.Keys(want))
	help, err := exec.CommandContext(t.Context(), "go", "run", "../../cmd/gpuwitness", "agent", "--help").Output()
	if err != nil {
		t.Fatal(err)
	}
	var flags []string
	for _, match := range regexp.MustCompile(`(?m)^ +(?:-., )?--(\S+)`).FindAllSubmatch(help, -1) {
		flags = append(flags, string(match[1]))
	}
	if slices.Sort(known); !slices.Equal(flags, known) {
		t.Errorf("the agent has the flags\n%q, and the chart knows\n%q", flags, known)
	}
}

func TestPolicyFileArrivesWholeAndANewOneReplacesTheAgent(t *testing.T) {
	text := []byte("\xff\xfex\x00i\x00d\x00s\x00:\x00\r\x00\n\x00") // as Windows saves it
	path := filepath.Join(t.TempDir(), "policy.yaml")
	if err := os.WriteFile(path, text, 0o600); err != nil {
		t.Fatal(err)
	}
	if got := objectsOf[*corev1.ConfigMap](chartObjects(t, "--set-file=policy="+path))[0].BinaryData["policy.yaml"]; !bytes.Equal(got, text) {
		t.Errorf("the agent gets %q, want %q", got, text)
	}
	if maps.Equal(agentTemplate(t, "--set=policy.xids.92=none").Annotations, agentTemplate(t, "--set=policy.xids.92=watch").Annotations) {
		t.Error("two policies give the same pod")
	}
}

func TestRightsComeOnlyWithTheirRemedy(t *testing.T) {
	const (
		unconfined = "create events, patch events, patch nodes/status, patch pods/status, create gpuincidents, patch gpuincidents"
		always     = unconfined + ", patch pods"
		budget     = "create leases, delete leases, update leases"
	)
	for values, want := range map[string]string{
		"remedy.budget=5":                                        always,
		"confinement.enabled=false":                              unconfined,
		"remedy.taintDegraded=true":                              always + ", " + budget + ", patch nodes",
		"remedy.taint=true,remedy.evict=true,remedy.dryRun=true": always,
		"remedy.taint=true":                                      always + ", " + budget + ", patch nodes",
		"remedy.evict=true":                                      always + ", " + budget + ", create pods/eviction",
	} {
		writes := writesOf(chartObjects(t, "--set=controller.enabled=false,"+values), func(string) bool { return true })
		if !slices.Equal(writes, slices.Sorted(strings.SplitSeq(want, ", "))) {
			t.Errorf("with %s the agent may %q, want %s", values, writes, want)
		}
	}
}

func TestRightToPatchPodsComesOnlyWithItsPolicy(t *testing.T) {
	for flag, want := range map[string]bool{"--kube-version=1.30.0": true, "--kube-version=1.29.9": false, "--set=confinement.enabled=false": false} {
		objects := chartObjects(t, flag, "--set=controller.enabled=false")
		isGranted := slices.ContainsFunc(objectsOf[*rbacv1.ClusterRole](objects)[0].Rules, func(rule rbacv1.PolicyRule) bool {
			return slices.Contains(rule.Resources, "pods") && slices.Contains(rule.Verbs, "patch")
		})
		isConfined := slices.ContainsFunc(objectsOf[*admissionv1.ValidatingAdmissionPolicy](objects), func(policy *admissionv1.ValidatingAdmissionPolicy) bool {
			return slices.Contains(policy.Spec.MatchConstraints.ResourceRules[0].Resources, "pods")
		})
		if isGranted != want || isConfined != want {
			t.Errorf("with %s the right is granted: %t, and confined: %t", flag, isGranted, isConfined)
		}
	}
}

func TestDryRunNeedsNoRemedy(t *testing.T) {
	if args := agentTemplate(t, "--set=remedy.dryRun=true").Spec.Containers[0].Args; !slices.Contains(args, "--remedy-dry-run=true") {
		t.Errorf("the agent's arguments are %q", args)
	}
}

func TestNoRemedySettingOutlastsAnUpgrade(t *testing.T) {
	off := variablesOf(agentTemplate(t).Spec)
	for name, want := range map[string]string{"GPUWITNESS_REMEDY": "", "GPUWITNESS_REMEDY_DRY_RUN": "false", "GPUWITNESS_REMEDY_BUDGET": "1"} {
		if got, isStated := off[name]; !isStated || got != want {
			t.Errorf("with no remedy, %s is %q (stated: %v), want %q", name, got, isStated, want)
		}
	}

	// Helm 4 cannot overwrite a variable that `kubectl set env` has set, but a flag wins over it.
	on := agentTemplate(t, "--set=remedy.taint=true").Spec
	want := []string{"agent", "--remedy=taint", "--remedy-budget=1", "--remedy-dry-run=false", "--remedy-status-taint=false"}
	if got := on.Containers[0].Args; !slices.Equal(got, want) {
		t.Errorf("with a remedy, the arguments are %q, want %q", got, want)
	}
	for name := range variablesOf(on) {
		if strings.HasPrefix(name, "GPUWITNESS_REMEDY") {
			t.Errorf("with a remedy, the chart sets %s", name)
		}
	}
}

func TestApplyingThePlainManifestAgainLeavesRemediesOn(t *testing.T) {
	if strings.Contains(textOf(t, "../../deploy/gpuwitness.yaml"), "GPUWITNESS_REMEDY") {
		t.Error("it names a remedy variable, and so would undo `kubectl set env`")
	}
}

func TestChartNeverClaimsThePlainManifestsRemedyRights(t *testing.T) {
	chart, err := helmTemplate(t, "--set=remedy.taint=true,remedy.evict=true")
	noError(t, err)
	names := regexp.MustCompile(`(?m)^metadata:\n  name: .*\n`).FindAllString(textOf(t, "../../deploy/remedies.yaml"), -1)
	if len(names) == 0 {
		t.Fatal("deploy/remedies.yaml has no objects")
	}
	for _, name := range names {
		if strings.Contains(chart, name) {
			t.Errorf("both have an object with %s", name)
		}
	}
}

func TestAdmissionPoliciesFollowWhatTheClusterServes(t *testing.T) {
	const (
		servesBeta = "--api-versions=admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy"
		confines   = "v1 ValidatingAdmissionPolicy"
	)
	for flags, want := range map[string][]string{
		"--kube-version=1.29.9":              nil,
		"--kube-version=v1.30.2-eks-db838b0": {confines},
		servesBeta:                           {confines, "v1beta1 MutatingAdmissionPolicy"},
		servesBeta + " " + servesInjection:   {"v1 MutatingAdmissionPolicy", confines},
		servesInjection + " --set=injection.enabled=false,confinement.enabled=false": nil,
	} {
		policies := map[string]bool{}
		for _, object := range chartObjects(t, strings.Fields(flags)...) {
			if kind := object.GetObjectKind().GroupVersionKind(); strings.HasSuffix(kind.Kind, "AdmissionPolicy") {
				policies[kind.Version+" "+kind.Kind] = true
			}
		}
		if got := slices.Sorted(maps.Keys(policies)); !slices.Equal(got, want) {
			t.Errorf("with %s the policies are %q, want %q", flags, got, want)
		}
	}
}

func TestEveryObjectFollowsTheReleasesNameAndNamespace(t *testing.T) {
	// YAML would take either name for a number.
	text, err := exec.CommandContext(t.Context(), "helm", "template", "007", chartSource, "--namespace=1e3", servesInjection, "--kube-version=1.36.0",
		"--set=preset=openshift,remedy.taint=true,policy.xids.92=none,repair.enabled=true", inlineJob).Output()
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{`namespace: "1e3"`, `instance: "007"`, "system:serviceaccount:1e3:007-gpuwitness"} {
		if !bytes.Contains(text, []byte(want)) {
			t.Errorf("nothing has %s", want)
		}
	}
	if stray := regexp.MustCompile(`(?m)^ {2,6}(name|namespace|serviceAccountName|policyName): "?(gpuwitness.*|1e3)$`).Find(text); stray != nil {
		t.Errorf("this does not follow them: %s", stray)
	}
}
