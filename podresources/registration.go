package podresources

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"time"

	api "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// This file looks at the kubelet's device plugins from the outside. It calls none
// of them: a second client of ListAndWatch steals the kubelet's updates.

var (
	// gpuSocket leaves other plugins' sockets alone, such as RDMA's.
	gpuSocket = regexp.MustCompile(`^(?:nvidia(?:-.*|GPU.*)?|volcano.*|.*vgpu.*|.*gpushare.*)\.sock$`)
	draPod    = regexp.MustCompile(`(?:nvidia-(?:k8s-)?dra-driver|dra-driver-nvidia).*kubelet-plugin`)
)

// started returns when the running kubelet made the later of its sockets.
// It can answer on podresources while the other is still its predecessor's.
func (k *Kubelet) started() (latest time.Time) {
	for _, socket := range [...]string{filepath.Join(k.pluginsDir, "kubelet.sock"), k.socket} {
		if info, err := os.Stat(socket); err == nil && info.ModTime().After(latest) {
			latest = info.ModTime()
		}
	}
	return latest
}

// observe adds what the directory shows to the answer of the kubelet that started
// at a given time. It returns nil if that kubelet has since been replaced.
func (k *Kubelet) observe(ctx context.Context, started time.Time, offers []model.DeviceID, pods []*api.PodResources) *model.Registration {
	seen := &model.Registration{Offers: len(offers) > 0, KubeletStarted: started}
	for _, id := range offers {
		k.resources[id.Resource] = true
	}
	var err error
	if seen.Sockets, err = k.pluginSockets(); err != nil {
		seen.Unreadable = fmt.Sprintf("%v: mount the kubelet's device-plugins directory and name it with --device-plugins-dir", err)
	}
	if !seen.Offers {
		for i, socket := range seen.Sockets {
			seen.Sockets[i].Stale = isStale(ctx, filepath.Join(k.pluginsDir, socket.Name))
		}
		seen.Checkpoint = k.pluginCheckpoint()
		seen.PluginPod = slices.ContainsFunc(pods, func(pod *api.PodResources) bool { return model.IsPluginPod(pod.GetName()) })
		seen.DRA = slices.ContainsFunc(pods, isDRADriver)
	}
	if !k.started().Equal(started) {
		return nil
	}
	return seen
}

func (k *Kubelet) pluginSockets() ([]model.PluginSocket, error) {
	entries, err := os.ReadDir(k.pluginsDir)
	var sockets []model.PluginSocket
	for _, entry := range entries {
		if entry.Type() != fs.ModeSocket || !gpuSocket.MatchString(entry.Name()) {
			continue
		}
		if info, err := entry.Info(); err == nil {
			sockets = append(sockets, model.PluginSocket{Name: entry.Name(), Created: info.ModTime()})
		}
	}
	slices.SortStableFunc(sockets, func(a, b model.PluginSocket) int { return a.Created.Compare(b.Created) })
	return sockets, err
}

// isStale reports whether nothing listens on a socket. The kernel answers for
// the listener, so a plugin that hangs cannot hold up the poll.
func isStale(ctx context.Context, socket string) bool {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err == nil {
		_ = conn.Close()
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}

func (k *Kubelet) pluginCheckpoint() (found model.PluginCheckpoint) {
	info, err := os.Stat(k.checkpoint)
	if err != nil {
		return found
	}
	for resource, ids := range readCheckpoint(k.checkpoint).Data.RegisteredDevices {
		isGPUID := func(id string) bool {
			_, isGPU := parsePluginID(resource, id)
			return isGPU
		}
		isGPUResource := k.resources[resource] || model.KindOfResource(resource) == model.GPUResource
		if isGPUResource || slices.ContainsFunc(ids, isGPUID) {
			found.Written = info.ModTime()
			found.Healthy += len(ids)
		}
	}
	return found
}

// isDRADriver leaves out NVIDIA's driver where it serves only compute domains,
// as it does beside a device plugin.
func isDRADriver(pod *api.PodResources) bool {
	return draPod.MatchString(pod.GetName()) && slices.ContainsFunc(pod.GetContainers(), func(c *api.ContainerResources) bool {
		return c.GetName() != "compute-domains"
	})
}
