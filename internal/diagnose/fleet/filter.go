package fleet

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Filter narrows a History. What is empty matches all.
type Filter struct {
	Since time.Time
	Nodes []string
	// GPU is a UUID, an index or a PCI address.
	GPU       string
	Namespace string
	Workload  *Workload
}

var indexOrUUID = regexp.MustCompile(`(?i)^(0|[1-9]\d{0,2}|GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})$`)

// CheckGPU refuses what no GPU goes by, since "no incidents" would mislead.
func CheckGPU(name string) error {
	if _, isPCI := model.ParsePCI(name); isPCI || name == "" || indexOrUUID.MatchString(name) {
		return nil
	}
	return fmt.Errorf("--gpu %q is not an index, a whole UUID (GPU-…) or a PCI address (0000:3b:00)", name)
}

func (f Filter) queries() []cluster.Query {
	queries := []cluster.Query{cluster.AgentEvents.In(f.Namespace)}
	for _, node := range f.Nodes {
		queries = append(queries, cluster.AgentPods.OnNode(node))
	}
	if len(f.Nodes) == 0 {
		queries = append(queries, cluster.AgentPods)
	}
	return queries
}

func (f Filter) coversNode(node string) bool {
	return len(f.Nodes) == 0 || slices.Contains(f.Nodes, node)
}

func (f Filter) isByPod() bool { return f.Namespace != "" || f.Workload != nil }

func (f Filter) matches(incident *cluster.Incident) bool {
	coversGPU := f.GPU == "" || incident.GPUName().Matches(f.GPU)
	if !f.coversNode(incident.Node) || !coversGPU || incident.LastSeen.Before(f.Since) {
		return false
	}
	return !f.isByPod() || slices.ContainsFunc(incident.Containers, func(c api.Involved) bool {
		return (f.Namespace == "" || c.Namespace == f.Namespace) && (f.Workload == nil || f.Workload.has(c.Container))
	})
}

// checkNodes tells a misspelt node from one with no incidents.
func (f Filter) checkNodes(ctx context.Context, client *cluster.Client, agents map[string]cluster.Agent) error {
	for _, name := range f.Nodes {
		if agents[name].Pod != nil {
			continue
		}
		var found cluster.Objects
		if err := client.Read(ctx, &found, cluster.Nodes.Named(name)); err != nil {
			return err
		}
		if len(found.Nodes)+len(found.Unread) == 0 {
			return noSuchNode(name)
		}
	}
	return nil
}

func (f Filter) describe() (scope string) {
	if f.Workload != nil {
		scope += " of " + f.Workload.Kind + "/" + f.Workload.Name
	}
	if f.Namespace != "" {
		scope += " in namespace " + f.Namespace
	}
	if f.GPU != "" {
		scope += " on GPU " + f.GPU
	}
	if len(f.Nodes) > 0 {
		scope += " on " + strings.Join(f.Nodes, ", ")
	}
	return scope
}

// A Workload is a pod, or anything that owns pods. It need not exist any more.
type Workload struct {
	Kind, Name string
	// parts are the owners of pods that it owns in turn, such as a JobSet's Jobs.
	parts map[part]bool
}

// A part's owner is spelled as agents do: "Job/train".
type part struct{ namespace, owner string }

// FindWorkload looks up what a workload owns, since an agent knows a pod only by
// its Deployment, or else by its controller.
func FindWorkload(ctx context.Context, client *cluster.Client, namespace, kind, name string) (*Workload, error) {
	w := &Workload{Kind: kind, Name: name, parts: map[part]bool{}}
	if slices.Contains([]string{"Pod", "Job", "Deployment", "ReplicaSet", "DaemonSet"}, kind) {
		return w, nil
	}
	var owned cluster.Objects
	if err := client.Read(ctx, &owned, cluster.Jobs.In(namespace), cluster.StatefulSets.In(namespace), cluster.Deployments.In(namespace)); err != nil {
		return nil, err
	}
	for i := range owned.Jobs {
		w.adopt("Job", &owned.Jobs[i])
	}
	for i := range owned.StatefulSets {
		w.adopt("StatefulSet", &owned.StatefulSets[i])
	}
	for i := range owned.Deployments {
		w.adopt("Deployment", &owned.Deployments[i])
	}
	return w, nil
}

func (w *Workload) adopt(kind string, object metav1.Object) {
	if owner := metav1.GetControllerOfNoCopy(object); owner != nil && owner.Kind == w.Kind && owner.Name == w.Name {
		w.parts[part{object.GetNamespace(), kind + "/" + object.GetName()}] = true
	}
}

var scheduledJob = regexp.MustCompile(`^Job/(.+)-\d{8,}$`)

func (w *Workload) has(c api.Container) bool {
	switch {
	case c.Owner == w.Kind+"/"+w.Name, w.parts[part{c.Namespace, c.Owner}]:
		return true
	case w.Kind == "Pod":
		return c.Pod == w.Name
	case w.Kind == "ReplicaSet":
		return strings.HasPrefix(c.Owner, "Deployment/") && c.Pod[:max(strings.LastIndexByte(c.Pod, '-'), 0)] == w.Name
	case w.Kind == "CronJob": // which soon deletes its Jobs
		match := scheduledJob.FindStringSubmatch(c.Owner)
		return match != nil && match[1] == w.Name
	default:
		return false
	}
}
