package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/streaming/pkg/httpstream"
)

// Dial connects to a port on a pod's loopback through pods/portforward, until ctx ends.
// It opens no local port, which any other user of this machine could call.
func (c *Client) Dial(ctx context.Context, pod *corev1.Pod, port int) (io.ReadWriteCloser, error) {
	recorder := &statusRecorder{}
	dialer, err := c.dialer(pod, recorder)
	if err != nil {
		return nil, err
	}
	// Neither the dialers nor the streams take a context.
	var opened *tunnel
	done := make(chan error, 1)
	go func() {
		conn, _, err := dialer.Dial(portforward.PortForwardProtocolV1Name)
		if recorder.isForbidden {
			err = errMayNotForward
		}
		if err == nil {
			context.AfterFunc(ctx, func() { conn.Close() })
			opened, err = openTunnel(conn, port)
		}
		done <- err
	}()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case err := <-done:
		if err != nil {
			return nil, err
		}
		return opened, nil
	}
}

// dialer tries WebSockets and then SPDY, as kubectl does.
func (c *Client) dialer(pod *corev1.Pod, recorder *statusRecorder) (httpstream.Dialer, error) {
	target := c.get(Pods.resource, pod.Namespace).Name(pod.Name).SubResource("portforward").URL()
	tunnelled, err := portforward.NewSPDYOverWebsocketDialerForStreaming(target, c.config)
	if err != nil {
		return nil, err
	}
	var upgrader spdy.Upgrader
	if recorder.next, upgrader, err = spdy.RoundTripperFor(c.config); err != nil {
		return nil, err
	}
	direct := spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: recorder}, http.MethodPost, target)
	return portforward.NewFallbackDialerForStreaming(tunnelled, direct, callsForSPDY), nil
}

// A statusRecorder keeps the status code, which the dialer reports only as text.
type statusRecorder struct {
	next        http.RoundTripper
	isForbidden bool
}

func (w *statusRecorder) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := w.next.RoundTrip(request)
	w.isForbidden = err == nil && response.StatusCode == http.StatusForbidden
	return response, err
}

// errMayNotForward is Dial's error for a user who lacks the right.
var errMayNotForward = errors.New("you may not create pods/portforward in the pod's namespace")

// A tunnel is the pair of streams that stands for one TCP connection.
type tunnel struct {
	conn httpstream.Connection
	data httpstream.Stream
	port int
	// runtimeError is what the container runtime said, once ended is closed.
	runtimeError string
	ended        chan struct{}
}

func openTunnel(conn httpstream.Connection, port int) (*tunnel, error) {
	open := func(streamType string) (httpstream.Stream, error) {
		headers := http.Header{}
		headers.Set(corev1.StreamType, streamType)
		headers.Set(corev1.PortHeader, strconv.Itoa(port))
		headers.Set(corev1.PortForwardRequestIDHeader, "0")
		stream, err := conn.CreateStream(headers)
		if err != nil {
			conn.Close()
		}
		return stream, err
	}
	errorStream, err := open(corev1.StreamTypeError)
	if err != nil {
		return nil, err
	}
	errorStream.Close() // only our half of it
	t := &tunnel{conn: conn, port: port, ended: make(chan struct{})}
	go func() {
		text, _ := io.ReadAll(io.LimitReader(errorStream, 1<<10))
		t.runtimeError = string(text)
		if close(t.ended); len(text) > 0 {
			conn.Close()
		}
	}()
	t.data, err = open(corev1.StreamTypeData)
	return t, t.explain(err)
}

func (t *tunnel) Read(buffer []byte) (int, error) {
	n, err := t.data.Read(buffer)
	return n, t.explain(err)
}

func (t *tunnel) Write(buffer []byte) (int, error) {
	n, err := t.data.Write(buffer)
	return n, t.explain(err)
}

func (t *tunnel) Close() error { return t.conn.Close() }

// explain prefers the container runtime's error, without its sandbox IDs.
func (t *tunnel) explain(err error) error {
	if err == nil {
		return nil
	}
	switch <-t.ended; {
	case strings.Contains(strings.ToLower(t.runtimeError), "connection refused"):
		return fmt.Errorf("nothing listens on its port %d", t.port)
	case t.runtimeError != "":
		return errors.New(t.runtimeError)
	default:
		return err
	}
}
