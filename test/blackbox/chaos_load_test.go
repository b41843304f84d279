package blackbox

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const mebibyte = 1 << 20

func (n *node) peakMemory() (bytes int64) {
	n.t.Helper()
	status, err := n.agentProcess().NewStatus()
	n.must(err)
	return int64(status.VmHWM)
}

func TestChaosOneXid79InAFloodIsActedOn(t *testing.T) {
	const batch = 1000
	lines := sized(30_000, 1_000_000)
	n := newNode(t, simnode.Options{LogFile: true})
	random := newRandom(t)
	pid := n.addPod("trainer", n.GPUs[0].UUID)
	n.addPod("neighbour", n.GPUs[1].UUID)
	cluster := n.startGateway(runningPod("trainer", nil), runningPod("neighbour", nil))
	n.startReady(allSources, cluster.flags...)
	idle, began := n.peakMemory(), time.Now()

	lossAt := (1 + random.IntN(lines/batch-1)) * batch
	for written := 0; written < lines; written += batch {
		if written == lossAt {
			n.want("ok", "live", "trainer", oldRun) // an Xid 45 alone fails nobody
			n.must(n.Raise(simnode.Xid{GPU: 0, Code: 79}))
		}
		messages := make([]string, batch)
		for i := range messages { // no line repeats the last, so none can be skipped as a copy
			messages[i] = fmt.Sprintf("NVRM: Xid (PCI:%s): 45, pid=%d, name=python3, channel 0x%08x", n.GPUs[0].PCI, pid, (written+i)%4096)
		}
		n.must(n.Log(messages...))
		n.want("ok", "live", "neighbour", oldRun)
	}
	wantContains(t, n.awaitFailure("trainer"), "Xid 79")
	n.awaitXids(0, 45, lines)
	took := time.Since(began)

	wantContains(t, n.awaitEvent(cluster, "trainer", api.ReasonXid).Message, "Xid 79")
	n.awaitEvent(cluster, simnode.Name, api.ReasonFailed)
	if gpu := n.gpu(0); gpu.State != "failed" || gpu.Action != "reboot-node" || !maps.Equal(gpu.Xids, map[int]int{45: lines, 79: 1}) {
		t.Errorf("got %+v", gpu)
	}
	const lossLines = 2 // the Xid, and the driver's own "GPU has fallen off the bus"
	if incidents := n.incidents(""); len(incidents) != 1 || incidents[0].Count != lines+lossLines || len(incidents[0].Lines) > 20 {
		t.Errorf("got %+v", incidents)
	}
	journal, err := os.Stat(n.journalPath())
	n.must(err)
	peak, writes, logLines := n.peakMemory(), cluster.counts().writes, strings.Count(n.logged(), "\n")
	if peak-idle > 96*mebibyte || writes > 30 || journal.Size() > mebibyte || logLines > 50 {
		t.Error("the flood cost too much")
	}
	figure(t, "%d lines in %.1f s, Xid 79 after %d; peak memory %d MiB (%d before), %d API writes, a journal of %d KiB, %d log lines",
		lines, took.Seconds(), lossAt, peak/mebibyte, idle/mebibyte, writes, journal.Size()>>10, logLines)
}

