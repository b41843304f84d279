//go:build e2e

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	resourcehelper "k8s.io/component-helpers/resource"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
)

const (
	probeInstaller = "install-gpuwitness-probe"
	injectedProbe  = "/gpuwitness/gpuwitness-probe"
)

// inFull spells out the words that keep the tests' pods short.
var inFull = strings.NewReplacer(
	"ONE_GPU", "image: app:1, resources: {limits: {nvidia.com/gpu: 1}}",
	"LOCKED", "allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}",
	"SECCOMP", "seccompProfile: {type: RuntimeDefault}",
	"\t", " ", // YAML allows no tabs
)

// admitPods returns the pods as the API server would store them. label is the
// pods' own value for injectLabel, if any. A spec may end in ANNOTATED and a map.
func admitPods(t *testing.T, namespace, label string, specs ...string) (pods []corev1.Pod) {
	t.Helper()
	var input strings.Builder
	for _, spec := range specs {
		var pod corev1.Pod
		pod.APIVersion, pod.Kind, pod.Name = "v1", "Pod", "pod"
		spec, annotations, _ := strings.Cut(inFull.Replace(spec), " ANNOTATED ")
		if err := errors.Join(yaml.UnmarshalStrict([]byte(spec), &pod.Spec), yaml.UnmarshalStrict([]byte(annotations), &pod.Annotations)); err != nil {
			t.Fatalf("%v in %s", err, spec)
		}
		pod.Spec.AutomountServiceAccountToken = new(false) // its volume's name is random
		if label != "" {
			pod.Labels = map[string]string{injectLabel: label}
		}
		if err := json.NewEncoder(&input).Encode(pod); err != nil {
			t.Fatal(err)
		}
	}
	output, err := run(strings.NewReader(input.String()), "kubectl", "create", "-n", namespace, "--dry-run=server", "-f", "-", "-o", "json")
	if err != nil {
		t.Fatal(err)
	}
	decoder := json.NewDecoder(strings.NewReader(output))
	for range specs {
		var pod corev1.Pod
		if err := decoder.Decode(&pod); err != nil {
			t.Fatal(err)
		}
		pods = append(pods, pod)
	}
	return pods
}

func hasInstaller(pod corev1.Pod) bool {
	return len(pod.Spec.InitContainers) > 0 && pod.Spec.InitContainers[0].Name == probeInstaller
}

// awaitInjection waits until the API server has heard of a policy or a label.
func awaitInjection(t *testing.T, namespace, spec string) {
	t.Helper()
	waitFor(t, "the namespace's service account", func() error {
		_, err := run(nil, "kubectl", "get", "serviceaccount", "default", "-n", namespace)
		return err
	})
	waitFor(t, "injection", func() error {
		if !hasInstaller(admitPods(t, namespace, "", spec)[0]) {
			return errors.New("a pod gets no probe")
		}
		return nil
	})
}

// An injectionCase is a pod's spec, and the containers that should get the probe.
type injectionCase struct{ name, spec, wired string }

// wantWired compares each pod with itself, opted out.
func wantWired(t *testing.T, namespace string, cases ...injectionCase) []corev1.Pod {
	t.Helper()
	var specs []string
	for _, c := range cases {
		specs = append(specs, c.spec)
	}
	plain, injected := admitPods(t, namespace, "false", specs...), admitPods(t, namespace, "", specs...)
	for i, c := range cases {
		before, after := &plain[i], &injected[i]
		if before.Status.QOSClass != after.Status.QOSClass {
			t.Errorf("%s: the QoS class went from %s to %s", c.name, before.Status.QOSClass, after.Status.QOSClass)
		}
		for _, total := range []func(*corev1.Pod, resourcehelper.PodResourcesOptions) corev1.ResourceList{resourcehelper.PodRequests, resourcehelper.PodLimits} {
			if was, is := total(before, resourcehelper.PodResourcesOptions{}), total(after, resourcehelper.PodResourcesOptions{}); !equality.Semantic.DeepEqual(was, is) {
				t.Errorf("%s: the pod's resources went from %v to %v", c.name, was, is)
			}
		}
		want := before.Spec
		if c.wired != "" && hasInstaller(*after) {
			want = withProbes(want, after.Spec.InitContainers[0], strings.Fields(c.wired))
		}
		if hasInstaller(*after) != (c.wired != "") || !equality.Semantic.DeepEqual(want, after.Spec) {
			got, _ := yaml.Marshal(after.Spec)
			t.Errorf("%s: want the probe in %q, and no other change, but got:\n%s", c.name, c.wired, got)
		}
	}
	return injected
}

