package display

import (
	"fmt"
	"io"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

func codeOf(signal model.Signal, policy xid.Policy) api.Code {
	d := policy.Diagnose(model.Fault{Signal: signal}, "")
	code := api.Code{
		Kind: string(signal.Kind), Code: signal.Code,
		Known: xid.InCatalog(signal), Overridden: policy.Overrides(signal),
		Name: d.Name, Meaning: d.Meaning,
		Reach: d.Reach.String(), State: d.State.String(), Action: d.Action.String(), Advice: d.Action.Advice(),
		Notes: []string{},
	}
	if !code.Overridden {
		code.Notes = append(code.Notes, xid.Notes(signal)...)
	}
	return code
}

// Code explains one Xid or SXid.
func Code(out io.Writer, signal model.Signal, policy xid.Policy, asJSON bool) error {
	d, code := policy.Diagnose(model.Fault{Signal: signal}, ""), codeOf(signal, policy)
	if asJSON {
		return JSON(out, code)
	}
	Line(out, d.Title())
	printField(out, "Meaning", code.Meaning)
	printField(out, "Who fails", xid.Whom(d.Reach))
	printField(out, "GPU state", code.State)
	printField(out, "To do", fmt.Sprintf("%s (%s)", code.Advice, code.Action))
	for _, note := range code.Notes {
		printField(out, "Note", note)
	}
	switch {
	case code.Overridden:
		printField(out, "Note", "The policy file sets this verdict, whatever the line says.")
	case !code.Known:
		printField(out, "Note", "It is not in the catalog. A policy file (--policy) can give it a name and an action.")
	}
	return nil
}

// Codes lists every code in the catalog and in the policy.
func Codes(out io.Writer, policy xid.Policy, asJSON bool) error {
	if asJSON {
		var list api.Codes
		for _, signal := range policy.Signals() {
			list.Codes = append(list.Codes, codeOf(signal, policy))
		}
		return JSON(out, list)
	}
	t := newTable(out, "CODE", "NAME", "WHO FAILS", "GPU", "ACTION")
	for _, signal := range policy.Signals() {
		code := codeOf(signal, policy)
		if code.Overridden {
			code.Action += " (policy)"
		}
		t.row(signal.String(), code.Name, code.Reach, code.State, code.Action)
	}
	return t.Flush()
}
