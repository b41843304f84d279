package restart

import (
	"fmt"
	"slices"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

var (
	runtimeUnreachable = model.Check{Code: api.ProblemRuntimeUnreachable, Layer: model.LayerMonitoring, Event: api.ReasonRestartFailed}
	restartStuck       = model.Check{Code: api.ProblemRestartStuck, Layer: model.LayerMonitoring, Event: api.ReasonRestartFailed}
	restartLimited     = model.Check{Code: api.ProblemRestartLimited, Layer: model.LayerMonitoring, Event: api.ReasonRestartLimited}
	settingInvalid     = model.Check{Code: api.ProblemSettingInvalid, Layer: model.LayerMonitoring, Event: api.ReasonSettingInvalid}

	checks = []model.Check{runtimeUnreachable, restartStuck, restartLimited, settingInvalid}
)

// problems lists what keeps pods from the protection that they have asked for.
func (c *Controller) problems(users []user, limited []run) (problems []model.Problem) {
	add := func(check model.Check, pod watch.Pod, message, private string) {
		problem := model.Problem{Check: check, Subject: model.Subject{Kind: model.SubjectPod, ID: pod.UID}, Message: message, Private: private}
		if !slices.ContainsFunc(problems, isLike(problem)) {
			problems = append(problems, problem)
		}
	}
	if err := c.runtime.trouble(); err != nil && slices.ContainsFunc(users, user.needsRuntime) {
		problems = append(problems, model.Problem{
			Check: runtimeUnreachable, Subject: model.Subject{Kind: model.SubjectNode, ID: c.agent.Node},
			Message: fmt.Sprintf("Pods on node %s ask for on-fault: restart, and the agent cannot restart them: %v. "+
				"In the chart, set cri.enabled=true, and cri.socket (the agent's --cri-socket) to the socket that the kubelet uses.", c.agent.Node, err),
		})
	}
	for _, r := range limited {
		add(restartLimited, r.pod, fmt.Sprintf("A fault hit a container that the agent has restarted %d times within an hour, so the next restart waits. "+
			"Mend the cause of the faults, or delete the pod.", mostStops), fmt.Sprintf("It is %s.", r.ref()))
	}
	for _, u := range users {
		switch policy := u.pod.Policy; {
		case policy.Mistake != "":
			add(settingInvalid, u.pod, "A pod is not protected as it asks, since a setting is mistyped.",
				fmt.Sprintf("It is %s, and %s.", u.pod, policy.Mistake))
		case policy.OnFault == api.OnFaultEvict && !c.config.Evicts:
			add(settingInvalid, u.pod, "A pod asks for on-fault: evict, but the agent may not evict. Set the chart's remedy.evict, or ask for restart.",
				fmt.Sprintf("It is %s.", u.pod))
		}
		if err := c.whyStuck(u.container.RunID); err != nil {
			add(restartStuck, u.pod, "A container that a fault hit does not stop. A process that hangs in the GPU's driver survives SIGKILL: "+
				"drain the node and reboot it. The agent keeps trying.", fmt.Sprintf("It is %s, and %v.", u.ref(), err))
		}
	}
	return problems
}

func (c *Controller) whyStuck(runID string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.endings[runID]; e != nil {
		return e.stuck
	}
	return nil
}

func isLike(problem model.Problem) func(model.Problem) bool {
	return func(other model.Problem) bool { return other.Code == problem.Code && other.Subject == problem.Subject }
}

// reportProblems reports only what has changed, since each report makes a new snapshot.
func (c *Controller) reportProblems(snapshot *health.Snapshot, problems []model.Problem) {
	last := c.reported
	if !c.hasReported {
		// These are an earlier agent's.
		last = slices.DeleteFunc(slices.Clone(snapshot.Problems), func(shown model.Problem) bool {
			return !slices.ContainsFunc(checks, func(check model.Check) bool { return check.Code == shown.Code })
		})
	}
	results := model.Results{At: clock.Uptime()}
	for _, problem := range problems {
		if i := slices.IndexFunc(last, isLike(problem)); i < 0 || last[i].Explain() != problem.Explain() {
			results.Results = append(results.Results, model.Result{Problem: problem, Failing: true})
		}
	}
	for _, problem := range last {
		if !slices.ContainsFunc(problems, isLike(problem)) {
			results.Results = append(results.Results, model.Result{Problem: problem})
		}
	}
	if c.reported, c.hasReported = problems, true; len(results.Results) > 0 {
		c.agent.Report(results)
	}
}
