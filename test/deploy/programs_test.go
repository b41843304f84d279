//go:build deploy

package deploy

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const checkout = "../.."

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// runIn runs a program that must succeed, and returns its standard output.
func runIn(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	stdout, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, stdout, &stderr)
	}
	return string(stdout)
}

func textOf(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	noError(t, err)
	return string(text)
}

// parseAs reads YAML or JSON.
func parseAs[T any](t *testing.T, text string) (value T) {
	t.Helper()
	noError(t, yaml.Unmarshal([]byte(text), &value))
	return value
}

// awaitNoError tries until check passes, and otherwise fails with its last error.
func awaitNoError(t *testing.T, check func() error) {
	t.Helper()
	tick := time.NewTicker(100 * time.Millisecond)
	defer tick.Stop()
	for deadline := time.Now().Add(2 * time.Minute); ; <-tick.C {
		err := check()
		if err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

// A daemon is the agent, Prometheus or Alertmanager, on a loopback port of its choice.
type daemon struct {
	cmd     *exec.Cmd
	address string
}

var loggedAddress = regexp.MustCompile(`(?:"listen":"|"Listening on".* address=)(127\.0\.0\.1:\d+)`)

func startDaemon(t *testing.T, cmd *exec.Cmd) *daemon {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	noError(t, err)
	defer log.Close()
	cmd.Stderr, cmd.Env = log, []string{"PATH=" + os.Getenv("PATH")}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	noError(t, cmd.Start())
	d := &daemon{cmd: cmd}
	t.Cleanup(func() {
		d.stop()
		if t.Failed() {
			t.Logf("%s:\n%s", cmd, textOf(t, log.Name()))
		}
	})
	awaitNoError(t, func() error {
		match := loggedAddress.FindStringSubmatch(textOf(t, log.Name()))
		if match == nil {
			return errors.New(cmd.Path + " does not listen")
		}
		d.address = match[1]
		return nil
	})
	return d
}

func (d *daemon) stop() {
	_ = d.cmd.Process.Signal(syscall.SIGTERM) // it may have been stopped already
	_ = d.cmd.Wait()
}

func getJSON[T any](t *testing.T, d *daemon, path string) (value T, err error) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+d.address+path, nil)
	noError(t, err)
	response, err := http.DefaultClient.Do(request)
	noError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	noError(t, err)
	if response.StatusCode != http.StatusOK {
		return value, fmt.Errorf("%s: %s: %s", path, response.Status, body)
	}
	err = json.Unmarshal(body, &value)
	return value, err
}

// startAgentOn runs a command line that starts the agent, and waits until it is ready.
func startAgentOn(t *testing.T, node *simnode.Node, dir string, command ...string) *daemon {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), command[0], slices.Concat(command[1:], []string{"--listen=127.0.0.1:0"}, node.AgentFlags())...)
	cmd.Dir = dir
	agent := startDaemon(t, cmd)
	awaitNoError(t, func() error {
		gpus, err := getJSON[struct {
			Sources map[string]struct{ State string }
		}](t, agent, "/gpus")
		for _, source := range []string{"kmsg", "nvml", "podresources"} {
			if state := gpus.Sources[source].State; state != "ok" {
				err = errors.Join(err, fmt.Errorf("%s is %s", source, state))
			}
		}
		return err
	})
	return agent
}

// admitHolder gives a GPU to the container main of a new pod, and returns its pid.
func admitHolder(t *testing.T, node *simnode.Node, namespace, pod string, gpu int) (pid int) {
	t.Helper()
	containers := []simnode.Container{{Name: "main", Devices: []string{node.GPUs[gpu].UUID}}}
	noError(t, node.Kubelet.AddPod(simnode.Pod{Namespace: namespace, Name: pod, Containers: containers}))
	pid, err := node.StartProcess(simnode.Process{PodUID: simnode.PodUID(namespace, pod), Started: clock.Uptime() - 5*time.Second})
	noError(t, err)
	return pid
}
