package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// A format is the value of --output: JSON, or the command's own layout for people.
type format struct {
	forPeople string
	isJSON    bool
}

func addOutputFlag(cmd *cobra.Command, forPeople string) *format {
	f := &format{forPeople: forPeople}
	cmd.Flags().VarP(f, "output", "o", forPeople+" or json")
	return f
}

func (f *format) Type() string { return "format" }

func (f *format) String() string {
	if f.isJSON {
		return "json"
	}
	return f.forPeople
}

func (f *format) Set(text string) error {
	f.isJSON = strings.EqualFold(text, "json")
	if !f.isJSON && !strings.EqualFold(text, f.forPeople) {
		return errors.New("use " + f.forPeople + " or json")
	}
	return nil
}

func printJSON[Answer any](out io.Writer, answer Answer) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(answer)
}

// addAgentFlag returns a function that connects to the agent which the flag names.
func addAgentFlag(cmd *cobra.Command) func() (*api.Client, error) {
	address := cmd.Flags().String("agent", "", "the agent's `URL` (default $GPUWITNESS_HOST, or this machine's)")
	return func() (*api.Client, error) {
		client, err := api.NewClient(cmp.Or(*address, os.Getenv("GPUWITNESS_HOST"), "127.0.0.1"))
		if err != nil {
			return nil, fmt.Errorf("--agent: %w", err)
		}
		return client, nil
	}
}

// A table prints aligned columns of text that may have come from a workload.
type table struct {
	*tabwriter.Writer
}

func newTable(out io.Writer, headings ...string) table {
	t := table{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	t.row(headings...)
	return t
}

func (t table) row(cells ...string) {
	for i, cell := range cells {
		cells[i] = cmp.Or(plain.Line(cell), "-")
	}
	fmt.Fprintln(t, strings.Join(cells, "\t"))
}

// printLine prints words that may have come from a workload.
func printLine(out io.Writer, words ...string) {
	fmt.Fprintln(out, plain.Line(strings.TrimRight(strings.Join(words, " "), " ")))
}

// containerName shows that a name was withheld, for a caller outside the node.
func containerName(c api.Container) string {
	if c == (api.Container{}) {
		return "(hidden)"
	}
	return model.ContainerRef{Namespace: c.Namespace, Pod: c.Pod, UID: c.UID, Container: c.Container}.String()
}
