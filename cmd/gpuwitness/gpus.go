package main

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

func newGPUsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "gpus", Short: "List a node's GPUs, their health and their holders", Args: cobra.NoArgs}
	connect, output := addAgentFlag(cmd), addOutputFlag(cmd, "table")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, err := connect()
		if err != nil {
			return err
		}
		answer, err := client.GPUs(cmd.Context())
		if err != nil {
			return err
		}
		if output.isJSON {
			return printJSON(cmd.OutOrStdout(), answer)
		}
		return printGPUs(cmd.OutOrStdout(), answer)
	}
	return cmd
}

func printGPUs(out io.Writer, answer api.GPUs) error {
	if len(answer.GPUs) == 0 {
		printLine(out, "The agent on", answer.Node, "knows of no GPU.")
	} else if err := printGPUTable(out, answer.GPUs); err != nil {
		return err
	}
	fmt.Fprintln(out)
	for _, gpu := range answer.GPUs {
		if len(gpu.Reasons) > 0 {
			printLine(out, gpuLabel(gpu.Index, gpu.UUID, gpu.PCI), "is", gpu.State+":", strings.Join(gpu.Reasons, " "), gpu.Advice)
		}
		if gpu.Mismatch != "" {
			printLine(out, gpuLabel(gpu.Index, gpu.UUID, gpu.PCI), mismatches[gpu.Mismatch])
		}
	}
	for _, device := range answer.Unresolved {
		printLine(out, containerName(device.Container), "holds", device.Resource, strconv.Quote(device.Device)+", which matches no known GPU.")
	}
	printPlugin(out, answer.DevicePlugin)
	printSources(out, answer)
	return nil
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
	printLine(out, "Device plugin:", state)
	if plugin.Detail != "" {
		printLine(out, " ", plugin.Detail)
	}
	if gap := plugin.LastGap; gap != nil {
		printLine(out, " ", fmt.Sprintf("Its last gap began at %s and lasted %.0f s.", gap.Began.Format(time.RFC3339), gap.Seconds))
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
			holders = append(holders, containerName(holder.Container))
		}
		position := gpu.PCI
		if gpu.Index != nil {
			position = strconv.Itoa(*gpu.Index)
		}
		t.row(position, gpu.UUID, gpu.State, gpu.Action, strings.Join(xids, ","), strings.Join(holders, ","))
	}
	return t.Flush()
}

func printSources(out io.Writer, answer api.GPUs) {
	sources := []struct {
		name string
		api.Source
	}{
		{"kmsg", answer.Sources.Kmsg},
		{"nvml", answer.Sources.NVML},
		{"dcgm", answer.Sources.DCGM},
		{"podresources", answer.Sources.PodResources},
		{"kubernetes", answer.Sources.Kubernetes},
		{"journal", answer.Journal},
	}
	var states []string
	for _, source := range sources {
		states = append(states, source.name+" "+source.State)
	}
	printLine(out, "Sources on", answer.Node+":", strings.Join(states, ", "))
	for _, source := range sources {
		if source.Detail != "" && (source.State != "off" || strings.HasPrefix(source.Detail, "released")) {
			printLine(out, " ", source.name+":", source.Detail)
		}
	}
}

// gpuLabel is the shortest name that a GPU is known by.
func gpuLabel(index *int, uuid, pci string) string {
	switch {
	case index != nil:
		return "GPU " + strconv.Itoa(*index)
	case pci != "":
		return "GPU " + pci
	case uuid != "":
		return uuid
	default:
		return "An unnamed GPU"
	}
}
