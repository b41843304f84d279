package why

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/saved"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// A Question is what the user asked.
type Question struct {
	typeName, name string
	files          []string
	// Log is the container's log, if the user brought it.
	Log string
	// Logs are the logs of pods, if the user brought a directory of them.
	Logs map[string]saved.Log
	// AskNCCL allows a query of NCCL's RAS port. NCCLVersion is for a job whose logs do not give that.
	AskNCCL     bool
	NCCLVersion string
}

// ParseQuestion takes POD, TYPE/NAME or TYPE NAME, as kubectl does.
func ParseQuestion(args, files []string) (Question, error) {
	q := Question{typeName: "pod", files: files}
	if len(args) == 0 {
		if len(files) == 0 {
			return q, errors.New("name a pod, a workload such as job/train or node/NAME, or give saved objects with -f")
		}
		return q, nil
	}
	parts := strings.Split(strings.ToLower(strings.TrimSpace(strings.Join(args, "/"))), "/")
	if len(parts) > 2 || slices.Contains(parts, "") {
		return q, fmt.Errorf("%q is not one POD or TYPE/NAME, such as job/train; a namespace goes after -n", strings.Join(args, " "))
	}
	if q.name = parts[len(parts)-1]; len(parts) == 2 {
		q.typeName = parts[0]
	}
	return q, nil
}

// AskCluster answers from a live cluster.
func (q Question) AskCluster(ctx context.Context, client *cluster.Client) (Answer, error) {
	target, facts, err := gatherFacts(ctx, client, q)
	if err != nil {
		return Answer{}, err
	}
	answer, err := Explain(target, facts)
	if errors.Is(err, ErrNotFound) && target.Kind == kindNode {
		err = fmt.Errorf("there is no node %q: `kubectl get nodes` lists them", q.name)
		if facts.CouldNotRead(cluster.Nodes) {
			err = fmt.Errorf("you may not read node %q: ask about a pod on it, or for the right to get nodes", q.name)
		}
	} else if errors.Is(err, ErrNotFound) {
		err = fmt.Errorf("there is no %s %q in namespace %s, and no trace of one: check the name and -n", strings.ToLower(target.Kind), q.name, target.Namespace)
		if facts.CouldNotRead(cluster.Pods) {
			err = fmt.Errorf("you may not read pods in namespace %s: check -n, or ask for the role `view` there", target.Namespace)
		} else if len(facts.Unread) > 0 {
			err = fmt.Errorf("%w (could not read %s)", err, strings.Join(answer.Unread, "; "))
		}
	}
	for i, found := range answer.Findings {
		answer.Findings[i].Fix = show.Each(found.Fix, client.WithClusterFlags)
	}
	return answer, err
}

// AskFiles answers from saved objects. An empty namespace stands for any.
func (q Question) AskFiles(namespace string, stdin io.Reader) (Answer, error) {
	contents, err := saved.Read(q.files, stdin)
	if err != nil {
		return Answer{}, err
	}
	facts := &Facts{Objects: contents.Objects, GivenLog: q.Log, SavedLogs: q.Logs}
	facts.noteDefaults(cluster.AgentsAmong(facts.Pods))
	target := Target{Namespace: namespace}
	if q.name != "" {
		target, err = findTarget(q.typeName, namespace, q.name, facts)
	}
	var answer Answer
	if err == nil {
		answer, err = Explain(target, facts)
	}
	if errors.Is(err, ErrNotFound) {
		err = q.notInFiles(namespace, contents)
	}
	return answer, err
}

func (q Question) notInFiles(namespace string, contents saved.Contents) error {
	files := show.Each(q.files, saved.Name)
	if isNodeType(q.typeName) {
		return fmt.Errorf("there is no node %q in %s: save it with `kubectl get nodes,pods,events -A -o yaml`", q.name, strings.Join(files, " or "))
	}
	pods := show.Each(contents.Pods, func(pod corev1.Pod) string { return fullName(&pod) })
	wanted := q.typeName
	if q.name != "" {
		wanted += fmt.Sprintf(" %q", q.name)
	}
	if namespace != "" && len(pods) > 0 {
		wanted += " of namespace " + namespace
	}
	missing := fmt.Sprintf("there is no %s in %s", wanted, strings.Join(files, " or "))
	for _, event := range contents.Events {
		if owner := event.InvolvedObject; event.Reason == "FailedCreate" && len(pods) == 0 {
			return fmt.Errorf("%s, but its Events say that a pod could not be created: ask about %s/%s", missing, strings.ToLower(owner.Kind), owner.Name)
		}
	}
	if len(pods) == 0 {
		return fmt.Errorf("%s: save it with `kubectl get pod,events,nodes -o yaml`", missing)
	}
	return fmt.Errorf("%s; the pods there are %s", missing, show.Some(pods, 5))
}
