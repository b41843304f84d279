package kube

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// longestMessage is what the API server accepts of an Event in either of its APIs.
const longestMessage = 1024

// faultReasons leaves out the faults that have no number. GPUFailed speaks for those.
var faultReasons = map[model.FaultKind]string{model.Xid: api.ReasonXid, model.SXid: api.ReasonSXid}

// A notice is an Event that ought to exist.
type notice struct {
	// subject is what it is about, and stays the same while its message and count change.
	subject     string
	on          target
	reason      string
	message     string
	count       int
	first, last time.Time
	// standing marks what is still true, and so is written again before it expires.
	standing bool
	// incident is what the message tells of, for programs to read. On a pod or a
	// workload, hit is its container.
	incident *model.Incident
	hit      *model.Involvement
}

// A target is the object that an Event goes on. The empty target is the node.
type target struct {
	apiVersion, kind, namespace, name, uid string
}

func podTarget(ref model.ContainerRef) target {
	return target{"v1", "Pod", ref.Namespace, ref.Pod, ref.UID}
}

// key names the notice's Event, here and in the journal.
func (n notice) key() string { return digest(n.subject + "\n" + n.reason + "\n" + n.on.uid) }

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:8])
}

func (n notice) eventType() string {
	switch n.reason {
	case api.ReasonRecovered, api.ReasonPluginRecovered, api.ReasonDrill, api.ReasonUntainted:
		return corev1.EventTypeNormal
	default:
		return corev1.EventTypeWarning
	}
}

func isSilent(incident *model.Incident) bool {
	return !incident.Drill && (incident.Historic || incident.Action == model.NoAction)
}

// incidentNotices tells of an incident on the node, and on the pod and workload
// of each container that lost its work. Bystanders are left in peace.
func incidentNotices(node string, incident *model.Incident) []notice {
	if isSilent(incident) {
		return nil
	}
	if incident.Drill {
		return drillNotices(node, incident)
	}
	var notices []notice
	add := func(on target, hit *model.Involvement, message string) {
		about, cause := "", incident.Cause
		if hit != nil {
			about, cause = hit.UID+hit.Container, hit.Cause
		}
		tally := incident.TallyOf(cause.Signal)
		notices = append(notices, notice{
			subject: fmt.Sprint(incident.ID, cause.Signal, about), on: on, reason: faultReasons[cause.Kind], message: message,
			count: max(tally.Count, 1), first: cmp.Or(tally.First, incident.First), last: cmp.Or(tally.Last, incident.Last),
			incident: incident, hit: hit,
		})
	}
	text := xidMessage{node: node, incident: incident}
	if faultReasons[incident.Cause.Kind] != "" {
		add(target{}, nil, text.forNode())
	}
	for i, hit := range incident.Containers {
		if hit.Role == model.Bystander || hit.UID == "" || hit.Pod == "" || faultReasons[hit.Cause.Kind] == "" {
			continue
		}
		add(podTarget(hit.ContainerRef), &incident.Containers[i], text.forContainer(hit, "container "+hit.Container))
		if owner := hit.Owner; owner.UID != "" {
			add(target{owner.APIVersion, owner.Kind, hit.Namespace, owner.Name, owner.UID}, &incident.Containers[i],
				text.forContainer(hit, fmt.Sprintf("container %s of pod %s, on node %s", hit.Container, hit.Pod, node)))
		}
	}
	return notices
}

// drillNotices stays out of Flyte's grammar, so that nothing takes it for a fault.
func drillNotices(node string, drill *model.Incident) []notice {
	told := notice{subject: drill.ID, reason: api.ReasonDrill, count: 1, first: drill.First, last: drill.Last}
	told.message = fmt.Sprintf("This is a drill on node %s. %s", node, drill.Cause.Meaning)
	if len(drill.Containers) == 0 {
		return []notice{told}
	}
	named := drill.Containers[0].ContainerRef
	told.message += fmt.Sprintf(" The probe of %s fails, and should restart it once.", named)
	onPod := told
	if onPod.on = podTarget(named); named.UID == "" {
		return []notice{told}
	}
	return []notice{told, onPod}
}

// stateNotices tells of a change in a GPU's health, on the node and then its holders.
func stateNotices(node string, gpu model.GPU) []notice {
	changed := notice{subject: fmt.Sprint(gpu.Name().ID(), gpu.Since.UnixNano()), count: 1, first: gpu.Since, last: gpu.Since}
	why := plain.Cut(strings.Join(gpu.Reasons, " "), longestMessage/2) + " " + gpu.Action.Advice()
	forHolders := ""
	switch {
	case gpu.State == model.Failed:
		changed.reason, changed.message = api.ReasonFailed, fmt.Sprintf("%s on node %s has failed. %s", gpu.Name(), node, why)
		forHolders = " This pod holds it, and a restart keeps the same GPU; only a new pod can get another."
	case gpu.State >= model.Degraded:
		changed.reason, changed.message = api.ReasonDegraded, fmt.Sprintf("%s on node %s needs attention (state %s). %s", gpu.Name(), node, gpu.State, why)
		forHolders = " This pod holds it, and is not restarted for this."
	case gpu.State == model.Healthy && gpu.Was != model.Healthy && gpu.Replaces != "":
		changed.reason, changed.message = api.ReasonRecovered, fmt.Sprintf("%s on node %s has taken the place of %s, which was %s.", gpu.Name(), node, gpu.Replaces, gpu.Was)
	case gpu.State == model.Healthy && gpu.Was != model.Healthy:
		changed.reason, changed.message = api.ReasonRecovered, fmt.Sprintf("%s on node %s was %s, and is healthy again.", gpu.Name(), node, gpu.Was)
	default:
		return nil
	}
	changed.standing = gpu.State == model.Failed
	notices := []notice{changed}
	changed.message += forHolders
	for _, holder := range gpu.Holders {
		isNews := changed.reason != api.ReasonRecovered || holder.Since.Before(gpu.Since)
		if holder.UID != "" && isNews {
			changed.on = podTarget(holder.ContainerRef)
			notices = append(notices, changed)
		}
	}
	return notices
}

func blindNotice(snapshot *model.Snapshot) notice {
	return notice{
		subject: fmt.Sprint(snapshot.BlindSince.UnixNano()), reason: api.ReasonBlind,
		message: plain.Cut("gpuwitness is blind: "+snapshot.ExplainBlindness(), longestMessage),
		count:   1, first: snapshot.BlindSince, last: snapshot.BlindSince, standing: true,
	}
}

func journalNotice(status model.SourceStatus, now time.Time) notice {
	return notice{
		subject: status.Detail, reason: api.ReasonJournal, message: plain.Cut(status.Detail, longestMessage),
		count: 1, first: now, last: now, standing: status.State == model.SourceDown,
	}
}
