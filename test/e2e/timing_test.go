//go:build e2e

package e2e

import (
	"encoding/json"
	"flag"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

var (
	timingsFile  = flag.String("timings", "", "time restarts, and write the seconds to this file for test/bench")
	timingRounds = flag.Int("timing-rounds", 3, "with -timings, how many new nodes to take turns on")
)

// TestTimeFromLogLineToSIGTERM is `make bench`'s. It judges nothing.
func TestTimeFromLogLineToSIGTERM(t *testing.T) {
	if *timingsFile == "" {
		t.Skip("only with -timings")
	}
	// By Xid and way, such as "79 label", and then by round.
	timings := map[string][][]float64{}
	for round := range *timingRounds {
		t.Run(strconv.Itoa(round), func(t *testing.T) {
			for name, seconds := range timeOneRound(t) {
				timings[name] = append(timings[name], seconds)
			}
		})
	}
	text, err := json.Marshal(timings)
	if err == nil {
		err = os.WriteFile(*timingsFile, text, 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
}

// timeOneRound gives each pod a GPU of its own. Three rounds have enough faults for a p99.
func timeOneRound(t *testing.T) map[string][]float64 {
	t.Helper()
	const labelled, injected = 34, 4
	n := newChartNode(t, nodeOptions{gpus: labelled + injected, podSecurity: "privileged", logIsPipe: true})
	n.install("--set=injection.enabled=true,injection.periodSeconds=5") // the chart's own period
	protect(t, n.namespace)
	probed := n.addNamespace("privileged")
	kubectl(t, "label", "namespace", probed, injectLabel+"=true")
	awaitInjection(t, probed, "{containers: [{name: main, ONE_GPU}]}")
	var programs []*program
	for i := range labelled + injected {
		programs = append(programs, n.newProgram("timed-"+strconv.Itoa(i)))
	}
	byLabel, byProbe := programs[:labelled], programs[labelled:]
	for _, p := range byProbe {
		p.in(probed)
	}
	startPods(t, programs...)

	timings := map[string][]float64{}
	for _, code := range []int{31, 79} {
		n.awaitHolders(programs...)
		name := strconv.Itoa(code)
		for _, p := range byLabel {
			timings[name+" label"] = append(timings[name+" label"], n.startTimer(p, code)())
		}
		// These mostly wait, and so do it together.
		seconds := make([]float64, injected)
		var wg sync.WaitGroup
		for i, p := range byProbe {
			wait := n.startTimer(p, code)
			wg.Go(func() { seconds[i] = wait() })
		}
		wg.Wait()
		timings[name+" probe"] = seconds
		if code == 31 {
			for _, p := range programs {
				p.wantRestart()
			}
		}
	}
	return timings
}

// startTimer raises an Xid, with the program's pid if the driver would print one.
// wait returns the seconds from just before that to the program's note of SIGTERM.
func (n chartNode) startTimer(p *program, code int) (wait func() float64) {
	n.t.Helper()
	fault := simnode.Xid{GPU: p.gpu().Index, Code: code}
	if code == 31 {
		fault.PID = p.pid()
	}
	before := p.diary("main")
	if before[len(before)-1] != "start" {
		n.t.Fatalf("before its fault, the diary of %s has %q", p.name, before)
	}
	logged := time.Now()
	if err := n.sim.Raise(fault); err != nil {
		n.t.Fatal(err)
	}
	return func() float64 {
		for !slices.Contains(p.diary("main")[len(before):], "signal") {
			if time.Since(logged) > patience {
				n.t.Errorf("%s got no SIGTERM after Xid %d", p.name, code)
				break
			}
			time.Sleep(time.Millisecond)
		}
		return time.Since(logged).Seconds()
	}
}
