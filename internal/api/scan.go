package api

import (
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// Scan is what `gpuwitness scan -o json` prints.
type Scan struct {
	// Faults leaves out the indirect ones, which show only in their incidents.
	Faults    []Fault          `json:"faults"`
	Incidents []LoggedIncident `json:"incidents"`
}

// A Fault is one line of a log. What the line does not say is left out.
type Fault struct {
	Kind            string `json:"kind"`
	Code            *int   `json:"code,omitempty"`
	PCI             string `json:"pci,omitempty"`
	PID             int    `json:"pid,omitempty"`
	Process         string `json:"process,omitempty"`
	GPUInstance     *int   `json:"gi,omitempty"`
	ComputeInstance *int   `json:"ci,omitempty"`
}

// A LoggedIncident is an incident in a saved log. It has firstSeen and lastSeen
// only if the log gives the year.
type LoggedIncident struct {
	Incident
	// NIC is the PCI address of a NIC, whose incident has no GPU. Its state is then the NIC's.
	NIC     string `json:"nic,omitempty"`
	Host    string `json:"host,omitempty"`
	When    string `json:"when"`
	PID     int    `json:"pid,omitempty"`
	Process string `json:"process,omitempty"`
}

// FaultOf returns a fault as scan shows it.
func FaultOf(fault model.Fault) Fault {
	const longestName = 64
	isNumbered := fault.Kind == model.Xid || fault.Kind == model.SXid
	return Fault{
		Kind: string(fault.Kind), Code: model.Optional[int]{Value: fault.Code, Known: isNumbered}.Pointer(),
		PCI: string(fault.PCI), PID: fault.PID, Process: plain.Cut(plain.Line(fault.Comm), longestName),
		GPUInstance: fault.GPUInstance.Pointer(), ComputeInstance: fault.ComputeInstance.Pointer(),
	}
}

// A Code is what `gpuwitness xid -o json` prints of an Xid or SXid.
type Code struct {
	Kind    string `json:"kind"`
	Code    int    `json:"code"`
	Known   bool   `json:"known"`
	Name    string `json:"name"`
	Meaning string `json:"meaning"`
	Reach   string `json:"reach"`
	State   string `json:"state"`
	Action  string `json:"action"`
	Advice  string `json:"advice"`
	// Overridden says that the verdict is the policy file's.
	Overridden bool `json:"overridden,omitempty"`
	// Notes say how a line's words, or the faults around it, change the verdict.
	Notes []string `json:"notes"`
}

// Codes is what `gpuwitness xid -o json` prints with no code.
type Codes struct {
	Codes []Code `json:"codes"`
}