// withProbes returns what a spec should become.
func withProbes(spec corev1.PodSpec, installer corev1.Container, wired []string) corev1.PodSpec {
	probe := func(verb string) *corev1.Probe {
		return &corev1.Probe{
			ProbeHandler:  corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{injectedProbe, verb}}},
			PeriodSeconds: 5, TimeoutSeconds: 600, SuccessThreshold: 1, FailureThreshold: 3,
		}
	}
	for _, containers := range [][]corev1.Container{spec.Containers, spec.InitContainers} {
		for i := range containers {
			c := &containers[i]
			if !slices.Contains(wired, c.Name) {
				continue
			}
			c.LivenessProbe = probe("live")
			if c.ReadinessProbe == nil {
				c.ReadinessProbe = probe("ready")
			}
			if !slices.ContainsFunc(c.Env, func(v corev1.EnvVar) bool { return v.Name == "GPUWITNESS_HOST" }) {
				c.Env = append(c.Env, corev1.EnvVar{Name: "GPUWITNESS_HOST", ValueFrom: &corev1.EnvVarSource{
					FieldRef: &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: "status.hostIP"},
				}})
			}
			if spec.RuntimeClassName != nil {
				uid := &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: "metadata.uid"}}
				c.Env = append(c.Env, corev1.EnvVar{Name: "GPUWITNESS_POD_UID", ValueFrom: uid}, corev1.EnvVar{Name: "GPUWITNESS_CONTAINER", Value: c.Name})
			}
			c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: "gpuwitness", MountPath: "/gpuwitness", ReadOnly: true})
		}
	}
	spec.InitContainers = slices.Insert(spec.InitContainers, 0, installer)
	spec.Volumes = append(spec.Volumes, corev1.Volume{Name: "gpuwitness", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}}})
	if !slices.ContainsFunc(spec.ImagePullSecrets, func(s corev1.LocalObjectReference) bool { return s.Name == "registry" }) {
		spec.ImagePullSecrets = append(spec.ImagePullSecrets, corev1.LocalObjectReference{Name: "registry"})
	}
	return spec
}

