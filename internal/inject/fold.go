package inject

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/inject/splice"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
)

const (
	podIPVariable     = "GPUWITNESS_POD_IP"
	podUIDVariable    = "GPUWITNESS_POD_UID"
	containerVariable = "GPUWITNESS_CONTAINER"

	// extraSeconds is added to the time that a folded check has, since it now shares
	// the container's CPU with the probe.
	extraSeconds = 4

	newProbe = "exec:\n command:\nperiodSeconds: 5\ntimeoutSeconds:\nfailureThreshold: 3"
)

// A check is one of a container's probes, which does not yet ask the agent.
type check struct {
	field, verb string
	own         *corev1.Probe // nil if the container has none
}

func (f *filter) missingChecks(c container) []check {
	checks := []check{{"livenessProbe", "live", c.LivenessProbe}}
	if f.Readiness {
		checks = append(checks, check{"readinessProbe", "ready", c.ReadinessProbe})
	}
	return slices.DeleteFunc(checks, func(ch check) bool { return wiring.Asks(ch.own) })
}

// add makes a probe ask the agent. The container's own check goes on deciding as
// before, with its delays and thresholds, and more time than it had.
func (f *filter) add(ch check, c container, spec *corev1.PodSpec) error {
	command := []string{wiring.Directory + "/" + wiring.Program, ch.verb}
	if f.FailOn != "" {
		command = append(command, "--fail-on", f.FailOn)
	}
	if f.Port != 0 {
		command = append(command, "--port", strconv.Itoa(f.Port))
	}
	if ch.own == nil {
		probe := splice.Literal(newProbe)
		probe.Get("exec").Set("command", splice.Strings(command...))
		probe.Set("timeoutSeconds", splice.Literal(strconv.Itoa(wiring.TimeoutSeconds)))
		c.written.Set(ch.field, probe)
		if f.group == kubeRay {
			f.warn(c.written,
				"container "+c.Name+" loses the "+ch.field+" that KubeRay adds where there is none; the label "+api.KeyOnFault+"=restart keeps it")
		}
		return nil
	}

	// The probe times the application's check, so that the kubelet can wait out a slow runtime.
	own := int(cmp.Or(ch.own.TimeoutSeconds, 1)) + extraSeconds
	if err := fold(ch, append(command, "--also-timeout", fmt.Sprintf("%ds", own)), c, spec); err != nil {
		return err
	}
	timeout := max(wiring.TimeoutSeconds, own+wiring.SafeTimeoutSeconds)
	c.written.Get(ch.field).Set("timeoutSeconds", splice.Literal(strconv.Itoa(timeout)))
	return nil
}

// fold puts command in the place of a probe's handler, and has it run that handler.
func fold(ch check, command []string, c container, spec *corev1.PodSpec) error {
	written, own := c.written.Get(ch.field), ch.own.ProbeHandler
	switch {
	case own.TCPSocket != nil:
		return errors.New("the probe cannot run a tcpSocket check")
	case own.GRPC != nil:
		return errors.New("the probe cannot run a grpc check")
	case own.Exec != nil && own.HTTPGet == nil && len(own.Exec.Command) > 0:
		written.Get("exec").Insert("command", 0, splice.Strings(append(command, "--")...).Items()...)
		return nil
	case own.HTTPGet != nil && own.Exec == nil:
		target, err := urlOf(own.HTTPGet, written.Get("httpGet"), c, spec)
		if err != nil {
			return err
		}
		exec := splice.Mapping()
		// The kubelet expands $(NAME) in a command, and did not in the path.
		exec.Set("command", splice.Strings(append(command, "--also", strings.ReplaceAll(target, "$", "$$"))...))
		written.Replace("httpGet", "exec", exec)
		if own.HTTPGet.Host == "" {
			c.addVariable(podIPVariable, "status.podIP")
		}
		return nil
	default:
		return errors.New("it needs exactly one of exec and httpGet")
	}
}

// urlOf is the URL that the kubelet gets. With no host, the probe uses the pod's
// address as the kubelet does: the application may not listen on localhost.
func urlOf(get *corev1.HTTPGetAction, written *splice.Value, c container, spec *corev1.PodSpec) (string, error) {
	for _, key := range written.Keys() {
		isEmpty := written.Get(key).IsNull() || key == "httpHeaders" && len(get.HTTPHeaders) == 0
		if !isEmpty && !slices.Contains([]string{"path", "port", "scheme", "host"}, key) {
			return "", fmt.Errorf("--also cannot express its %s", key)
		}
	}
	if get.Host != "" && !spec.HostNetwork {
		return "", errors.New("its host is reached from the node, and --also would reach it from the pod")
	}
	scheme := cmp.Or(get.Scheme, corev1.URISchemeHTTP)
	if scheme != corev1.URISchemeHTTP && scheme != corev1.URISchemeHTTPS {
		return "", fmt.Errorf("its scheme is %q, not HTTP or HTTPS", scheme)
	}
	port := portNumber(get.Port, c.Ports)
	if port < 1 || port > 65535 {
		return "", fmt.Errorf("the container has no port %q", get.Port.String())
	}
	target, err := url.Parse(get.Path)
	if err != nil {
		target = &url.URL{Path: get.Path}
	}
	if target.Opaque != "" {
		return "", fmt.Errorf("its path %q does not start with a slash", get.Path)
	}
	target.Scheme, target.Host = strings.ToLower(string(scheme)), net.JoinHostPort(get.Host, strconv.Itoa(port))
	return target.String(), nil
}

func portNumber(port intstr.IntOrString, declared []corev1.ContainerPort) int {
	if i := slices.IndexFunc(declared, func(p corev1.ContainerPort) bool { return p.Name != "" && p.Name == port.StrVal }); i >= 0 {
		return int(declared[i].ContainerPort)
	}
	return port.IntValue()
}
