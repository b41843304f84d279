package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

// A Client reads one cluster. It is safe for concurrent use.
type Client struct {
	// Namespace is that of -n, or else of the context. It is never empty.
	Namespace string
	// NamespaceIsExplicit says that -n was given.
	NamespaceIsExplicit bool

	flags  *genericclioptions.ConfigFlags
	config *rest.Config
	rest   *rest.RESTClient
	stderr io.Writer
	// cannotForward holds the namespaces in which pods/portforward was forbidden.
	cannotForward sync.Map
	kept          atomic.Pointer[Kept]
}

// Connect returns a Client for the cluster that kubectl's flags name. It makes no
// request. Long reads show their progress on stderr.
func Connect(flags *genericclioptions.ConfigFlags, stderr io.Writer) (*Client, error) {
	config, err := flags.ToRESTConfig()
	if clientcmd.IsEmptyConfig(err) || err == nil && isDefaultHost(flags, config.Host) {
		return nil, errors.New("no cluster is configured: set KUBECONFIG, or give --kubeconfig or --context")
	}
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	c := &Client{flags: flags, config: rest.CopyConfig(config), stderr: stderr}
	if c.Namespace, c.NamespaceIsExplicit, err = flags.ToRawKubeConfigLoader().Namespace(); err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	c.config.QPS = -1 // the API server shares itself out, and the requests here are few
	c.config.UserAgent = "kubectl-gpuwitness/" + version.Version
	c.config.WarningHandler = rest.NoWarnings{}
	c.config.ContentType = runtime.ContentTypeProtobuf
	c.config.AcceptContentTypes = asProtobuf
	c.config.NegotiatedSerializer = scheme.Codecs.WithoutConversion()
	c.config.APIPath, c.config.GroupVersion = "/api", &schema.GroupVersion{Version: "v1"}
	if c.rest, err = rest.RESTClientFor(c.config); err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	return c, nil
}

// isDefaultHost reports whether host is only the default that client-go uses when no
// cluster is configured. Whatever listens there, it is not what the user meant.
func isDefaultHost(flags *genericclioptions.ConfigFlags, host string) bool {
	if host != "http://localhost:8080" || flags.APIServer != nil && *flags.APIServer != "" {
		return false
	}
	kubeconfig, _ := flags.ToRawKubeConfigLoader().RawConfig() // it has just been read
	for _, cluster := range kubeconfig.Clusters {
		if cluster.Server == host {
			return false
		}
	}
	return true
}

// Progress shows how far long work has come, if stderr is a terminal.
func (c *Client) Progress(describe func() string) (stop func()) {
	return show.Progress(c.stderr, describe)
}

// get starts a request for a resource of any API group.
func (c *Client) get(resource schema.GroupVersionResource, namespace string) *rest.Request {
	root := "/apis/" + resource.Group
	if resource.Group == "" {
		root = "/api"
	}
	return c.rest.Get().AbsPath(root, resource.Version).NamespaceIfScoped(namespace, namespace != "").Resource(resource.Resource)
}

// explain adds what to check to an error that ends the command.
func (c *Client) explain(doing string, err error) error {
	if errors.Is(err, context.Canceled) {
		return context.Canceled
	}
	if apierrors.IsUnauthorized(err) {
		return fmt.Errorf("the API server at %s does not accept your credentials (%d): log in again, or check --context", c.config.Host,
			http.StatusUnauthorized)
	}
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return fmt.Errorf("cannot reach the API server at %s (%w): check your kubeconfig, --context and network", c.config.Host, failed.Err)
	}
	return fmt.Errorf("%s: %w", doing, err)
}

// WithClusterFlags points a kubectl command at the cluster that was read. Pasted without
// the --context that this run was given, it would act on another. Other lines stay as they are.
func (c *Client) WithClusterFlags(line string) string {
	if !strings.HasPrefix(line, "kubectl ") {
		return line
	}
	command := "kubectl "
	if strings.HasPrefix(line, "kubectl gpuwitness ") { // kubectl takes no flag before a plugin's name
		command = "kubectl gpuwitness "
	}
	arguments := strings.TrimPrefix(line, command)
	add := func(flag string, value *string) {
		if value != nil && *value != "" {
			command += show.Shell(flag, *value) + " "
		}
	}
	add("--kubeconfig", c.flags.KubeConfig)
	add("--context", c.flags.Context)
	add("--cluster", c.flags.ClusterName)
	add("--user", c.flags.AuthInfoName)
	add("--server", c.flags.APIServer)
	return command + arguments
}
