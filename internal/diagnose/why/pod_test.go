package why

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

func TestAHealthyPodIsGivenNoProblem(t *testing.T) {
	runCases(t, chat, []testCase{
		{"as it is", func(*fixture) {}, "healthy", []string{`"findings": []`}},
		{"once it has started", func(s *fixture) {
			s.event(0, "FailedScheduling", "0/1 nodes are available: 1 Insufficient nvidia.com/gpu.")
			s.event(0.5, "FailedMount", "not yet")
			s.event(2, "Unhealthy", "Readiness probe failed: connection refused")
		}, "healthy", nil},
		{"when it has completed", func(s *fixture) { s.finished(0, 9) }, "healthy", nil},
		{"when its sidecar was stopped at the end", func(s *fixture) {
			s.finished(0, 9)
			s.Spec.InitContainers = []corev1.Container{{Name: "proxy", RestartPolicy: new(corev1.ContainerRestartPolicyAlways)}}
			s.Status.InitContainerStatuses = []corev1.ContainerStatus{{Name: "proxy", State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: 143}}}}
		}, "healthy", nil},
		{"weeks after a restart", func(s *fixture) {
			s.crashed(1, 1, 5)
			s.runsSince(6)
			s.savedAt(30000)
		}, "healthy", []string{"long ago"}},
		{"for an error that it has served on after", func(s *fixture) { s.logged("CUDA out of memory\n1\n2\n3\n4\n5\n6\n7\n8\n9\n10") }, "healthy", nil},
		{"for its neighbour's failed GPU", func(s *fixture) {
			s.nodeHas(api.NodeGPUProblem, "GPU 3 "+uuid(3)+" has failed.")
			s.nodeEvent(2, api.ReasonFailed, "GPU 3 "+uuid(3)+" on node n1 has failed.")
		}, "healthy", nil},
	})
}

func TestNotKnowingIsSaid(t *testing.T) {
	runCases(t, chat, []testCase{
		{"unready", func(s *fixture) { s.status().Ready = false }, "unknown", []string{"not known", "it is Ready", "events: not in the file"}},
		{"a manifest", func(s *fixture) {
			s.Spec.NodeName, s.Status, s.CreationTimestamp.Time, s.node = "", corev1.PodStatus{}, time.Time{}, nil
		}, "unknown", []string{"has no status", "nodes: not in the file", "save them with -A"}},
		{"being created", func(s *fixture) { s.waits("ContainerCreating", "") }, "unknown", nil},
		{"killed, with limits", func(s *fixture) {
			s.spec().Resources.Limits[corev1.ResourceMemory] = resource.MustParse("1Gi")
			s.crashed(137, 1, 1.7)
		}, "kubelet killed", []string{"nothing says by what", "!host-out-of-memory"}},
		{"a loop with no exit code", func(s *fixture) { s.waits("CrashLoopBackOff", "") }, "application crash-loop", nil},
		{"but not of a loop that the runtime explains", func(s *fixture) { s.waits("CrashLoopBackOff", "unresolvable CDI devices") }, "kubelet cdi-device-unresolved", []string{"!crash-loop"}},
	})
}

