package display

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// GPUs prints a node's GPUs as a table, followed by what is wrong and the state of each source.
func GPUs(out io.Writer, answer api.GPUs) error {
	if len(answer.GPUs) == 0 {
		Line(out, "The agent on", answer.Node, "knows of no GPU.")
	} else if err := printGPUTable(out, answer.GPUs); err != nil {
		return err
	}
	if err := printNICTable(out, answer.NICs); err != nil {
		return err
	}
	fmt.Fprintln(out)
	for _, gpu := range answer.GPUs {
		if len(gpu.Reasons) > 0 {
			Line(out, gpuLabel(gpu), "is", gpu.State+":", strings.Join(gpu.Reasons, " "), gpu.Advice)
		}
		if gpu.Mismatch != "" {
			Line(out, gpuLabel(gpu), mismatches[gpu.Mismatch])
		}
	}
	for _, nic := range answer.NICs {
		for _, reason := range nic.Reasons {
			Line(out, reason)
		}
	}
	for _, device := range answer.Unresolved {
		Line(out, ContainerName(device.Container), "holds", device.Resource, strconv.Quote(device.Device)+", which matches no known GPU.")
	}
	problems := otherProblems(answer)
	for _, problem := range problems {
		subject := problem.Subject.ID
		if problem.Subject.Kind == string(model.SubjectPod) {
			subject = "a pod"
		}
		if gpu, ok := findGPU(problem.Subject, answer.GPUs); ok {
			subject = gpuLabel(gpu)
		}
		Line(out, "Problem on", subject, "("+problem.Code+"):", problem.Message)
	}
	printPlugin(out, answer.DevicePlugin)
	printSources(out, answer, problems)
	return nil
}

// otherProblems returns the problems that have no line under a GPU, a NIC, the device plugin or the journal.
func otherProblems(answer api.GPUs) []api.Problem {
	return slices.DeleteFunc(slices.Clone(answer.Problems), func(problem api.Problem) bool {
		isOfPlugin := problem.Layer == string(model.LayerDevicePlugin)
		if gpu, ok := findGPU(problem.Subject, answer.GPUs); ok {
			return slices.Contains(gpu.Reasons, problem.Message) || isOfPlugin && gpu.Mismatch != ""
		}
		if slices.ContainsFunc(answer.NICs, func(nic api.NIC) bool { return slices.Contains(nic.Reasons, problem.Message) }) {
			return true
		}
		return problem.Message == answer.Journal.Detail || isOfPlugin && answer.DevicePlugin.State == string(model.PluginDown)
	})
}

func findGPU(subject api.Subject, gpus []api.GPU) (api.GPU, bool) {
	for _, gpu := range gpus {
		if subject.Kind == string(model.SubjectGPU) && subject.ID == cmp.Or(gpu.UUID, gpu.PCI) {
			return gpu, true
		}
	}
	return api.GPU{}, false
}

var mismatches = map[string]string{
	"still-offered": "is still offered to new pods: cordon the node.",
	"withheld":      "is healthy, but the device plugin withholds it: read the plugin's log, then delete its pod.",
}

func printPlugin(out io.Writer, plugin api.DevicePlugin) {
	state := plugin.State
	if plugin.Cause != "" {
		state += " (" + plugin.Cause + ")"
	}
	if !plugin.Since.IsZero() {
		state += " since " + plugin.Since.Format(time.RFC3339)
	}
	Line(out, "Device plugin:", state)
	if plugin.Detail != "" {
		Line(out, " ", plugin.Detail)
	}
	if gap := plugin.LastGap; gap != nil {
		Line(out, " ", fmt.Sprintf("Its last gap began at %s and lasted %.0f s.", gap.Began.Format(time.RFC3339), gap.Seconds))
	}
}

func printGPUTable(out io.Writer, gpus []api.GPU) error {
	t := newTable(out, "GPU", "UUID", "STATE", "ACTION", "XIDS", "HOLDERS")
	for _, gpu := range gpus {
		var xids, holders []string
		for _, code := range slices.Sorted(maps.Keys(gpu.Xids)) {
			xids = append(xids, fmt.Sprintf("%d(x%d)", code, gpu.Xids[code]))
		}
		for _, holder := range gpu.Holders {
			holders = append(holders, ContainerName(holder.Container))
		}
		position := gpu.PCI
		if gpu.Index != nil {
			position = strconv.Itoa(*gpu.Index)
		}
		t.row(position, gpu.UUID, gpu.State, gpu.Action, strings.Join(xids, ","), strings.Join(holders, ","))
	}
	return t.Flush()
}

func printNICTable(out io.Writer, nics []api.NIC) error {
	if len(nics) == 0 {
		return nil
	}
	fmt.Fprintln(out)
	t := newTable(out, "NIC", "PCI", "STATE", "PORTS", "HOLDERS")
	for _, nic := range nics {
		var ports, holders []string
		for _, port := range nic.Ports {
			state := cmp.Or(port.State, "unreadable")
			if port.Gbps != nil {
				state += fmt.Sprintf("(%gGb/s)", *port.Gbps)
			}
			ports = append(ports, state)
		}
		for _, holder := range nic.Holders {
			holders = append(holders, ContainerName(holder))
		}
		state := nic.State
		if nic.Unused && state == model.Healthy.String() {
			state = "unused"
		}
		t.row(nic.Name, nic.PCI, state, strings.Join(ports, ","), strings.Join(holders, ","))
	}
	return t.Flush()
}

// printSources leaves out a detail that one of the printed problems quotes.
func printSources(out io.Writer, answer api.GPUs, printed []api.Problem) {
	var states, details []string
	add := func(name model.SourceName, source api.Source) {
		states = append(states, string(name)+" "+source.State)
		isOffByItself := source.Released || name == model.PCIe || name == model.RDMA // no flag turns these two off
		isUnused := source.State == string(model.SourceOff) && !isOffByItself
		isQuoted := slices.ContainsFunc(printed, func(problem api.Problem) bool { return strings.Contains(problem.Message, source.Detail) })
		if source.Detail != "" && !isUnused && !isQuoted {
			details = append(details, string(name)+": "+source.Detail)
		}
	}
	for _, name := range answer.Sources.Names() {
		add(name, answer.Sources[name])
		if name == model.Kubernetes { // newer sources come last, for scripts that match this line
			add(model.Journal, answer.Journal)
		}
	}
	Line(out, "Sources on", answer.Node+":", strings.Join(states, ", "))
	for _, detail := range details {
		Line(out, " ", detail)
	}
}

// gpuLabel is the shortest name that a GPU is known by.
func gpuLabel(gpu api.GPU) string {
	switch {
	case gpu.Index != nil:
		return "GPU " + strconv.Itoa(*gpu.Index)
	case gpu.PCI != "":
		return "GPU " + gpu.PCI
	default:
		return cmp.Or(gpu.UUID, "An unnamed GPU") // a UUID already starts with "GPU-"
	}
}