var injectionCases = []injectionCase{
	{"best effort", `containers: [{name: a, ONE_GPU}, {name: logs, image: app:1}, {name: b, ONE_GPU}]`, "a b"},
	{"burstable", `containers: [{name: a, image: app:1, resources: {requests: {cpu: 250m}, limits: {nvidia.com/gpu: 1, ephemeral-storage: 1Gi}}}]`, "a"},
	{"burstable by a neighbour", `containers: [{name: a, ONE_GPU}, {name: logs, image: app:1, resources: {requests: {memory: 1Mi}}}]`, "a"},
	{"guaranteed", `containers: [{name: a, image: app:1, resources: {limits: {cpu: 500m, memory: 1Gi, hugepages-2Mi: 4Mi, nvidia.com/gpu: 8}}}]`, "a"},
	{"guaranteed as a pod", `{resources: {limits: {cpu: 2, memory: 1Gi}}, containers: [{name: a, ONE_GPU}]}`, "a"},
	{"burstable as a pod", `{resources: {limits: {cpu: 4}}, containers: [{name: a, image: app:1, resources: {limits: {cpu: 2, nvidia.com/gpu: 1}}}]}`, "a"},
	{"MIG", `containers: [{name: a, image: app:1, resources: {limits: {nvidia.com/mig-1g.10gb: 1}}}]`, "a"},
	{"shared", `containers: [{name: a, image: app:1, resources: {limits: {nvidia.com/gpu.shared: 1}}}]`, "a"},
	{"renamed", `containers: [{name: a, image: app:1, resources: {limits: {nvidia.com/a100: 1}}}]`, "a"},
	{"DRA", `{resourceClaims: [{name: gpu, resourceClaimName: gpu}], containers: [{name: a, image: app:1, resources: {claims: [{name: gpu}]}}, {name: b, image: app:1}]}`, "a"},
	{"DRA by its class", `containers: [{name: a, image: app:1, resources: {limits: {deviceclass.resource.kubernetes.io/gpu.nvidia.com: 1}}}]`, "a"},
	{"KAI's fraction", `containers: [{name: a, image: app:1}, {name: b, image: app:1}] ANNOTATED {gpu-fraction: "0.5"}`, "a"},
	{"KAI's memory", `containers: [{name: a, image: app:1}, {name: b, image: app:1}] ANNOTATED {gpu-memory: "2000", gpu-fraction-container-name: b}`, "b"},
	{"sandboxed", `{runtimeClassName: sandbox, containers: [{name: a, ONE_GPU}, {name: logs, image: app:1}, {name: b, ONE_GPU}]}`, "a b"},
	{"sidecar", `{initContainers: [{name: once, ONE_GPU}, {name: side, restartPolicy: Always, ONE_GPU}], containers: [{name: a, image: app:1}]}`, "side"},
	{"own readiness, address, mounts and secret", `{imagePullSecrets: [{name: registry}], volumes: [{name: v, emptyDir: {}}], containers: [{name: a, ONE_GPU,
		readinessProbe: {tcpSocket: {port: 80}}, env: [{name: GPUWITNESS_HOST, value: node}], volumeMounts: [{name: v, mountPath: /gpuwitness-data}]}]}`, "a"},
	{"own liveness", `containers: [{name: a, ONE_GPU, livenessProbe: {tcpSocket: {port: 80}}}, {name: b, ONE_GPU}]`, "b"},

	{"no GPU", `containers: [{name: a, image: app:1}]`, ""},
	{"zero GPUs", `containers: [{name: a, image: app:1, resources: {limits: {nvidia.com/gpu: 0}}}]`, ""},
	{"other devices", `containers: [{name: a, image: app:1, resources: {limits: {nvidia.com/hostdev: 1, nvidia.com/gpumem: 1, amd.com/gpu: 1}}}]`, ""},
	{"another class", `containers: [{name: a, image: app:1, resources: {limits: {deviceclass.resource.kubernetes.io/gpu.amd.com: 1}}}]`, ""},
	{"KAI's name with no fraction", `containers: [{name: a, image: app:1}] ANNOTATED {gpu-fraction-container-name: a}`, ""},
	{"KAI's fraction only at the start", `{initContainers: [{name: once, image: app:1}], containers: [{name: a, image: app:1}]}
		ANNOTATED {gpu-fraction: "0.5", gpu-fraction-container-name: once}`, ""},
	{"a GPU only at the start", `{initContainers: [{name: once, ONE_GPU}], containers: [{name: a, image: app:1}]}`, ""},
	{"volume's name taken", `{volumes: [{name: gpuwitness, emptyDir: {}}], containers: [{name: a, ONE_GPU}]}`, ""},
	{"installer's name taken", `containers: [{name: install-gpuwitness-probe, ONE_GPU}]`, ""},
	{"path taken", `{volumes: [{name: v, emptyDir: {}}], containers: [{name: a, ONE_GPU, volumeMounts: [{name: v, mountPath: /gpuwitness}]}]}`, ""},
	{"a mount below the path", `{volumes: [{name: v, emptyDir: {}}], containers: [{name: a, ONE_GPU, volumeMounts: [{name: v, mountPath: /gpuwitness/x}]}]}`, ""},
	{"Windows", `{os: {name: windows}, containers: [{name: a, ONE_GPU}]}`, ""},
}

