// Package fakecluster stands in for an API server, and for the agents behind it,
// in the tests of the kubectl plugin. It only answers reads.
package fakecluster

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// A Request is what an authorizer would see of a request.
type Request struct {
	Group, Namespace, Resource, Name, Subresource string
}

// A Cluster is an API server with objects that never change. Set its fields
// before the first request.
type Cluster struct {
	// Kubeconfig is a file whose context, "fake", has the namespace "default".
	Kubeconfig string
	// Forbids says what the user may not read. By default that is nothing.
	Forbids func(Request) bool
	// AbsentGroups are API groups that the cluster is too old to have.
	AbsentGroups []string
	// OnlyJSON makes the server ignore a wish for protobuf, as some gateways do.
	OnlyJSON bool
	// Agents answer for pods, by name. A pod with none refuses the connection.
	// A request by way of pods/proxy has the header X-Forwarded-For.
	Agents map[string]http.Handler
	// Ports answer forwarded connections that are not HTTP, by "POD:PORT".
	Ports map[string]func(io.ReadWriter)
	// Logs are by "POD/CONTAINER", and "POD/CONTAINER/previous".
	Logs map[string]string

	objects  map[string][]runtime.Object // by resource
	mu       sync.Mutex
	requests []Request
}

// Start serves objects of Kubernetes's own types until the test ends.
func Start(tb testing.TB, objects ...runtime.Object) *Cluster {
	tb.Helper()
	c := &Cluster{
		Kubeconfig: filepath.Join(tb.TempDir(), "kubeconfig"), Forbids: func(Request) bool { return false },
		Agents: map[string]http.Handler{}, Ports: map[string]func(io.ReadWriter){}, Logs: map[string]string{},
		objects: map[string][]runtime.Object{},
	}
	for _, object := range objects {
		kinds, _, err := scheme.Scheme.ObjectKinds(object)
		if err != nil {
			tb.Fatal(err)
		}
		resource, _ := meta.UnsafeGuessKindToResource(kinds[0])
		c.objects[resource.Resource] = append(c.objects[resource.Resource], object)
	}
	server := httptest.NewServer(http.HandlerFunc(c.serve))
	tb.Cleanup(server.Close)
	err := clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"fake": {Server: server.URL}},
		Contexts:       map[string]*clientcmdapi.Context{"fake": {Cluster: "fake"}},
		CurrentContext: "fake",
	}, c.Kubeconfig)
	if err != nil {
		tb.Fatal(err)
	}
	return c
}

// Flags point the plugin at the cluster, with time enough for a loaded machine.
func (c *Cluster) Flags() []string {
	return []string{"--kubeconfig", c.Kubeconfig, "--cache-dir", filepath.Dir(c.Kubeconfig), "--request-timeout", "2m"}
}

// Outside is for Forbids: it leaves a user only the rights of a namespace.
func Outside(namespace string) func(Request) bool {
	return func(r Request) bool { return r.Namespace != namespace }
}

// Requests returns all that was asked so far, discovery aside.
func (c *Cluster) Requests() []Request {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.requests)
}

func (c *Cluster) serve(w http.ResponseWriter, r *http.Request) {
	version, asked, rest := parsePath(r.URL.Path)
	if asked.Resource == "" {
		serveDiscovery(w, r.URL.Path, version)
		return
	}
	c.mu.Lock()
	c.requests = append(c.requests, asked)
	c.mu.Unlock()
	resource := version.WithResource(asked.Resource)
	switch {
	case c.Forbids(asked):
		refuse(w, apierrors.NewForbidden(resource.GroupResource(), asked.Name, errors.New("not for this user")))
	case slices.Contains(c.AbsentGroups, asked.Group):
		http.NotFound(w, r)
	case asked.Subresource == "portforward":
		c.serveForward(w, r, asked.Name)
	case r.Method != http.MethodGet:
		refuse(w, apierrors.NewMethodNotSupported(resource.GroupResource(), r.Method))
	case asked.Subresource == "proxy":
		c.serveProxy(w, r, asked.Name, rest)
	case asked.Subresource == "log":
		c.serveLog(w, r, asked.Name)
	default:
		c.serveObjects(w, r, resource, asked)
	}
}

// parsePath reads /apis/GROUP/VERSION[/namespaces/NAMESPACE]/RESOURCE/NAME/SUBRESOURCE/REST.
func parsePath(path string) (version schema.GroupVersion, asked Request, rest string) {
	parts := strings.Split(strings.Trim(path, "/"), "/")
	next := func() (part string) {
		if len(parts) > 0 {
			part, parts = parts[0], parts[1:]
		}
		return part
	}
	if next() == "apis" {
		version.Group = next()
	}
	asked.Group, version.Version = version.Group, next()
	if len(parts) > 2 && parts[0] == "namespaces" {
		_, asked.Namespace = next(), next()
	}
	asked.Resource, asked.Name, asked.Subresource = next(), next(), next()
	asked.Name, _, _ = strings.Cut(asked.Name, ":")
	return version, asked, "/" + strings.Join(parts, "/")
}

func refuse(w http.ResponseWriter, err *apierrors.StatusError) {
	status := err.Status()
	status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
	writeJSON(w, int(status.Code), &status)
}
