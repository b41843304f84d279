package health

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestMain(m *testing.M) {
	// The same cases on every run, unless -rapid.seed asks for others.
	for name, value := range map[string]string{"rapid.seed": "79", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

var (
	anyCode   = rapid.SampledFrom([]int{13, 31, 43, 45, 48, 63, 74, 79, 92, 94, 95, 109, 119, 145, 154, 999})
	anyGPU    = rapid.IntRange(0, 1)
	anyFailOn = rapid.SampledFrom([]model.FailOn{model.FailOnFatal, model.FailOnAny, model.FailOnHardware})
	anyPause  = rapid.SampledFrom([]time.Duration{time.Millisecond, 300 * time.Millisecond, 3 * time.Second, 11 * time.Second, 2 * time.Minute, 2 * time.Hour})
)

// A world is a node on which things happen at random, and the truth about them.
type world struct {
	*node
	lastFault map[string]model.Uptime // when each GPU really last faulted
	inFlight  []model.Fault           // real, but not yet read
}

// explore runs random histories, and checks a rule after every step.
func explore(t *testing.T, newRule func() func(*rapid.T, *world)) {
	t.Helper()
	rapid.Check(t, func(t *rapid.T) {
		w := &world{node: newNodeWith(t, Config{}, rapid.Bool().Draw(t, "API")), lastFault: map[string]model.Uptime{}}
		w.observe(model.Node{MPS: rapid.Bool().Draw(t, "MPS")})
		w.start("first", whole(0))
		rule := newRule()
		t.Repeat(map[string]func(*rapid.T){
			"wait":    func(t *rapid.T) { w.wait(anyPause.Draw(t, "pause")) },
			"start":   func(t *rapid.T) { w.startNow(fmt.Sprint("pod", w.nextID), whole(anyGPU.Draw(t, "GPU"), w.nextID)) },
			"restart": func(t *rapid.T) { w.wait(time.Millisecond); w.restart(w.anyPod(t)) },
			"remove":  func(t *rapid.T) { w.remove(w.anyPod(t)) },
			"fault":   w.raise,
			"read":    func(*rapid.T) { w.deliver() },
			"step": func(t *rapid.T) {
				w.now.Wall = w.now.Wall.Add(time.Duration(rapid.IntRange(-600, 600).Draw(t, "step")) * time.Second)
			},
			"source": func(t *rapid.T) {
				w.set(rapid.SampledFrom([]model.SourceName{model.KernelLog, model.NVML, model.PodResources}).Draw(t, "source"),
					rapid.SampledFrom([]model.SourceState{model.SourceOK, model.SourceDown}).Draw(t, "state"))
			},
			"": func(t *rapid.T) { rule(t, w) },
		})
	})
}

func (w *world) anyPod(t *rapid.T) *testPod {
	if len(w.pods) == 0 {
		t.Skip("no pod")
	}
	return w.pods[rapid.IntRange(0, len(w.pods)-1).Draw(t, "pod")]
}

func (w *world) raise(t *rapid.T) {
	p := w.anyPod(t)
	gpu, code := slices.IndexFunc(w.devices, func(d model.Device) bool { return d.UUID == p.devices[0].UUID }), anyCode.Draw(t, "code")
	var process *model.Process
	if rapid.Bool().Draw(t, "names a pid") {
		process = new(p.process)
	}
	w.lastFault[uuid(gpu)] = w.now.Boot
	w.inFlight = append(w.inFlight, w.fault(xidLine(gpu, code, process), process), w.event(gpu, code))
	w.wait(time.Millisecond)
	if rapid.Bool().Draw(t, "read at once") {
		w.deliver()
	}
}

func (w *world) deliver() {
	for _, fault := range w.inFlight {
		fault.Window.By = w.now.Boot
		if fault.Process != nil && !w.tracker.config.IsAlive(*fault.Process) {
			fault.Process = nil
		}
		w.observe(fault)
	}
	w.inFlight = nil
}

func TestPropertyRunThatStartedAfterAFaultNeverFailsForIt(t *testing.T) {
	explore(t, func() func(*rapid.T, *world) {
		return func(t *rapid.T, w *world) {
			for _, p := range w.pods {
				if p.process.Started <= w.lastFault[p.devices[0].UUID] {
					continue
				}
				query := w.query(p, model.Liveness)
				query.FailOn = anyFailOn.Draw(t, "fail-on")
				if w.hasAPI && rapid.Bool().Draw(t, "by status") {
					query.Age = model.Optional[time.Duration]{}
				}
				if got := w.judge(query); got.Outcome == model.Fail {
					t.Fatalf("%s began after its GPU's last fault, and gets %+v", p.Name, got)
				}
			}
		}
	})
}

func TestPropertyFailedRunStaysFailed(t *testing.T) {
	failures := 0
	explore(t, func() func(*rapid.T, *world) {
		failed := map[string]bool{}
		return func(t *rapid.T, w *world) {
			for _, p := range w.pods {
				for _, failOn := range []model.FailOn{model.FailOnFatal, model.FailOnAny, model.FailOnHardware} {
					query := model.Query{Who: p.ref(), FailOn: failOn, Age: model.Some(w.now.Boot - p.process.Started)}
					run, got := p.process.ContainerID+string(failOn), w.judge(query)
					if failed[run] && got.Outcome != model.Fail {
						t.Fatalf("%s had failed under %s, and now gets %+v", p.Name, failOn, got)
					}
					if failed[run] = got.Outcome == model.Fail; failed[run] {
						failures++
					}
				}
			}
		}
	})
	if failures == 0 {
		t.Error("no run ever failed, so nothing was tested")
	}
}

func TestPropertyUnknownIdentityNeverFails(t *testing.T) {
	explore(t, func() func(*rapid.T, *world) {
		return func(t *rapid.T, w *world) {
			w.want(model.Unknown, model.Query{
				Check: rapid.SampledFrom([]model.ProbeKind{model.Liveness, model.Readiness}).Draw(t, "check"),
				Who: rapid.SampledFrom([]model.ContainerRef{
					{},
					{Container: "main"},
					{UID: "stranger"},
					{Namespace: "other", Pod: "first"},
					{Namespace: "ml", Pod: "first", UID: "a namesake"},
					{Namespace: "ml", Pod: "first", Container: "sidecar"},
				}).Draw(t, "who"),
				Age: model.Some(24 * time.Hour), FailOn: anyFailOn.Draw(t, "fail-on"),
			})
		}
	})
}

func TestPropertyDuplicatedOrReorderedSourcesChangeNoCount(t *testing.T) {
	type report struct{ gpu, code int }
	rapid.Check(t, func(t *rapid.T) {
		n := newNode(t)
		n.set(model.DCGM, model.SourceOK)
		want := []map[int]int{{}, {}}
		var truth []report
		for range rapid.IntRange(1, 30).Draw(t, "faults") {
			r := report{anyGPU.Draw(t, "GPU"), anyCode.Draw(t, "code")}
			truth = append(truth, r)
			want[r.gpu][r.code]++
		}
		// The log has all, and the others any part; each keeps its own order.
		sources := []model.SourceName{model.KernelLog, model.NVML, model.DCGM}
		queues := map[model.SourceName][]report{sources[0]: truth}
		var turns []model.SourceName
		for _, r := range truth {
			turns = append(turns, sources[0])
			for _, source := range sources[1:] {
				if rapid.Bool().Draw(t, "also seen") {
					queues[source], turns = append(queues[source], r), append(turns, source)
				}
			}
		}
		for _, source := range rapid.Permutation(turns).Draw(t, "order") {
			r := queues[source][0]
			queues[source] = queues[source][1:]
			fault := n.event(r.gpu, r.code)
			fault.Source, fault.Record.Stamp = source, n.now.Boot
			n.observe(fault)
			n.wait(time.Duration(rapid.IntRange(0, 500).Draw(t, "pause")) * time.Millisecond)
		}
		n.wait(time.Minute)

		total := 0
		for _, incident := range n.snapshot().Incidents {
			total += incident.Count()
		}
		if !maps.Equal(n.gpu(0).Xids, want[0]) || !maps.Equal(n.gpu(1).Xids, want[1]) || total != len(truth) {
			t.Fatalf("counted %v and %v, %d in incidents; want %v, %d", n.gpu(0).Xids, n.gpu(1).Xids, total, want, len(truth))
		}
	})
}
