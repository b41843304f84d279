package metrics

import (
	"slices"
	"strconv"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

var (
	xids     = counter("xids_total", "Xids on a GPU since the node booted.")
	gpuState = gauge("gpu_state", "1 for the GPU's state, 0 for the others.")
	action   = gauge("gpu_action", "1 for what the GPU needs now.")
	mismatch = gauge("gpu_mismatch", "1 while the device plugin offers a failed GPU, or withholds a healthy one.")

	problem = gauge("problem", "1 while a check fails for a GPU, a NIC, the node or any of its pods.")

	nicState = gauge("nic_state", "1 for the RDMA NIC's state, 0 for the others.")
	portUp   = gauge("nic_port_up", "1 if a port of an RDMA NIC that is in use is active, 0 if it is not.")
	portRate = gauge("nic_port_rate_bytes_per_second", "The rate of a port that is active.")

	faulted      = gauge("container_faulted", "1 while a fault has cost the current run of a GPU's holder its work.")
	lastIncident = gauge("last_incident_timestamp_seconds", "When an incident with this root cause was last seen on a GPU.")
	lastFault    = gauge("container_last_fault_timestamp_seconds", "When a fault last hit a container, within the last hour.")
	stalled      = gauge("container_stalled", "1 while the GPUs of a container's pod have long done nothing but wait.")
	silentProbe  = gauge("probe_silent", "1 for a container whose probe is set up and has never reached the agent.")

	sourceUp   = gauge("source_up", "1 if a source works, 0 if it is down; absent if it is off.")
	blind      = gauge("blind", "1 while faults would go unseen or unassigned.")
	registered = gauge("device_plugin_registered", "1 if the kubelet has a working GPU plugin, 0 if it is down; absent while that is unknown.")

	calm          = gauge("calm", "1 while all is well and nothing has changed lately, so that the sources look seldom.")
	queueLength   = gauge("queue_length", "Observations that wait for the agent.")
	queueCapacity = gauge("queue_capacity", "How many may wait. Beyond that, the sources wait too.")
	dropped       = counter("kmsg_dropped_records_total", "Records that the kernel overwrote unread, since the node booted.")
	eventWrites   = counter("event_writes_total", "Attempts to write an Event.")
	authorized    = gauge("scrape_authorized", "1 if this scrape came from the node or with the token, and so may name workloads.")
	buildInfo     = gauge("build_info", "1, with the agent's version.")
)

// commonXids start at zero, so that increase() sees the first of each. For all
// codes that would be too many series.
var commonXids = [...]int{13, 31, 43, 48, 63, 64, 74, 79, 94, 95, 119, 120}

const (
	// highestXid is well beyond the catalog. What is higher counts as "other".
	highestXid = 255
	// Pods come and go, so only so many of their faults are shown, for so long.
	faultMemory = time.Hour
	mostFaults  = 256
)

func (s *scrape) showAll(isAuthorized bool) {
	s.showGPUs()
	s.showNICs()
	s.showProblems()
	s.showHolders()
	s.showIncidents()
	s.showAgent()
	s.flag(authorized, nil, isAuthorized)
}

func (s *scrape) showGPUs() {
	for _, gpu := range s.GPUs {
		name := gpuLabels(gpu.Device)
		for state := range model.Failed + 1 {
			s.flag(gpuState, name.with("state", state.String()), state == gpu.State)
		}
		s.set(action, name.with("action", gpu.Action.String()), 1)
		if gpu.Mismatch != "" {
			s.set(mismatch, name.with("kind", string(gpu.Mismatch)), 1)
		}
		for code, count := range countsByLabel(gpu.Xids) {
			s.set(xids, name.with("xid", code), float64(count))
		}
	}
}

func countsByLabel(byCode map[int]int) map[string]int {
	counts := map[string]int{}
	for _, code := range commonXids {
		counts[strconv.Itoa(code)] = 0
	}
	for code, count := range byCode {
		if code > highestXid {
			counts["other"] += count
		} else {
			counts[strconv.Itoa(code)] = count
		}
	}
	return counts
}

func (s *scrape) showNICs() {
	const bytesPerGigabit = 1e9 / 8
	for _, nic := range s.NICs {
		if nic.IsUnused && nic.State == model.Healthy {
			continue
		}
		name := labels{"nic", nic.Name, "pci", string(nic.PCI)}
		for _, state := range [...]model.State{model.Healthy, model.Unseen, model.Degraded, model.Failed} {
			s.flag(nicState, name.with("state", state.String()), state == nic.State)
		}
		for _, port := range nic.Ports {
			onPort := name.with("port", strconv.Itoa(port.Number))
			if port.State != "" {
				s.flag(portUp, onPort, port.IsUp())
			}
			if port.Gbps.Known {
				s.set(portRate, onPort, port.Gbps.Value*bytesPerGigabit)
			}
		}
	}
}

// showProblems gives a GPU's problem the GPU's labels as well, which are empty for other subjects.
func (s *scrape) showProblems() {
	for _, p := range s.Problems {
		var device model.Device
		switch p.Subject.Kind {
		case model.SubjectGPU:
			device = s.deviceOf(p.Subject.ID, model.Device{})
		case model.SubjectPod:
			p.Subject.ID = "" // pods come and go, and are not for everyone to know, so all share one series
		}
		s.set(problem, gpuLabels(device).with("code", p.Code, "layer", string(p.Layer), "kind", string(p.Subject.Kind),
			"subject", p.Subject.ID, "state", p.State.String(), "action", p.Action.String()), 1)
	}
}

// showHolders goes by the fault, whatever the probes are set to fail on.
func (s *scrape) showHolders() {
	now := clock.Uptime()
	for _, gpu := range s.GPUs {
		for _, holder := range gpu.Holders {
			name := gpuLabels(gpu.Device).with(s.containerLabels(holder.ContainerRef)...)
			s.flag(faulted, name, s.IsFaulted(holder.ContainerRef, gpu.PCI, now))
			if slices.ContainsFunc(s.Problems, func(p model.Problem) bool { return p.Code == model.CodeStalled && p.Subject.ID == holder.UID }) {
				s.set(stalled, s.containerLabels(holder.ContainerRef), 1)
			}
		}
	}
	for _, ref := range s.SilentProbes {
		s.set(silentProbe, s.containerLabels(ref), 1)
	}
}

// showIncidents leaves out drills and history, neither of which is to alert.
func (s *scrape) showIncidents() {
	faults := 0
	for _, incident := range slices.Backward(s.Incidents) {
		if incident.Drill || incident.Historic {
			continue
		}
		replaced := model.Device{Index: incident.GPU.Index, UUID: incident.GPU.UUID, PCI: incident.GPU.PCI}
		name := gpuLabels(s.deviceOf(incident.GPU.ID(), replaced))
		s.set(lastIncident, name.with("cause", incident.Cause.String(), "layer", layerOf(incident),
			"action", incident.Action.String()), seconds(incident.Last))
		for _, hit := range incident.Containers {
			if hit.Role == model.Bystander || time.Since(incident.Last) > faultMemory || faults == mostFaults {
				continue
			}
			faults++
			s.set(lastFault, name.with(s.containerLabels(hit.ContainerRef)...).with("role", hit.Role.String(),
				"cause", hit.Cause.String(), "layer", layerOf(incident)), seconds(incident.Last))
		}
	}
}

// deviceOf returns the GPU with that ID, or else absent.
func (s *scrape) deviceOf(id string, absent model.Device) model.Device {
	for _, gpu := range s.GPUs {
		if gpu.Name().ID() == id {
			return gpu.Device
		}
	}
	return absent
}

// layerOf names one owner for a whole incident, so that it pages only one.
func layerOf(incident *model.Incident) string {
	if incident.Cause.Reach == model.ReachesCulprit && incident.State == model.Healthy {
		return string(model.LayerApplication)
	}
	return string(model.LayerHardware)
}

func seconds(at time.Time) float64 { return float64(at.UnixMilli()) / 1000 }

func (s *scrape) showAgent() {
	for name, source := range s.Sources {
		if source.State != model.SourceOff {
			s.flag(sourceUp, labels{"source", string(name)}, source.State == model.SourceOK)
		}
	}
	s.flag(blind, nil, s.Blindness != "")
	if s.Plugin.State != model.PluginUnknown {
		s.flag(registered, nil, s.Plugin.State == model.PluginRegistered)
	}
	s.flag(calm, nil, s.IsCalm)
	s.set(queueLength, nil, float64(s.Queued))
	s.set(queueCapacity, nil, float64(s.QueueCapacity))
	s.set(dropped, nil, float64(s.DroppedRecords))
	s.set(eventWrites, labels{"result", "ok"}, float64(s.EventsWritten))
	s.set(eventWrites, labels{"result", "error"}, float64(s.EventsFailed))
	s.set(buildInfo, labels{"version", version.Version}, 1)
}
