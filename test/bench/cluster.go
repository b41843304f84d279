package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

const agentUser = "system:serviceaccount:gpuwitness:gpuwitness"

// A cluster is a real etcd and API server on loopback, with no controllers.
type cluster struct {
	dir, tools       string
	address, etcdURL string
	certificate      []byte
	adminToken       string
	adminConfig      string // the path of a kubeconfig

	etcd, server *process
	admin        *http.Client
	templates    templates
	// yields gives it only the processor time that nothing else wants. A real one
	// is on another machine, and takes none from a node.
	yields bool
}

func startCluster(ctx context.Context, o options, dir string, yields bool) (*cluster, error) {
	c := &cluster{dir: dir, tools: o.tools, adminToken: rand.Text(), yields: yields}
	c.adminConfig = c.path("admin.kubeconfig")
	for _, step := range []func(context.Context) error{
		c.configure, c.startEtcd, c.startServer, c.loadTemplates,
		func(ctx context.Context) error { return c.install(ctx, o.manifest) },
	} {
		if err := step(ctx); err != nil {
			c.stop()
			return nil, fmt.Errorf("start the API server: %w", err)
		}
	}
	return c, nil
}

func (c *cluster) path(name string) string { return filepath.Join(c.dir, name) }

func (c *cluster) stop() {
	if c != nil {
		c.server.end(syscall.SIGKILL)
		c.etcd.end(syscall.SIGKILL)
	}
}

func (c *cluster) configure(ctx context.Context) (err error) {
	if c.address, err = freeAddress(ctx); err != nil {
		return err
	}
	var key []byte
	if c.certificate, key, err = cert.GenerateSelfSignedCertKey("127.0.0.1", nil, nil); err != nil {
		return err
	}
	c.admin, err = rest.HTTPClientFor(&rest.Config{BearerToken: c.adminToken, TLSClientConfig: rest.TLSClientConfig{CAData: c.certificate}})
	return errors.Join(err,
		keyutil.WriteKey(c.path("server.key"), key),
		cert.WriteCert(c.path("server.crt"), c.certificate),
		os.WriteFile(c.path("tokens.csv"), []byte(c.adminToken+",admin,1,system:masters\n"), 0o600),
		os.WriteFile(c.path("audit.json"), []byte(auditPolicy), 0o600),
		c.writeKubeconfig(c.adminConfig, c.adminToken),
	)
}

// writeAgentConfig gives an agent a token that names its node, as a pod's does.
// The manifest's admission policies refuse any other.
func (c *cluster) writeAgentConfig(ctx context.Context, r *rig) error {
	request := "{apiVersion: authentication.k8s.io/v1, kind: TokenRequest, spec: {boundObjectRef: {apiVersion: v1, kind: Node, name: " + r.name + "}}}"
	granted, err := callFor[authenticationv1.TokenRequest](ctx, c, http.MethodPost, "/api/v1/namespaces/gpuwitness/serviceaccounts/gpuwitness/token", []byte(request))
	if err != nil {
		return err
	}
	return c.writeKubeconfig(r.kubeconfig(), granted.Status.Token)
}

func (c *cluster) writeKubeconfig(path, token string) error {
	const name = "bench"
	return clientcmd.WriteToFile(clientapi.Config{
		Clusters:       map[string]*clientapi.Cluster{name: {Server: "https://" + c.address, CertificateAuthorityData: c.certificate}},
		AuthInfos:      map[string]*clientapi.AuthInfo{name: {Token: token}},
		Contexts:       map[string]*clientapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, path)
}

func (c *cluster) startTool(ctx context.Context, name string, args ...string) (*process, error) {
	command := append([]string{filepath.Join(c.tools, name)}, args...)
	if c.yields {
		command = append([]string{"chrt", "--idle", "0"}, command...)
	}
	// It outlives the measure that starts it, and ends with stop.
	return startProcess(exec.CommandContext(context.WithoutCancel(ctx), command[0], command[1:]...), c.path(name+".log"))
}

func (c *cluster) startEtcd(ctx context.Context) error {
	clients, err := freeAddress(ctx)
	if err != nil {
		return err
	}
	c.etcdURL = "http://" + clients
	c.etcd, err = c.startTool(ctx, "etcd", "--data-dir="+c.path("etcd"), "--log-level=error",
		"--listen-client-urls="+c.etcdURL, "--advertise-client-urls="+c.etcdURL, "--listen-peer-urls=http://127.0.0.1:0")
	return err
}

func (c *cluster) startServer(ctx context.Context) (err error) {
	c.server, err = c.startTool(ctx, "kube-apiserver", "--etcd-servers="+c.etcdURL,
		"--bind-address=127.0.0.1", "--secure-port="+portOf(c.address), "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none",
		"--tls-cert-file="+c.path("server.crt"), "--tls-private-key-file="+c.path("server.key"),
		"--token-auth-file="+c.path("tokens.csv"), "--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc", "--service-cluster-ip-range=10.96.0.0/16",
		"--service-account-key-file="+c.path("server.key"), "--service-account-signing-key-file="+c.path("server.key"),
		"--allow-privileged", "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
		"--audit-policy-file="+c.path("audit.json"), "--audit-log-path="+c.path("audit.log"), "--audit-log-maxsize=4096")
	if err != nil {
		return err
	}
	return c.awaitPath(ctx, "/readyz")
}

// install gives the agent the rights and the definition that it ships with. No controller starts its pods.
func (c *cluster) install(ctx context.Context, manifest string) error {
	if err := errors.Join(c.apply(ctx, manifest), c.apply(ctx, filepath.Join(filepath.Dir(manifest), "crds.yaml"))); err != nil {
		return err
	}
	return c.awaitPath(ctx, incidentsPath)
}

func (c *cluster) apply(ctx context.Context, manifest string) error {
	said, err := exec.CommandContext(ctx, filepath.Join(c.tools, "kubectl"), "--kubeconfig="+c.adminConfig, "--cache-dir="+c.path("cache"),
		"create", "--validate=false", "-f", manifest).CombinedOutput()
	if err != nil {
		return fmt.Errorf("apply %s: %w: %s", manifest, err, said)
	}
	return nil
}

// awaitCached waits until the API server has heard from etcd of a pod, and so of all before it.
func (c *cluster) awaitCached(ctx context.Context, pod string) error {
	return c.awaitPath(ctx, podsPath+"/"+pod+"?resourceVersion=0")
}

func (c *cluster) awaitPath(ctx context.Context, path string) error {
	return c.server.await(ctx, 100*time.Millisecond, func() error {
		_, err := c.call(ctx, http.MethodGet, path, nil)
		return err
	})
}

// call makes a request as the administrator. A body is YAML.
func (c *cluster) call(ctx context.Context, method, path string, body []byte) ([]byte, error) {
	return readAll(send(ctx, c.admin, method, "https://"+c.address+path, body))
}

func callFor[T any](ctx context.Context, c *cluster, method, path string, body []byte) (decoded T, err error) {
	answer, err := c.call(ctx, method, path, body)
	if err != nil {
		return decoded, err
	}
	return decoded, json.Unmarshal(answer, &decoded)
}

// send returns the body of an answer that is a success.
func send(ctx context.Context, client *http.Client, method, url string, body []byte) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/yaml")
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode >= http.StatusMultipleChoices {
		said, _ := readAll(response.Body, nil)
		return nil, fmt.Errorf("%s %s: %s: %.500s", method, url, response.Status, said)
	}
	return response.Body, nil
}

func readAll(body io.ReadCloser, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}
