package audit

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/protection"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
)

func unprotectedPods(index *clusterIndex, found *findings) {
	for _, pod := range index.pods {
		cover := index.covers[pod]
		if cover.State != protection.Unasked {
			continue
		}
		s := workloadSubject(pod, "container "+cover.Container.Name+" has no livenessProbe")
		if cover.Container.LivenessProbe != nil {
			s.Detail = "container " + cover.Container.Name + " has only its own livenessProbe"
		}
		s.Fix = show.Shell("kubectl", "label", "--overwrite", "namespace", pod.Namespace, api.KeyOnFault+"="+string(api.OnFaultRestart))
		found.add(s)
	}
}

func invalidSettings(index *clusterIndex, found *findings) {
	for _, pod := range index.pods {
		if cover := index.covers[pod]; cover.State != protection.NotAWorkload && cover.Policy.Mistake != "" {
			found.add(workloadSubject(pod, cover.Policy.Mistake))
		}
	}
}

func idleProtection(index *clusterIndex, found *findings) {
	for _, pod := range index.pods {
		switch index.covers[pod].State {
		case protection.DryRun:
			found.add(workloadSubject(pod, "its agent is in a dry run"))
		case protection.NoAgent:
			// Of the whole cluster, no-agent names the node.
			if index.Namespace != "" || index.gpuNode[pod.Spec.NodeName] == nil {
				found.add(workloadSubject(pod, "no agent runs on "+cmp.Or(pod.Spec.NodeName, "any node")))
			}
		}
	}
}

func unreachableRuntimes(index *clusterIndex, found *findings) {
	for _, pod := range index.pods {
		node := pod.Spec.NodeName
		if index.covers[pod].State != protection.NoRuntime || node == "" {
			continue
		}
		s := Subject{Kind: "Node", Name: node, Pods: 1, Detail: "its agent has --cri-socket=off"}
		if problems := index.survey.Trouble(node, api.ProblemRuntimeUnreachable); len(problems) > 0 {
			s.Detail = problems[0].Message
		}
		found.add(s)
	}
}

// restartTrouble makes a check for one of the agent's problems with a pod, whose message has the cure.
func restartTrouble(code string) func(*clusterIndex, *findings) {
	return func(index *clusterIndex, found *findings) {
		for _, node := range index.busyNodes {
			for _, problem := range index.survey.Trouble(node, code) {
				if pod := index.survey.PodWithUID(node, problem.Subject.ID); pod != nil {
					found.add(podSubject(pod, problem.Message))
				} else if problem.Subject.ID == "" && index.Namespace == "" { // by pods/proxy, an agent names no pod
					found.add(Subject{Kind: "Node", Name: node, Detail: problem.Message})
				}
			}
		}
	}
}

func hitPodsThatRun(index *clusterIndex, found *findings) {
	for _, node := range index.busyNodes {
		found.addHarms(index, index.survey.StillRunning(node))
	}
}

func readyPodsOnFailedGPUs(index *clusterIndex, found *findings) {
	for _, node := range index.gpuNodes {
		found.addHarms(index, index.survey.ReadyOnFailedGPU(node))
	}
}

func (f *findings) addHarms(index *clusterIndex, harms []protection.Harm) {
	for _, harm := range harms {
		if index.inScope(harm.Pod) {
			f.add(podSubject(harm.Pod, "on "+harm.Pod.Spec.NodeName+", "+harm.What))
		}
	}
}

// podSubject names one pod, where its siblings are not concerned.
func podSubject(pod *corev1.Pod, detail string) Subject {
	return Subject{
		Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, Detail: detail,
		Fix: show.Shell("kubectl", "gpuwitness", "why", "-n", pod.Namespace, pod.Name),
	}
}

// stoppableJobPods lists the pods of Jobs that a probe, on-fault or a remedy may stop.
func (index *clusterIndex) stoppableJobPods() []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(index.pods), func(pod *corev1.Pod) bool {
		owner, cover := metav1.GetControllerOfNoCopy(pod), index.covers[pod]
		if owner == nil || owner.Kind != "Job" || !strings.HasPrefix(cmp.Or(owner.APIVersion, "batch/"), "batch/") {
			return true
		}
		settings := index.survey.Settings(pod.Spec.NodeName)
		mayBeEvicted := settings.Evicts && !settings.IsDryRun && cover.Policy.OnFault != api.OnFaultIgnore && cover.State != protection.NotAWorkload
		return cover.State != protection.Protected && !mayBeEvicted
	})
}

func jobsThatAFaultCanComplete(index *clusterIndex, found *findings) {
	for _, pod := range index.stoppableJobPods() {
		if agent, exists := index.agents[pod.Spec.NodeName]; exists {
			if mayPatch, isKnown := index.mayPatchPods[agent.User()]; isKnown && !mayPatch {
				found.add(workloadSubject(pod, agent.User()+" may not patch pods"))
				continue
			}
		}
		if i := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool { return hasDoubtfulProbe(pod, &c) }); i >= 0 {
			found.add(workloadSubject(pod, "the agent cannot tell that the probe of container "+pod.Spec.Containers[i].Name+
				" will stop it: run gpuwitness-probe by itself, with no script around it"))
		}
	}
}

// hasDoubtfulProbe says that a probe may stop a container, and the agent will not fail its pod first.
func hasDoubtfulProbe(pod *corev1.Pod, container *corev1.Container) bool {
	_, isSure := wiring.QuestionOf(pod, container)
	return wiring.Asks(container.LivenessProbe) && !isSure
}
