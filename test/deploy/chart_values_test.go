//go:build deploy

package deploy

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
)

func TestWrongValueFailsAndIsNamed(t *testing.T) {
	for values, name := range map[string]string{
		"remedies=taint":                            "remedies",
		"remedy.tiant=true":                         "tiant",
		"remedy.taint=yes":                          "taint",
		"remedy.budget=-1":                          "budget",
		"remedy.budget=101%":                        "budget",
		"remedy=null":                               "remedy",
		"preset=aws":                                "preset",
		"failOn=all":                                "failOn",
		"onFault=restart-gang":                      "onFault",
		"cri.socket=unix:///run/crio/crio.sock":     "socket",
		"cri.socket=/containerd.sock":               "socket",
		"hostPaths.pods=/":                          "pods",
		"port=70000":                                "port",
		"image.repository=example.com/agent:1":      "repository",
		"image.digest=abc":                          "digest",
		"imagePullSecrets={registry}":               "imagePullSecrets",
		"injection.enabled=on":                      "enabled",
		"injection.timeoutSeconds=1":                "timeoutSeconds",
		"injection.resources={nvidia.com/(}":        "resources",
		"policy.xids.109=reset":                     "109",
		"policy.sxids.20034=restart-application":    "20034",
		"repairCondition=GPUReady":                  "repairCondition",
		"dcgm.address=localhost":                    "address",
		"hostPaths.state=state":                     "state",
		"resources.limits.memory=1GB":               "memory",
		"resources.limits.memory=512m":              "memory",
		`resources.limits.nvidia\.com/gpu=1`:        "nvidia.com/gpu",
		"nodeSelector.gpu=true":                     "nodeSelector",
		"metrics.tokenSecret=My_Token":              "tokenSecret",
		"dnsPolicy=ClusterFirst":                    "dnsPolicy",
		"podMonitor.interval=30":                    "interval",
		"updateStrategy.rollingUpdate.maxSurge=all": "maxSurge",

		"repair.jobs.test=x":                           "test",
		"repair.jobs.reset.kind=Pod":                   "reset",
		"repair.jobs.reset=reset.yaml":                 "--set-file",
		"repair.dryRun=true":                           "repair.enabled",
		"repair.enabled=true,controller.enabled=false": "controller.enabled",
		"controller.keepDays=0":                        "keepDays",
		"controller.resources.limits.memory=1GB":       "memory",
		"crds.install=yes":                             "install",

		"injection.enabled=true":                   "injection.enabled",
		"confinement.enabled=true":                 "confinement.enabled",
		"remedy.dryRun=true,cri.enabled=false":     "remedy.dryRun",
		"remedy.statusTaint=true":                  "remedy.taint",
		"onFault=restart,privileged=false":         "cri.enabled=true",
		"onFault=evict":                            "remedy.evict",
		"cri.enabled=false,cri.socket=/run/c.sock": "cri.socket",
		"cri.socket=/host/run/crio/crio.sock":      "without /host",
		"repairCondition=GPUDegraded=True":         "repairCondition",
		"repairCondition=Ready=False":              "repairCondition",
		"privileged=false,nvml.enabled=false":      "nvml.enabled",
		"privileged=false,kmsg.path=/dev/kmsg":     "kmsg.path",
		"privileged=false,nvml.driverRoot=/host":   "nvml.driverRoot",
		"kmsg.enabled=false,kmsg.path=/log":        "kmsg.path",
		"nvml.enabled=false,nvml.library=/l":       "nvml.library",
		"dcgm.library=/l":                          "dcgm.address",
		"dcgm.address=localhost:99999":             "dcgm.address",
		"extraArgs={--remedy=taint}":               "remedy.taint",
		"extraEnv[0].name=GPUWITNESS_LISTEN":       "set port",
		"extraEnv[0].name=GPUWITNESS_NODE_NAME":    "GPUWITNESS_NODE_NAME",
		"serviceAccount.create=false":              "serviceAccount.name",
	} {
		t.Run(values, func(t *testing.T) {
			t.Parallel()
			if _, err := helmTemplate(t, "--kube-version=1.29.0", "--set="+values); err == nil || !strings.Contains(err.Error(), name) {
				t.Errorf("want an error that names %s, got: %v", name, err)
			}
		})
	}
}

