// Package server answers the agent's HTTP routes from its latest snapshot.
// Nothing here changes any state.
//
// Any pod can reach the port, so what callers can take is bounded twice: a pool
// bounds their connections, and a lane their long answers. The node has its own of each.
package server

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/display"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/probe"
)

const writeTimeout = 15 * time.Second

// An Agent is what the routes report on.
type Agent interface {
	Snapshot() *health.Snapshot
	// Archived yields the journal's incidents, newest first. It is nil if the
	// snapshot has them all.
	Archived() iter.Seq[*model.Incident]
	// Responds reports whether the loop that makes snapshots is still running.
	Responds(ctx context.Context) bool
}

// Config is what a Server needs of the rest of the agent.
type Config struct {
	Node  string
	Agent Agent
	// Judge answers a probe, at once.
	Judge func(model.Query) model.Verdict
	// Answered is told of each probe.
	Answered func(model.Query, model.Verdict)
	// Metrics is for the node, and for whoever has the token in MetricsTokenFile.
	// All others get PublicMetrics.
	Metrics, PublicMetrics http.Handler
	MetricsTokenFile       string
	Log                    *slog.Logger
}

// A Server serves the agent's port.
type Server struct {
	Config
	http   *http.Server
	room   int // for connections
	isNode func(netip.Addr) bool
	token  *tokenFile
	// The node has a lane for each route, so that one in demand does not hold up the others.
	gpusLane, incidentsLane, metricsLane, outsideLane *lane
	// archiveReads keeps callers from spending the node's CPU on the journal.
	archiveReads map[api.Audience]*rate.Limiter
}

// New returns the agent's HTTP server.
func New(config Config) *Server {
	s := &Server{
		Config:        config,
		room:          connectionRoom(),
		isNode:        new(nodeAddresses).contains,
		token:         &tokenFile{path: config.MetricsTokenFile, log: config.Log, complaint: rate.Sometimes{Interval: time.Hour}},
		gpusLane:      newLane(8, rate.Inf),
		metricsLane:   newLane(8, rate.Inf),
		incidentsLane: newLane(32, rate.Inf), // these are streamed, and cost little
		outsideLane:   newLane(8, 20),
		archiveReads:  map[api.Audience]*rate.Limiter{api.OnNode: rate.NewLimiter(1, 10), api.Outside: rate.NewLimiter(1, 10)},
	}
	mux := http.NewServeMux()
	mux.Handle("GET /probe/live", s.probe(model.Liveness))
	mux.Handle("GET /probe/ready", s.probe(model.Readiness))
	mux.Handle("GET /gpus", s.inLane(s.gpusLane, s.gpus))
	mux.Handle("GET /incidents", s.inLane(s.incidentsLane, s.incidents))
	mux.HandleFunc("GET /metrics", s.metrics)
	mux.HandleFunc("GET /healthz", s.healthz)
	mux.HandleFunc("GET /readyz", s.readyz)
	mux.HandleFunc("GET /{$}", s.index)
	s.http = &http.Server{
		Handler:        keepAliveOnlyForNode(mux),
		ConnContext:    connContext,
		ReadTimeout:    5 * time.Second,
		WriteTimeout:   writeTimeout,
		IdleTimeout:    time.Minute,
		MaxHeaderBytes: 16 << 10,
	}
	return s
}

// Serve answers on a TCP listener until ctx ends.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	tcp, ok := l.(*net.TCPListener)
	if !ok {
		return fmt.Errorf("%s is not a TCP listener", l.Addr())
	}
	return serve(ctx, s.http, newListener(tcp, s.room, s.isNode))
}

func serve(ctx context.Context, server *http.Server, listener net.Listener) error {
	// Every answer is immediate, and a probe that is cut off passes.
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve %s: %w", listener.Addr(), err)
	}
	return nil
}

// keepAliveOnlyForNode gives others one request to a connection. With an endless
// run of requests on each, they could keep the kubelet waiting for a processor.
func keepAliveOnlyForNode(routes http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, request *http.Request) {
		if !connOf(request).isNode() {
			w.Header().Set("Connection", "close")
		}
		routes.ServeHTTP(w, request)
	}
}

func (s *Server) inLane(forNode *lane, answer http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, request *http.Request) {
		if connOf(request).isNode() {
			forNode.serve(w, request, answer)
		} else {
			s.outsideLane.serve(w, request, answer)
		}
	}
}

func (s *Server) probe(check model.ProbeKind) http.HandlerFunc {
	return func(w http.ResponseWriter, request *http.Request) {
		probe.Handler(check, func(query model.Query) model.Verdict {
			query.From = connOf(request).from
			verdict := s.Judge(query)
			s.Answered(query, verdict)
			return verdict
		}).ServeHTTP(w, request)
	}
}

// metrics does not refuse a wrong token. Many scrape jobs send their service
// account's to every target, and the alerts about hardware need no names.
func (s *Server) metrics(w http.ResponseWriter, request *http.Request) {
	if connOf(request).isNode() || s.token.admits(request) {
		s.metricsLane.serve(w, request, s.Metrics)
	} else {
		s.outsideLane.serve(w, request, s.PublicMetrics)
	}
}

func (s *Server) index(w http.ResponseWriter, _ *http.Request) {
	fmt.Fprintf(w, "gpuwitness on %s: /gpus /incidents /metrics /probe/live /probe/ready /healthz /readyz\n", s.Node)
}

// healthz makes work for the loop, so only the node may ask as often as it likes.
func (s *Server) healthz(w http.ResponseWriter, request *http.Request) {
	if connOf(request).isNode() {
		s.checkLoop(w, request)
	} else {
		s.outsideLane.serve(w, request, http.HandlerFunc(s.checkLoop))
	}
}

func (s *Server) checkLoop(w http.ResponseWriter, request *http.Request) {
	ctx, cancel := context.WithTimeout(request.Context(), 3*time.Second)
	defer cancel()
	if !s.Agent.Responds(ctx) {
		http.Error(w, "stuck: the agent has stopped taking in observations", http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}

func (s *Server) readyz(w http.ResponseWriter, _ *http.Request) {
	snapshot := s.Agent.Snapshot()
	if snapshot.Blindness != "" {
		http.Error(w, "blind: "+snapshot.ExplainBlindness(), http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}

func (s *Server) gpus(w http.ResponseWriter, request *http.Request) {
	answer := api.GPUsOf(s.Node, &s.Agent.Snapshot().Snapshot, connOf(request).audience())
	// Writing fails only if the caller has gone.
	switch format := request.URL.Query().Get("format"); strings.ToLower(strings.TrimSpace(format)) {
	case "", "json":
		setContentType(w, "application/json")
		_ = display.JSON(w, answer)
	case "table":
		setContentType(w, "text/plain; charset=utf-8")
		_ = display.GPUs(w, answer)
	default:
		http.Error(w, "format="+quote(format)+" is unknown: use json or table", http.StatusBadRequest)
	}
}
