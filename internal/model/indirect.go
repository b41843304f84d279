package model

// Indirect faults are those that the kernel log tells of with no Xid: trouble on the way
// to a device, or in its driver. By themselves they fail no run.
const (
	AERCorrected   FaultKind = "pcie-corrected"
	AERNonFatal    FaultKind = "pcie-nonfatal"
	AERUnrecovered FaultKind = "pcie-unrecovered" // the kernel gave up after an error
	AERFatal       FaultKind = "pcie-fatal"
	DPC            FaultKind = "pcie-contained" // Downstream Port Containment cut the link
	LinkDown       FaultKind = "pcie-link-down"
	IOMMUFault     FaultKind = "iommu-fault"

	ProbeFailed  FaultKind = "probe-failed" // the driver did not take the device
	RemovedInUse FaultKind = "removed-in-use"

	// The lines of these name no device.
	LossReported    FaultKind = "loss-reported"
	ResetRequired   FaultKind = "reset-required"
	UVMFatal        FaultKind = "uvm-fatal"
	NVLinkDiscovery FaultKind = "nvlink-discovery-failed"
	DriverHung      FaultKind = "driver-hung"
	DriverCrashed   FaultKind = "driver-crashed"
	VersionMismatch FaultKind = "version-mismatch"

	NICFailed  FaultKind = "nic-failed"
	NICWarning FaultKind = "nic-warning"
)

var indirectNames = map[FaultKind]string{
	AERCorrected:    "Corrected PCIe error",
	AERNonFatal:     "Uncorrected PCIe error",
	AERUnrecovered:  "Unrecovered PCIe error",
	AERFatal:        "Fatal PCIe error",
	DPC:             "Contained PCIe error",
	LinkDown:        "Lost PCIe link",
	IOMMUFault:      "IOMMU fault",
	ProbeFailed:     "Failed probe",
	RemovedInUse:    "Removal in use",
	LossReported:    "Call to a lost GPU",
	ResetRequired:   "Reset required",
	UVMFatal:        "Fatal UVM error",
	NVLinkDiscovery: "Failed NVLink discovery",
	DriverHung:      "Hung driver",
	DriverCrashed:   "Crashed driver",
	VersionMismatch: "Version mismatch",
	NICFailed:       "Failed NIC",
	NICWarning:      "NIC warning",
}

// IsIndirect reports whether the kind is one of the indirect faults.
func (k FaultKind) IsIndirect() bool { return k != Xid && indirectNames[k] != "" }

// A Reason tells the faults of one kind apart, where they have no code. Package xid declares them.
type Reason string

type cure struct {
	kind   FaultKind
	action Action
}

// particularAdvice replaces an action's own, where a kind of fault tells more.
var particularAdvice = map[cure]string{
	{AERCorrected, Inspect}:   inspectLink,
	{AERNonFatal, Inspect}:    inspectLink,
	{AERUnrecovered, Inspect}: inspectLink,
	{AERFatal, Inspect}:       inspectLink,
	{DPC, Inspect}:            inspectLink,
	{LinkDown, Inspect}:       inspectLink,
	{IOMMUFault, Inspect}:     "Check the IOMMU's and the PCIe switches' settings: peer-to-peer traffic on bare metal needs iommu=pt, and ACS off.",
	{ProbeFailed, Inspect}:    inspectStart,
	{InitFailed, Inspect}:     inspectStart,
	{NICWarning, Inspect}:     "Have the NIC inspected: its cooling, cables and firmware.",

	{VersionMismatch, UpdateSoftware}: "After an upgrade of the driver, reboot the node. " +
		"Otherwise give that program the driver's version, or take the driver's libraries out of its image.",
}

const (
	inspectLink  = "Have the device's slot, riser and PCIe cables inspected."
	inspectStart = "Check the node's firmware settings, or the virtual machine's, and the device's seating and power."
)

// Advice is an action as a sentence, for a fault of this kind.
func (k FaultKind) Advice(action Action) string {
	if advice, ok := particularAdvice[cure{k, action}]; ok {
		return advice
	}
	return action.Advice()
}
