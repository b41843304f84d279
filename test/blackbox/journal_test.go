package blackbox

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.etcd.io/bbolt"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func (n *node) journalPath() string { return filepath.Join(n.StateDir(), "journal.db") }

// editJournal changes one payload of a stopped agent's journal. It goes by the
// layout in docs/architecture.md alone, and so checks that too.
func (n *node) editJournal(bucket, key string, edit func(payload []byte) []byte) {
	n.t.Helper()
	frame := func(bucket, key string, payload []byte) []byte {
		sum := crc32.Checksum(append([]byte(bucket+key), payload...), crc32.MakeTable(crc32.Castagnoli))
		return append(binary.BigEndian.AppendUint32(nil, sum), payload...)
	}
	db, err := bbolt.Open(n.journalPath(), 0o600, nil)
	n.must(err)
	defer db.Close()
	n.must(db.Update(func(tx *bbolt.Tx) error {
		values, meta := tx.Bucket([]byte(bucket)), tx.Bucket([]byte("meta"))
		before := values.Get([]byte(key))
		after := frame(bucket, key, edit(before[4:]))
		if bucket != "meta" {
			ledger := slices.Clone(meta.Get([]byte("ledger"))[4:])
			sum := binary.BigEndian.Uint64(ledger[8:]) - uint64(binary.BigEndian.Uint32(before)) + uint64(binary.BigEndian.Uint32(after))
			n.must(meta.Put([]byte("ledger"), frame("meta", "ledger", binary.BigEndian.AppendUint64(ledger[:8], sum))))
		}
		return values.Put([]byte(key), after)
	}))
}

// loggedIncidents returns the IDs in the incident lines of the agent's log.
func (n *node) loggedIncidents() (ids []string) {
	n.t.Helper()
	for line := range strings.Lines(n.logged()) {
		if strings.Contains(line, `"msg":"incident"`) && strings.HasSuffix(line, "\n") {
			var logged struct{ Incident api.Incident }
			n.must(json.Unmarshal([]byte(line), &logged))
			ids = append(ids, logged.Incident.ID)
		}
	}
	return ids
}

func TestHistoryAndVerdictsSurviveARestart(t *testing.T) {
	n := newNode(t, simnode.Options{})
	pid := n.addPod("chat", n.GPUs[0].UUID)
	n.addPod("trainer", n.GPUs[1].UUID)
	n.startReady(bothSources)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: pid, Via: simnode.ViaLog}))
	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 48, Via: simnode.ViaLog}))
	n.awaitFailure("chat")
	n.awaitFailure("trainer")
	before := n.incidents("")
	n.stop()

	n.Kubelet.Stop()
	n.start("--kmsg=off", "--nvml-library=off") // only the journal can tell

	n.want("fail", "live", "chat", oldRun)
	n.want("fail", "ready", "trainer", newRun)
	if diff := cmp.Diff(before, n.incidents("")); diff != "" {
		t.Error(diff)
	}
	stdout, stderr, _ := output(t, command(t.Context(), "gpuwitness", "incidents", "--since", "72h", "--agent", n.url))
	wantContains(t, stdout+stderr, "Xid 31", "ml/chat/main (culprit)", "Xid 48", "ml/trainer/main (victim)")
}

func TestEachIncidentIsOneLogLine(t *testing.T) {
	n := newNode(t, simnode.Options{LogFile: true})
	pid := n.addPod("chat", n.GPUs[0].UUID)
	// Lines are written in order, so the next incident's shows that no more is due of the last.
	raiseAndAwaitLine := func(gpu int) {
		t.Helper()
		n.must(n.Raise(simnode.Xid{GPU: gpu, Code: 48}))
		n.awaitXids(gpu, 48, 1)
		id := n.incidents("gpu=" + n.GPUs[gpu].UUID)[0].ID
		n.await("the incident's line", func() bool { return slices.Contains(n.loggedIncidents(), id) })
	}
	var logged []string
	for start := range 2 {
		n.startReady(bothSources)
		for gpu := range 2 {
			for _, code := range []int{31, 43, 45, 31} {
				n.must(n.Raise(simnode.Xid{GPU: 0, Code: code, PID: pid}))
			}
			raiseAndAwaitLine(1 + 2*start + gpu)
		}
		incidents := n.incidents("")
		n.await("a line for each incident", func() bool { return len(logged)+len(n.loggedIncidents()) >= len(incidents) })
		n.stop()

		logged = append(logged, n.loggedIncidents()...)
		var want []string
		for _, incident := range incidents {
			want = append(want, incident.ID)
		}
		if diff := cmp.Diff(slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(logged))); diff != "" {
			t.Error(diff)
		}
	}
}

func TestUnusableJournalIsRenamedAndReported(t *testing.T) {
	for label, spoil := range map[string]func(n *node){
		"damaged": func(n *node) {
			content, err := os.ReadFile(n.journalPath())
			n.must(err)
			n.must(os.WriteFile(n.journalPath(), bytes.ReplaceAll(content, []byte("trainer"), []byte("trainez")), 0o600))
		},
		"truncated": func(n *node) { n.must(os.Truncate(n.journalPath(), 3*4096)) },
		"newer":     func(n *node) { n.editJournal("meta", "format", func([]byte) []byte { return []byte("999") }) },
	} {
		t.Run(label, func(t *testing.T) {
			n := newNode(t, simnode.Options{GPUs: 2, LogFile: true})
			n.addPod("trainer", n.GPUs[0].UUID)
			n.addPod("chat", n.GPUs[1].UUID)
			cluster := n.startGateway(runningPod("trainer", nil), runningPod("chat", nil))
			n.startReady(allSources, cluster.flags...)
			n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
			n.awaitEvent(cluster, "trainer", api.ReasonXid)
			n.stop()
			spoil(n)
			spoilt, err := os.ReadFile(n.journalPath())
			n.must(err)

			n.startReady(allSources, cluster.flags...)

			renamed := n.journalPath() + "." + label + "-1"
			if kept, err := os.ReadFile(renamed); err != nil || !bytes.Equal(kept, spoilt) {
				t.Errorf("%s is not the file as it was: %v", renamed, err)
			}
			n.wantJournalProblem(cluster, "ok", renamed)
			n.want("fail", "live", "trainer", oldRun)
			n.awaitEvent(cluster, "trainer", api.ReasonXid)
		})
	}
}

func TestUnusableStateDirLeavesTheAgentWorking(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2})
	n.addPod("chat", n.GPUs[1].UUID)
	cluster := n.startGateway(runningPod("chat", nil))
	dir := filepath.Join(t.TempDir(), "state")
	n.must(os.Symlink("unmounted/state", dir)) // permissions would not stop root

	n.startReady(allSources, append(cluster.flags, "--state-dir="+dir)...)

	n.wantJournalProblem(cluster, "down", dir, "working from memory", "--state-dir")
}

// wantJournalProblem wants it said in all three places, and chat's GPU still watched.
func (n *node) wantJournalProblem(cluster *gateway, state string, words ...string) {
	n.t.Helper()
	journal := n.gpus().Journal
	if journal.State != state {
		n.t.Errorf("the journal is %+v, want %s", journal, state)
	}
	wantContains(n.t, journal.Detail, words...)
	wantContains(n.t, n.logged(), append(words, `"level":"WARN","msg":"source is `+state+`","source":"journal"`)...)

	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 48}))
	n.awaitFailure("chat")
	n.awaitEvent(cluster, "chat", api.ReasonXid)
	wantContains(n.t, n.awaitEvent(cluster, simnode.Name, api.ReasonJournal).Message, words...)
}
