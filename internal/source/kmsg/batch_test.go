package kmsg

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

var stormLines = []string{
	"13, Graphics Exception: ESR 0x%s",
	"31, pid=7, name=python3, channel 0x%08s, intr 00000000",
	"31, pid=7, name=python3, MMU Fault @ 0x%s",
	"31, pid=8, name=python3, channel 0x%08s, intr 00000000",
	"45, pid=7, name=python3, Ch %08s",
	"45, pid=7, name=python3, Ch %08s caused by previous Xid 48",
	"48, An uncorrectable double bit error at %s",
	"94, pid=7, name=python3, Contained: SM (0x%.0s1). RST: No, D-RST: Yes",
	"109, pid=7, name=python3, Ch %.0s8, errorString CTX SWITCH TIMEOUT",
	"154, GPU recovery action changed from 0x1 (Reset%.0s) to 0x0 (None)",
}

// A stretch is what the faults between two ordered ones come to.
type stretch map[string]int

func stretchesOf(faults []model.Fault) []stretch {
	var stretches []stretch
	last := ""
	for _, fault := range faults {
		_, isRemoval := xid.CausedBy(fault)
		meaning := fmt.Sprint(fault.PCI, fault.PID, xid.Policy{}.Diagnose(fault, ""), xid.NamesChannel(fault), isRemoval)
		place := "among the others"
		if fault.Code == 109 || fault.Code == 154 {
			place = meaning
		}
		if place != last {
			stretches, last = append(stretches, stretch{}), place
		}
		stretches[len(stretches)-1][meaning] += 1 + fault.Repeats
	}
	return stretches
}

func TestFoldingAStormKeepsEveryCountAndMeaning(t *testing.T) {
	random := rand.New(rand.NewPCG(8, 8))
	var each, folded []model.Fault
	b := batch{parsers: []Parser{new(xid.Parser)}, groups: map[groupKey]*group{}, report: func(seen model.Observation) {
		faults, _ := seen.(model.Faults)
		folded = append(folded, faults...)
		newest := slices.MaxFunc(faults, func(a, b model.Fault) int { return int(a.Record.Sequence) - int(b.Record.Sequence) })
		counted := 0
		for _, fault := range folded {
			counted += 1 + fault.Repeats
		}
		if counted != int(newest.Record.Sequence) {
			t.Fatalf("the cursor is at %d, and %d lines are counted", newest.Record.Sequence, counted)
		}
	}}
	for len(each) < 20_000 {
		shape, times := stormLines[random.IntN(len(stormLines)-2)], 1
		if random.IntN(400) == 0 {
			shape, times = stormLines[len(stormLines)-1-random.IntN(2)], 1+random.IntN(20)
		}
		for range times {
			message := fmt.Appendf(nil, "NVRM: Xid (PCI:0000:3%d:00): "+shape, random.IntN(2)/times, fmt.Sprint(random.IntN(999)))
			fault, _ := new(xid.Parser).Parse(message).(model.Fault)
			each = append(each, fault)
			b.add(message, arrival{stamp: time.Duration(len(each)) * time.Millisecond, record: model.LogRecord{Sequence: uint64(len(each))}})
		}
		if random.IntN(300) == 0 {
			b.flush()
		}
	}
	b.flush()

	if diff := cmp.Diff(stretchesOf(each), stretchesOf(folded)); diff != "" {
		t.Error(diff)
	}
	if len(folded) > len(each)/2 {
		t.Errorf("%d lines were folded into %d", len(each), len(folded))
	}
}

func TestOnlyCountsWaitToBeReported(t *testing.T) {
	b := batch{parsers: []Parser{new(xid.Parser)}, groups: map[groupKey]*group{}, report: func(model.Observation) {}}
	var now model.Uptime
	add := func(code int) {
		b.add(fmt.Appendf(nil, "NVRM: Xid (PCI:0000:3b:00): %d, Ch 00000008", code), arrival{read: now})
	}
	for line := range linesInFull {
		if add(45); b.mayWait(now) {
			t.Errorf("line %d waits", line)
		}
		b.flush()
	}
	if add(45); !b.mayWait(now+lull-1) || b.mayWait(now+lull) {
		t.Error("a count does not wait for a lull, and no longer")
	}
	now += countFor - time.Millisecond
	if add(45); !b.mayWait(now) || b.mayWait(now+time.Millisecond) {
		t.Error("counts do not wait until the first is due, and no longer")
	}
	if add(79); b.mayWait(now) {
		t.Error("a new fault waits behind a count")
	}
}

// A portParser is a made-up driver's.
type portParser struct{}

func (portParser) Parse(message []byte) model.Observation {
	if port, ok := strings.CutPrefix(string(message), "port down: "); ok {
		return model.Fault{Signal: model.Signal{Kind: "port"}, Detail: port}
	}
	return nil
}

func (portParser) GroupKey(fault model.Fault) (string, bool) { return fault.Detail, false }

func TestEveryParserGetsItsLinesCounted(t *testing.T) {
	counts := map[string]int{}
	d := NewDecoder(model.LogPosition{}, History, func(seen model.Observation) {
		faults, _ := seen.(model.Faults)
		for _, fault := range faults {
			counts[string(fault.Kind)+" "+fault.Detail] += 1 + fault.Repeats
		}
	}, new(xid.Parser), portParser{})
	messages := []string{"port down: 1", "NVRM: Xid (PCI:0000:3b:00): 13, ESR", "usb 1-1: new device", "port down: 2"}
	for i := range 100 * len(messages) {
		d.Decode(xid.Record{FromKernel: true, Sequence: uint64(i), Message: []byte(messages[i%len(messages)])}, time.Second, false)
	}
	d.Flush()
	if diff := cmp.Diff(map[string]int{"port 1": 100, "port 2": 100, "xid ESR": 100}, counts); diff != "" {
		t.Error(diff)
	}
}

func BenchmarkDecode(b *testing.B) {
	for name, message := range map[string]string{
		"Xids":        "NVRM: Xid (PCI:0000:3b:00): 31, pid=77, name=python, Ch 00000008, intr 00000000. MMU Fault",
		"other lines": "IPv6: ADDRCONF(NETDEV_CHANGE): cali5f1c3a7d: link becomes ready",
		"PCIe errors": "nvme 0000:05:00.0: PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)",
	} {
		b.Run(name, func(b *testing.B) {
			d := NewDecoder(model.LogPosition{}, History, func(model.Observation) {}, new(xid.Parser))
			record := xid.Record{FromKernel: true, Message: []byte(message)}
			for b.Loop() {
				record.Sequence++
				d.Decode(record, 0, false)
			}
		})
	}
}
