package server

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// mostLines bounds a request's header lines. Parsed, a short one takes twenty
// times its length, so a limit on bytes is not enough.
const mostLines = 200

var errTooManyLines = errors.New("the request has too many lines")

// A conn is a connection that holds a place in a pool.
type conn struct {
	*net.TCPConn
	// from is the caller's address, or zero for the node itself.
	from netip.Addr
	pool *pool
	peer *peer
	// endRequests wakes a request that waits for its turn.
	endRequests context.CancelFunc

	// lastServed is when it was accepted or last written to. Reading does not
	// count, or a caller could keep its place by sending a byte at a time.
	lastServed atomic.Int64
	isWriting  atomic.Bool
	lines      atomic.Int64 // read since the last write
}

// epoch lets a monotonic time fit in an atomic integer.
var epoch = time.Now()

type connKey struct{}

// connContext is the http.Server's hook for a connection that has been accepted.
func connContext(ctx context.Context, accepted net.Conn) context.Context {
	c, ok := accepted.(*conn)
	if !ok {
		return ctx
	}
	ctx, c.endRequests = context.WithCancel(ctx)
	c.markServed()
	c.pool.add(c)
	return context.WithValue(ctx, connKey{}, c)
}

func connOf(request *http.Request) *conn {
	c, _ := request.Context().Value(connKey{}).(*conn) // Serve accepts no other kind
	return c
}

func (c *conn) isNode() bool { return !c.from.IsValid() }

func (c *conn) audience() api.Audience { return api.Audience(c.isNode()) }

func (c *conn) markServed() { c.lastServed.Store(int64(time.Since(epoch))) }

// stalledFor returns how long the caller has left a write waiting.
func (c *conn) stalledFor() time.Duration {
	if !c.isWriting.Load() {
		return 0
	}
	return time.Since(epoch) - time.Duration(c.lastServed.Load())
}

func (c *conn) Read(buffer []byte) (int, error) {
	n, err := c.TCPConn.Read(buffer)
	if c.lines.Add(int64(bytes.Count(buffer[:n], []byte{'\n'}))) > mostLines {
		return 0, errTooManyLines
	}
	return n, err
}

func (c *conn) Write(data []byte) (int, error) {
	c.lines.Store(0)
	c.markServed()
	c.isWriting.Store(true)
	defer c.isWriting.Store(false)
	return c.TCPConn.Write(data)
}

func (c *conn) Close() error {
	c.pool.remove(c)
	c.endRequests()
	return c.TCPConn.Close()
}

// shed closes the connection, and has the kernel drop what it had yet to send.
func (c *conn) shed() {
	if c.isWriting.Load() {
		_ = c.SetLinger(0) // it may be closed already
	}
	_ = c.Close()
}
