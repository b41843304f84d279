package why

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A run is one start of one container. A time that is not known is zero, and so is
// the end of a run that goes on.
type run struct {
	container  container
	start, end time.Time
	isOver     bool
}

const (
	// reportLag is how long after a run's end a report of it may be dated.
	reportLag = 5 * time.Second
	// longestHang is how long a run, or its peers, may outlive what broke it.
	// PyTorch waits up to 30 minutes for a collective.
	longestHang = 35 * time.Minute
)

// covers reports whether something may have happened during the run.
func (r run) covers(at time.Time) bool {
	return at.IsZero() || !at.Before(r.start) && (r.end.IsZero() || !at.After(r.end.Add(reportLag)))
}

// overlaps reports whether something that repeated from first to last may have happened during the run.
func (r run) overlaps(first, last time.Time) bool {
	return r.covers(first) || r.covers(last) || first.Before(r.start) && last.After(r.start)
}

func (r run) isHitBy(f *fault) bool {
	c, named := r.container, f.who.Container.Container
	switch {
	case f.Historic, named != "" && named != c.Name:
		return false
	case f.source == byTermination:
		return r.isOver
	case f.source == byRestart: // it may be dated after the next run has begun
		return r.isOver && r.overlaps(f.FirstSeen, f.LastSeen)
	case !r.isOver:
		// What came as the run began, to the second, belongs to the one before.
		isFirstRun := c.lastEnd() == nil
		return isFirstRun && r.covers(f.FirstSeen) || f.FirstSeen.After(r.start.Add(time.Second))
	case r.covers(f.FirstSeen):
		return true
	default:
		// An application that faults in every run keeps one incident open. But a dying
		// run's last Xids can come after the next has begun, and do not hit that.
		mayRepeat := f.is(model.Culprit) || f.source == byProbe
		return mayRepeat && r.overlaps(f.FirstSeen, f.LastSeen) && r.end.Sub(f.LastSeen) < longestHang &&
			(f.LastSeen.After(r.start.Add(reportLag)) || r.end.Sub(r.start) < 2*reportLag)
	}
}

// faultsOf returns the faults that hit a run, the most serious first.
func (p *podAnalyzer) faultsOf(r run) (faults []*fault) {
	mayUseGPU := capacity.GetsGPU(p.pod, r.container.Container) || r.container.Name == p.mainContainer().Name
	for _, f := range p.podFaults {
		if (f.who.Container.Container != "" || mayUseGPU) && r.isHitBy(f) {
			faults = append(faults, f)
		}
	}
	slices.SortStableFunc(faults, func(a, b *fault) int { return cmp.Compare(b.weight(), a.weight()) })
	return faults
}

// weight puts the hardware before the application: a dying GPU makes good code fault.
func (f *fault) weight() int {
	switch {
	case !f.lostWork():
		return 0
	case f.isApplicationBug():
		return 1
	default:
		return 2
	}
}

const causeNeighbourFault = "neighbour-gpu-fault"

func (f *fault) diagnosis() diagnosis {
	what := f.Cause + " on " + f.place()
	switch {
	case f.is(model.Culprit):
		return diagnosis{model.LayerApplication, "own-gpu-fault", "caused " + what + ": the bug is in its own code, not in the hardware.", []string{
			"{logs}",
			"# To find the kernel at fault, run it with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer.",
			"# The GPU needs no reset.",
		}}
	case f.isApplicationBug():
		return diagnosis{model.LayerApplication, causeNeighbourFault, "lost its work to a neighbour's bug, which raised " + what + ". Under MPS, one client's fault ends them all.", []string{
			"# Find the culprit:",
			seeHistory,
			"# Give this pod a GPU or a MIG instance of its own, or share by time-slicing.",
		}}
	default:
		return diagnosis{model.LayerHardware, "hardware-fault", "lost its work to the hardware: " + what + ". Its own code is not at fault.", repair(f.Action, f.GPU)}
	}
}

const move = "# A restart keeps the same GPU; only a new pod can get another."

// isAboutMoving reports whether a step of a repair moves the pod. A finished pod needs none of those.
func isAboutMoving(step string) bool {
	return step == move || step == recreate || strings.Contains(step, " delete pod ")
}

