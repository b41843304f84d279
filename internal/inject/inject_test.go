package inject

import (
	"flag"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
)

var update = flag.Bool("update", false, "write the .out files anew")

var everything = Options{Image: "gpuwitness:1", Readiness: true}

func mustFilter(t *testing.T, text string, options Options) Result {
	t.Helper()
	result, err := Filter(strings.NewReader(text), options)
	if err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return result
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// gpuPod has one GPU container, with more fields for it and for the pod.
func gpuPod(container, pod string) string {
	return "kind: Pod\nmetadata: {name: a}\nspec:\n  containers:\n  - name: a\n    resources: {limits: {nvidia.com/gpu: 1}}\n    " + container + "\n  " + pod + "\n"
}

func filterPod(t *testing.T, text string, options Options) corev1.Pod {
	t.Helper()
	var pod corev1.Pod
	if err := yaml.UnmarshalStrict([]byte(mustFilter(t, text, options).Text), &pod); err != nil {
		t.Fatal(err)
	}
	return pod
}

func TestOnlyTheProbeIsAddedHoweverTheTextIsWritten(t *testing.T) {
	inputs, _ := filepath.Glob("testdata/*.in.*")
	if len(inputs) == 0 {
		t.Fatal("no inputs")
	}
	crlf := func(text string) string { return strings.ReplaceAll(text, "\n", "\r\n") }
	for _, input := range inputs {
		text, golden := read(t, input), strings.Replace(input, ".in.", ".out.", 1)
		if *update {
			if err := os.WriteFile(golden, []byte(mustFilter(t, text, everything).Text), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		want := read(t, golden)
		utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		for name, c := range map[string][2]string{
			"as it is":      {text, want},
			"a second time": {want, want},
			"CRLF":          {crlf(text), crlf(want)},
			"BOM":           {"\ufeff" + text, want},
			"UTF-16":        {utf16, want},
			"no last break": {strings.TrimSuffix(text, "\n"), strings.TrimSuffix(want, "\n")},
		} {
			if diff := cmp.Diff(c[1], mustFilter(t, c[0], everything).Text); diff != "" {
				t.Errorf("%s, %s (-want +got):\n%s", input, name, diff)
			}
		}
	}
}

func TestDocumentsComeOutAsEachWouldAlone(t *testing.T) {
	pod := gpuPod("", "")
	wired := mustFilter(t, pod, everything).Text
	for _, between := range []string{
		"---\n", "--- # a comment\n", "...\n---\n", "---\n\n---\n# nothing\n---\n", "...\n%YAML 1.1\n%TAG ! tag:a,2026:\n---\n",
		"---\nkind: A\n---b: |\n  ---\n---\n",
	} {
		got := mustFilter(t, between[strings.IndexAny(between, "-%"):]+pod+between+pod, everything)
		if diff := cmp.Diff(between[strings.IndexAny(between, "-%"):]+wired+between+wired, got.Text); diff != "" {
			t.Errorf("%q (-want +got):\n%s", between, diff)
		}
	}
}

func TestEveryKindWithAPodTemplateIsWired(t *testing.T) {
	const template = "{spec: {containers: [{name: a, resources: {limits: {nvidia.com/gpu: 1}}}]}}"
	for _, object := range []string{
		"kind: PodTemplate, template: T",
		"kind: StatefulSet, apiVersion: apps/v1, spec: {template: T}",
		"kind: ReplicationController, apiVersion: v1, spec: {template: T}",
		"kind: List, items: [{kind: Service}, {kind: List, items: [{kind: Job, spec: {template: T}}]}]",
		"kind: PyTorchJob, apiVersion: kubeflow.org/v1, spec: {pytorchReplicaSpecs: {Master: {template: T}, Worker: {template: T}}}",
		"kind: RayJob, apiVersion: ray.io/v1, spec: {rayClusterSpec: {workerGroupSpecs: [{template: T}]}}",
	} {
		text := "{" + strings.ReplaceAll(object, ": T", ": "+template) + "}"
		if got := mustFilter(t, text, everything).Text; strings.Count(got, wiring.Installer) != strings.Count(object, ": T") {
			t.Errorf("%s became %s", object, got)
		}
	}
}

// KAI gives a fraction to the first container, unless an annotation names another
// (docs/gpu-sharing in its repository).
func TestFractionsAndDeviceClassesAreGPUs(t *testing.T) {
	for _, c := range []struct{ annotations, limits, want string }{
		{"gpu-fraction: '0.5'", "", "first"},
		{"gpu-memory: '2000'", "", "first"},
		{"gpu-memory: '2000', gpu-fraction-container-name: second", "", "second"},
		{"gpu-fraction: '0.5', gpu-fraction-container-name: sidecar", "", "sidecar"},
		{"gpu-fraction-container-name: second", "", ""},
		{"", "deviceclass.resource.kubernetes.io/gpu.nvidia.com: 1", "second"},
		{"", "deviceclass.resource.kubernetes.io/nic.example.com: 1", ""},
	} {
		spec := filterPod(t, "kind: Pod\nmetadata: {annotations: {"+c.annotations+"}}\nspec:\n"+
			"  initContainers: [{name: sidecar, restartPolicy: Always}]\n"+
			"  containers: [{name: first}, {name: second, resources: {limits: {"+c.limits+"}}}]\n", everything).Spec
		var wired []string
		for _, container := range slices.Concat(spec.InitContainers, spec.Containers) {
			if wiring.Of(&container).Liveness {
				wired = append(wired, container.Name)
			}
		}
		if got := strings.Join(wired, " "); got != c.want {
			t.Errorf("%s%s: the probe went to %q, want %q", c.annotations, c.limits, got, c.want)
		}
	}
}

func TestASandboxedContainerIsToldWhoItIs(t *testing.T) {
	fromField := func(name, path string) corev1.EnvVar {
		return corev1.EnvVar{Name: name, ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: path}}}
	}
	host, uid := fromField("GPUWITNESS_HOST", "status.hostIP"), fromField("GPUWITNESS_POD_UID", "metadata.uid")
	const sandboxed = "runtimeClassName: gvisor"
	for text, want := range map[string][]corev1.EnvVar{
		gpuPod("", ""):        {host},
		gpuPod("", sandboxed): {host, uid, {Name: "GPUWITNESS_CONTAINER", Value: "a"}},
		gpuPod("env: [{name: GPUWITNESS_CONTAINER, value: b}]", sandboxed): {{Name: "GPUWITNESS_CONTAINER", Value: "b"}, host, uid},
	} {
		if diff := cmp.Diff(want, filterPod(t, text, everything).Spec.Containers[0].Env); diff != "" {
			t.Errorf("%s(-want +got):\n%s", text, diff)
		}
	}
}

func TestAFoldedCheckIsNoStricterThanItWas(t *testing.T) {
	const timings = "initialDelaySeconds: 90, periodSeconds: 7, failureThreshold: 9, terminationGracePeriodSeconds: 11"
	for _, c := range []struct {
		handler, pod, command string
		timeout               int32
	}{
		{"httpGet: {port: 80}", "", "--also-timeout 5s --also http://:80", 600},
		{"httpGet: {port: web, path: health?full=1, httpHeaders: []}, timeoutSeconds: 10", "", "--also-timeout 14s --also http://:8000/health?full=1", 600},
		{"httpGet: {port: 1, scheme: HTTPS, path: '/a b/100%'}", "", "--also-timeout 5s --also https://:1/a%20b/100%25", 600},
		{"httpGet: {port: 1, host: '::1'}", "hostNetwork: true", "--also-timeout 5s --also http://[::1]:1", 600},
		{"exec: {command: [check, $(A), --]}, timeoutSeconds: 900", "", "--also-timeout 904s -- check $(A) --", 1024},
	} {
		text := gpuPod("ports: [{name: web, containerPort: 8000}]\n    livenessProbe: {"+strings.Replace(c.handler, "health?full=1", "'health?full=1'", 1)+", "+timings+"}", c.pod)
		got := filterPod(t, text, Options{Image: "a", FailOn: "any", Port: 9000}).Spec.Containers[0]
		want := &corev1.Probe{TimeoutSeconds: c.timeout}
		if err := yaml.Unmarshal([]byte("{"+timings+"}"), want); err != nil {
			t.Fatal(err)
		}
		want.Exec = &corev1.ExecAction{Command: strings.Fields("/gpuwitness/gpuwitness-probe live --fail-on any --port 9000 " + c.command)}
		if diff := cmp.Diff(want, got.LivenessProbe); diff != "" {
			t.Errorf("%s (-want +got):\n%s", c.handler, diff)
		}
		_, isSure := wiring.QuestionOf(&corev1.Pod{}, &got)
		if w := wiring.Of(&got); !isSure || w.Readiness || w.FailOn != "any" || len(w.Flaws) > 0 {
			t.Errorf("%s is wired as %+v", c.handler, w)
		}
	}
}

func TestWhatCannotBeFoldedIsLeftWithAWarning(t *testing.T) {
	for text, words := range map[string]string{
		gpuPod("livenessProbe: {tcpSocket: {port: 1}}", ""):                                       "line 7: Pod/a: the livenessProbe of container a is left as it is",
		gpuPod("livenessProbe: {grpc: {port: 1}}", ""):                                            "grpc",
		gpuPod("livenessProbe: {httpGet: {port: 1, httpHeaders: [{name: A, value: b}]}}", ""):     "httpHeaders",
		gpuPod("livenessProbe: {httpGet: {port: 1, protocol: HTTP2}}", ""):                        "protocol",
		gpuPod("livenessProbe: {httpGet: {port: 1, host: 127.0.0.1}}", ""):                        "from the node",
		gpuPod("livenessProbe: {httpGet: {port: web}}", ""):                                       `no port "web"`,
		gpuPod("livenessProbe: {periodSeconds: 1}", ""):                                           "exactly one",
		gpuPod("volumeMounts: [{name: data, mountPath: /gpuwitness/}]", ""):                       "something else",
		gpuPod("", "volumes: [{name: gpuwitness, configMap: {name: a}}]"):                         "another volume",
		gpuPod("", "os: {name: windows}"):                                                         "Linux",
		"apiVersion: serving.knative.dev/v1\n" + gpuPod("", ""):                                   "Knative",
		"apiVersion: example.com/v1\n" + gpuPod("ports: '{{ports}}'", ""):                         "not a valid pod spec",
		"{kind: InferenceService, spec: {predictor: {resources: {limits: {nvidia.com/gpu: 1}}}}}": "by hand",
	} {
		got := mustFilter(t, text, Options{Image: "a"})
		if got.Text != text || len(got.Warnings) != 1 || !strings.Contains(got.Warnings[0], words) {
			t.Errorf("%s\ngot %+v, want it unchanged and one warning with %q", text, got, words)
		}
	}
}

func TestTheInstallerCostsThePodNothingAndLetsItShrink(t *testing.T) {
	const guaranteed = "requests: {cpu: 4}, limits: {nvidia.com/gpu: 1, cpu: 4, memory: 1Gi}"
	for _, c := range []struct{ size, resources, pod, want string }{
		{SizeAuto, "limits: {nvidia.com/gpu: 1}", "", ""},
		{SizeAuto, "requests: {cpu: 2, memory: 8Gi}, limits: {nvidia.com/gpu: 1, cpu: 4, hugepages-2Mi: 2Mi}", "", "requests: {cpu: 100m, memory: 128Mi}, limits: {cpu: 100m}"},
		{SizeAuto, "requests: {cpu: 10m, memory: 0}, limits: {nvidia.com/gpu: 1, cpu: 4}", "", "requests: {cpu: 10m, memory: 0}, limits: {cpu: 100m}"},
		{SizeAuto, "limits: {nvidia.com/gpu: 1, cpu: 1, memory: 1Gi, ephemeral-storage: 1G}", "", "limits: {cpu: 1, memory: 1Gi, ephemeral-storage: 1G}"},
		{SizeAuto, guaranteed, "", "requests: {cpu: 3999m}, limits: {cpu: 3999m, memory: 1Gi}"},
		{SizeAuto, guaranteed, "- name: burstable", "requests: {cpu: 100m}, limits: {cpu: 100m, memory: 128Mi}"},
		{SizeSmall, guaranteed, "", "requests: {cpu: 100m}, limits: {cpu: 100m, memory: 128Mi}"},
		{SizeWorkload, "requests: {cpu: 2}, limits: {nvidia.com/gpu: 1, cpu: 4}", "", "requests: {cpu: 2}, limits: {cpu: 4}"},
	} {
		var wanted corev1.ResourceRequirements
		if err := yaml.Unmarshal([]byte("{"+c.want+"}"), &wanted); err != nil {
			t.Fatal(err)
		}
		pod := filterPod(t, strings.Replace(gpuPod("", c.pod), "limits: {nvidia.com/gpu: 1}", c.resources, 1), Options{Image: "a", InstallerSize: c.size})
		if diff := cmp.Diff(wanted, pod.Spec.InitContainers[0].Resources); diff != "" {
			t.Errorf("%+v (-want +got):\n%s", c, diff)
		}
	}
}

func TestASmallInstallerComesWithTheCureForALimitRange(t *testing.T) {
	text := strings.Replace(gpuPod("", ""), "limits: {nvidia.com/gpu: 1}", "requests: {cpu: 2}, limits: {nvidia.com/gpu: 1}", 1)
	for size, want := range map[string]bool{SizeAuto: true, SizeWorkload: false} {
		notes := mustFilter(t, text, Options{Image: "a", InstallerSize: size}).Notes
		if got := strings.Contains(strings.Join(notes, "\n"), "--installer-size=workload"); got != want {
			t.Errorf("%s: the notes are %q", size, notes)
		}
	}
}

func TestAPrivateImageGetsItsSecretOnce(t *testing.T) {
	options := Options{Image: "a", PullSecrets: []string{"ours", "123", "123"}}
	for pod, want := range map[string][]corev1.LocalObjectReference{
		"": {{Name: "ours"}, {Name: "123"}},
		"imagePullSecrets: [{name: theirs}, {name: ours}]": {{Name: "theirs"}, {Name: "ours"}, {Name: "123"}},
	} {
		if got := filterPod(t, gpuPod("", pod), options).Spec.ImagePullSecrets; !slices.Equal(got, want) {
			t.Errorf("%q: got %v, want %v", pod, got, want)
		}
	}
}

func TestWhatTheAdditionsNeedIsSaidOnce(t *testing.T) {
	const private, upgrade = "--image-pull-secret", "deleteEmptyDir=true"
	bare, withSecret := gpuPod("", ""), Options{Image: "a", PullSecrets: []string{"ours"}}
	for _, c := range []struct {
		text    string
		options Options
		want    []string
	}{
		{bare + "---\n" + bare, everything, []string{private, upgrade}},
		{bare, withSecret, []string{upgrade}},
		{gpuPod("", "volumes: [{name: shm, emptyDir: {}}]"), withSecret, nil},
		{mustFilter(t, bare, everything).Text, everything, nil},
	} {
		var stderr strings.Builder
		if err := mustFilter(t, c.text, c.options).Print(io.Discard, &stderr); err != nil {
			t.Fatal(err)
		}
		if !slices.EqualFunc(slices.Collect(strings.Lines(stderr.String())), c.want, strings.Contains) {
			t.Errorf("%s\nsaid %q, want a line for each of %q", c.text, &stderr, c.want)
		}
	}
}

func TestTheInstallerNeverRunsAsRoot(t *testing.T) {
	user := func(container, pod string, options Options) *int64 {
		return filterPod(t, gpuPod(container, pod), options).Spec.InitContainers[0].SecurityContext.RunAsUser
	}
	got := []int64{
		*user("", "securityContext: {runAsUser: 0}", everything),
		*user("", "securityContext: {runAsUser: 7}", everything),
		*user("securityContext: {runAsUser: 8}", "securityContext: {runAsUser: 7}", everything),
	}
	if want := []int64{65532, 7, 8}; !slices.Equal(got, want) {
		t.Errorf("the users are %v, want %v", got, want)
	}
	if id := user("", "", Options{Image: "a", AssignedUser: true}); id != nil {
		t.Errorf("an assigned user is %d", *id)
	}
}

func TestReadinessCanBeAddedLater(t *testing.T) {
	first := mustFilter(t, gpuPod("", ""), Options{Image: "a"}).Text
	spec := filterPod(t, first, everything).Spec
	container := spec.Containers[0]
	if n := len(spec.InitContainers) * len(spec.Volumes) * len(container.Env) * len(container.VolumeMounts); n != 1 || !wiring.Of(&container).Readiness {
		t.Errorf("got %+v, want one of each, and readiness", spec)
	}
}

func TestBadInputIsRefusedWithItsLine(t *testing.T) {
	good := gpuPod("", "") + "---\n" // nine lines
	levels := []string{"kind: A\na: &a [x, x, x, x, x, x, x, x, x, x]\n"}
	for _, name := range "bcdefghij" {
		levels = append(levels, string(name)+": &"+string(name)+" ["+strings.Repeat("*"+string(name-1)+", ", 10)+"]\n")
	}
	bomb := strings.Join(levels, "")
	for text, words := range map[string]string{
		good + "kind: A\nspec:\n\tb: c\n":                       "line 12: ",
		good + "kind: A\nb: *c\n":                               "line 11: unknown anchor",
		good + "replicaCount: 1\n":                              "line 10: not a Kubernetes object",
		good + "NAME   READY\n":                                 "line 10: not a Kubernetes object",
		good + "kind: caf\xe9\n":                                "line 10: not UTF-8",
		good + "kind: A\nb: \x01\n":                             "line 11: control characters",
		good + gpuPod("env: none", ""):                          "line 16: Pod/a: not a valid pod spec: containers.env cannot be a string",
		"kind: Job\nspec: {template: {spec: {containers: a}}}":  "line 2: Job/: not a valid pod spec",
		"{\"kind\": \"Pod\",\n\"spec\": {":                      "line 2: ",
		"kind: A\nb: &b [*b]\n":                                 "line 2: the alias *b contains itself",
		bomb:                                                    "aliases stand for more",
		good + "kind: A\nb: " + strings.Repeat("c", 4<<20):      "line 9: this document is over the limit of 4 MiB",
		"{}\n\n{\"a\": \"" + strings.Repeat("c", 4<<20) + "\"}": "line 3: this document is over the limit of 4 MiB",
		"kind: A\nb: &b c\n---\nkind: A\nb: *b\n":               "line 5: unknown anchor",
		"{\"kind\": \"A\"}\r\n\r\n{\"kind\": \"A\"} {\r\n}":     "line 3: not a Kubernetes object",
		strings.Repeat("#", largestInput+1):                     "over the limit",
	} {
		got, err := Filter(strings.NewReader(text), everything)
		if err == nil || !strings.Contains(err.Error(), words) || got.Text != "" {
			t.Errorf("%.200s\ngot %v, want an error with %q", text, err, words)
		}
	}
}
