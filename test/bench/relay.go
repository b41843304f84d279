package main

import (
	"context"
	"io"
	"net"
	"sync/atomic"
)

// A relay stands where a load balancer would, and counts what crosses it. It
// does not end TLS, so the bytes are those on the wire.
type relay struct {
	address, server string
	listener        net.Listener

	connections, up, down atomic.Int64
}

// open accepts connections until close, after which they are refused.
func (r *relay) open(ctx context.Context) error {
	listener, err := listen(ctx, r.address)
	if err != nil {
		return err
	}
	r.listener, r.address = listener, listener.Addr().String()
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go r.carry(ctx, client)
		}
	}()
	return nil
}

func (r *relay) close() { _ = r.listener.Close() }

// carry returns when either side hangs up.
func (r *relay) carry(ctx context.Context, client net.Conn) {
	defer client.Close()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", r.server)
	if err != nil {
		return
	}
	r.connections.Add(1)
	defer r.connections.Add(-1)
	go func() {
		defer server.Close()
		_, _ = io.Copy(counter{server, &r.up}, client)
	}()
	_, _ = io.Copy(counter{client, &r.down}, server)
}

type counter struct {
	io.Writer
	bytes *atomic.Int64
}

func (c counter) Write(p []byte) (int, error) {
	n, err := c.Writer.Write(p)
	c.bytes.Add(int64(n))
	return n, err
}
