//go:build deploy

package deploy

import (
	"maps"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

// propagatedMounts returns where the agent sees each directory of the node whose mounts it follows.
func propagatedMounts(pod corev1.PodSpec) map[string]string {
	mounts := map[string]string{}
	for _, mount := range pod.Containers[0].VolumeMounts {
		for _, volume := range pod.Volumes {
			follows := mount.MountPropagation != nil && *mount.MountPropagation == corev1.MountPropagationHostToContainer
			if volume.Name == mount.Name && follows {
				mounts[volume.HostPath.Path] = mount.MountPath
			}
		}
	}
	return mounts
}

func TestAgentGetsTheRuntimeOnlyWithPrivilegesOrIfAsked(t *testing.T) {
	const (
		asked = "privileged=false,cri.enabled=true"
		pods  = "/var/lib/kubelet/pods"
	)
	for values, want := range map[string]struct{ socket, under, pods string }{
		"privileged=true":   {"", "/", pods},
		"preset=k3s":        {"", "/", pods},
		"cri=null":          {"", "/", pods}, // as after --reuse-values
		"cri.enabled=false": {"off", "/", ""},
		"privileged=false":  {"off", "", ""},
		"hostPaths.podResources=/data/kubelet/pod-resources/": {"", "/", "/data/kubelet/pods"},
		"hostPaths.pods=/mnt/pods/":                           {"", "/", "/mnt/pods"},

		asked:                       {"/host/run/containerd/containerd.sock", "/run/containerd", pods},
		asked + ",preset=talos":     {"/host/run/containerd/containerd.sock", "/run/containerd", pods},
		asked + ",preset=k3s":       {"/host/run/k3s/containerd/containerd.sock", "/run/k3s/containerd", pods},
		asked + ",preset=rke2":      {"/host/run/k3s/containerd/containerd.sock", "/run/k3s/containerd", pods},
		asked + ",preset=k0s":       {"/host/run/k0s/containerd.sock", "/run/k0s", "/var/lib/k0s/kubelet/pods"},
		asked + ",preset=openshift": {"/host/run/crio/crio.sock", "/run/crio", pods},
		asked + ",preset=microk8s": {
			"/host/var/snap/microk8s/common/run/containerd.sock", "/var/snap/microk8s/common/run", "/var/snap/microk8s/common" + pods,
		},
		"privileged=false,cri.socket=/var/run/crio/crio.sock": {"/host/run/crio/crio.sock", "/run/crio", pods},
	} {
		t.Run(values, func(t *testing.T) {
			t.Parallel()
			pod := agentTemplate(t, "--set="+values).Spec
			if got := variablesOf(pod)["GPUWITNESS_CRI_SOCKET"]; got != want.socket {
				t.Errorf("the socket is %q, want %q", got, want.socket)
			}
			// A mount of the socket itself would go stale when the runtime restarts.
			mounts := map[string]string{want.under: strings.TrimSuffix("/host"+want.under, "/"), want.pods: want.pods}
			delete(mounts, "")
			if got := propagatedMounts(pod); !maps.Equal(got, mounts) {
				t.Errorf("the mounts are %v, want %v", got, mounts)
			}
		})
	}
}
