package why

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// patternSpan is how close in time faults must be to make a pattern.
	patternSpan = 24 * time.Hour
	// suspicious is how many workloads must fault on a GPU, and on no other, to
	// turn the blame on it. The agent counts alike.
	suspicious = 3
)

func (f *fault) gpuKey() string { return f.Node + " " + cmp.Or(f.GPU, f.gpuName()) }

// withPattern compares an application's fault with all the others that are known.
// A bug follows its workload from GPU to GPU; a bad GPU fails whoever comes.
func (az *analyzer) withPattern(rf rankedFinding) []rankedFinding {
	own := rf.fault
	if !own.is(model.Culprit) {
		return []rankedFinding{rf}
	}
	// The first fault of each workload on each GPU.
	seen := map[string]map[string]*fault{}
	for _, f := range append([]*fault{own}, az.faults...) {
		if !f.lostWork() || !f.is(model.Culprit) || f.GPU == "" || f.FirstSeen.Sub(own.FirstSeen).Abs() > patternSpan {
			continue
		}
		workload := az.workloadOf(f)
		if seen[workload] == nil {
			seen[workload] = map[string]*fault{}
		}
		seen[workload][f.gpuKey()] = cmp.Or(seen[workload][f.gpuKey()], f)
	}
	if gpus := seen[az.workloadOf(own)]; len(gpus) > 1 {
		return []rankedFinding{onManyGPUs(rf, gpus)}
	}
	var here []*fault
	elsewhere := 0
	for _, workload := range slices.Sorted(maps.Keys(seen)) {
		for key, f := range seen[workload] {
			if key == own.gpuKey() && len(seen[workload]) == 1 {
				here = append(here, f)
			} else if key != own.gpuKey() && f.Node == own.Node {
				elsewhere++
			}
		}
	}
	switch {
	case len(here) >= suspicious && len(here) > elsewhere:
		rf.Summary = fmt.Sprintf("Less likely, pod %s has a bug of its own: the driver charged it with %s.", own.who.Pod, own.Cause)
		return []rankedFinding{underManyWorkloads(rf, here), rf}
	case len(here) > 1:
		rf.Evidence = append(rf.Evidence,
			evidencef(time.Time{}, "%d workloads have faulted on this GPU and on no other, which is too few to blame the GPU.", len(here)))
	}
	return []rankedFinding{rf}
}

func hits(faults []*fault) (evidence []finding.Evidence) {
	const most = 8
	for _, f := range faults[:min(len(faults), most)] {
		evidence = append(evidence, evidencef(f.FirstSeen, "Pod %s/%s had %s on %s.", f.who.Namespace, f.who.Pod, f.Cause, f.place()))
	}
	return evidence
}

func onManyGPUs(rf rankedFinding, gpus map[string]*fault) rankedFinding {
	faults := slices.SortedFunc(maps.Values(gpus), func(a, b *fault) int {
		return cmp.Or(a.FirstSeen.Compare(b.FirstSeen), cmp.Compare(a.gpuKey(), b.gpuKey()))
	})
	rf.Cause = "workload-faults-on-many-gpus"
	rf.Summary += fmt.Sprintf(" Its workload has faulted on %s, so another GPU will not help.", show.Count(len(gpus), "GPU"))
	rf.Evidence = append(rf.Evidence, hits(slices.DeleteFunc(faults, func(f *fault) bool { return f == rf.fault }))...)
	return rf
}

func underManyWorkloads(rf rankedFinding, faults []*fault) rankedFinding {
	f := rf.fault
	node := show.Quote(cmp.Or(f.Node, "NODE"))
	rf.Finding = finding.Finding{
		Layer: model.LayerHardware, Cause: "gpu-faults-many-workloads", Pods: rf.Pods, Evidence: hits(faults),
		Summary: fmt.Sprintf("Pod %s had %s on %s. That is usually a bug, but %d workloads have faulted on this GPU and on no other, so suspect the GPU.", f.who.Pod, f.Cause, f.place(), len(faults)),
		Fix:     []string{"kubectl cordon " + node, "kubectl gpuwitness history --node " + node, "# Test the GPU once it is idle; on the node: dcgmi diag -r 3"},
	}
	return rf
}
