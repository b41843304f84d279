package restart

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

// knownSockets are where containerd and CRI-O listen, as each platform sets them up.
// /var/run is a link to /run, which would lead out of the host's tree.
var knownSockets = []string{
	"/run/containerd/containerd.sock",
	"/run/crio/crio.sock",
	"/run/k3s/containerd/containerd.sock", // also RKE2
	"/run/k0s/containerd.sock",
	"/var/snap/microk8s/common/run/containerd.sock",
}

const (
	// hostRoot is where the chart mounts the node's files.
	hostRoot    = "/host"
	checkPeriod = time.Minute
	// quietFailures outlasts a restart of the runtime, or a container that has just been removed.
	quietFailures = 3
)

// A runtime finds containers. It holds no connection in between, since it is rarely needed.
type runtime struct {
	absent error // why there is no socket, if none is found

	mu         sync.Mutex
	sockets    []string // the one that answered last comes first
	isChecking bool
	check      kube.Retry
	err        error // of the last check
}

func newRuntime(config Config) *runtime {
	switch socket := strings.TrimPrefix(config.Socket, "unix://"); {
	case config.NoRuntime:
		return &runtime{absent: errors.New("it runs with --cri-socket=off")}
	case socket != "":
		return &runtime{sockets: []string{socket}, absent: fmt.Errorf("there is no socket at %s", socket)}
	}
	rt := &runtime{absent: errors.New("it finds no socket of containerd or CRI-O")}
	for _, socket := range knownSockets {
		rt.sockets = append(rt.sockets, hostRoot+socket, socket)
	}
	return rt
}

// find asks each socket for a container's current run. A node may have several runtimes,
// such as Docker's beside the kubelet's, and only one knows it. The caller closes the result.
func (rt *runtime) find(ctx context.Context, u user) (*container, error) {
	rt.mu.Lock()
	sockets := rt.sockets
	rt.mu.Unlock()

	var first error
	for i, socket := range sockets {
		if _, err := os.Stat(socket); errors.Is(err, os.ErrNotExist) {
			continue
		}
		found, err := openContainer(ctx, socket, u)
		if err == nil {
			rt.mu.Lock()
			defer rt.mu.Unlock()
			rt.sockets = slices.Concat(sockets[i:], sockets[:i])
			return found, nil
		}
		first = cmp.Or(first, err)
	}
	return nil, cmp.Or(first, rt.absent)
}

// checkIfDue looks, on a goroutine, for a container that should be running. It returns
// when to call again, or else notifies checked.
func (rt *runtime) checkIfDue(ctx context.Context, wg *sync.WaitGroup, witness user, checked chan<- struct{}) time.Time {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rt.isChecking {
		return time.Time{}
	}
	if !rt.check.IsDue() {
		return rt.check.NotBefore
	}
	rt.isChecking = true
	wg.Go(func() {
		found, err := rt.find(ctx, witness)
		found.close()
		rt.mu.Lock()
		defer rt.mu.Unlock()
		if rt.isChecking, rt.err = false, err; err != nil {
			rt.check.Failed(err, longestRetry)
		} else {
			rt.check = kube.Retry{NotBefore: time.Now().Add(checkPeriod)}
		}
		pace.Nudge(checked)
	})
	return time.Time{}
}

// trouble says why the runtime cannot be used, once that has lasted. It names no container.
func (rt *runtime) trouble() error {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rt.check.Failures <= quietFailures {
		return nil
	}
	return rt.err
}
