package pending

import (
	"fmt"
	"strings"
	"testing"
)

// wantClauses takes them as "2 taint, 1 insufficient cpu".
func wantClauses(t *testing.T, text, want string) {
	t.Helper()
	var got []string
	for _, clause := range (message{text: text}).parsed().clauses {
		got = append(got, strings.TrimSpace(fmt.Sprint(clause.Nodes, " ", clause.Cause, " ", clause.Resource)))
	}
	if strings.Join(got, ", ") != want {
		t.Errorf("got %q, want %q, from: %s", got, want, text)
	}
}

func TestEachWordingOfAClauseHasItsCause(t *testing.T) {
	for cause, wordings := range map[string][]string{
		"insufficient nvidia.com/mig-3g.40gb": {"Insufficient nvidia.com/mig-3g.40gb"},
		"insufficient pods":                   {"Too many pods", "Insufficient pods"},
		"taint": {
			"node(s) had taints that the pod didn't tolerate", "node(s) had taint {pool: a100}, that the pod didn't tolerate",
			"node(s) had untolerated taint {persistentvolume: }", "node(s) had untolerated taint {note: a, 2 b}", "node(s) had untolerated taint(s)",
		},
		"selector": {
			"node(s) didn't match node selector", "node(s) didn't match Pod's node affinity", "node(s) didn't match Pod's node affinity/selector",
			"node(s) didn't match scheduler-enforced node affinity", "pod affinity terms conflict",
		},
		"affinity":      {"node(s) didn't match pod affinity rules"},
		"anti-affinity": {"node(s) didn't match pod anti-affinity rules", "node(s) didn't satisfy existing pods anti-affinity rules"},
		"spread":        {"node(s) didn't match pod topology spread constraints", "node(s) didn't match pod topology spread constraints (missing required label)"},
		"unschedulable": {"node(s) were unschedulable"},
		"ports":         {"node(s) didn't have free ports for the requested pod ports"},
		"volume": {
			"node(s) had volume node affinity conflict", "node(s) didn't match PersistentVolume's node affinity",
			"node(s) didn't find available persistent volumes to bind", "node(s) did not have enough free storage",
			"node(s) exceed max volume count", "node(s) had no available disk", "node(s) had no available volume zone",
			"node(s) unavailable due to one or more pvc(s) bound to non-existent pv(s)", "pod has unbound immediate PersistentVolumeClaims",
			`persistentvolumeclaim "resourceclaim" is being deleted`, "disk.example.com CSI driver is not installed on the node",
			"node has pod using PersistentVolumeClaim with the same name and ReadWriteOncePod access mode",
		},
		"dra": {
			"resourceclaim in use", "resourceclaim not available on the node", "resourceclaim cannot be allocated for the node (unsuitable)",
			"cannot allocate all claims", "request gpu: device class gpu.example.com does not exist",
			"timed out trying to allocate devices", "invalid resource pools were encountered",
		},
		"other": {
			"node(s) didn't match the requested node name", "node(s) didn't satisfy plugin(s) [NodeAffinity VolumeBinding]",
			"node(s) didn't match Pod's required features", "CardInsufficientMemory",
		},
	} {
		for _, wording := range wordings {
			wantClauses(t, "0/9 nodes are available: 7 "+wording+", 2 Insufficient cpu.", "7 "+cause+", 2 insufficient cpu")
			// A refusal before any node was tried has no count.
			wantClauses(t, "0/9 nodes are available: "+wording+".", "9 "+cause)
		}
	}
}

func TestWhatFollowsTheClausesIsNeverCounted(t *testing.T) {
	const preemption = "preemption: 0/12 nodes are available: 2 Insufficient memory, 10 Preemption is not helpful for scheduling"
	for _, tail := range []string{
		"", ".", "..", ".\n", ". " + preemption + ".", ". " + preemption + "..", ", " + preemption + ".", ".\n   " + preemption + ".",
		". not found", ". preemption: not eligible due to preemptionPolicy=Never.",
		". no new claims to deallocate, " + preemption + ".", ". still not schedulable, " + preemption + ".",
		". preemption: 0/12 nodes are available: 2 Insuff ...",
	} {
		// Counts can add up to more than the nodes.
		wantClauses(t, "0/12 nodes are available: 11 Insufficient cpu, 12 Insufficient nvidia.com/gpu"+tail, "11 insufficient cpu, 12 insufficient nvidia.com/gpu")
	}
}

func TestHalfAClauseIsDroppedUnlessItsCauseIsPlain(t *testing.T) {
	const start = "0/900 nodes are available: 1 Insufficient cpu, "
	wantClauses(t, start+"8 Insufficient nvidia.com/g ...", "1 insufficient cpu")
	wantClauses(t, start+"8 node(s) didn't ma ...", "1 insufficient cpu")
	wantClauses(t, start+"8 node(s) had untolerated taint {po ...", "1 insufficient cpu, 8 taint")
}

func TestAMessageThatListsNoNodesHasNoClauses(t *testing.T) {
	for _, message := range []string{
		"", "no nodes available to schedule pods", "Scheduling is blocked due to non-empty scheduling gates", "0/0 nodes are available.",
		"queue is full. preemption: 0/3 nodes are available: 3 No preemption victims found for incoming pod.",
	} {
		wantClauses(t, message, "")
	}
}
