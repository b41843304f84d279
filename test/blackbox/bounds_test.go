package blackbox

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const floodMemory = 160 * mebibyte

// addIncidents logs harmless errors of so many switches. Each is an incident of
// its own, where those of one GPU would have to be minutes apart.
func (n *node) addIncidents(count int) {
	n.t.Helper()
	var lines []string
	for i := range count {
		for link := range 5 {
			lines = append(lines, fmt.Sprintf("nvidia-nvswitch0: SXid (PCI:%04x:c1:00.0): 28006, Non-fatal, Link %d MC TS crumbstore MCTO (First)%s",
				1+i, link, strings.Repeat(" 0x00000000", 8)))
		}
	}
	n.must(n.Log(lines...))
}

// A flood is connections that all send the same, and read nothing.
type flood struct {
	name        string
	connections int
	sends       string
}

func TestChaosAFloodedPortAnswersEveryProbeInBoundedMemory(t *testing.T) {
	const begun = "GET /gpus HTTP/1.1\r\nHost: agent\r\n"
	var headers strings.Builder
	for i := range 190 {
		fmt.Fprintf(&headers, "X-%d: %s\r\n", i, strings.Repeat("a", 70))
	}
	many, incidents := sized(2000, 19_000), sized(300, 900)
	for _, f := range []flood{
		{"silent", many, ""},
		{"idle after an answer", many, "GET /readyz HTTP/1.1\r\nHost: agent\r\n\r\n"},
		{"unfinished headers", many, begun + headers.String()},
		{"unread gpus", many, begun + "\r\n"},
		{"unread incidents", 200, "GET /incidents HTTP/1.1\r\nHost: agent\r\n\r\n"},
	} {
		// In turn, since each takes most of this process's file descriptors.
		t.Run(f.name, func(t *testing.T) {
			n := serialNode(t, simnode.Options{LogFile: true})
			n.addIncidents(incidents)
			n.addPod("trainer", n.GPUs[0].UUID)
			n.startReady(bothSources)
			n.await("the incidents", func() bool { return len(n.incidents("")) == incidents })
			answer, idle := len(n.get("/incidents").body), n.peakMemory()

			probes, slowest := 0, time.Duration(0)
			for i := range f.connections {
				n.holdOpen(f.sends)
				if i%(f.connections/100) == 0 {
					probes, slowest = probes+1, max(slowest, n.probeAsTheKubelet())
				}
			}
			n.await("a reader of /incidents to be served", func() bool { return n.get("/incidents").status == http.StatusOK })

			peak := n.peakMemory()
			files, err := n.agentProcess().FileDescriptorsLen()
			n.must(err)
			// The race detector takes many times the program's own memory.
			if peak > floodMemory && !hasRaceDetector() || files > 800 {
				t.Errorf("the agent took %d MiB and holds %d files", peak/mebibyte, files)
			}
			figure(t, "%d connections, %s: peak memory %d MiB (%d before), %d files; %d probes, the slowest in %s; /incidents has %d KiB",
				f.connections, f.name, peak/mebibyte, idle/mebibyte, files, probes, slowest.Round(time.Millisecond), answer>>10)
		})
	}
}

// holdOpen has the segments of an ordinary network, since loopback's large ones
// would swallow a whole answer.
func (n *node) holdOpen(sends string) {
	n.t.Helper()
	dialer := net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, 1400) })
	}}
	conn, err := dialer.DialContext(n.t.Context(), "tcp", strings.TrimPrefix(n.url, "http://"))
	n.must(err)
	n.t.Cleanup(func() { conn.Close() })
	_, _ = io.WriteString(conn, sends) // the agent may have shed it already
}

// probeAsTheKubelet asks once, on a new connection, and returns how long that took.
func (n *node) probeAsTheKubelet() time.Duration {
	n.t.Helper()
	request, err := http.NewRequestWithContext(n.t.Context(), http.MethodGet, n.url+"/probe/live?namespace="+namespace+"&pod=trainer", nil)
	n.must(err)
	client := http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
	began := time.Now()
	response, err := client.Do(request)
	n.must(err)
	defer response.Body.Close()
	if verdict := response.Header.Get("X-Gpuwitness-Verdict"); verdict != "ok" {
		n.t.Errorf("the probe gets %s, with the verdict %q", response.Status, verdict)
	}
	return time.Since(began)
}
