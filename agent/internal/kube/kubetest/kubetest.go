// Package kubetest connects the agent's client to a stand-in for the API server.
package kubetest

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
)

// NewClient serves handler until the test ends. Its client is that of the node "n1", in the namespace "own".
func NewClient(tb testing.TB, handler http.Handler) *kube.Client {
	tb.Helper()
	server := httptest.NewServer(handler)
	tb.Cleanup(server.Close)
	// The line ends are those of a file from Windows, which must work too.
	const text = "current-context: c\r\ncontexts: [{name: c, context: {cluster: c, namespace: own}}]\r\nclusters: [{name: c, cluster: {server: %q}}]\r\n"
	kubeconfig := filepath.Join(tb.TempDir(), "kubeconfig")
	if err := os.WriteFile(kubeconfig, fmt.Appendf(nil, text, server.URL), 0o600); err != nil {
		tb.Fatal(err)
	}
	client, err := kube.NewClient("n1", kubeconfig)
	if err != nil {
		tb.Fatal(err)
	}
	return client
}
