package fleet

import (
	"cmp"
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

// HistoryOptions are the flags of `history`, as they were typed.
type HistoryOptions struct {
	Since, GPU    string
	Nodes         []string
	AllNamespaces bool
}

// Filter checks the options, and returns what they select.
func (o HistoryOptions) Filter(now time.Time) (filter Filter, err error) {
	var ok bool
	if filter.Since, ok = api.ParseSince(strings.TrimSpace(o.Since), now); !ok {
		return filter, fmt.Errorf("--since %q is neither a duration such as 90m or 3d, nor a time such as 2026-01-02T15:04:05Z", o.Since)
	}
	if filter.Since.After(now) {
		return filter, fmt.Errorf("--since %s is in the future", o.Since)
	}
	if filter.Nodes, err = nodeNames(o.Nodes); err != nil {
		return filter, fmt.Errorf("--node: %w", err)
	}
	filter.GPU = strings.TrimSpace(o.GPU)
	// "No incidents" would mislead for a name that no GPU can have.
	if _, isPCI := model.ParsePCI(filter.GPU); !isPCI && filter.GPU != "" && !indexOrUUID.MatchString(filter.GPU) {
		return filter, fmt.Errorf("--gpu %q is not an index, a whole UUID (GPU-…) or a PCI address (0000:3b:00)", filter.GPU)
	}
	return filter, nil
}

// Narrow adds the namespace and the subject. Incidents belong to nodes, and many
// hit no pod, so the context's namespace applies only to a workload.
func (o HistoryOptions) Narrow(ctx context.Context, client *cluster.Client, filter *Filter, subject string) (err error) {
	var kind, name string
	if subject != "" {
		if kind, name, err = historySubject(ctx, client, subject); err != nil {
			return err
		}
	}
	isWorkload := kind != "" && kind != "Node" && kind != "Namespace"
	if (client.NamespaceIsExplicit || isWorkload) && !o.AllNamespaces {
		filter.Namespace = client.Namespace
	}
	switch {
	case isWorkload:
		filter.Workload, err = findWorkload(ctx, client, filter.Namespace, kind, name)
	case kind == "Node":
		filter.Nodes = append(filter.Nodes, name)
	case kind == "Namespace":
		filter.Namespace = name
	}
	return err
}

// historySubject takes a bare name for a node's if there is or was one, and else for a pod's.
func historySubject(ctx context.Context, client *cluster.Client, subject string) (kind, name string, err error) {
	typeName, name, hasType := strings.Cut(strings.ToLower(strings.TrimSpace(subject)), "/")
	if typeName == "" || hasType && (name == "" || strings.Contains(name, "/")) {
		return "", "", fmt.Errorf("%q is not a node, a pod or TYPE/NAME, such as job/train", subject)
	}
	if hasType {
		mapping, err := client.Kind(typeName)
		if err != nil {
			return "", "", err
		}
		return mapping.GroupVersionKind.Kind, name, nil
	}
	var found cluster.Objects
	if err := client.Read(ctx, &found, cluster.Nodes.Named(typeName), cluster.GPUIncidents); err != nil {
		return "", "", err
	}
	if len(found.Nodes) == 0 && !hasIncidentsOf(found.Kept, typeName) {
		return "Pod", typeName, nil
	}
	return "Node", typeName, nil
}

func (f Filter) queries() []cluster.Query {
	queries := []cluster.Query{cluster.AgentEvents.In(f.Namespace), cluster.GPUIncidents}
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

func (f Filter) matches(incident *Incident) bool {
	ended := cmp.Or(incident.Until, incident.NodeGone)
	lastedUntilThen := incident.Object != "" && (ended.IsZero() || !ended.Before(f.Since))
	coversGPU := f.GPU == "" || incident.GPUName().Matches(f.GPU)
	if !f.coversNode(incident.Node) || !coversGPU || incident.LastSeen.Before(f.Since) && !lastedUntilThen {
		return false
	}
	return !f.isByPod() || slices.ContainsFunc(incident.Containers, func(c api.Involved) bool { return f.coversContainer(c.Container) })
}

func (f Filter) coversContainer(c api.Container) bool {
	return (f.Namespace == "" || c.Namespace == f.Namespace) && (f.Workload == nil || f.Workload.has(c))
}

// checkNodes fails for a misspelt node, which would look like one with no incidents.
func (f Filter) checkNodes(ctx context.Context, client *cluster.Client, agents map[string]cluster.Agent, kept cluster.Kept) error {
	for _, name := range f.Nodes {
		if agents[name].Pod != nil || hasIncidentsOf(kept, name) {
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

// findWorkload looks up what a workload owns, since an agent knows a pod only by
// its Deployment, or else by its controller.
func findWorkload(ctx context.Context, client *cluster.Client, namespace, kind, name string) (*Workload, error) {
	w := &Workload{Kind: kind, Name: name, parts: map[part]bool{}}
	if slices.Contains([]string{"Pod", "Job", "Deployment", "ReplicaSet", "DaemonSet"}, kind) {
		return w, nil
	}
	var owned cluster.Objects
	if err := client.Read(ctx, &owned, cluster.Jobs.In(namespace), cluster.StatefulSets.In(namespace), cluster.Deployments.In(namespace)); err != nil {
		return nil, err
	}
	for _, child := range owned.Workloads() {
		if owner := metav1.GetControllerOfNoCopy(child); owner != nil && owner.Kind == kind && owner.Name == name {
			w.parts[part{child.Namespace, child.Kind + "/" + child.Name}] = true
		}
	}
	return w, nil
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