func TestAgentLandsOnGPUNodesOnly(t *testing.T) {
	const pool = `--set-json=affinity={"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution":
		{"nodeSelectorTerms": [{"matchExpressions": [{"key": "pool", "operator": "Exists"}]}]}}}`
	const preference = `--set-json=affinity={"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution":
		[{"weight": 1, "preference": {"matchExpressions": [{"key": "pool", "operator": "Exists"}]}}]}}`
	for _, c := range []struct{ flag, yes, no string }{
		{"--set=preset=", "nvidia.com/gpu.present=true", "pool=cpu"},
		{"--set=preset=gke", "cloud.google.com/gke-accelerator=nvidia-l4", "cloud.google.com/gke-nodepool=cpu"},
		{"--set=preset=eks", "node.kubernetes.io/instance-type=p5.48xlarge", "node.kubernetes.io/instance-type=g4ad.xlarge"},
		{"--set=preset=gpu-operator", "nvidia.com/gpu.present=true", "nvidia.com/gpu.present=true nvidia.com/gpu.workload.config=vm-passthrough"},
		{"--set=nodeSelector.pool=a", "gpuwitness.io/enabled=true pool=a", "pool=a"},
		{pool, "pool=a", "nvidia.com/gpu.present=true"},
		{preference, "nvidia.com/gpu.present=true", "pool=a"},
	} {
		required := nodeaffinity.GetRequiredNodeAffinity(&corev1.Pod{Spec: agentTemplate(t, c.flag).Spec})
		for labels, want := range map[string]bool{c.yes: true, c.no: false} {
			node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"kubernetes.io/os": "linux"}}}
			for label := range strings.FieldsSeq(labels) {
				key, value, _ := strings.Cut(label, "=")
				node.Labels[key] = value
			}
			if got, err := required.Match(node); got != want || err != nil {
				t.Errorf("with %s, a node with %s matches: %t (%v)", c.flag, labels, got, err)
			}
		}
	}
}

func TestEachPresetRendersWithAndWithoutPrivileges(t *testing.T) {
	for preset, want := range map[string]struct{ privileged, not string }{
		"gpu-operator":     {"path: /dev", `runtimeClassName: "nvidia"`},
		"gpu-operator-nri": {"vm-passthrough", "nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all"},
		"host-driver":      {`value: "/host"`, "NVIDIA_VISIBLE_DEVICES"},
		"gke":              {"kind: ResourceQuota", "kind: ResourceQuota"},
		"eks":              {"p5.48xlarge", "p5.48xlarge"},
		"k3s":              {`path: "/var/lib/kubelet/pod-resources"`, `runtimeClassName: "nvidia"`},
		"rke2":             {`path: "/var/lib/kubelet/pods"`, `runtimeClassName: "nvidia"`},
		"k0s":              {"/var/lib/k0s/kubelet/pod-resources", `path: "/var/lib/kubelet/device-plugins"`},
		"microk8s":         {"/var/snap/microk8s/common/var/lib/kubelet/pod-resources", `path: "/var/lib/kubelet/device-plugins"`},
		"talos":            {`{path: "/var/lib/gpuwitness"}`, `runtimeClassName: "nvidia"`},
		"openshift":        {"system:openshift:scc:privileged", "type: spc_t"},
	} {
		for isPrivileged, line := range map[bool]string{true: want.privileged, false: want.not} {
			values := fmt.Sprintf("preset=%s,privileged=%t", preset, isPrivileged)
			t.Run(values, func(t *testing.T) {
				t.Parallel()
				if text, err := helmTemplate(t, "--set="+values); !strings.Contains(text, line) {
					t.Errorf("nothing has %s (%v)", line, err)
				}
				template := agentTemplate(t, "--set="+values)
				pod := template.Spec
				security := pod.Containers[0].SecurityContext
				hasHostRoot := slices.ContainsFunc(pod.Volumes, func(v corev1.Volume) bool { return isHostPath(v, "/") || isHostPath(v, "/dev") })
				if !*security.ReadOnlyRootFilesystem || (security.Privileged != nil) != isPrivileged || hasHostRoot != isPrivileged {
					t.Errorf("the agent has %v and %v", security, pod.Volumes)
				}
				// NVIDIA's runtime starts no container while the driver is broken.
				if isPrivileged && (pod.RuntimeClassName != nil || strings.Contains(fmt.Sprint(template.Annotations), "nvidia")) {
					t.Errorf("the agent depends on NVIDIA's runtime: %v", &template)
				}
				if preset == "gpu-operator-nri" && pod.RuntimeClassName != nil {
					t.Errorf("the agent asks for the runtime class %s, which that Operator does not make", *pod.RuntimeClassName)
				}
			})
		}
	}
}