func TestAProbeKillIsToldFromACrash(t *testing.T) {
	const killing = "Container main failed liveness probe, will be restarted"
	slowStart := func(s *fixture) { s.spec().StartupProbe = &corev1.Probe{FailureThreshold: 30, PeriodSeconds: 10} }
	runCases(t, chat, []testCase{
		{"killed, whatever the exit code", func(s *fixture) {
			s.crashed(0, 1, 5)
			s.event(4.9, "Killing", killing)
		}, "kubelet liveness-probe-kill", nil},
		{"the probe failed as it crashed", func(s *fixture) {
			s.crashed(1, 1, 5)
			s.event(4.9, "Unhealthy", "Liveness probe failed: connection refused")
		}, "application exit-error", nil},
		{"the probe killed an earlier run", func(s *fixture) {
			s.event(4.9, "Killing", killing)
			s.crashed(139, 6, 9)
		}, "application segfault", nil},
		{"the probe killed another container", func(s *fixture) {
			s.event(4.9, "Killing", "Container proxy failed liveness probe")
			s.crashed(1, 1, 5)
		}, "application exit-error", nil},
		{"the Events are gone, and the run lasted as long as the probe allows", func(s *fixture) {
			slowStart(s)
			s.crashed(1, 1, 6.1)
			s.logged("Loading shards: 40%\n    raise KeyboardInterrupt(\"terminated\")\nKeyboardInterrupt: terminated")
		}, "kubelet startup-probe-kill", []string{"probably"}},
		{"it lasted far longer", func(s *fixture) {
			slowStart(s)
			s.crashed(143, 1, 60)
		}, "kubelet terminated", nil},
		{"the log says that it was told to stop", func(s *fixture) {
			s.crashed(1, 1, 60)
			s.logged("KeyboardInterrupt: terminated")
		}, "kubelet terminated", nil},
		{"the kernel killed it first", func(s *fixture) {
			s.crashed(137, 1, 5).Reason = "OOMKilled"
			s.event(4.9, "Unhealthy", "Liveness probe failed: timeout")
		}, "kubelet host-out-of-memory", nil},
		{"the kernel killed it at its own limit", func(s *fixture) {
			s.spec().Resources.Limits[corev1.ResourceMemory] = resource.MustParse("1Gi")
			s.crashed(137, 1, 5).Reason = "OOMKilled"
		}, "application host-out-of-memory", []string{"1Gi", "not of GPU memory"}},
		{"an httpGet could not reach the agent", func(s *fixture) {
			s.spec().LivenessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Host: "127.0.0.1", Path: "/probe/live?scope=node"}}}
			s.crashed(143, 1, 5)
			s.event(4.9, "Unhealthy", "Liveness probe failed: connection refused")
		}, "kubelet agent-unreachable-kill", nil},
		{"the node restarted", func(s *fixture) { s.crashed(255, 1, 5).Reason = "Unknown" }, "kubelet node-restarted", nil},
	})
}

func TestAPodThatFindsNoGPUIsToldWhy(t *testing.T) {
	blind := func(s *fixture) {
		s.crashed(1, 1, 2)
		s.logged("no CUDA-capable device is detected")
	}
	forget := func(s *fixture) {
		s.spec().Resources.Limits = nil
		s.Spec.Tolerations = []corev1.Toleration{{Key: "nvidia.com/gpu", Operator: corev1.TolerationOpExists}}
	}
	runCases(t, chat, []testCase{
		{"on a CPU node", func(s *fixture) { blind(s); forget(s); s.node.Status.Capacity = nil }, "scheduler misplaced", nil},
		{"on a CPU node, with no log", func(s *fixture) { s.crashed(1, 1, 2); forget(s); s.node.Status.Capacity = nil }, "scheduler misplaced", nil},
		{"on a CPU node, in silence", func(s *fixture) { forget(s); s.node.Status.Capacity = nil }, "scheduler misplaced", nil},
		{"on an unknown node", func(s *fixture) { blind(s); forget(s); s.node = nil }, "scheduler misplaced", []string{"probably"}},
		{"on a GPU node", func(s *fixture) { blind(s); forget(s) }, "application no-gpu-request", nil},
		{"with a runtime class", func(s *fixture) { blind(s); s.Spec.RuntimeClassName = new("nvidia") }, "kubelet gpu-not-visible", nil},
		{"hidden by itself", func(s *fixture) {
			blind(s)
			s.spec().Env = []corev1.EnvVar{{Name: "CUDA_VISIBLE_DEVICES"}}
		}, "application gpu-hidden", nil},
		{"because it has failed", func(s *fixture) {
			blind(s)
			s.event(0.5, api.ReasonFailed, "GPU 3 "+uuid(3)+" on node n1 has failed. Drain the node and reboot it.")
		}, "hardware gpu-failed", []string{"kubectl drain n1"}},
	})
}

