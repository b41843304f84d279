package simnode

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

const (
	pluginSocket = "nvidia-gpu.sock"
	pluginPoll   = 200 * time.Millisecond
)

// RunPlugin offers the node's GPUs to a real kubelet until ctx ends. With two or
// more replicas it offers each GPU that many times, as time-slicing does.
func (n *Node) RunPlugin(ctx context.Context, kubeletDir string, replicas int, log *slog.Logger) error {
	dir, err := filepath.Abs(filepath.Join(kubeletDir, "device-plugins"))
	if err != nil {
		return err
	}
	if _, err := os.Stat(dir); err != nil {
		return fmt.Errorf("%s is not a kubelet's root directory: %w", kubeletDir, err)
	}
	p := &plugin{devices: n.devices(replicas), dir: dir, log: log}
	for {
		if err := p.serveOneKubelet(ctx); err != nil {
			log.Warn("not registered; trying again", "error", err)
		}
		if !pause(ctx) {
			return nil
		}
	}
}

func (n *Node) uuids() (all []string) {
	for _, gpu := range n.GPUs {
		all = append(all, gpu.UUID)
	}
	return all
}

func (n *Node) devices(replicas int) []*api.Device {
	var devices []*api.Device
	for _, gpu := range n.GPUs {
		for replica := range max(replicas, 1) {
			device := &api.Device{ID: gpu.UUID, Health: api.Healthy, Topology: &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: gpu.NUMA}}}}
			if replicas > 1 {
				device.ID += fmt.Sprint("::", replica)
			}
			devices = append(devices, device)
		}
	}
	return devices
}

// pause waits for one poll, and reports whether ctx is still live.
func pause(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(pluginPoll):
		return true
	}
}

type plugin struct {
	api.UnimplementedDevicePluginServer
	devices []*api.Device
	dir     string
	log     *slog.Logger
}

// serveOneKubelet registers, and returns when the socket disappears, which is
// how a starting kubelet asks its plugins to register again.
func (p *plugin) serveOneKubelet(ctx context.Context) error {
	socket := filepath.Join(p.dir, pluginSocket)
	server := grpc.NewServer()
	api.RegisterDevicePluginServer(server, p)
	stop, err := serve(server, socket)
	if err != nil {
		return err
	}
	defer stop()

	if err := p.register(ctx); err != nil {
		return err
	}
	p.log.Info("registered", "resource", GPUResource, "devices", len(p.devices))
	for pause(ctx) {
		if _, err := os.Stat(socket); err != nil {
			return errors.New("the kubelet removed the plugin's socket")
		}
	}
	return nil
}

func (p *plugin) register(ctx context.Context) error {
	conn, err := grpc.NewClient("unix:"+filepath.Join(p.dir, "kubelet.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	_, err = api.NewRegistrationClient(conn).Register(ctx, &api.RegisterRequest{
		Version:      api.Version,
		Endpoint:     pluginSocket,
		ResourceName: GPUResource,
	})
	return err
}

func (p *plugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return &api.DevicePluginOptions{}, nil
}

// ListAndWatch calls every device healthy, for good.
func (p *plugin) ListAndWatch(_ *api.Empty, stream api.DevicePlugin_ListAndWatchServer) error {
	if err := stream.Send(&api.ListAndWatchResponse{Devices: p.devices}); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

// Allocate tells each container its GPUs' UUIDs in NVIDIA_VISIBLE_DEVICES.
func (p *plugin) Allocate(_ context.Context, request *api.AllocateRequest) (*api.AllocateResponse, error) {
	answer := &api.AllocateResponse{}
	for _, container := range request.GetContainerRequests() {
		var uuids []string
		for _, id := range container.GetDevicesIds() {
			if !slices.ContainsFunc(p.devices, func(d *api.Device) bool { return d.GetID() == id }) {
				return nil, status.Errorf(codes.InvalidArgument, "unknown device %q", id)
			}
			if uuid, _, _ := strings.Cut(id, "::"); !slices.Contains(uuids, uuid) {
				uuids = append(uuids, uuid)
			}
		}
		p.log.Info("allocated", "devices", container.GetDevicesIds())
		answer.ContainerResponses = append(answer.ContainerResponses, &api.ContainerAllocateResponse{
			Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": strings.Join(uuids, ",")},
		})
	}
	return answer, nil
}
