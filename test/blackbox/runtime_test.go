package blackbox

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// A containerRuntime answers as containerd does in internal/cri/server: container_status.go gives
// NotFound for an ID that it lacks, and container_stop.go returns only when the container has exited.
type containerRuntime struct {
	cri.UnimplementedRuntimeServiceServer
	n       *node
	cluster *apiServer
	socket  string

	mu     sync.Mutex
	runs   map[string]*cri.ContainerStatus
	calls  []string // such as "stop chat/main"
	graces []int64  // of the stops
	// stopping, if set, is what a container does between SIGTERM and its exit.
	stopping func(context.Context) error
	// isSlow, if set before it listens, picks the questions about a run that get no answer.
	isSlow func(id string) bool
}

// newRuntime knows each container that the API server has as running. It does not listen yet.
func (n *node) newRuntime(cluster *apiServer, pods ...corev1.Pod) *containerRuntime {
	rt := &containerRuntime{n: n, cluster: cluster, socket: filepath.Join(n.Dir, "cri.sock"), runs: map[string]*cri.ContainerStatus{}}
	for _, pod := range pods {
		for _, running := range pod.Status.ContainerStatuses {
			rt.add(pod.Name, running.Name, strings.TrimPrefix(running.ContainerID, "containerd://"))
		}
	}
	return rt
}

func (rt *containerRuntime) listen() {
	listener, err := new(net.ListenConfig).Listen(rt.n.t.Context(), "unix", rt.socket)
	rt.n.must(err)
	server := grpc.NewServer()
	cri.RegisterRuntimeServiceServer(server, rt)
	go func() { _ = server.Serve(listener) }() // until it is stopped
	rt.n.t.Cleanup(server.Stop)
}

func (rt *containerRuntime) add(pod, name, id string) {
	rt.n.must(os.WriteFile(rt.messageFile(id), nil, 0o600))
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.runs[id] = &cri.ContainerStatus{
		Id: id, State: cri.ContainerState_CONTAINER_RUNNING,
		Labels: map[string]string{"io.kubernetes.pod.name": pod, "io.kubernetes.container.name": name},
		Mounts: []*cri.Mount{{ContainerPath: corev1.TerminationMessagePathDefault, HostPath: rt.messageFile(id)}},
	}
}

func (rt *containerRuntime) messageFile(id string) string { return filepath.Join(rt.n.Dir, id) }

func (rt *containerRuntime) exit(id string) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.runs[id] = &cri.ContainerStatus{Id: id, State: cri.ContainerState_CONTAINER_EXITED, Labels: rt.runs[id].GetLabels()}
}

// startAgain does the kubelet's part: a pod's main container gets a new run, whose process it returns.
func (rt *containerRuntime) startAgain(name string) (pid int) {
	pod := rt.cluster.pods.get(name)
	id := simnode.ContainerID(pod.ResourceVersion + name)
	rt.add(name, container, id)
	pid, err := rt.n.StartProcess(simnode.Process{PodUID: string(pod.UID), ContainerID: id})
	rt.n.must(err)
	rt.cluster.pods.edit(name, func(pod *corev1.Pod) {
		pod.Status.ContainerStatuses[0].ContainerID = "containerd://" + id
		pod.Status.ContainerStatuses[0].State.Running.StartedAt = metav1.Now()
	})
	return pid
}

func (rt *containerRuntime) whileStopping(do func(context.Context) error) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.stopping = do
}

func (rt *containerRuntime) called() []string {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	return slices.Clone(rt.calls)
}

func (rt *containerRuntime) graceOf(stop int) int64 {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	return rt.graces[stop]
}

// nameOf needs the lock.
func (rt *containerRuntime) nameOf(id string) string {
	labels := rt.runs[id].GetLabels()
	return labels["io.kubernetes.pod.name"] + "/" + labels["io.kubernetes.container.name"]
}

func (rt *containerRuntime) ContainerStatus(ctx context.Context, request *cri.ContainerStatusRequest) (*cri.ContainerStatusResponse, error) {
	if rt.isSlow != nil && rt.isSlow(request.GetContainerId()) {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if found := rt.runs[request.GetContainerId()]; found != nil {
		return &cri.ContainerStatusResponse{Status: found}, nil
	}
	return nil, status.Error(codes.NotFound, "not found")
}

func (rt *containerRuntime) ExecSync(_ context.Context, request *cri.ExecSyncRequest) (*cri.ExecSyncResponse, error) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.calls = append(rt.calls, "exec "+rt.nameOf(request.GetContainerId())+" "+strings.Join(request.GetCmd(), " "))
	return &cri.ExecSyncResponse{}, nil
}

func (rt *containerRuntime) StopContainer(ctx context.Context, request *cri.StopContainerRequest) (*cri.StopContainerResponse, error) {
	rt.mu.Lock()
	rt.calls, rt.graces = append(rt.calls, "stop "+rt.nameOf(request.GetContainerId())), append(rt.graces, request.GetTimeout())
	stopping := rt.stopping
	rt.mu.Unlock()
	if stopping != nil {
		if err := stopping(ctx); err != nil {
			return nil, err
		}
	}
	rt.exit(request.GetContainerId())
	return &cri.StopContainerResponse{}, nil
}
