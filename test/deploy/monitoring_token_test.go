//go:build deploy

package deploy

import (
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestPodMonitorAndAgentShareATokenThatNobodyElseHas(t *testing.T) {
	const monitored = "podMonitor.enabled=true"
	for values, secret := range map[string]string{
		monitored:                               "gpuwitness-metrics",
		monitored + ",metrics.tokenSecret=null": "gpuwitness-metrics", // as after --reuse-values
		monitored + ",metrics.tokenSecret=mine": "mine",
		monitored + ",metrics.podLabels=false":  "",
	} {
		sent := renderMonitoring[struct {
			Spec struct {
				PodMetricsEndpoints []struct {
					Authorization struct{ Credentials corev1.SecretKeySelector }
				}
			}
		}](t, "podmonitor", values).Spec.PodMetricsEndpoints[0].Authorization.Credentials
		pod := agentTemplate(t, "--show-only=templates/daemonset.yaml", "--set="+values).Spec
		if name, key := tokenOf(t, pod); name != secret || sent.Name != secret || key != sent.Key {
			t.Errorf("with %s the agent reads %s/%s and Prometheus sends %s/%s, want both from %q", values, name, key, sent.Name, sent.Key, secret)
		}
		text, err := helmTemplate(t, "--set="+values)
		noError(t, err)
		if isMade := strings.Contains(text, "kind: Secret"); isMade != (secret == "gpuwitness-metrics") {
			t.Errorf("with %s the chart makes a Secret: %t", values, isMade)
		}
	}

	one, other := renderMonitoring[corev1.Secret](t, "token", monitored), renderMonitoring[corev1.Secret](t, "token", monitored)
	if token := one.Data["token"]; one.Name != "gpuwitness-metrics" || len(token) < 32 || slices.Equal(token, other.Data["token"]) {
		t.Errorf("two installs have %v and %v", &one, &other)
	}
	_, err := helmTemplate(t, "--set=metrics.tokenSecret=mine,metrics.podLabels=false")
	if err == nil || !strings.Contains(err.Error(), "metrics.tokenSecret") {
		t.Errorf("a token that could show nothing gets: %v", err)
	}
	if strings.Contains(textOf(t, checkout, "deploy/gpuwitness.yaml"), "kind: Secret") {
		t.Error("the plain manifest ships a token")
	}
}

// tokenOf follows the agent's setting to the Secret and the key behind it.
func tokenOf(t *testing.T, pod corev1.PodSpec) (secret, key string) {
	t.Helper()
	dir, key := path.Split(variablesOf(pod)["GPUWITNESS_METRICS_TOKEN_FILE"])
	for _, mount := range pod.Containers[0].VolumeMounts {
		for _, volume := range pod.Volumes {
			if volume.Name != mount.Name || mount.MountPath+"/" != dir {
				continue
			}
			if volume.Secret.Optional == nil || !*volume.Secret.Optional || mount.SubPath != "" {
				t.Errorf("the agent would wait for the Secret, or miss a change: %v, %v", &volume, &mount)
			}
			return volume.Secret.SecretName, key
		}
	}
	return "", key
}

func TestTheSampleScrapeSendsTheTokenOnlyIntoTheAgentsNamespace(t *testing.T) {
	job := parseAs[struct {
		Jobs []struct {
			Discovery []struct{ Namespaces struct{ Names []string } } `json:"kubernetes_sd_configs"`
		} `json:"scrape_configs"`
	}](t, textOf(t, checkout, "deploy/monitoring/prometheus.yaml")).Jobs[0]
	for _, discovery := range job.Discovery {
		if names := discovery.Namespaces.Names; !slices.Equal(names, []string{"gpuwitness"}) {
			t.Errorf("it looks in %q", names)
		}
	}
}

func TestAlertsFindTheOwnerOnlyThroughAScrapeWithTheToken(t *testing.T) {
	t.Parallel()
	if !inOwnNetwork(t) {
		return
	}
	bin := t.TempDir()
	runIn(t, checkout, "make", "build-node", "BIN="+bin, "STATIC_PROGRAMS=gpuwitness")
	node := simnode.ForTest(t, simnode.Options{GPUs: 2, LogFile: true})
	chat := admitHolder(t, node, "serving", "chat", 0)
	agentsCopy, prometheusCopy := t.TempDir(), t.TempDir()
	agent := startAgentOn(t, node, bin, "./gpuwitness", "agent", "--metrics-token-file="+filepath.Join(agentsCopy, "token"))

	// Prometheus cannot choose its own address, so its scrapes go by way of one off the node.
	offNode := &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP("198.51.100.9")}}
	front := httptest.NewServer(&httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.SetURL(&url.URL{Scheme: "http", Host: agent.address}) },
		Transport: &http.Transport{DialContext: offNode.DialContext},
	})
	t.Cleanup(front.Close)
	ways := scrapeWays(t, front.Listener.Addr().String(), writeToken(t, prometheusCopy, "first\n"))
	guesser := ways[0]
	guesser.Name, guesser.Authorization = "guesser", &authorization{Credentials: "firs"}
	guesser.Targets = []staticConfig{{Targets: guesser.Targets[0].Targets, Labels: map[string]string{"cluster": "guesser"}}}
	p := startPrometheus(t, append(ways, guesser))
	const authorized, named = "gpuwitness_scrape_authorized", `group by (cluster) ({pod="chat"} or {exported_pod="chat"})`
	nobody := []string{"gpuwitness 0", "guesser 0", "operator 0", "stranger 0"}
	ours := []string{"gpuwitness 1", "guesser 0", "operator 1", "stranger 0"}

	t.Log("the agent has no Secret yet")
	p.await(authorized, "cluster value", nobody...)
	p.await(named, "cluster")

	writeToken(t, agentsCopy, "first\n")
	p.await(authorized, "cluster value", ours...)
	noError(t, node.Raise(simnode.Xid{GPU: 0, Code: 69, PID: chat}))
	noError(t, node.Raise(simnode.Xid{GPU: 1, Code: 79}))
	p.await(`ALERTS{alertstate="firing", alertname="GPUApplicationFault"}`, "cluster namespace pod", "gpuwitness serving chat", "operator serving chat")
	p.await(`count(ALERTS{alertstate="firing", alertname="GPUFailed"})`, "value", "4")
	p.await(named, "cluster", "gpuwitness", "operator")

	t.Log("a new token reaches the agent, and then Prometheus")
	writeToken(t, agentsCopy, "\ufeffsecond\r\n")
	p.await(authorized, "cluster value", nobody...)
	writeToken(t, prometheusCopy, "\ufeffsecond\r\n")
	p.await(authorized, "cluster value", ours...)
}

