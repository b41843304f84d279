package health

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A gpu is everything remembered of one GPU. It outlives the GPU's answers.
type gpu struct {
	model.Device
	// placeholder marks a GPU that only the kubelet has named.
	placeholder bool
	// answered is when NVML or DCGM last began a reading that the GPU answered.
	answered model.Optional[model.Uptime]
	readAt   time.Time
	readBy   model.SourceName
	// unconfirmed marks a GPU of an earlier boot that has not been seen in this one.
	unconfirmed bool
	inFiles     bool // the driver's files show its UUID

	damage     damages
	problems   problemSet
	linksSeen  map[int]model.NVLink // each link as it was when last up
	linkErrors map[int]linkErrors
	xids       map[int]int
	impacts    impacts
	widestLink int       // in PCIe lanes
	alerts     []symptom // DCGM's latest

	// mostLinks is how many NVLinks it has had up at once, in any boot.
	mostLinks int
	// isAccepted is an operator's word that it is meant to differ from its siblings.
	isAccepted bool
	comeback   *comeback // nil unless it has yet to be verified

	users     map[processID]user
	userWatch watch
	worked    model.Uptime // when the newest process that was seen on it started
	lastHit   model.Uptime // when a fault last failed all its holders
	// silent is when it last failed to answer NVML.
	silent model.Uptime
	// When the driver last began to ask for each of these.
	askedReset, askedReboot model.Optional[instant]

	offered model.Optional[bool]
	offer   offer
	holders []grant
	former  []grant // holders that left a moment ago
	// contested says that a container which is not among them may hold it too.
	contested bool

	health, was model.State
	action      model.Action
	reasons     []string
	since       time.Time
	replaces    string

	recoveries []time.Time          // of failures that a reset ended
	faulted    map[string]time.Time // when each workload's own code last did
}

func newGPU(device model.Device) *gpu {
	return &gpu{
		Device:     device,
		problems:   problemSet{},
		linksSeen:  map[int]model.NVLink{},
		linkErrors: map[int]linkErrors{},
		xids:       map[int]int{},
		users:      map[processID]user{},
		faulted:    map[string]time.Time{},
	}
}

func (t *Tracker) findGPU(matches func(*gpu) bool) *gpu {
	if i := slices.IndexFunc(t.gpus, matches); i >= 0 {
		return t.gpus[i]
	}
	return nil
}

// gpuAt returns the GPU at an address, which a fault may be the first to name.
func (t *Tracker) gpuAt(pci model.PCI) *gpu {
	if known := t.findGPU(func(g *gpu) bool { return g.PCI == pci }); known != nil {
		return known
	}
	return t.addGPU(model.Device{PCI: pci})
}

func (t *Tracker) addGPU(device model.Device) *gpu {
	added := newGPU(device)
	t.gpus = append(t.gpus, added)
	t.grantsStale = true
	return added
}

// assessGPUs settles each GPU's place and state.
func (t *Tracker) assessGPUs() {
	slices.SortStableFunc(t.gpus, func(a, b *gpu) int {
		return cmp.Or(cmp.Compare(a.position(), b.position()), cmp.Compare(a.PCI, b.PCI), cmp.Compare(a.UUID, b.UUID))
	})
	for _, g := range t.gpus {
		shortfall := g.shortfall()
		t.verify(g)
		t.changed = t.changed || g.shortfall() != shortfall
		var state model.State
		if state, g.action, g.reasons = g.assess(!t.inHistory); state == g.health {
			continue
		}
		g.was, g.health, g.since, t.changed = g.health, state, t.now.Wall, true
		if state != model.Healthy {
			g.replaces = ""
		}
	}
}

func (g *gpu) board() model.Board { return model.Board{Serial: g.Serial, Model: g.Model} }

// position sorts GPUs by index, and those without one last.
func (g *gpu) position() int {
	if !g.Index.Known {
		return math.MaxInt
	}
	return g.Index.Value
}

func (t *Tracker) describeGPU(g *gpu) model.GPU {
	described := model.GPU{
		Device: g.Device, ReadAt: g.readAt, Xids: maps.Clone(g.xids),
		State: g.health, Action: g.action, Reasons: g.reasons, Symptoms: g.shownSymptoms(),
		Since: g.since, Was: g.was, Replaces: g.replaces, Shortfall: g.shortfall(),
		Offered: g.offered, Mismatch: g.mismatch(),
	}
	if why := t.whyUnseen(g); why != "" && described.State == model.Healthy {
		described.State, described.Action, described.Reasons = model.Unseen, model.FixAccess, []string{why}
		if t.isReleased() {
			described.Action, described.Reasons = model.NoAction, []string{"The agent has let go of the driver for now."}
		}
	}
	if described.Shortfall != "" && described.State == model.Healthy {
		described.State, described.Reasons = model.Unseen, []string{described.Shortfall}
	}
	if !t.works(g.readBy) {
		described.Users = nil // they would be stale
	}
	for _, held := range g.holders {
		described.Holders = append(described.Holders, model.Holder{
			ContainerRef: held.ref,
			Owner:        held.owner,
			Since:        held.since.Wall,
			Devices:      held.ids,
			MemoryBytes:  t.memoryOf(held.holder, described.Users, g),
		})
	}
	return described
}

// whyUnseen says why a fault on g could go unnoticed, if it could.
func (t *Tracker) whyUnseen(g *gpu) string {
	switch {
	case !t.seesFaults():
		return "No source of Xids works."
	case g.unconfirmed:
		return "It has not been seen since the node rebooted."
	case g.placeholder && t.findGPU(func(other *gpu) bool { return other.UUID == "" }) != nil:
		return "Its PCI address is unknown, so it may be one of the GPUs listed without a UUID."
	default:
		return ""
	}
}
