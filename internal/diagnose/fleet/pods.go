package fleet

import (
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/protection"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// This file has the checks of a node's pods, and of what protects them.

func hitStillRunning(s *nodeStatus) *Problem {
	return aboutHarms(s.survey.StillRunning(s.Name), "The process that was hit cannot use its GPU any more.")
}

func readyOnFailedGPU(s *nodeStatus) *Problem {
	return aboutHarms(s.survey.ReadyOnFailedGPU(s.Node), "It still gets requests. Once the node is cordoned, a new pod starts elsewhere.")
}

// aboutHarms tells of the first pod, and names the rest.
func aboutHarms(harms []protection.Harm, meaning string) *Problem {
	if len(harms) == 0 {
		return nil
	}
	names := show.Each(harms, func(harm protection.Harm) string { return harm.Pod.Namespace + "/" + harm.Pod.Name })
	first := harms[0]
	problem := &Problem{Since: first.Since, Summary: "Pod " + names[0] + ": " + first.What + ". " + meaning, Pods: names}
	if len(names) > 1 {
		problem.Summary += " So too " + show.Some(names[1:], mostNames) + "."
	}
	problem.Fix = []string{
		show.Shell("kubectl", "gpuwitness", "why", "-n", first.Pod.Namespace, first.Pod.Name),
		show.Shell("kubectl", "delete", "pod", "-n", first.Pod.Namespace, first.Pod.Name),
	}
	return problem
}

// restartTrouble makes a check for one of the agent's problems with restarts, whose message has the cure.
func restartTrouble(code string) func(*nodeStatus) *Problem {
	return func(s *nodeStatus) *Problem {
		problems := s.survey.Trouble(s.Name, code)
		if len(problems) == 0 || s.agent == nil {
			return nil
		}
		problem := &Problem{Since: problems[0].Since, Summary: problems[0].Message, Fix: []string{logsOf(s.agent.Pod)}}
		for _, p := range problems {
			if pod := s.survey.PodWithUID(s.Name, p.Subject.ID); pod != nil {
				problem.Pods = append(problem.Pods, pod.Namespace+"/"+pod.Name)
			}
		}
		if len(problem.Pods) > 1 || len(problem.Pods) == 1 && !strings.Contains(problem.Summary, problem.Pods[0]) {
			problem.Summary = "Pod " + show.Some(problem.Pods, mostNames) + ": " + problem.Summary
		}
		return problem
	}
}

// runtimeUnreachable also knows an agent that was told to use no runtime, and need not be asked.
func runtimeUnreachable(s *nodeStatus) *Problem {
	if problem := restartTrouble(api.ProblemRuntimeUnreachable)(s); problem != nil {
		return problem
	}
	pods := s.podsWhere(func(cover protection.Cover) bool { return cover.State == protection.NoRuntime })
	if len(pods) == 0 {
		return nil
	}
	return &Problem{
		Summary: "Its agent has --cri-socket=off, so it cannot restart " + show.Some(pods, mostNames) + ". Set the chart's cri.enabled=true.",
		Pods:    pods, Fix: []string{"kubectl gpuwitness audit"},
	}
}

func settingInvalid(s *nodeStatus) *Problem {
	var mistakes []string
	pods := s.podsWhere(func(cover protection.Cover) bool {
		if cover.Policy.Mistake != "" {
			mistakes = append(mistakes, cover.Policy.Mistake)
		}
		return cover.Policy.Mistake != ""
	})
	if len(pods) == 0 {
		return restartTrouble(api.ProblemSettingInvalid)(s)
	}
	namespace, _, _ := strings.Cut(pods[0], "/")
	problem := &Problem{
		Summary: "Pod " + pods[0] + ": " + mistakes[0] + ". Until that is corrected, the agent leaves the pod alone.",
		Pods:    pods, Fix: []string{show.Shell("kubectl", "gpuwitness", "audit", "-n", namespace)},
	}
	if len(pods) > 1 {
		problem.Summary += " Also " + show.Some(pods[1:], mostNames) + "."
	}
	return problem
}

func (s *nodeStatus) podsWhere(matches func(protection.Cover) bool) (names []string) {
	for _, pod := range s.Pods {
		if cover := s.survey.Cover(pod.Pod); cover.State != protection.NotAWorkload && matches(cover) {
			names = append(names, pod.Namespace+"/"+pod.Name)
		}
	}
	return names
}

// countPods counts the GPU pods that are on the nodes.
func (s *Status) countPods(nodes []*nodeStatus) {
	s.Pods = &protection.Counts{}
	isDryRun := false
	for _, ns := range nodes {
		for _, pod := range ns.Pods {
			state := ns.survey.Cover(pod.Pod).State
			s.Pods.Add(state)
			isDryRun = isDryRun || state == protection.DryRun
		}
	}
	if isDryRun {
		s.Notes = append(s.Notes, "The agents are in a dry run, so "+api.KeyOnFault+" protects no pod. To end it, set the chart's remedy.dryRun=false.")
	}
}