func TestChaosHungNVMLHoldsUpNoProbe(t *testing.T) {
	n := newNode(t, simnode.Options{LogFile: true})
	pid := n.addPod("chat", n.GPUs[0].UUID+"::0")
	n.addPod("neighbour", n.GPUs[0].UUID+"::1")
	n.addPod("trainer", n.GPUs[1].UUID)
	// The hang is never lifted, so an answer that came while the same child
	// still lives has waited neither for its call nor for its death.
	whileHung := func(xid simnode.Xid, pod string) {
		t.Helper()
		var child []int
		n.await("a child", func() bool { child = n.drivers(); return len(child) == 1 })
		n.must(n.Raise(xid))
		n.awaitFailure(pod)
		n.want("ok", "live", "neighbour", oldRun)
		n.want("ok", "live", pod, newRun)
		if health := n.get("/healthz"); health.status != http.StatusOK {
			t.Errorf("/healthz = %+v", health)
		}
		if now := n.drivers(); !slices.Equal(now, child) {
			t.Errorf("the answers came when the child %v had become %v", child, now)
		}
	}

	n.startReady(bothSources)
	n.must(n.Hang(simnode.EveryCall))
	whileHung(simnode.Xid{GPU: 0, Code: 31, PID: pid}, "chat")
	if *isLong { // it takes 30 s of silence
		hung := n.drivers()
		n.awaitSource("nvml", "down")
		n.await("the hung child to be replaced", func() bool { now := n.drivers(); return len(now) == 1 && now[0] != hung[0] })
	}
	n.kill()
	n.awaitNoDrivers()

	// With no journal either, the agent has never had a word from the library.
	n.startReady([]string{"kmsg"}, "--state-dir="+t.TempDir())
	whileHung(simnode.Xid{GPU: 1, Code: 48}, "trainer")
	if nvml := n.gpus().Sources["nvml"]; nvml.State != "down" {
		t.Errorf("a library that has never answered is %+v", nvml)
	}
	n.stop()
	n.awaitNoDrivers()
}

func TestChaosSlowAndOversizedRequestsAreCutOff(t *testing.T) {
	const request = "GET /gpus HTTP/1.1\r\nHost: agent\r\n"
	clients := []struct{ name, opening, trickle, answer string }{
		{name: "silent"},
		{name: "slow header", opening: request + "X-Slow: ", trickle: "a"},
		{name: "slow body", opening: request + "Content-Length: 100000\r\n\r\n", trickle: "a"},
		{name: "huge body", opening: request + "Content-Length: 10000000000\r\n\r\n", trickle: strings.Repeat("a", 64<<10)},
		{name: "huge header", opening: request + "X-Huge: " + strings.Repeat("a", 32<<10) + "\r\n\r\n", answer: "HTTP/1.1 431"},
		{name: "huge query", opening: "GET /probe/live?pod=" + strings.Repeat("a", 32<<10) + " HTTP/1.1\r\nHost: agent\r\n\r\n", answer: "HTTP/1.1 431"},
	}
	each := sized(5, 30)
	n := newNode(t, simnode.Options{})
	n.addPod("trainer", n.GPUs[0].UUID)
	n.addPod("neighbour", n.GPUs[1].UUID)
	n.startReady(bothSources)
	idle := n.peakMemory()

	var wg sync.WaitGroup
	defer wg.Wait()
	cutOff := make(chan struct{}, each*len(clients))
	for _, client := range slices.Repeat(clients, each) {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", strings.TrimPrefix(n.url, "http://"))
		n.must(err)
		n.must(conn.SetDeadline(time.Now().Add(patience)))
		wg.Go(func() { trickle(conn, client.opening, client.trickle) })
		wg.Go(func() {
			defer conn.Close()
			answer, err := io.ReadAll(conn)
			if errors.Is(err, os.ErrDeadlineExceeded) || !strings.HasPrefix(string(answer), client.answer) {
				t.Errorf("%s: got %.40q and %v, want %q and the end", client.name, answer, err, client.answer)
			}
			cutOff <- struct{}{}
		})
	}

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitFailure("trainer")
	probes := 0
	n.await("every connection to be cut off", func() bool {
		n.want("fail", "live", "trainer", oldRun)
		n.want("ok", "live", "neighbour", oldRun)
		probes += 2
		return len(cutOff) == cap(cutOff)
	})
	grown := n.peakMemory() - idle
	if grown > 96*mebibyte {
		t.Errorf("the agent grew by %d MiB", grown/mebibyte)
	}
	figure(t, "%d connections cut off, %d probes answered meanwhile, %d MiB more memory", cap(cutOff), probes, grown/mebibyte)
}

// trickle never lets a connection go idle, so only a limit on the whole request can end it.
func trickle(conn net.Conn, opening, more string) {
	_, err := io.WriteString(conn, opening)
	for err == nil && more != "" {
		<-time.After(200 * time.Millisecond)
		_, err = io.WriteString(conn, more)
	}
}
