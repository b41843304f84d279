package probe

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	ownUID   = "0b9f6c1e-52d7-4c83-9a10-7e4d2f6a8c35"
	otherUID = "d41c7a02-6e9b-4f55-8b27-13a0c9e5f764"
	xid31    = "Xid 31 on GPU 2: GPU memory page fault"
)

var (
	hit     = model.Verdict{Outcome: model.Fail, Reason: xid31}
	healthy = model.Verdict{Outcome: model.OK, Reason: "no fault"}
)

// A container is the world as the probe sees it from the container "server" of
// the pod "vllm-0", 90 s after its start.
type container struct {
	program
	t              *testing.T
	env            map[string]string
	terminationLog string

	mu    sync.Mutex
	asked []model.Query
}

func newContainer(t *testing.T) *container {
	t.Helper()
	c := &container{t: t, env: map[string]string{}, terminationLog: filepath.Join(t.TempDir(), "termination-log")}
	c.program = program{
		getenv:   func(name string) string { return c.env[name] },
		hostname: func() (string, error) { return "vllm-0", nil },
		access:   unix.Access,
		procDir:  t.TempDir(),
		shmDir:   t.TempDir(),
	}
	writeFile(t, c.terminationLog, "")
	c.startRun("5e1f09ac")
	writeProcess(t, c.procDir, "1", fakeProcess{cgroup: "0::/", ticks: 1000})
	writeProcess(t, c.procDir, "self", fakeProcess{cgroup: "0::/", ticks: 10050})
	return c
}

func (c *container) startRun(run string) {
	c.setMounts(
		mount("/var/lib/kubelet/pods/"+ownUID+"/etc-hosts", "/etc/hosts"),
		mount("/var/lib/kubelet/pods/"+ownUID+"/containers/server/"+run, c.terminationLog),
	)
}

func (c *container) setMounts(lines ...string) {
	writeFile(c.t, filepath.Join(c.procDir, "self/mountinfo"), strings.Join(lines, ""))
}

// agentSays gives the container an agent, with the real handler.
func (c *container) agentSays(verdict model.Verdict) {
	mux := http.NewServeMux()
	for _, check := range []model.ProbeKind{model.Liveness, model.Readiness} {
		mux.Handle("/probe/"+string(check), Handler(check, func(query model.Query) model.Verdict {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.asked = append(c.asked, query)
			return verdict
		}))
	}
	c.env[hostVariable] = listen(c.t, mux.ServeHTTP)
}

func (c *container) questions() []model.Query {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.asked
}

// run runs the probe. A loaded machine must not trip the default deadline.
func (c *container) run(args ...string) result {
	var stdout, stderr strings.Builder
	p := c.program
	p.stdout, p.stderr = &stdout, &stderr
	status := p.main(c.t.Context(), append([]string{"--timeout=1m"}, args...))
	return result{status, stdout.String(), stderr.String()}
}

type result struct {
	status         int
	stdout, stderr string
}

func (r result) want(t *testing.T, status int, inStdout, inStderr string) {
	t.Helper()
	if r.status != status || !strings.Contains(r.stdout, inStdout) || !strings.Contains(r.stderr, inStderr) {
		t.Errorf("got status %d, stdout %q, stderr %q\nwant status %d, %q in stdout, %q in stderr",
			r.status, r.stdout, r.stderr, status, inStdout, inStderr)
	}
}

func listen(t *testing.T, handler http.HandlerFunc) string {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func answer(status int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }
}

func hang(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

// hangUp is a server that has crashed.
func hangUp(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

func mount(root, point string) string {
	return fmt.Sprintf("812 790 259:1 %s %s rw,relatime - ext4 /dev/nvme0n1p1 rw\n", root, point)
}

type fakeProcess struct {
	comm, cgroup string
	flags, ticks int
}

func writeProcess(t *testing.T, procDir, name string, p fakeProcess) {
	t.Helper()
	pid := strings.Replace(name, "self", "500", 1)
	writeFile(t, filepath.Join(procDir, name, "cgroup"), p.cgroup+"\n")
	writeFile(t, filepath.Join(procDir, name, "stat"), fmt.Sprintf(
		"%s (%s) S 0 1 1 0 -1 %d 91 0 0 0 3 1 0 0 20 0 1 0 %d 2416640 205\n", pid, p.comm, 0x400100|p.flags, p.ticks))
}

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}
