package model

// An Inventory is every GPU that one source can name, as of one reading.
type Inventory struct {
	Source        SourceName
	Began         Uptime // when the reading began
	DriverVersion string
	Devices       []Device
}

// SameUsers is NVML's word that every GPU still has the processes of the last Inventory.
type SameUsers struct {
	Began Uptime
}

// Clear is an operator's word that the GPU with this ID, or the NIC with this name, is well again or gone for good.
type Clear struct {
	GPU, NIC string
}

// A Device is a GPU as a source describes it. What the source cannot say is
// left empty.
type Device struct {
	PCI    PCI
	UUID   string
	Index  Optional[int] // as nvidia-smi numbers it
	Minor  Optional[int] // N in /dev/nvidiaN
	Model  string
	Serial string
	VBIOS  string

	// Lost is the driver's word that the GPU no longer answers. The device then
	// carries what was last known of its identity, and no readings.
	Lost bool
	// Unresponsive marks a GPU that gave no reading, and an error other than "lost".
	// That is no answer, and no evidence of anything else.
	Unresponsive bool

	Instances []Instance
	Users     []User
	Readings  Readings

	// InstancesUnknown and UsersUnknown mark a list that could not be read whole.
	// What it leaves out may be there all the same.
	InstancesUnknown, UsersUnknown bool
}

// NoAnswer says that a call to the driver about one GPU has hung.
type NoAnswer struct {
	PCI   PCI
	Since Uptime // when the call began
}

func (NoAnswer) observation() {}

// An Instance is one MIG device.
type Instance struct {
	UUID            string // "MIG-…"
	GPUInstance     int
	ComputeInstance int
	Profile         string        // "1g.10gb"
	ProfileID       Optional[int] // of the GPU instance
	Start           Optional[int] // the first memory slice of its placement
}

// A User is a process with a context on a GPU.
type User struct {
	PID         int
	Process     *Process // nil if the pid could not be looked up
	MemoryBytes Optional[uint64]
	MPSClient   bool
}

// Readings is a GPU's state. "Not supported" is normal, and reads as unknown.
type Readings struct {
	TemperatureC     Optional[int]
	PowerMilliwatts  Optional[int]
	PowerLimitMilliW Optional[int]
	Utilization      Optional[Utilization]
	MemoryUsedBytes  Optional[uint64]
	MemoryTotalBytes Optional[uint64]

	ECC      ECC
	Repairs  Repairs
	Recovery Optional[Recovery]
	Throttle Optional[Throttle]
	PCIe     PCIeLink
	NVLinks  []NVLink
	Fabric   Optional[Fabric]
	// FabricTrouble is what the fabric's health mask reports, each in a few words.
	FabricTrouble []string
	// MIG says that MIG mode is on, in which NVML reports every NVLink as down.
	MIG bool

	// Alerts are DCGM's health watches that are not passing, without those that
	// only repeat an Xid.
	Alerts []Alert
}

// ECC counts memory errors. Volatile counts start again when the driver loads.
type ECC struct {
	VolatileCorrected, VolatileUncorrected   Optional[uint64]
	AggregateCorrected, AggregateUncorrected Optional[uint64]
	SRAMCorrected, SRAMUncorrected           Optional[uint64] // aggregate
	SRAMThresholdExceeded                    Optional[bool]
}

// Repairs says how much bad memory was taken out of use: by remapping rows from
// Ampere on, and by retiring pages before.
type Repairs struct {
	RowsCorrectable, RowsUncorrectable Optional[int]
	PagesSingleBit, PagesDoubleBit     Optional[int]
	Pending                            Optional[bool] // takes effect at the next reset
	Failed                             Optional[bool]
}

// Recovery is what the driver says a GPU needs, numbered as in Xid 154.
type Recovery int

// The driver's recovery actions.
const (
	RecoveryNone Recovery = iota
	RecoveryReset
	RecoveryReboot
	RecoveryDrainP2P
	RecoveryDrainAndReset
	RecoveryIMEXDomain
	RecoveryBusReset
	RecoverySystemReboot
)

// Throttle is NVML's bit set of reasons for lowered clocks.
type Throttle uint64

// The reasons that say something about the hardware.
const (
	ThrottlePowerCap        Throttle = 0x04
	ThrottleHardware        Throttle = 0x08
	ThrottleSoftwareThermal Throttle = 0x20
	ThrottleHardwareThermal Throttle = 0x40
	ThrottlePowerBrake      Throttle = 0x80
)

// PCIeLink is the state of the link to the host.
type PCIeLink struct {
	Generation, MaxGeneration Optional[int]
	Width, MaxWidth           Optional[int]
	Replays                   Optional[uint64]
	// Busy says whether the GPU was working, since an idle link slows down.
	Busy Optional[bool]
}

// An NVLink is one link and what is at its other end.
type NVLink struct {
	Index      int
	Up         bool
	Errors     Optional[uint64]
	RemotePCI  PCI
	RemotePort Optional[int] // the link's number at the other end, as SXids give it
}

// Fabric is a GPU's registration with the NVLink fabric.
type Fabric string

// The steps of that registration.
const (
	FabricNotStarted Fabric = "not-started"
	FabricInProgress Fabric = "in-progress"
	FabricCompleted  Fabric = "completed"
	FabricFailed     Fabric = "failed"
)

// An Alert is one of DCGM's health watches that warns or fails.
type Alert struct {
	Watch   string // "pcie", "memory", "thermal", …
	Failing bool   // false for a warning
	Message string
}
