package blackbox

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// terminating is a namespace that is being deleted, and takes no new Events.
const terminating = "leaving"

// A gateway stands in front of an apiServer, and misbehaves as a real one can.
type gateway struct {
	*apiServer
	flags   []string // that point an agent at it
	node    *node
	address string
	server  *http.Server

	mu      sync.Mutex
	pods    []corev1.Pod
	isBusy  bool
	created map[string]bool
	tally   tally
}

// A tally counts the requests to write, and some of the answers to them.
type tally struct{ writes, throttled, forbidden, conflicts int }

func (n *node) startGateway(pods ...corev1.Pod) *gateway {
	n.t.Helper()
	g := &gateway{apiServer: n.startAPIServer(nil), node: n, address: n.reservePort(), pods: pods, created: map[string]bool{}}
	g.flags = n.kubeFlags("http://" + g.address)
	g.open()
	n.t.Cleanup(g.refuse)
	return g
}

// reservePort keeps a port from other programs while nothing listens on it.
func (n *node) reservePort() (address string) {
	n.t.Helper()
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	n.must(err)
	n.t.Cleanup(func() { _ = unix.Close(socket) })
	n.must(unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	n.must(unix.Bind(socket, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	bound, err := unix.Getsockname(socket)
	n.must(err)
	return fmt.Sprint("127.0.0.1:", bound.(*unix.SockaddrInet4).Port)
}

func (g *gateway) open() {
	g.node.t.Helper()
	var listener net.Listener
	g.node.await("the port to be free", func() bool { // a child holds the last listener from its fork to its exec
		listener, _ = new(net.ListenConfig).Listen(g.node.t.Context(), "tcp", g.address)
		return listener != nil
	})
	server := &http.Server{Handler: g}
	g.server = server
	go func() { _ = server.Serve(listener) }()
}

// refuse drops every connection, and refuses new ones until open.
func (g *gateway) refuse() { _ = g.server.Close() }

// setBusy makes every request get a 429.
func (g *gateway) setBusy(isBusy bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.isBusy = isBusy
}

// setPods changes the next list. Open watches hear nothing.
func (g *gateway) setPods(pods ...corev1.Pod) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.pods = pods
}

func (g *gateway) counts() tally {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.tally
}

func (g *gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return // the agent was killed in mid-request
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	w.Header().Set("Content-Type", "application/json")
	switch refusal := g.admit(r, body); {
	case refusal != nil:
		status := refusal.Status()
		status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
		if status.Code == http.StatusTooManyRequests {
			w.Header().Set("Retry-After", "1")
		}
		w.WriteHeader(int(status.Code))
		_ = json.NewEncoder(w).Encode(status)
	case r.URL.Path == "/api/v1/pods" && !r.URL.Query().Has("watch"):
		g.mu.Lock()
		defer g.mu.Unlock()
		_ = json.NewEncoder(w).Encode(corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, Items: g.pods})
	default:
		g.routes.ServeHTTP(w, r)
	}
}

// admit returns why a request is refused, or nil.
func (g *gateway) admit(r *http.Request, body []byte) *apierrors.StatusError {
	g.mu.Lock()
	defer g.mu.Unlock()
	if r.Method != http.MethodGet {
		g.tally.writes++
	}
	var object metav1.PartialObjectMetadata
	isCreation := r.Method == http.MethodPost && json.Unmarshal(body, &object) == nil
	switch {
	case g.isBusy:
		if r.Method != http.MethodGet {
			g.tally.throttled++
		}
		return apierrors.NewTooManyRequests("too many requests, please try again later", 1)
	case isCreation && strings.HasPrefix(r.URL.Path, "/api/v1/namespaces/"+terminating+"/"):
		g.tally.forbidden++
		refusal := apierrors.NewForbidden(corev1.Resource("events"), object.Name, fmt.Errorf("namespace %s is being terminated", terminating))
		refusal.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: corev1.NamespaceTerminatingCause}}
		return refusal
	case isCreation && g.created[object.Name]:
		g.tally.conflicts++
		return apierrors.NewAlreadyExists(corev1.Resource("events"), object.Name)
	case isCreation:
		g.created[object.Name] = true
	}
	return nil
}
