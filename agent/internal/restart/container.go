package restart

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuwitness/gpuwitness/internal/plain"
)

const (
	statusTimeout = 10 * time.Second
	// killTime is how long a container gets to die of SIGKILL. Freeing a large model's memory is slow.
	killTime = 30 * time.Second
)

// A container is one run, and a connection to its runtime. These three calls are all
// that the agent makes there.
type container struct {
	conn   *grpc.ClientConn
	client cri.RuntimeServiceClient
	socket string
	id     string
	status *cri.ContainerStatus // nil once the runtime has forgotten it
}

func openContainer(ctx context.Context, socket string, u user) (*container, error) {
	conn, err := grpc.NewClient("unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	c := &container{conn: conn, client: cri.NewRuntimeServiceClient(conn), socket: socket, id: u.container.RunID}
	// Runtimes also take a prefix of an ID, or a name. The kubelet's labels say whose the answer is.
	says := func(label, want string) bool {
		got, ok := c.status.GetLabels()["io.kubernetes."+label]
		return !ok || got == want
	}
	err = c.refresh(ctx)
	isIt := c.status.GetId() == c.id && says("pod.namespace", u.pod.Namespace) && says("pod.name", u.pod.Name) && says("container.name", u.container.Name)
	if err == nil && !isIt {
		err = fmt.Errorf("the runtime at %s does not know the kubelet's containers", socket)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

// close takes a nil container too.
func (c *container) close() {
	if c != nil {
		_ = c.conn.Close() // nothing is left to send
	}
}

func (c *container) refresh(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	answer, err := c.client.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: c.id})
	if code := status.Code(err); code != codes.OK && code != codes.NotFound {
		return fmt.Errorf("the runtime at %s does not answer (%s)", c.socket, code)
	}
	c.status = answer.GetStatus()
	return nil
}

// isRunning is also true while the runtime cannot tell, in which state the kubelet stops a container too.
func (c *container) isRunning() bool {
	return c.status != nil && c.status.GetState() != cri.ContainerState_CONTAINER_EXITED
}

// stop has the runtime send the image's stop signal, and SIGKILL after grace.
func (c *container) stop(ctx context.Context, grace time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, grace+killTime)
	defer cancel()
	_, err := c.client.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: c.id, Timeout: wholeSeconds(grace)})
	if err != nil {
		const longest = 200
		return fmt.Errorf("the runtime says: %s", plain.Cut(plain.Line(status.Convert(err).Message()), longest))
	}
	return nil
}

func (c *container) exec(ctx context.Context, command []string, limit time.Duration) error {
	answer, err := c.client.ExecSync(ctx, &cri.ExecSyncRequest{ContainerId: c.id, Cmd: command, Timeout: wholeSeconds(limit)})
	if err == nil && answer.GetExitCode() != 0 {
		return fmt.Errorf("it exited %d", answer.GetExitCode())
	}
	return err
}

// wholeSeconds rounds up, as the kubelet does what a hook leaves of the grace period.
func wholeSeconds(length time.Duration) int64 { return int64((length + time.Second - 1) / time.Second) }
