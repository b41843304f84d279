package main

import (
	"net/url"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/display"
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
			return display.JSON(cmd.OutOrStdout(), answer)
		}
		if answer.Truncated {
			defer display.Line(cmd.ErrOrStderr(), "There are older incidents too: raise --limit, or add filters.")
		}
		return display.Incidents(cmd.OutOrStdout(), answer.Incidents)
	}
	return cmd
}
