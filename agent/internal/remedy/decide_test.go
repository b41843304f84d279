package remedy

import (
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/budget"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

var (
	both      = Config{Taint: true, Evict: true, Budget: budget.Nodes(1)}
	onlyTaint = Config{Taint: true, Budget: budget.Nodes(1)}
	onlyEvict = Config{Evict: true, Budget: budget.Nodes(1)}
)

func deploymentPod(name string) watch.Pod {
	return watch.Pod{
		Namespace: "team", Name: name, UID: name, Containers: []watch.Container{{Name: "sidecar"}, {Name: "main"}},
		Owner: model.Owner{Kind: "ReplicaSet", Deployment: "chat"}, Policy: api.Policy{OnFault: api.OnFaultNone},
	}
}

// twoGPUs is a node where pod a holds a GPU in this state, and pod b a healthy one.
func twoGPUs(state model.State) *model.Snapshot {
	gpu := func(holder string, state model.State) model.GPU {
		return model.GPU{
			Device: model.Device{UUID: "GPU-" + holder}, State: state, ReadAt: time.Unix(1, 0), Offered: model.Some(true),
			Holders: []model.Holder{{ContainerRef: model.ContainerRef{UID: holder}}},
		}
	}
	ok := model.SourceStatus{State: model.SourceOK}
	return &model.Snapshot{
		Sources: map[model.SourceName]model.SourceStatus{model.KernelLog: ok, model.NVML: ok, model.PodResources: ok, model.Kubernetes: ok},
		GPUs:    []model.GPU{gpu("a", state), gpu("b", model.Healthy)},
	}
}

// failsFor returns a judge that fails the main container of some pods.
func failsFor(uids string, isDrill bool) func(model.Query) model.Verdict {
	return func(q model.Query) model.Verdict {
		if strings.Contains(uids, q.Who.UID) && q.Who.Container == "main" && q.Check == model.Liveness && (!isDrill || !q.RealOnly) {
			return model.Verdict{Outcome: model.Fail, Reason: "Xid 31"}
		}
		return model.Verdict{Outcome: model.Unknown}
	}
}

func TestDecisions(t *testing.T) {
	type edits = []func(*facts)
	pod := func(change func(*watch.Pod)) func(*facts) {
		return func(f *facts) {
			a := f.pods["a"]
			change(&a)
			f.pods["a"] = a
		}
	}
	down := func(names ...model.SourceName) func(*facts) {
		return func(f *facts) {
			for _, name := range names {
				f.snapshot.Sources[name] = model.SourceStatus{State: model.SourceDown}
			}
		}
	}
	starting := func(f *facts) {
		f.snapshot.Sources[model.KernelLog] = model.SourceStatus{State: model.SourceDown, Starting: true}
	}
	onFault := func(value string) func(*facts) {
		return pod(func(p *watch.Pod) {
			p.Policy = api.PolicyOf(map[string]string{api.KeyOnFault: value}, nil, api.Policy{})
		})
	}
	var (
		failed    = func(f *facts) { f.snapshot.GPUs[0].State = model.Failed }
		draining  = func(f *facts) { f.snapshot.GPUs[0].State = model.Draining }
		holdsBoth = func(f *facts) { f.snapshot.GPUs[1].State, f.snapshot.GPUs[1].Holders[0].UID = model.Failed, "a" }
		namesake  = func(f *facts) {
			f.snapshot.GPUs[0].Holders[0].ContainerRef = model.ContainerRef{Namespace: "team", Pod: "a"}
		}
		tainted      = func(f *facts) { f.taintedFor = model.Some(taintLag) }
		justTainted  = func(f *facts) { f.taintedFor = model.Some(time.Duration(0)) }
		withheld     = func(f *facts) { f.withheldFor = map[string]time.Duration{"GPU-a": withheldLag} }
		justWithheld = func(f *facts) { f.withheldFor = map[string]time.Duration{"GPU-a": 0} }
		noBudget     = func(f *facts) { f.noBudget = true }
		hasSlot      = func(f *facts) { f.mayHoldSlot = true }
		hit          = func(f *facts) { f.judge = failsFor("a", false) }
		drilled      = func(f *facts) { f.judge = failsFor("a", true) }
		justReplaced = func(f *facts) { f.replacedAgo = map[string]time.Duration{"team/Deployment/chat": time.Minute} }
		optsIn       = onFault("evict")
		tolerates    = pod(func(p *watch.Pod) { p.PassesTaint = true })
		bare         = pod(func(p *watch.Pod) { p.Owner = model.Owner{} })
		daemon       = pod(func(p *watch.Pod) { p.Owner = model.Owner{Kind: "DaemonSet"} })
		static       = pod(func(p *watch.Pod) { p.IsStatic = true })
		fractional   = pod(func(p *watch.Pod) { p.IsFractional = true })
		ending       = pod(func(p *watch.Pod) { p.IsEnding = true })
	)
	for name, test := range map[string]struct {
		config         Config
		edits          edits
		steps, refusal string
	}{
		"all is well":                      {both, nil, "", ""},
		"draining is not failed":           {both, edits{draining, withheld}, "", ""},
		"the taint comes first":            {both, edits{failed}, "taint", ""},
		"the scheduler must see the taint": {both, edits{failed, justTainted}, "", ""},
		"then only the holder goes":        {both, edits{failed, tainted}, "evict a", ""},
		"taint alone evicts nobody":        {onlyTaint, edits{failed, tainted, withheld, optsIn, hit}, "", ""},
		"no budget, no taint":              {both, edits{failed, noBudget}, "", ""},
		"no budget, no eviction":           {both, edits{failed, tainted, withheld, optsIn, hit, noBudget}, "", ""},
		"a stale watch stops everything":   {both, edits{failed, withheld, down(model.Kubernetes)}, "", ""},
		"a name is not enough":             {both, edits{failed, tainted, namesake}, "", ""},
		"a pod that is going is left":      {both, edits{failed, tainted, ending}, "", ""},

		"restart is as no value":         {both, edits{failed, tainted, onFault("restart")}, "evict a", ""},
		"its namespace is not known yet": {both, edits{failed, tainted, onFault("")}, "", ""},

		"still offered":                  {onlyEvict, edits{failed}, "", "not known to be withheld"},
		"still offered, though it asked": {onlyEvict, edits{failed, optsIn, hit}, "", "not known to be withheld"},
		"withheld a moment ago":          {onlyEvict, edits{failed, justWithheld}, "", ""},
		"withheld":                       {onlyEvict, edits{failed, withheld}, "evict a", ""},
		"one of its two is withheld":     {onlyEvict, edits{failed, holdsBoth, withheld}, "", "not known to be withheld"},
		"it would pass the taint":        {both, edits{failed, tainted, tolerates}, "", "tolerates"},
		"but not get the GPU":            {both, edits{failed, tainted, tolerates, withheld}, "evict a", ""},

		"a fraction, behind the taint": {both, edits{failed, tainted, fractional}, "evict a", ""},
		"a fraction of a withheld GPU": {onlyEvict, edits{failed, withheld, fractional}, "", "shares that GPU out"},

		"ignore":              {both, edits{failed, tainted, onFault("ignore")}, "", "ignore"},
		"a misspelt ignore":   {both, edits{failed, tainted, onFault("ignroe")}, "", `"ignroe"`},
		"bare":                {both, edits{failed, tainted, bare}, "", "nothing owns it"},
		"bare, but it asked":  {both, edits{failed, tainted, bare, optsIn}, "evict a", ""},
		"a DaemonSet's":       {both, edits{failed, tainted, daemon, optsIn}, "", "DaemonSet"},
		"static":              {both, edits{failed, tainted, static, optsIn}, "", "static"},
		"hit, and not asking": {both, edits{hit}, "", ""},
		"asking, and not hit": {both, edits{optsIn}, "", ""},
		"asking, and hit":     {both, edits{optsIn, hit, noBudget}, "replace a", ""},
		"hit, on a failed GPU that is held in its name": {both, edits{failed, namesake, optsIn, hit, noBudget}, "", ""},
		"a drill":            {both, edits{optsIn, drilled}, "", ""},
		"too often":          {both, edits{optsIn, hit, justReplaced}, "", "Deployment/chat has just"},
		"a DaemonSet's, hit": {both, edits{optsIn, hit, daemon}, "", "DaemonSet"},

		"recovered":             {both, edits{tainted, hasSlot, noBudget}, "untaint", ""},
		"the slot goes last":    {both, edits{hasSlot}, "release", ""},
		"the slot stays":        {onlyEvict, edits{failed, ending, hasSlot}, "", ""},
		"starting is not well":  {both, edits{tainted, hasSlot, starting}, "", ""},
		"blind is not well":     {both, edits{tainted, hasSlot, down(model.KernelLog, model.NVML)}, "", ""},
		"blind keeps the slot":  {both, edits{hasSlot, down(model.KernelLog, model.NVML)}, "", ""},
		"a taint is no failure": {both, edits{tainted, starting, withheld}, "", ""},
	} {
		f := facts{trouble: failedGPU, snapshot: twoGPUs(model.Healthy), judge: failsFor("", false), pods: map[string]watch.Pod{"a": deploymentPod("a"), "b": deploymentPod("b")}}
		for _, edit := range test.edits {
			edit(&f)
		}
		p := decide(test.config, f)
		var steps, refusals []string
		for _, s := range p.steps {
			steps = append(steps, strings.TrimSpace(string(s.verb)+" "+s.pod.UID))
		}
		for _, r := range p.refusals {
			refusals = append(refusals, r.why)
		}
		if got := strings.Join(steps, ", "); got != test.steps {
			t.Errorf("%s: the steps are %q, want %q", name, got, test.steps)
		}
		if got := strings.Join(refusals, "\n"); !strings.Contains(got, test.refusal) || len(refusals) != min(len(test.refusal), 1) {
			t.Errorf("%s: the refusals are %q, want %q", name, got, test.refusal)
		}
	}
}

func TestOnlyALivingPluginWithholdsAGPU(t *testing.T) {
	yes, no := model.Some(true), model.Some(false)
	for name, test := range map[string]struct {
		it, other model.Optional[bool]
		plugin    model.Plugin
		want      bool
	}{
		"withheld":               {no, yes, model.Plugin{State: model.PluginRegistered}, true},
		"offered":                {yes, yes, model.Plugin{State: model.PluginRegistered}, false},
		"unknown":                {model.Optional[bool]{}, yes, model.Plugin{}, false},
		"dead, and not yet seen": {no, no, model.Plugin{State: model.PluginRegistered}, false},
		"dead":                   {no, no, model.Plugin{State: model.PluginDown, Cause: "Died"}, false},
		"all were withheld":      {no, no, model.Plugin{State: model.PluginDown, Cause: "AllDevicesUnhealthy"}, false},
		"all are withheld":       {no, no, model.Plugin{State: model.PluginDown, Cause: "AllDevicesUnhealthy", WithholdsAll: true}, true},
	} {
		snapshot := twoGPUs(model.Failed)
		snapshot.GPUs[0].Offered, snapshot.GPUs[1].Offered, snapshot.Plugin = test.it, test.other, test.plugin
		if got := isWithheld(snapshot, snapshot.GPUs[0]); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestRemediesAreReadInAnyOrderAndCase(t *testing.T) {
	for text, want := range map[string]Config{"": {Budget: budget.Nodes(1)}, "none": {Budget: budget.Nodes(1)}, "taint": onlyTaint, "Evict, TAINT": both} {
		if got, err := ParseConfig(text, Config{Budget: budget.Nodes(1)}); got != want || err != nil {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
	for _, text := range []string{"drain", "taint,none"} {
		if _, err := ParseConfig(text, Config{}); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}
