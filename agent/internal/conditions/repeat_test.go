package conditions

import (
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestAGangsReturnToABadGPUIsNotFree(t *testing.T) {
	victim := func(uid, job string) model.Involvement {
		return model.Involvement{ContainerRef: model.ContainerRef{UID: uid}, Owner: model.Owner{Kind: "Job", Name: job}, Role: model.Victim}
	}
	incident := func(minute int64, gpu model.PCI, hits ...model.Involvement) *model.Incident {
		at := time.Unix(60*minute, 0)
		return &model.Incident{Serial: uint64(minute), First: at, Last: at, GPU: model.GPUName{PCI: gpu}, Containers: hits}
	}
	itself, forerunner := victim("new", "train"), victim("old", "train")
	for name, test := range map[string]struct {
		incidents []*model.Incident
		isFree    bool
	}{
		"the same GPU again":    {[]*model.Incident{incident(1, "a", forerunner), incident(11, "a", itself)}, false},
		"in the same incident":  {[]*model.Incident{incident(1, "a", forerunner, itself)}, false},
		"another GPU":           {[]*model.Incident{incident(1, "b", forerunner), incident(11, "a", itself)}, true},
		"after another job":     {[]*model.Incident{incident(1, "a", victim("old", "other")), incident(11, "a", itself)}, true},
		"the next day":          {[]*model.Incident{incident(1, "a", forerunner), incident(1440, "a", itself)}, true},
		"beside a living peer":  {[]*model.Incident{incident(1, "a", victim("peer", "train"), itself)}, true},
		"before its own return": {[]*model.Incident{incident(1, "a", itself), incident(11, "a", forerunner)}, true},
	} {
		pods := map[string]watch.Pod{"peer": {UID: "peer"}, "new": {UID: "new", Owner: itself.Owner, Policy: api.Policy{OnFault: api.OnFaultRestartGang}}}
		if isFree := new(PodWriter).victims(&model.Snapshot{Incidents: test.incidents}, pods)["new"] != ""; isFree != test.isFree {
			t.Errorf("%s: free is %t", name, isFree)
		}
	}
}