func TestInjectionAddsTheProbeAndChangesNothingElse(t *testing.T) {
	const simplest = `containers: [{name: a, ONE_GPU}]`
	policy := mustRun(t, "helm", "template", "injection", chartDir, "--show-only=templates/injection.yaml", "--dry-run=server",
		"--set=imagePullSecrets[0].name=registry")
	apply := func(verb, namespace, objects string) {
		t.Helper()
		if _, err := run(strings.NewReader(objects), "kubectl", verb, "-n", namespace, "-f", "-"); err != nil {
			t.Fatal(err)
		}
	}
	n := &node{t: t}
	n.createNamespace("privileged")
	policy += "\n---\n{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: sandbox}, handler: runsc}\n"
	apply("create", n.namespace, policy)
	t.Cleanup(func() { apply("delete", n.namespace, policy) })
	kubectl(t, "label", "namespace", n.namespace, injectLabel+"=true")
	kubectl(t, "create", "secret", "generic", "registry", "-n", n.namespace)
	awaitInjection(t, n.namespace, simplest)
	for _, pod := range slices.DeleteFunc(wantWired(t, n.namespace, injectionCases...), func(pod corev1.Pod) bool { return !hasInstaller(pod) }) {
		for _, c := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
			if _, isSure := wiring.QuestionOf(&pod, &c); wiring.Asks(c.LivenessProbe) && !isSure {
				t.Errorf("the agent cannot tell that %v stops its container", c.LivenessProbe)
			}
		}
		if requests := pod.Spec.InitContainers[0].Resources.Requests; requests.Cpu().MilliValue() > 100 || requests.Memory().Value() > 128<<20 {
			t.Errorf("an installer requests %v, which VPA could not lower", requests)
		}
	}

	t.Log("a namespace that could not pull the private image is left alone")
	if hasInstaller(admitPods(t, "default", "true", simplest)[0]) {
		t.Error("a pod gets an installer that cannot start")
	}
	kubectl(t, "create", "secret", "generic", "registry", "-n", "default")
	t.Cleanup(func() { kubectl(t, "delete", "secret", "registry", "-n", "default") })

	t.Log("a pod's own label decides")
	// The API server may hear of that binding later than of the namespaces'.
	waitFor(t, "injection by the pod's label", func() error {
		if !hasInstaller(admitPods(t, "default", "true", simplest)[0]) {
			return errors.New("a pod gets no probe")
		}
		return nil
	})
	for _, c := range []struct {
		namespace, label string
		want             bool
	}{{"default", "", false}, {n.namespace, "true", true}, {n.namespace, "no", false}} {
		if got := hasInstaller(admitPods(t, c.namespace, c.label, simplest)[0]); got != c.want {
			t.Errorf("in %s, a pod labelled %q: injected is %t", c.namespace, c.label, got)
		}
	}

	t.Log("under Pod Security restricted, a quota with no room to spare, and a LimitRange")
	kubectl(t, "label", "namespace", n.namespace, "--overwrite", "pod-security.kubernetes.io/enforce=restricted")
	kubectl(t, "create", "quota", "compute", "-n", n.namespace, "--hard=requests.cpu=4,limits.cpu=4,requests.memory=2Gi,limits.memory=2Gi,requests.nvidia.com/gpu=1")
	kubectl(t, "wait", "quota/compute", "-n", n.namespace, `--for=jsonpath={.status.hard.limits\.cpu}`, "--timeout=100s")
	apply("create", n.namespace, `{"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "range"}, "spec": {"limits": [{"type": "Container",
		"min": {"cpu": 1, "memory": "1Gi"}, "max": {"cpu": 4, "memory": "2Gi"}, "maxLimitRequestRatio": {"cpu": 1}}]}}`)
	// The policy hears of the LimitRange a moment after the plugin that enforces it.
	const locked = `{securityContext: {runAsNonRoot: true, SECCOMP}, containers: [{name: a, ONE_GPU, securityContext: {LOCKED}}]}`
	waitFor(t, "the minimum", func() error {
		_, err := run(strings.NewReader("{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: "+inFull.Replace(locked)+"}"),
			"kubectl", "create", "-n", n.namespace, "--dry-run=server", "-f", "-")
		return err
	})
	pods := wantWired(t, n.namespace,
		injectionCase{"the whole quota", `{securityContext: {runAsNonRoot: true, SECCOMP},
			containers: [{name: a, image: app:1, securityContext: {LOCKED}, resources: {limits: {cpu: 4, memory: 2Gi, nvidia.com/gpu: 1}}}]}`, "a"},
		injectionCase{"the minimum, and the pod's user", `{securityContext: {runAsNonRoot: true, runAsUser: 1000, SECCOMP},
			containers: [{name: a, image: app:1, securityContext: {LOCKED}, resources: {limits: {cpu: 1, memory: 1Gi, nvidia.com/gpu: 1}}}]}`, "a"},
		injectionCase{"the defaults, and a user as OpenShift assigns", `containers: [{name: a, ONE_GPU,
			securityContext: {LOCKED, SECCOMP, runAsNonRoot: true, runAsUser: 1000680000}}]`, "a"},
	)
	var got []string
	for _, pod := range slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !hasInstaller(pod) }) {
		installer := pod.Spec.InitContainers[0]
		got = append(got, fmt.Sprint(*installer.SecurityContext.RunAsUser, " ", installer.Resources.Limits.Cpu(), " ",
			pod.Annotations["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"]))
	}
	if want := []string{"65532 1001m gpuwitness", "1000 1 gpuwitness", "1000680000 1001m gpuwitness"}; !slices.Equal(got, want) {
		t.Errorf("the installers' users, CPUs and annotations are %q, want %q", got, want)
	}
}
