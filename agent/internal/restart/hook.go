package restart

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/probe"
)

// runHook runs a preStop hook for up to the grace period. The runtime knows nothing of hooks.
func runHook(ctx context.Context, hook *corev1.LifecycleHandler, podAddress string, c *container, grace time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	switch {
	case hook.Exec != nil:
		return c.exec(ctx, hook.Exec.Command, grace)
	case hook.HTTPGet != nil:
		return callHook(ctx, hook.HTTPGet, podAddress)
	case hook.Sleep != nil:
		return sleep(ctx, time.Duration(hook.Sleep.Seconds)*time.Second)
	default:
		return errors.New("it is of a kind that the kubelet does not run either")
	}
}

// callHook makes the kubelet's request: from the node, through no proxy, and trusting any certificate.
func callHook(ctx context.Context, get *corev1.HTTPGetAction, podAddress string) error {
	host := cmp.Or(get.Host, podAddress)
	if host == "" {
		return errors.New("the pod has no address")
	}
	target, err := url.Parse(get.Path)
	if err != nil {
		target = &url.URL{Path: get.Path}
	}
	target.Scheme, target.Host = strings.ToLower(string(cmp.Or(get.Scheme, corev1.URISchemeHTTP))), net.JoinHostPort(host, get.Port.String())
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return err
	}
	for _, header := range get.HTTPHeaders {
		request.Header.Add(header.Name, header.Value)
	}
	request.Host = request.Header.Get("Host")
	transport := &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}} //nolint:gosec // as the kubelet
	response, err := (&http.Client{Transport: transport, CheckRedirect: probe.FollowOnSameHost}).Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	// A hook may send its headers first, and do its work before the body ends.
	const longestAnswer = 10 << 10 // as the kubelet
	_, err = io.Copy(io.Discard, io.LimitReader(response.Body, longestAnswer))
	return err
}