// writeToken replaces the file in one step, as the kubelet does.
func writeToken(t *testing.T, dir, token string) (path string) {
	t.Helper()
	path = filepath.Join(dir, "token")
	noError(t, os.WriteFile(path+".new", []byte(token), 0o600))
	noError(t, os.Rename(path+".new", path))
	return path
}

// inOwnNetwork runs the test again in a network namespace, and is true only
// there. Its loopback has 198.51.100.1/24, so that a caller can use any address
// of that range, while only the first is the node's.
func inOwnNetwork(t *testing.T) bool {
	t.Helper()
	const marker = "GPUWITNESS_TEST_OWN_NETWORK"
	if os.Getenv(marker) != "" {
		raiseLoopback(t)
		return true
	}
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), marker+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
	output, err := cmd.CombinedOutput()
	if errors.Is(err, unix.EPERM) {
		t.Skip("a network namespace needs root")
	} else if err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
	return false
}

func raiseLoopback(t *testing.T) {
	t.Helper()
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	noError(t, err)
	defer unix.Close(socket)
	loopback, err := unix.NewIfreq("lo")
	noError(t, err)
	noError(t, unix.IoctlIfreq(socket, unix.SIOCGIFFLAGS, loopback))
	if loopback.Uint16()&unix.IFF_UP != 0 {
		t.Fatal("this network is not new, and stays as it is")
	}
	loopback.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	noError(t, unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, loopback))
	alias, err := unix.NewIfreq("lo:1") // an address of this class gets 24 bits of mask
	noError(t, err)
	noError(t, alias.SetInet4Addr([]byte{198, 51, 100, 1}))
	noError(t, unix.IoctlIfreq(socket, unix.SIOCSIFADDR, alias))
}
