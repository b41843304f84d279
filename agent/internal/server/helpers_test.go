package server

import (
	"context"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// All of 127/8 can call a loopback port. In these tests, only the first address is the node.
const (
	node, tenant, neighbour = "127.0.0.1", "127.0.0.2", "127.0.0.3"

	patience = time.Minute
)

// A stuckAgent has a snapshot and a journal, and a loop that has stopped.
type stuckAgent struct {
	snapshot model.Snapshot
	archive  []*model.Incident
}

func (stuckAgent) Responds(context.Context) bool { return false }

func (a stuckAgent) Snapshot() *health.Snapshot { return &health.Snapshot{Snapshot: a.snapshot} }

func (a stuckAgent) Archived() iter.Seq[*model.Incident] {
	if a.archive == nil {
		return nil
	}
	return slices.Values(a.archive)
}

// A port is a Server that is listening.
type port struct {
	t       *testing.T
	address string
}

func listen(t *testing.T, agent Agent, adjustments ...func(*Server)) port {
	t.Helper()
	says := func(text string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) }
	}
	s := New(Config{
		Node: "n1", Agent: agent, Answered: func(model.Query, model.Verdict) {},
		Judge:   func(query model.Query) model.Verdict { return agent.Snapshot().Judge(query, 0) },
		Metrics: says("GPU-2f secret-pod"), PublicMetrics: says("GPU-2f"), Log: slog.New(slog.DiscardHandler),
	})
	s.isNode = func(caller netip.Addr) bool { return caller.String() == node }
	for _, adjust := range adjustments {
		adjust(s)
	}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", node+":0")
	if err != nil {
		t.Fatal(err)
	}
	ended := make(chan error)
	go func() { ended <- s.Serve(t.Context(), listener) }()
	t.Cleanup(func() {
		if err := <-ended; err != nil {
			t.Error(err)
		}
	})
	return port{t, listener.Addr().String()}
}

func dialer(from string) *net.Dialer {
	return &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}
}

// open connects, and sends text if there is any.
func (p port) open(from, text string) net.Conn {
	p.t.Helper()
	conn, err := dialer(from).DialContext(p.t.Context(), "tcp", p.address)
	if err != nil {
		p.t.Fatal(err)
	}
	p.t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	_, _ = io.WriteString(conn, text) // the server may have shed it already
	return conn
}

// get takes headers as "Name: value".
func (p port) get(from, path string, headers ...string) (status int, body string) {
	p.t.Helper()
	request, err := http.NewRequestWithContext(p.t.Context(), http.MethodGet, "http://"+p.address+path, nil)
	if err != nil {
		p.t.Fatal(err)
	}
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Set(name, value)
	}
	client := http.Client{Timeout: patience, Transport: &http.Transport{DialContext: dialer(from).DialContext, DisableKeepAlives: true}}
	response, err := client.Do(request)
	if err != nil {
		p.t.Fatal(err)
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		p.t.Fatal(err)
	}
	return response.StatusCode, string(text)
}
