//go:build vm

package vm

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
)

func TestARecordForgedFromUserSpaceIsIgnored(t *testing.T) {
	n := newNode(t)
	before := n.agent.count(79)

	// The first two ask for the kernel's own facility, which the kernel refuses them.
	priorities := []string{"<0>", "<4>", ""}
	for _, priority := range priorities {
		n.write("/dev/kmsg", priority+offTheBus)
	}
	if log := n.exec("dmesg", "--userspace"); strings.Count(log, offTheBus) < len(priorities) {
		t.Fatalf("the log does not hold the forged records:\n%s", log)
	}
	n.flushLog(n.agent)

	if got := n.agent.count(79); got != before {
		t.Errorf("Xid 79 is counted %d times, want %d", got, before)
	}
	n.agent.waitForState("healthy")
}

func TestARingOverrunIsReportedAndAddsUp(t *testing.T) {
	// The kernel's ring of 128 KiB holds about a thousand of these.
	const flood = 5000

	for _, frozen := range []bool{true, false} {
		t.Run(fmt.Sprint("frozen=", frozen), func(t *testing.T) {
			n := newNode(t)
			first := n.lastSequence()
			n.flushLog(n.agent)
			countedBefore, lostBefore, laterBefore := n.agent.count(13), n.agent.lostRecords(), n.agent.count(31)

			if frozen {
				signal := n.freezeAgent()
				n.flood(warpException, flood)
				signal("CONT")
			} else {
				n.flood(warpException, flood)
			}
			n.log(pageFault)

			n.agent.waitForCount(31, laterBefore+1)
			counted := n.agent.count(13) - countedBefore
			var lost int
			waitFor(t, "every Xid to be counted or reported lost", func() error {
				if lost = n.agent.lostRecords() - lostBefore; counted+lost < flood {
					return fmt.Errorf("of %d, %d are counted and %d lost", flood, counted, lost)
				}
				return nil
			})
			// Whatever else the kernel logged meanwhile may be among the lost. Two more are this test's.
			others := n.lastSequence() - first - flood - 2
			t.Logf("of %d Xids and %d other records, %d were counted and %d lost", flood, others, counted, lost)
			if counted == 0 || counted+lost > flood+others {
				t.Error("they do not add up")
			}
			if frozen && lost == 0 {
				t.Error("no loss is reported")
			}
			if source := n.agent.gpus().Sources["kmsg"]; lost > 0 && source.Detail == "" {
				t.Errorf("/gpus says nothing of the loss: %+v", source)
			}
		})
	}
}

// flood has the kernel log a line so many times, as fast as it can.
func (n *node) flood(line string, times int) {
	n.t.Helper()
	const repeat = "/sys/module/fakenvrm/parameters/repeat"
	n.write(repeat, strconv.Itoa(times))
	defer n.write(repeat, "1")
	n.log(line)
}

// lastSequence returns the number of the kernel's newest record.
func (n *node) lastSequence() int {
	n.t.Helper()
	// A record starts with "priority,sequence,", and dd ends at the end of the log.
	field := n.exec("sh", "-c", `dd if=/dev/kmsg iflag=nonblock bs=8k 2>/dev/null | grep '^[0-9]' | tail -n 1 | cut -d, -f2`)
	sequence, err := strconv.Atoi(field)
	if err != nil {
		n.t.Fatal(err)
	}
	return sequence
}