func TestUsersValuesWinButCannotHideTheAgent(t *testing.T) {
	digest := "sha256:" + strings.Repeat("0", 64)
	pod := agentTemplate(t, "--set=preset=k0s,hostPaths.podResources=/data/pod-resources,image.repository=example.com:5000/gpu/witness,image.digest="+digest,
		`--set=podLabels.team=gpu,podLabels.app\.kubernetes\.io/name=other,commonLabels.cost=shared,resources.limits=null,updateStrategy.type=OnDelete`)
	if got := fmt.Sprint(pod.Labels); got != "map[app.kubernetes.io/instance:gpuwitness app.kubernetes.io/name:gpuwitness cost:shared team:gpu]" {
		t.Errorf("the pod's labels are %s", got)
	}
	if agent := pod.Spec.Containers[0]; agent.Image != "example.com:5000/gpu/witness@"+digest || agent.Resources.Limits != nil {
		t.Errorf("the agent is %v", &agent)
	}
	if !slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return isHostPath(v, "/data/pod-resources") }) {
		t.Errorf("the volumes are %v", pod.Spec.Volumes)
	}
}

func isHostPath(volume corev1.Volume, path string) bool {
	return volume.HostPath != nil && volume.HostPath.Path == path
}

func TestAgentCanResolveTheOperatorsDCGMService(t *testing.T) {
	// An upgrade with --reuse-values brings no dnsPolicy.
	for values, want := range map[string]corev1.DNSPolicy{
		"dcgm.address=nvidia-dcgm.gpu-operator.svc:5555": corev1.DNSClusterFirstWithHostNet,
		"dnsPolicy=null":    corev1.DNSClusterFirstWithHostNet,
		"dnsPolicy=Default": corev1.DNSDefault,
	} {
		if got := agentTemplate(t, "--set="+values).Spec.DNSPolicy; got != want {
			t.Errorf("with %s the DNS policy is %q", values, got)
		}
	}
}

func TestNewAgentFitsBesideTheOldUnlessAskedToWait(t *testing.T) {
	for values, want := range map[string]string{
		"preset=": "surge 10%, unavailable 0",
		"updateStrategy.rollingUpdate.maxSurge=3":         "surge 3, unavailable 0",
		"updateStrategy.rollingUpdate=null":               "surge 10%, unavailable 0",
		"updateStrategy.rollingUpdate.maxUnavailable=25%": "surge 0, unavailable 25%",
	} {
		rolling := objectsOf[*appsv1.DaemonSet](chartObjects(t, "--set="+values))[0].Spec.UpdateStrategy.RollingUpdate
		if got := fmt.Sprintf("surge %s, unavailable %s", rolling.MaxSurge, rolling.MaxUnavailable); got != want {
			t.Errorf("with %s it has %s, want %s", values, got, want)
		}
	}

	pod := agentTemplate(t, "--set=port=9500").Spec
	if ports := pod.Containers[0].Ports; len(ports) > 0 {
		t.Errorf("the scheduler would give %v to only one agent", ports)
	}
	if port := pod.InitContainers[0].Ports[0]; port.Name != "http" || port.ContainerPort != 9500 {
		t.Errorf("Prometheus finds the port %v", port)
	}
	for _, container := range slices.Concat(pod.InitContainers, pod.Containers) {
		if asked := container.Resources.Requests; len(asked) != 2 || !asked.Cpu().IsZero() || !asked.Memory().IsZero() {
			t.Errorf("%s requests %v, for which the scheduler may preempt a workload", container.Name, asked)
		}
	}
}
