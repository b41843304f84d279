// Package show prints answers for people and for programs. Whatever it is given
// may have come from a workload, and reaches the terminal only as text.
package show

import (
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"
)

// A Format is the value of --output. The empty one is the usual layout for people.
type Format string

// The formats that --output takes.
const (
	JSON Format = "json"
	YAML Format = "yaml"
	Wide Format = "wide"
)

// AddOutputFlag gives a command -o, with its completion.
func AddOutputFlag(cmd *cobra.Command) *Format {
	format := new(Format)
	cmd.Flags().VarP(format, "output", "o", "Output format: json, yaml or wide")
	choices := []string{string(JSON), string(YAML), string(Wide)}
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)))
	return format
}

// Type is the word for the flag's value in --help.
func (f *Format) Type() string { return "format" }

func (f *Format) String() string { return string(*f) }

// Set takes the flag's value.
func (f *Format) Set(text string) error {
	format := Format(strings.ToLower(strings.TrimSpace(text)))
	if !slices.Contains([]Format{"", JSON, YAML, Wide}, format) {
		return errors.New("use json, yaml or wide")
	}
	*f = format
	return nil
}

// IsWide reports whether people asked to see everything.
func (f *Format) IsWide() bool { return *f == Wide }

// Print writes an answer as JSON or YAML if that is the format, and otherwise calls forPeople.
func Print[Answer any](out io.Writer, format *Format, answer Answer, forPeople func(*Printer)) error {
	switch *format {
	case JSON:
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(answer)
	case YAML:
		text, err := yaml.Marshal(answer)
		if err == nil {
			_, err = out.Write(text)
		}
		return err
	}
	printer := NewPrinter(out)
	forPeople(printer)
	return printer.err
}
