package incidents

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// mostEnded bounds the incidents that are still written after their end, as an upgrade or an outage leaves them.
const mostEnded = 100

// An object is a GPUIncident that ought to exist.
type object struct {
	name string
	spec v1alpha1.Spec
}

func lasts(spec v1alpha1.Spec) bool { return spec.Until == nil }

// objectsOf returns what the journal says of the hardware and the network, oldest first.
func objectsOf(node string, snapshot *model.Snapshot) (objects []object) {
	for _, incident := range worthKeeping(snapshot.Incidents) {
		objects = append(objects, object{v1alpha1.Name(node, incident.ID), incidentSpec(node, incident)})
	}
	for _, episode := range snapshot.Episodes {
		// A GPU may gain its UUID later, and a NIC another name.
		device := cmp.Or(string(episode.GPU.PCI), string(episode.NIC), episode.Subject.ID)
		key := fmt.Sprint(episode.Code, " ", device, " ", episode.Since.UnixNano())
		objects = append(objects, object{v1alpha1.Name(node, key), episodeSpec(node, episode)})
	}
	return objects
}

// worthKeeping also leaves out an incident that only tells again of one that had not ended.
func worthKeeping(incidents []*model.Incident) (kept []*model.Incident) {
	type trouble struct {
		gpu    string
		signal model.Signal
	}
	latest := map[trouble]*model.Incident{}
	for _, incident := range incidents {
		key := trouble{incident.GPU.ID(), incident.Cause.Signal}
		if isOfHardware(incident) && !repeats(incident, latest[key]) {
			kept, latest[key] = append(kept, incident), incident
		}
	}
	older := max(len(kept)-mostEnded, 0)
	return append(slices.DeleteFunc(slices.Clone(kept[:older]), func(i *model.Incident) bool { return !i.Lasts }), kept[older:]...)
}

func isOfHardware(incident *model.Incident) bool {
	switch {
	case incident.Drill:
		return false
	case incident.Historic:
		return incident.State == model.Failed && (incident.Lasts || !incident.Until.IsZero())
	default:
		return incident.State != model.Healthy || incident.Cause.Reach >= model.ReachesProcess
	}
}

func repeats(incident, earlier *model.Incident) bool {
	if earlier == nil || incident.HitAnyone() || incident.State != earlier.State || incident.Action > earlier.Action {
		return false
	}
	return earlier.Lasts || !incident.Lasts && earlier.Until.After(incident.First)
}

func incidentSpec(node string, incident *model.Incident) v1alpha1.Spec {
	spec := v1alpha1.Spec{
		Node: node, ID: incident.ID, Device: gpuDevice(incident.GPU, incident.Board),
		Cause: incident.Cause.Title(), Message: plain.Cut(incident.Cause.Meaning+" "+incident.Advice(), kube.MaxMessage),
		Layer: string(model.LayerHardware), State: incident.State.String(), Action: incident.Action.String(), Since: stamp(incident.First),
	}
	if incident.GPU.PCI == "" && incident.GPU.UUID == "" {
		spec.Device = v1alpha1.Device{Kind: string(model.SubjectNode), Name: node}
	}
	if !incident.Lasts {
		spec.Until = endOf(spec, incident.Until)
	}
	for _, part := range incident.Containers {
		if part.Role != model.Bystander {
			addHit(&spec, part.ContainerRef, part.Owner, part.Role.String())
		}
	}
	return spec
}

func episodeSpec(node string, episode model.Episode) v1alpha1.Spec {
	spec := v1alpha1.Spec{
		Node: node, Code: episode.Code, Cause: episode.Code, Message: plain.Cut(episode.Message, kube.MaxMessage),
		Layer: string(episode.Layer), State: episode.State.String(), Action: episode.Action.String(), Since: stamp(episode.Since),
	}
	switch episode.Subject.Kind {
	case model.SubjectGPU:
		spec.Device = gpuDevice(episode.GPU, episode.Board)
	case model.SubjectNIC:
		spec.Device = v1alpha1.Device{Kind: string(model.SubjectNIC), Name: episode.Subject.ID, PCI: string(episode.NIC)}
	default:
		spec.Device = v1alpha1.Device{Kind: string(model.SubjectNode), Name: node}
	}
	if !episode.Lasts() {
		spec.Until = endOf(spec, episode.Until)
	}
	for _, touched := range episode.Containers {
		addHit(&spec, touched.ContainerRef, touched.Owner, "")
	}
	return spec
}

func gpuDevice(name model.GPUName, board model.Board) v1alpha1.Device {
	device := v1alpha1.Device{
		Kind: string(model.SubjectGPU), Name: name.Short(), UUID: name.UUID, Index: name.Index.Pointer(), PCI: string(name.PCI),
		Serial: board.Serial, Model: board.Model,
	}
	if name.Switch {
		device.Kind = string(model.PCISwitch)
	}
	return device
}

func addHit(spec *v1alpha1.Spec, ref model.ContainerRef, owner model.Owner, role string) {
	if spec.HitCount++; len(spec.Hit) < v1alpha1.MostHit {
		spec.Hit = append(spec.Hit, v1alpha1.Hit{
			Namespace: ref.Namespace, Pod: ref.Pod, UID: ref.UID, Container: ref.Container, Owner: plain.Cut(plain.Line(owner.String()), 253), Role: role,
		})
	}
}

// stamp keeps only what the API server does, so that a stored time compares equal.
func stamp(at time.Time) metav1.Time { return metav1.NewTime(at.UTC().Truncate(time.Second)) }

// endOf ends an incident that never lasted at its start, and so one that a step of the clock would end before that.
func endOf(spec v1alpha1.Spec, until time.Time) *metav1.Time {
	if until.Before(spec.Since.Time) {
		return new(spec.Since)
	}
	return new(stamp(until))
}

// gpuOf returns a device's GPU, or else the one that has taken its slot, or nil.
func gpuOf(snapshot *model.Snapshot, device v1alpha1.Device) *model.GPU {
	i := slices.IndexFunc(snapshot.GPUs, func(gpu model.GPU) bool { return device.UUID != "" && gpu.UUID == device.UUID })
	if i < 0 {
		i = slices.IndexFunc(snapshot.GPUs, func(gpu model.GPU) bool { return device.PCI != "" && string(gpu.PCI) == device.PCI })
	}
	if i < 0 {
		return nil
	}
	return &snapshot.GPUs[i]
}

// isOver reports whether an object that the journal has lost can be ended. A GPU's
// failure may be under repair, and so lasts until the GPU is known to be well.
func isOver(snapshot *model.Snapshot, spec v1alpha1.Spec) bool {
	if !spec.IsGPUFailure() {
		return true // a problem that is still there gets a new object
	}
	gpu := gpuOf(snapshot, spec.Device)
	if gpu == nil {
		return false // without the journal, nothing else knows that it is missing
	}
	alone := *snapshot
	alone.GPUs = []model.GPU{*gpu}
	return alone.RulesOutFailure()
}
