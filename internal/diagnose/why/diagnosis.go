package why

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A diagnosis is a finding with blanks for the pod that it is about: {ns}, {pod},
// {node}, {container}, {image} and {workload}; {logs}, the command that shows the log; and
// {replace}, the way to get a new pod.
type diagnosis struct {
	layer model.Layer
	cause string
	// says completes a sentence about the pod or container.
	says string
	fix  []string
}

const recreate = "# No controller owns this pod, so delete it and create it again."

// A signature is a diagnosis, and the text that identifies it.
type signature struct {
	pattern patternSet
	diagnosis
}

// A patternSet holds patterns in lower case, of which any may match. Each is tried alone,
// so that its first letters are found by a plain search: one alternation that
// ignores case is many times slower on a log.
type patternSet []*regexp.Regexp

// anyOf takes patterns in any letter case, and so none with an escape such as \S.
func anyOf(patterns ...string) (set patternSet) {
	for _, pattern := range patterns {
		set = append(set, regexp.MustCompile("(?m)"+strings.ToLower(pattern)))
	}
	return set
}

// after returns a pattern for any of the texts after each of the starts.
func after(texts string, starts ...string) patternSet {
	return anyOf(show.Each(starts, func(start string) string { return start + `.*(` + texts + `)` })...)
}

func (set patternSet) or(more patternSet) patternSet { return slices.Concat(set, more) }

func (set patternSet) isIn(text string) bool {
	text = strings.ToLower(text)
	return slices.ContainsFunc(set, func(pattern *regexp.Regexp) bool { return pattern.MatchString(text) })
}

// recognise returns the diagnosis of the first signature in text.
func recognise(signatures []signature, text string) (diagnosis, bool) {
	for _, s := range signatures {
		if s.pattern.isIn(text) {
			return s.diagnosis, true
		}
	}
	return diagnosis{}, false
}

// about makes a finding of a diagnosis of the whole pod.
func (p *podAnalyzer) about(d diagnosis, evidence ...finding.Evidence) rankedFinding {
	return p.fill("Pod "+p.pod.Name, p.mainContainer(), d, evidence)
}

// aboutContainer makes a finding of a diagnosis of one container.
func (p *podAnalyzer) aboutContainer(c container, d diagnosis, evidence ...finding.Evidence) rankedFinding {
	subject := fmt.Sprintf("Container %s of pod %s", c.Name, p.pod.Name)
	if c.isInit {
		subject = fmt.Sprintf("Init container %s of pod %s", c.Name, p.pod.Name)
	}
	return p.fill(subject, c, d, evidence)
}

// mainContainer prefers one that has a GPU.
func (p *podAnalyzer) mainContainer() container {
	main := container{Container: &corev1.Container{}}
	for _, c := range slices.Backward(p.containers) {
		if !c.isInit && (capacity.GetsGPU(p.pod, c.Container) || !capacity.GetsGPU(p.pod, main.Container)) {
			main = c
		}
	}
	return main
}

func (p *podAnalyzer) fill(subject string, c container, d diagnosis, evidence []finding.Evidence) rankedFinding {
	blanks := []string{"{ns}", p.pod.Namespace, "{pod}", p.pod.Name, "{node}", cmp.Or(p.pod.Spec.NodeName, "NODE"), "{container}", cmp.Or(c.Name, "CONTAINER"), "{image}", cmp.Or(c.Image, c.status.Image, "IMAGE"), "{workload}", p.workload()}
	says := strings.NewReplacer(blanks...).Replace(d.says)
	for i := 1; i < len(blanks); i += 2 {
		blanks[i] = show.Quote(blanks[i])
	}
	logs, replace := "kubectl -n {ns} logs {pod} -c {container} --tail=100", "kubectl -n {ns} delete pod {pod}"
	if c.status.State.Terminated == nil && c.status.LastTerminationState.Terminated != nil {
		logs += " --previous"
	}
	if metav1.GetControllerOfNoCopy(p.pod) == nil {
		replace = recreate
	}
	commands, names := strings.NewReplacer("{logs}", logs, "{replace}", replace), strings.NewReplacer(blanks...)
	found := finding.Finding{Layer: d.layer, Cause: d.cause, Summary: subject + " " + says, Evidence: evidence, Pods: []string{fullName(p.pod)}}
	for _, line := range d.fix {
		found.Fix = append(found.Fix, names.Replace(commands.Replace(line)))
	}
	return rankedFinding{Finding: found}
}
