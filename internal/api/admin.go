package api

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// AdminSocket is the name, in the agent's state directory, of the Unix socket
// for the commands that change something.
const AdminSocket = "admin.sock"

const (
	// adminTimeout outlasts every wait of the agent's own, which explains itself.
	adminTimeout = time.Minute
	// longestSocketPath is what a Unix socket's address has room for.
	longestSocketPath = 107
)

// A ClearRequest names GPUs by UUID, index or PCI address, or asks for all.
type ClearRequest struct {
	GPUs []string `json:"gpus,omitempty"`
	All  bool     `json:"all,omitempty"`
}

// Cleared answers a ClearRequest.
type Cleared struct {
	GPUs     []ClearedGPU `json:"gpus"`
	NICs     []ClearedGPU `json:"nics,omitempty"`
	Warnings []string     `json:"warnings,omitempty"`
}

// A ClearedGPU is a GPU's or a NIC's state before and after. Now is empty for one that
// was missing, and is now forgotten.
type ClearedGPU struct {
	Name string `json:"name"`
	Was  string `json:"was"`
	Now  string `json:"now,omitempty"`
}

// A DrillRequest names the container to fail. With no pod, it fails none.
type DrillRequest struct {
	Namespace string        `json:"namespace,omitempty"`
	Pod       string        `json:"pod,omitempty"`
	Container string        `json:"container,omitempty"`
	For       time.Duration `json:"for"`
}

// Drilled answers a DrillRequest.
type Drilled struct {
	Container Container `json:"container,omitzero"`
	Warnings  []string  `json:"warnings,omitempty"`
}

// LongestRelease bounds a release, so that one that is forgotten ends.
const LongestRelease = 24 * time.Hour

// A ReleaseRequest asks the agent to let go of the driver, or to take it back.
type ReleaseRequest struct {
	For    time.Duration `json:"for,omitempty"`
	Resume bool          `json:"resume,omitempty"`
}

// Check refuses a time that is out of bounds.
func (r ReleaseRequest) Check() error {
	if !r.Resume && (r.For < time.Second || r.For > LongestRelease) {
		return fmt.Errorf("--for %s is out of bounds: give a time from 1s to 24h", r.For)
	}
	return nil
}

// Released answers a ReleaseRequest.
type Released struct {
	Outcome  string   `json:"outcome"`
	Warnings []string `json:"warnings,omitempty"`
}

// WithAdminAddress calls use with an address of the admin socket in stateDir. A
// path that is too long for one is reached through the open directory.
func WithAdminAddress(stateDir string, use func(address string) error) error {
	path := filepath.Join(stateDir, AdminSocket)
	if len(path) <= longestSocketPath && path[0] != '@' { // which would mean a socket with no file, and so no mode
		return use(path)
	}
	dir, err := os.Open(stateDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), AdminSocket))
}

// An Admin gives orders to the agent whose state directory it names.
type Admin struct {
	StateDir string
}

// Clear has the agent take GPUs for healthy again.
func (a Admin) Clear(ctx context.Context, request ClearRequest) (Cleared, error) {
	return post[Cleared](ctx, a, "/clear", request)
}

// Drill has the agent raise a pretend fault.
func (a Admin) Drill(ctx context.Context, request DrillRequest) (Drilled, error) {
	return post[Drilled](ctx, a, "/drill", request)
}

// Release returns once the agent has let go of the driver, or ended a release.
func (a Admin) Release(ctx context.Context, request ReleaseRequest) (Released, error) {
	return post[Released](ctx, a, "/release", request)
}

func post[Answer, Request any](ctx context.Context, a Admin, route string, order Request) (answer Answer, err error) {
	body, err := json.Marshal(order)
	if err != nil {
		return answer, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://agent"+route, bytes.NewReader(body))
	if err != nil {
		return answer, err
	}
	client := http.Client{Timeout: adminTimeout, Transport: &http.Transport{DialContext: a.dial, DisableKeepAlives: true}}
	response, err := client.Do(request)
	if err != nil {
		return answer, a.explain(err)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNotFound {
		return answer, errors.New("the agent does not know this command: use the gpuwitness that it runs")
	}
	if response.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(io.LimitReader(response.Body, 16<<10))
		return answer, errors.New(plain.Line(strings.TrimSpace(string(text))))
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, largestAnswer)).Decode(&answer); err != nil {
		return answer, a.explain(err)
	}
	return answer, nil
}

func (a Admin) dial(ctx context.Context, _, _ string) (conn net.Conn, err error) {
	err = WithAdminAddress(a.StateDir, func(address string) (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", address)
		return err
	})
	return conn, err
}

func (a Admin) explain(err error) error {
	const inPod = "in the agent's pod (kubectl exec)"
	path := filepath.Join(a.StateDir, AdminSocket)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("no permission to open %s: run this as the agent's user (root), or %s", path, inPod)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ENOTDIR):
		return fmt.Errorf("no agent listens at %s: run this %s, or give the agent's --state-dir, which it must be able to write to", path, inPod)
	default:
		return fmt.Errorf("the agent at %s gave no answer (%w): read its log, and try again", path, err)
	}
}
