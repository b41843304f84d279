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

var (
	// gpuSocket leaves other plugins' sockets alone, such as RDMA's.
	gpuSocket = regexp.MustCompile(`^(?:nvidia(?:-.*|GPU.*)?|volcano.*|.*vgpu.*|.*gpushare.*)\.sock$`)
	draPod    = regexp.MustCompile(`(?:nvidia-(?:k8s-)?dra-driver|dra-driver-nvidia).*kubelet-plugin`)
)

// A registry looks at the kubelet's device plugins from the outside. It calls
// none of them: a second client of ListAndWatch steals the kubelet's updates.
type registry struct {
	dir, podResourcesSocket string
	// resources holds those that GPUs were offered under, which can have any name.
	resources map[string]bool
}

// kubeletStarted returns when the running kubelet made the later of its sockets.
// It can answer on podresources while the other is still its predecessor's.
func (r *registry) kubeletStarted() (latest time.Time) {
	for _, socket := range [...]string{filepath.Join(r.dir, "kubelet.sock"), r.podResourcesSocket} {
		if info, err := os.Stat(socket); err == nil && info.ModTime().After(latest) {
			latest = info.ModTime()
		}
	}
	return latest
}

// observe adds what the directory shows to the answer of the kubelet that started
// at a given time. It returns nil if that kubelet has since been replaced.
func (r *registry) observe(ctx context.Context, started time.Time, answer model.Allocations, pods []*api.PodResources) *model.Registration {
	seen := &model.Registration{Offers: len(answer.Offered) > 0, KubeletStarted: started}
	for _, id := range answer.Offered {
		r.resources[id.Resource] = true
	}
	var err error
	if seen.Sockets, err = r.sockets(); err != nil {
		seen.Unreadable = fmt.Sprintf("%v: mount the kubelet's device-plugins directory and name it with --device-plugins-dir", err)
	}
	if !seen.Offers {
		for i, socket := range seen.Sockets {
			seen.Sockets[i].Stale = isStale(ctx, filepath.Join(r.dir, socket.Name))
		}
		seen.Checkpoint = r.checkpoint()
		seen.PluginPod = slices.ContainsFunc(pods, func(pod *api.PodResources) bool { return model.IsPluginPod(pod.GetName()) })
		seen.DRA = slices.ContainsFunc(pods, isDRADriver)
	}
	if !r.kubeletStarted().Equal(started) {
		return nil
	}
	return seen
}

func (r *registry) sockets() ([]model.PluginSocket, error) {
	entries, err := os.ReadDir(r.dir)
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

func (r *registry) checkpoint() (found model.PluginCheckpoint) {
	path := filepath.Join(r.dir, checkpointName)
	info, err := os.Stat(path)
	if err != nil {
		return found
	}
	for resource, ids := range readCheckpoint(path).Data.RegisteredDevices {
		isGPUID := func(id string) bool {
			_, isGPU := parsePluginID(resource, id)
			return isGPU
		}
		isGPUResource := r.resources[resource] || model.KindOfResource(resource) == model.GPUResource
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