func TestARunningPodIsToldOfHarm(t *testing.T) {
	degraded := "GPU 3 " + uuid(3) + " on node n1 needs attention (state degraded). It is too hot."
	runCases(t, chat, []testCase{
		{"a degraded GPU", func(s *fixture) { s.event(2, api.ReasonDegraded, degraded) }, "hardware gpu-degraded", []string{"!drain"}},
		{"one that has recovered", func(s *fixture) {
			s.event(2, api.ReasonDegraded, degraded)
			s.nodeEvent(9, api.ReasonRecovered, "GPU 3 "+uuid(3)+" on node n1 was degraded, and is healthy again.")
		}, "healthy", nil},
		{"a failed GPU, by the agent", func(s *fixture) {
			s.facts.Agents["n1"] = []api.GPU{{UUID: uuid(3), State: "failed", Action: "reset-gpu", Holders: []api.Holder{{Container: api.Container{UID: "chat-uid"}}}}}
		}, "hardware gpu-failed", []string{"--gpu-reset -i " + uuid(3)}},
		{"by the readiness probe", func(s *fixture) {
			s.status().Ready = false
			s.event(2, "Unhealthy", "Readiness probe failed: GPU 3 "+uuid(3)+" has failed. Xid 48.")
		}, "hardware gpu-failed", nil},
		{"by the node's condition, if it has all the GPUs", func(s *fixture) {
			s.spec().Resources.Limits["nvidia.com/gpu"] = resource.MustParse("8")
			s.nodeHas(api.NodeGPUProblem, "GPU 3 "+uuid(3)+" has failed. Drain the node and reboot it.")
		}, "hardware gpu-failed", []string{"has GPU 3 of node n1"}},
		{"by the device plugin", func(s *fixture) {
			s.status().AllocatedResourcesStatus = []corev1.ResourceStatus{{Resources: []corev1.ResourceHealth{{ResourceID: "GPU-1", Health: "Unhealthy"}}}}
		}, "device-plugin gpu-marked-unhealthy", nil},
		{"lost access", func(s *fixture) { s.facts.GivenLog = "Failed to initialize NVML: Unknown Error" }, "kubelet device-access-lost", nil},
		{"no probe", func(s *fixture) { s.spec().LivenessProbe = nil }, "application no-probe", nil},
		{"a probe with no address", func(s *fixture) { s.spec().Env = nil }, "application probe-miswired", nil},
		{"a probe that never arrives", func(s *fixture) { s.event(9, api.ReasonProbeSilent, "It never asks.") }, "application probe-silent", []string{"/usr/local/bin/gpuwitness-probe check"}},
	})
}

func TestAPodThatWasEndedOrWillNotGoIsExplained(t *testing.T) {
	const noHealthy = "Pod was rejected: Allocate failed due to no healthy devices present"
	runCases(t, chat, []testCase{
		{"within its grace period, however old the file", func(s *fixture) { s.deleted() }, "kubelet terminating", nil},
		{"past it", func(s *fixture) { s.deleted(); s.savedAt(20) }, "kubelet stuck-terminating", nil},
		{"finalizers", func(s *fixture) {
			s.finished(143, 9.7).deleted()
			s.Finalizers = []string{"example.com/backup"}
		}, "kubelet finalizers", []string{"example.com/backup", "!SIGTERM"}},
		{"an unreachable node", func(s *fixture) {
			s.deleted()
			s.node.Status.Conditions[0].Status = corev1.ConditionUnknown
		}, "kubelet node-unreachable", nil},
		{"preempted", func(s *fixture) {
			s.deleted()
			s.Status.Conditions = []corev1.PodCondition{{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: "PreemptionByScheduler"}}
		}, "scheduler preempted", nil},
		{"rejected by a restarted kubelet", func(s *fixture) {
			s.crashed(137, 1, 5)
			s.Status.Phase, s.Status.Reason, s.Status.Message = corev1.PodFailed, "UnexpectedAdmissionError", noHealthy
		}, "kubelet rejected-after-restart", []string{"1.34"}},
		{"rejected while the plugin is down", func(s *fixture) {
			s.refused("UnexpectedAdmissionError", noHealthy)
			s.nodeHas(api.NodePluginProblem, "It died.")
		}, "device-plugin device-plugin-down", []string{"It died."}},
		{"evicted and gone", func(s *fixture) {
			s.event(9, "Evicted", "The node was low on resource: memory.")
			s.remove(s.testPod)
		}, "kubelet evicted-node-pressure", []string{"short of memory", "gone"}},
	})
}