// repair returns the steps for one of the agent's actions.
func repair(action, gpu string) []string {
	const cordon, drain = "kubectl cordon {node}", "kubectl drain {node} --ignore-daemonsets --delete-emptydir-data"
	const release = "kubectl gpuwitness release {node}" // the agent holds the GPU too
	reset := []string{release, "# On the node: nvidia-smi --gpu-reset -i " + show.Quote(cmp.Or(gpu, "GPU")), release + " --resume"}
	switch action {
	case model.RebootNode.String():
		return []string{cordon, move, "{replace}", "# Then drain the node, and reboot it.", drain}
	case model.ResetGPU.String():
		return append([]string{cordon, move, "{replace}", "# Then reset the GPU, once nothing holds it, or reboot the node."}, reset...)
	case model.ReplaceGPU.String():
		return []string{cordon, move, "{replace}", "# Have the GPU replaced. This has its serial, and the evidence for the vendor:", "kubectl gpuwitness report -o markdown"}
	case model.ResetWhenIdle.String():
		return append([]string{"# Let running work finish, then reset the GPU.", cordon}, reset...)
	}
	if known := model.ParseAction(action); action != "" && known != model.NoAction {
		return []string{"# " + known.Advice(), seeHistory}
	}
	return []string{seeHistory}
}

// blame makes a finding of the most serious of a run's faults.
func (p *podAnalyzer) blame(c container, faults []*fault) rankedFinding {
	worst := faults[0]
	d := worst.diagnosis()
	recovery := p.recoveryAfter(worst)
	_, isStateKnown := p.Agents[worst.Node]
	isOld := !worst.LastSeen.IsZero() && p.now.Sub(worst.LastSeen) > time.Hour
	switch {
	case d.layer != model.LayerHardware:
	case recovery != nil:
		d.fix = []string{"# The GPU is healthy again, so the node needs nothing now. To see whether it has a record:", seeHistory}
	case !isStateKnown && p.nodeTrouble(api.NodeGPUProblem) == nil && isOld:
		d.fix = slices.Concat([]string{"# The node may have been repaired since. Go on only if this still lists it:", "kubectl gpuwitness status"}, d.fix)
	}
	rf := p.aboutContainer(c, d, recovery...)
	rf.fault, rf.at, rf.detail = worst, worst.FirstSeen, worst.Cause
	if d.layer == model.LayerHardware {
		rf.detail += worst.gpuKey()
	}
	if capacity.IsFinished(p.pod) { // it holds no GPU, and its log would go with it
		rf.Fix = slices.DeleteFunc(rf.Fix, isAboutMoving)
	}
	isShown := map[string]bool{}
	for _, f := range faults {
		if key := f.Cause + f.gpuName(); !isShown[key] && f.lostWork() {
			rf.Evidence, isShown[key] = append(rf.Evidence, f.evidence()), true
		}
	}
	if worst.isRoleAssumed && worst.is(model.Culprit) {
		rf.Evidence = append(rf.Evidence, evidencef(time.Time{}, "The message gives no role. Under MPS, the bug may be a neighbour's."))
	}
	if d.cause == causeNeighbourFault {
		rf.Evidence = append(rf.Evidence, p.culpritsOf(worst)...)
	}
	return rf
}

func (f *fault) evidence() finding.Evidence {
	place := f.place()
	if f.GPUIndex != nil && f.GPU != "" {
		place += " (" + f.GPU + ")"
	}
	return evidencef(f.FirstSeen, "%s on %s, according to %s. %s", f.Cause, place, f.source, f.Meaning)
}

// recoveryAfter returns the evidence that a fault's GPU is well again, or nil.
func (p *podAnalyzer) recoveryAfter(f *fault) []finding.Evidence {
	if f.GPU == "" || f.State != model.Failed.String() {
		return nil
	}
	if gpus := p.Agents[f.Node]; gpus != nil {
		if slices.ContainsFunc(gpus, func(gpu api.GPU) bool { return gpu.UUID == f.GPU && gpu.State == model.Healthy.String() }) {
			return []finding.Evidence{evidencef(time.Time{}, "The agent says that %s is healthy now.", f.gpuName())}
		}
		return nil
	}
	c := capacity.NodeCondition(p.node, api.NodeGPUProblem)
	isClear := c.Status == corev1.ConditionFalse
	if isClear && !f.FirstSeen.IsZero() && c.LastTransitionTime.After(f.FirstSeen) {
		return []finding.Evidence{evidencef(c.LastTransitionTime.Time, "Node %s has had no failed GPU since.", f.Node)}
	}
	latest := p.latestStates()[f.GPU].event
	if latest != nil && latest.Reason == api.ReasonRecovered && cluster.LastSeen(latest).After(f.FirstSeen) {
		return []finding.Evidence{eventEvidence(latest)}
	}
	return nil
}

func (az *analyzer) culpritsOf(victim *fault) (evidence []finding.Evidence) {
	for _, f := range az.faults {
		if f.is(model.Culprit) && f.GPU == victim.GPU && f.FirstSeen.Sub(victim.FirstSeen).Abs() < time.Minute {
			evidence = append(evidence, evidencef(victim.FirstSeen, "The culprit is pod %s/%s.", f.who.Namespace, f.who.Pod))
		}
	}
	return evidence
}

func when(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	return " at " + stamp(at)
}
