// Package kube is the agent's client of the API server, and the retries that its users share.
package kube

import (
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpuwitness/gpuwitness/internal/version"
)

// ErrNoCluster says that there is neither a kubeconfig nor a service account.
var ErrNoCluster = errors.New("not in a cluster, and no --kubeconfig")

const (
	// WriteTimeout bounds one write.
	WriteTimeout = 10 * time.Second
	// MaxMessage is the most bytes that the API server accepts in an Event's message.
	// Conditions keep to it too.
	MaxMessage = 1024
)

// A Client makes the requests of one node's agent. It has a scheme of its own, because
// any of client-go's typed clients links in every API group.
type Client struct {
	NodeName  string
	Namespace string // the agent's own
	Host      string
	REST      *rest.RESTClient
}

// NewClient uses a kubeconfig, or with none, the pod's service account.
func NewClient(node, kubeconfig string) (*Client, error) {
	rules := &clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{})
	config, err := loadConfig(loader, kubeconfig)
	if err != nil {
		return nil, err
	}
	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), coordinationv1.AddToScheme(scheme), policyv1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	config.ContentType = runtime.ContentTypeJSON
	config.UserAgent = "gpuwitness/" + version.Version
	config.QPS = -1 // each writer paces itself
	config.WarningHandler = rest.NoWarnings{}
	client, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("the API server's credentials are unusable: %w", err)
	}
	namespace, _, err := loader.Namespace() // that of the kubeconfig's context, or else the pod's
	if err != nil {
		namespace = metav1.NamespaceDefault
	}
	return &Client{NodeName: node, Namespace: namespace, Host: config.Host, REST: client}, nil
}

// Close drops the connections that are left, once nothing uses the Client.
func (c *Client) Close() {
	utilnet.CloseIdleConnectionsFor(c.REST.Client.Transport)
}

func loadConfig(loader clientcmd.ClientConfig, kubeconfig string) (*rest.Config, error) {
	if kubeconfig != "" {
		config, err := loader.ClientConfig()
		if err != nil {
			return nil, fmt.Errorf("--kubeconfig %s is unusable: %w", kubeconfig, err)
		}
		return config, nil
	}
	config, err := rest.InClusterConfig()
	switch {
	case errors.Is(err, rest.ErrNotInCluster):
		return nil, ErrNoCluster
	case err != nil:
		return nil, fmt.Errorf("the pod's service account is unusable (%w): mount its token, or use --kube=off", err)
	}
	return config, nil
}
