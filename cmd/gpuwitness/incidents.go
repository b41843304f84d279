package main

import (
	"fmt"
	"io"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

func newIncidentsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "incidents", Short: "List a node's GPU incidents, newest first", Args: cobra.NoArgs}
	connect, output := addAgentFlag(cmd), addOutputFlag(cmd, "table")
	filters := map[string]*string{
		"since":     cmd.Flags().String("since", "", "only those since a `time`, or this long ago: 90m, 3d"),
		"gpu":       cmd.Flags().String("gpu", "", "only those of a `GPU`: its UUID, index or PCI address"),
		"namespace": cmd.Flags().StringP("namespace", "n", "", "only those that involve this `namespace`"),
		"pod":       cmd.Flags().String("pod", "", "only those that involve this `pod`"),
		"limit":     cmd.Flags().String("limit", "", "at most this `number` of them (default 1000)"),
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, err := connect()
		if err != nil {
			return err
		}
		query := url.Values{}
		for name, value := range filters {
			if *value != "" {
				query.Set(name, *value)
			}
		}
		answer, err := client.Incidents(cmd.Context(), query)
		if err != nil {
			return err
		}
		if output.isJSON {
			return printJSON(cmd.OutOrStdout(), answer)
		}
		if answer.Truncated {
			defer printLine(cmd.ErrOrStderr(), "There are older incidents too: raise --limit, or add filters.")
		}
		return printIncidents(cmd.OutOrStdout(), answer.Incidents)
	}
	return cmd
}

func printIncidents(out io.Writer, incidents []api.Incident) error {
	if len(incidents) == 0 {
		printLine(out, "No incidents.")
		return nil
	}
	t := newTable(out, "FIRST SEEN", "GPU", "CAUSE", "COUNT", "ACTION", "CONTAINERS")
	for _, incident := range incidents {
		var containers []string
		for _, involved := range incident.Containers {
			containers = append(containers, fmt.Sprintf("%s (%s)", containerName(involved.Container), involved.Role))
		}
		if incident.Historic {
			containers = []string{"(before the agent started)"}
		}
		gpu := incident.GPU
		if incident.GPUIndex != nil {
			gpu = strconv.Itoa(*incident.GPUIndex)
		}
		t.row(incident.FirstSeen.Format(time.RFC3339), gpu, incident.Cause, strconv.Itoa(incident.Count), incident.Action, strings.Join(containers, ", "))
	}
	return t.Flush()
}
