package journal

import (
	"bytes"
	"compress/gzip"
	"flag"
	"fmt"
	"io"
	"os"
	"reflect"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

var writeFixture = flag.Bool("write-fixture", false, "write testdata/formatN.db.gz for a new format; an existing one is never replaced")

// fixtures says what the file of each format holds. Nodes have such files, so
// when this test fails, the fault is in the code: change neither these nor them.
var fixtures = map[int]Contents{1: format1()}

func fixturePath(format int) string { return fmt.Sprintf("testdata/format%d.db.gz", format) }

func TestEveryFormatEverWrittenIsStillRead(t *testing.T) {
	if *writeFixture {
		createFixture(t)
	}
	for format := 1; format <= currentFormat; format++ {
		zipped, err := gzip.NewReader(bytes.NewReader(readFile(t, fixturePath(format))))
		must(t, err)
		data, err := io.ReadAll(zipped)
		must(t, err)
		j, contents := start(t, diskWith(t, data))
		wantStatus(t, j, true)
		wantEqual(t, contents, fixtures[format])

		// Dropping the incidents reads the ranks, which Open does not.
		must(t, j.Commit(record.Changes{State: stateAt(contents.State.Saved.Wall.Add(31 * day))}))
		_, contents = restart(t, j)
		wantEqual(t, contents.Incidents, nil)
	}
}

func createFixture(t *testing.T) {
	t.Helper()
	contents := fixtures[currentFormat]
	set := map[string]bool{}
	noteFields(reflect.ValueOf(contents), set)
	delete(set, "Contents.Lost") // it is not stored
	for field, isSet := range set {
		if !isSet {
			t.Fatalf("the fixture has no value for %s: give it one", field)
		}
	}
	j, _ := start(t, newDisk(t))
	must(t, j.Commit(record.Changes{State: *contents.State, Incidents: contents.Incidents}))
	must(t, j.SetReports(contents.Reports, nil))
	must(t, j.Close())

	must(t, os.MkdirAll("testdata", 0o755))
	file, err := os.OpenFile(fixturePath(currentFormat), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	must(t, err)
	zipped := gzip.NewWriter(file)
	_, err = zipped.Write(readFile(t, j.disk.path))
	must(t, err)
	must(t, zipped.Close())
	must(t, file.Close())
}

// noteFields records, for each field within value, whether it is set anywhere.
func noteFields(value reflect.Value, set map[string]bool) {
	switch value.Kind() {
	case reflect.Pointer:
		noteFields(value.Elem(), set)
	case reflect.Slice, reflect.Map:
		for _, item := range value.Seq2() {
			noteFields(item, set)
		}
	case reflect.Struct:
		for field, inner := range value.Fields() {
			if field.IsExported() {
				name := value.Type().Name() + "." + field.Name
				set[name] = set[name] || !inner.IsZero()
				noteFields(inner, set)
			}
		}
	}
}

// format1 sets every field that format 1 began with, at the cost of sense.
func format1() Contents {
	const s = time.Second
	at := func(minute int) time.Time { return time.Date(2026, 3, 14, 11, minute, 5, 6000, time.UTC) }
	var (
		xid48 = record.Signal{Kind: "xid", Code: 48}
		ecc   = record.Diagnosis{
			Signal: xid48, Switch: "0000:c3:00", Name: "double-bit ECC error", Meaning: "Memory is corrupt.",
			Reach: "all-holders", State: "failed", Action: "reset-gpu", Weight: 80,
		}
		pageFault = record.Diagnosis{
			Signal: record.Signal{Kind: "xid", Code: 31}, Name: "page fault", Meaning: "A bad address was used.",
			Reach: "culprit", State: "healthy", Action: "restart-application", Weight: 20,
		}
		trainer = record.Container{Namespace: "ml", Pod: "train-0", UID: "pod-uid", Container: "trainer"}
		owner   = record.Owner{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: "train-5d", UID: "owner-uid", Deployment: "train"}
		process = record.Process{PID: 4242, Started: 310 * s, PodUID: "pod-uid", ContainerID: "c0ffee"}
		impact  = record.Impact{
			Target: trainer, Role: "victim", Cause: ecc, After: 895 * s, Window: record.Window{After: 900 * s, By: 901 * s}, Incident: 7, PCI: "0000:3b:00",
		}
	)
	gpu := record.GPU{
		PCI: "0000:3b:00", UUID: "GPU-aaaa", Index: new(0), Minor: new(3), Model: "NVIDIA H100", Serial: "1650000000001", VBIOS: "96.00.74",
		Lost: true, Unconfirmed: true, Answered: new(890 * s), ReadAt: at(1),
		Counters:  map[string]uint64{"ecc.volatile.uncorrected": 2, "pcie.replays": 1<<63 + 1},
		Instances: []record.Instance{{UUID: "MIG-bbbb", GPUInstance: 1, ComputeInstance: 2, Profile: "1g.10gb", ProfileID: new(19), Start: new(4)}},
		Links:     []record.Link{{Index: 5, RemotePCI: "0000:c3:00", RemotePort: new(33)}},
		Users:     []record.User{{Process: process, Seen: 880 * s, MPSClient: true}},
		State:     "failed", Was: "degraded", Since: at(2), Replaces: "GPU-9999",
		Problems:   []record.Damage{{Cause: ecc, Historic: true, At: 901 * s, CuredIfAnswers: new(950 * s)}},
		Conditions: []record.Problem{{Name: "thermal", State: "degraded", Action: "inspect", Reason: "It is hot.", LastSeen: 870 * s}},
		Xids:       map[int]int{31: 1, 48: 2},
		Impacts:    []record.Impact{impact},
		Recoveries: []time.Time{at(3)},
		Offer:      record.Offer{Most: 4, Mismatch: "still-offered", Since: record.Moment{Boot: 905 * s, Wall: at(13)}, Raised: true},
		Faulted:    map[string]time.Time{"ml/Deployment/train": at(4)},
	}
	holder := record.Holder{
		Container: trainer, Owner: owner, Since: record.Moment{Boot: 300 * s, Wall: at(5)}, Left: new(990 * s),
		Devices: []record.Device{{
			Resource: "nvidia.com/gpu", ID: "GPU-aaaa::1", UUID: "GPU-aaaa", Minor: new(3), InstanceUUID: "MIG-bbbb",
			GPUInstance: new(1), ComputeInstance: new(2), ProfileID: new(19), Start: new(4), Annotated: true, Replica: true,
		}},
	}
	pod := record.Pod{
		Namespace: "ml", Name: "train-0", UID: "pod-uid", Owner: owner, Finished: true, FirstSeen: 290 * s,
		Granted: map[string][]string{"trainer": {"GPU-aaaa"}},
		Runs: map[string][]record.Run{"trainer": {{
			ContainerID: "c0ffee", Started: at(6), Finished: at(7),
			Start: record.Window{After: 305 * s, By: 306 * s}, End: record.Window{After: 980 * s, By: 981 * s},
		}}},
	}
	state := record.State{
		BootID: "boot-id", Saved: record.Moment{Boot: 1000 * s, Wall: at(30)}, Steady: 20 * s,
		Log: &record.Position{
			Records: true, Sequence: 1234, Stamp: 899 * s, Empty: 999 * s, Lost: 17,
			AnchorStamp: 898 * s, Anchor: record.Window{After: 896 * s, By: 897 * s},
		},
		DriverVersion: "580.65.06", GPUs: []record.GPU{gpu}, Holders: []record.Holder{holder}, Pods: []record.Pod{pod},
		MPS: true, NewestRun: 306 * s, NodeImpacts: []record.Impact{impact}, LastIncident: 7,
		Plugin: record.Plugin{
			KubeletStarted: at(14), SocketCreated: at(15), Registered: at(16), WasPaused: true, UsesDRA: true, Drops: []time.Duration{700 * s},
			Gap: &record.OpenGap{
				Began: record.Moment{Boot: 910 * s, Wall: at(17)}, Excuse: "The kubelet restarted.", Drops: 1, Back: new(920 * s), Cause: "crashed", Detail: "Its socket is stale.",
			},
			Ended: []record.EndedGap{{Began: at(18), Ended: at(19), Length: 60 * s, AtMost: true, Cause: "crashed", Alarm: "It was down.", Drops: 2}},
		},
		Attributions: []record.Attribution{{
			Impact: impact, GPUInstance: new(1), ComputeInstance: new(2), Process: &process, Doubt: &record.Process{PID: 4243},
			Comm: "python", Certain: true, Due: 1010 * s,
		}},
	}
	incidents := []record.Incident{
		{Serial: 6, ID: "incident-6", Drill: true, First: at(8), Last: at(9), Cause: pageFault, State: "healthy", Action: "restart-application"},
		{
			Serial: 7, ID: "incident-7", PCI: "0000:3b:00", UUID: "GPU-aaaa", Index: new(0), Switch: true,
			First: at(10), Last: at(11), Historic: true, Cause: ecc, State: "failed", Action: "reset-gpu", PID: 4242, Comm: "python",
			Tallies:    []record.Tally{{Signal: xid48, Count: 2, First: at(10), Last: at(11)}},
			Containers: []record.Involvement{{Container: trainer, Owner: owner, Role: "culprit", Cause: &pageFault}},
			Unassigned: "The GPU is shared.",
			Lines:      []string{"NVRM: Xid (PCI:0000:3b:00): 48, pid=4242, name=<é\"\\>"},
			Progress: record.Progress{
				BootID: "boot-id", Span: record.Window{After: 900 * s, By: 960 * s}, LastException: new(902 * s), LastLoss: new(903 * s),
				Reports: []record.Reports{{Signal: xid48, PCI: "0000:3b:00", BySource: map[string]int{"kmsg": 2, "nvml": 1}, Leader: "kmsg", Highest: 2, Lines: 1}},
				Logged:  &xid48,
			},
		},
	}
	return Contents{State: &state, Incidents: incidents, Reports: map[string]record.Report{"ml/train-0.7": {Digest: "9f86d081", Count: 2, At: at(12)}}}
}
