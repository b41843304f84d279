// Package server answers the agent's HTTP routes from its latest snapshot.
// Nothing here changes any state.
package server

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/probe"
)

// An Agent is what the routes report on.
type Agent interface {
	Snapshot() *health.Snapshot
	// Archived yields the journal's incidents, newest first. It is nil if the
	// snapshot has them all.
	Archived() iter.Seq[*model.Incident]
	// Responds reports whether the loop that makes snapshots is still turning.
	Responds(ctx context.Context) bool
}

type routes struct {
	node     string
	agent    Agent
	answered func(model.Query, model.Verdict)
	// archiveReads keeps callers from spending the node's CPU on the journal.
	archiveReads *rate.Limiter
}

// New returns the agent's HTTP server. It tells answered of each probe.
func New(node string, agent Agent, metrics http.Handler, answered func(model.Query, model.Verdict)) *http.Server {
	r := routes{node, agent, answered, rate.NewLimiter(1, 10)}
	mux := http.NewServeMux()
	mux.Handle("GET /probe/live", probe.Handler(model.Liveness, r.judge))
	mux.Handle("GET /probe/ready", probe.Handler(model.Readiness, r.judge))
	mux.HandleFunc("GET /gpus", r.gpus)
	mux.HandleFunc("GET /incidents", r.incidents)
	mux.Handle("GET /metrics", metrics)
	mux.HandleFunc("GET /healthz", r.healthz)
	mux.HandleFunc("GET /readyz", r.readyz)
	mux.HandleFunc("GET /{$}", r.index)
	return &http.Server{
		Handler:        mux,
		ReadTimeout:    5 * time.Second,
		WriteTimeout:   15 * time.Second,
		IdleTimeout:    time.Minute,
		MaxHeaderBytes: 16 << 10,
	}
}

func (r routes) judge(query model.Query) model.Verdict {
	verdict := r.agent.Snapshot().Judge(query, clock.Uptime())
	r.answered(query, verdict)
	return verdict
}

func (r routes) index(w http.ResponseWriter, _ *http.Request) {
	fmt.Fprintf(w, "gpuwitness on %s: /gpus /incidents /metrics /probe/live /probe/ready /healthz /readyz\n", r.node)
}

func (r routes) healthz(w http.ResponseWriter, request *http.Request) {
	ctx, cancel := context.WithTimeout(request.Context(), 3*time.Second)
	defer cancel()
	if !r.agent.Responds(ctx) {
		http.Error(w, "stuck: the agent has stopped taking in observations", http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}

func (r routes) readyz(w http.ResponseWriter, _ *http.Request) {
	snapshot := r.agent.Snapshot()
	if snapshot.Blindness != "" {
		http.Error(w, "blind: "+snapshot.ExplainBlindness(), http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}

func (r routes) gpus(w http.ResponseWriter, request *http.Request) {
	writeJSON(w, api.GPUsOf(r.node, &r.agent.Snapshot().Snapshot, audienceOf(request)))
}

func writeJSON[Answer api.GPUs | api.Incidents](w http.ResponseWriter, answer Answer) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ") // for a bare curl
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(answer) // it fails only if the caller has gone
}

// audienceOf goes by the connection alone: headers are the caller's to choose.
func audienceOf(request *http.Request) api.Audience {
	peer, err := netip.ParseAddrPort(request.RemoteAddr)
	if err != nil {
		return api.Outside
	}
	caller := net.IP(peer.Addr().AsSlice())
	if caller.IsLoopback() {
		return api.OnNode
	}
	addresses, _ := net.InterfaceAddrs() // with none, the caller is an outsider
	return api.Audience(slices.ContainsFunc(addresses, func(address net.Addr) bool {
		own, ok := address.(*net.IPNet)
		return ok && own.IP.Equal(caller)
	}))
}
