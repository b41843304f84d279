package simnode

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"google.golang.org/grpc"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
)

// GPUResource is the resource under which the node offers its GPUs.
const GPUResource = "nvidia.com/gpu"

// A Pod is a pod on the node.
type Pod struct {
	Namespace, Name string
	UID             string // by default, derived from the names
	Containers      []Container
}

// A Container is one of a pod's containers and the devices that it holds.
type Container struct {
	Name     string
	Resource string // by default GPUResource
	Devices  []string
}

// PodUID returns the UID that a pod gets if it is given none.
func PodUID(namespace, name string) string { return uuidOf("pod " + namespace + "/" + name) }

// A Kubelet serves podresources, and keeps the device checkpoint to match.
type Kubelet struct {
	node *Node

	mu      sync.Mutex
	stop    func() // nil while stopped
	pods    []admittedPod
	offered map[string][]string // device IDs by resource
	empty   bool
	lists   int
}

type admittedPod struct {
	uid       string
	resources *api.PodResources
}

func newKubelet(n *Node) *Kubelet {
	return &Kubelet{node: n, offered: map[string][]string{GPUResource: n.uuids()}}
}

// Start listens on a new socket. The pods are as they were before Stop.
func (k *Kubelet) Start() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.stop != nil {
		return nil
	}
	if err := errors.Join(k.checkpointLocked(), k.resetPluginSockets()); err != nil {
		return err
	}
	server := grpc.NewServer()
	api.RegisterPodResourcesListerServer(server, lister{kubelet: k})
	var err error
	k.stop, err = serve(server, filepath.Join(k.node.PodResourcesDir(), "kubelet.sock"))
	return err
}

// Stop drops every connection and removes the socket.
func (k *Kubelet) Stop() {
	k.mu.Lock()
	stop := k.stop
	k.stop = nil
	k.mu.Unlock()
	if stop != nil {
		stop()
	}
}

// Restart replaces the socket, as a restarting kubelet does.
func (k *Kubelet) Restart() error {
	k.Stop()
	return k.Start()
}

// AnswerEmpty makes both calls succeed with nothing, as they do for a moment
// after a real kubelet starts.
func (k *Kubelet) AnswerEmpty(empty bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.empty = empty
}

// Lists counts the List calls answered, so that a test can wait for the next.
func (k *Kubelet) Lists() int {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.lists
}

// AddPod admits a pod, in place of any with the same names.
func (k *Kubelet) AddPod(pod Pod) error {
	resources := &api.PodResources{Namespace: pod.Namespace, Name: pod.Name}
	for _, container := range pod.Containers {
		resources.Containers = append(resources.Containers, &api.ContainerResources{
			Name:    container.Name,
			Devices: deviceEntries(cmp.Or(container.Resource, GPUResource), container.Devices),
		})
	}
	return k.AddRawPod(cmp.Or(pod.UID, PodUID(pod.Namespace, pod.Name)), resources)
}

// AddRawPod is AddPod for an answer that Pod cannot describe. A pod with no UID
// stays out of the checkpoint.
func (k *Kubelet) AddRawPod(uid string, resources *api.PodResources) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.removeLocked(resources.GetNamespace(), resources.GetName())
	k.pods = append(k.pods, admittedPod{uid, resources})
	return k.checkpointLocked()
}

// RemovePod deletes a pod.
func (k *Kubelet) RemovePod(namespace, name string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.removeLocked(namespace, name)
	return k.checkpointLocked()
}

// Offer sets a resource's healthy devices. At first GPUResource has every GPU.
func (k *Kubelet) Offer(resource string, ids ...string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.offered[resource] = slices.Clone(ids)
	return k.checkpointLocked()
}

func (k *Kubelet) removeLocked(namespace, name string) {
	k.pods = slices.DeleteFunc(k.pods, func(pod admittedPod) bool {
		return pod.resources.GetNamespace() == namespace && pod.resources.GetName() == name
	})
}

// deviceEntries gives each ID an entry of its own, as the kubelet does.
func deviceEntries(resource string, ids []string) []*api.ContainerDevices {
	var entries []*api.ContainerDevices
	for _, id := range ids {
		entries = append(entries, &api.ContainerDevices{
			ResourceName: resource,
			DeviceIds:    []string{id},
			Topology:     &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: 0}}},
		})
	}
	return entries
}

type lister struct {
	api.UnimplementedPodResourcesListerServer
	kubelet *Kubelet
}

func (l lister) List(context.Context, *api.ListPodResourcesRequest) (*api.ListPodResourcesResponse, error) {
	k := l.kubelet
	k.mu.Lock()
	defer k.mu.Unlock()
	k.lists++
	answer := &api.ListPodResourcesResponse{}
	if !k.empty {
		for _, pod := range k.pods {
			answer.PodResources = append(answer.PodResources, pod.resources)
		}
	}
	return answer, nil
}

func (l lister) GetAllocatableResources(context.Context, *api.AllocatableResourcesRequest) (*api.AllocatableResourcesResponse, error) {
	k := l.kubelet
	k.mu.Lock()
	defer k.mu.Unlock()
	answer := &api.AllocatableResourcesResponse{}
	if !k.empty {
		for _, resource := range slices.Sorted(maps.Keys(k.offered)) {
			answer.Devices = append(answer.Devices, deviceEntries(resource, k.offered[resource])...)
		}
	}
	return answer, nil
}

func makeRoomFor(socket string) error {
	const maxSocketPath = 107
	if len(socket) > maxSocketPath {
		return fmt.Errorf("%s is longer than the %d bytes of a socket's path: use a shorter directory", socket, maxSocketPath)
	}
	_ = os.Remove(socket) // left behind by a process that was killed
	return nil
}

// serve runs server on a new Unix socket until stop is called.
func serve(server *grpc.Server, socket string) (stop func(), err error) {
	if err := makeRoomFor(socket); err != nil {
		return nil, err
	}
	listener, err := new(net.ListenConfig).Listen(context.Background(), "unix", socket)
	if err != nil {
		return nil, err
	}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // its clients notice a failure
	return func() {
		server.Stop()
		serving.Wait()
	}, nil
}