func TestARestartOfAllContainersIsNoKill(t *testing.T) {
	removed := corev1.ContainerStateTerminated{ExitCode: 137, Reason: "RestartingAllContainers"}
	rules := []corev1.ContainerRestartRule{{Action: corev1.ContainerRestartRuleActionRestartAllContainers}}
	runCases(t, chat, []testCase{
		{"while it waits", func(s *fixture) {
			*s.crashed(137, 1, 5) = removed
			s.waits("RestartingAllContainers", "")
			s.spec().RestartPolicyRules = rules
		}, "kubelet restarted-with-pod", []string{"Container main has a rule", "!SIGKILL", "!start-failed"}},
		{"after the container that set it off", func(s *fixture) {
			*s.crashed(137, 1, 5) = removed
			s.runsSince(6)
			watcher := *s.status()
			watcher.Name, watcher.LastTerminationState.Terminated = "watcher", &corev1.ContainerStateTerminated{ExitCode: 88, StartedAt: at(1), FinishedAt: at(5)}
			s.Spec.Containers = append(s.Spec.Containers, corev1.Container{Name: "watcher", RestartPolicyRules: rules})
			s.Status.ContainerStatuses = append(s.Status.ContainerStatuses, watcher)
		}, "application exit-error", []string{"code 88", "restarted-with-pod", "!SIGKILL"}},
	})
}

func TestAClaimThatTheKubeletMayNotListIsWarnedOf(t *testing.T) {
	claims := func(kubelet string, more func(*fixture)) func(*fixture) {
		return func(s *fixture) {
			s.spec().Resources = corev1.ResourceRequirements{Claims: []corev1.ResourceClaim{{Name: "gpu"}}}
			s.node.Status.NodeInfo.KubeletVersion = kubelet
			more(s)
		}
	}
	nothing := func(*fixture) {}
	runCases(t, chat, []testCase{
		{"an old kubelet", claims("v1.33.4+k3s1", nothing), "kubelet dra-not-listed", []string{"v1.33.4", "KubeletPodResourcesDynamicResources"}},
		{"a new one", claims("v1.34.1", nothing), "healthy", nil},
		{"a new one with the gate off", claims("v1.34.1", func(s *fixture) { s.event(2, api.ReasonClaimUnlisted, "It is not listed.") }), "kubelet dra-not-listed", nil},
		{"an old one with the gate on", claims("v1.33.4", func(s *fixture) {
			holder := api.Holder{Container: api.Container{Namespace: "ml", Pod: "chat", Container: "main"}}
			s.facts.Agents["n1"] = []api.GPU{{UUID: uuid(0), State: "healthy", Holders: []api.Holder{holder}}}
		}), "healthy", nil},
	})
}

func TestAFractionOfAGPUCountsAsAGPU(t *testing.T) {
	fraction := func(s *fixture, container string) {
		s.spec().Resources, s.Annotations = corev1.ResourceRequirements{}, map[string]string{"gpu-memory": "2000", "gpu-fraction-container-name": container}
	}
	runCases(t, chat, []testCase{
		{"with no probe", func(s *fixture) {
			fraction(s, "")
			s.spec().LivenessProbe = nil
		}, "application no-probe", nil},
		{"for another container", func(s *fixture) {
			fraction(s, "other")
			s.spec().LivenessProbe = nil
		}, "healthy", []string{"!no-probe"}},
		{"that finds no device", func(s *fixture) {
			fraction(s, "main")
			s.crashed(1, 1, 2)
			s.logged("RuntimeError: No CUDA GPUs are available")
		}, "kubelet runtime-class-missing", []string{"!no-gpu-request"}},
	})
}
