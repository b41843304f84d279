package xid

import (
	"regexp"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// nvlinkRegisters matches the end of an Xid 74: "on link 14(0x0, 0x0, 0x10000, …)".
var nvlinkRegisters = regexp.MustCompile(`link \d+ ?\((0x[[:xdigit:]]{1,8}(?:, ?0x[[:xdigit:]]{1,8})*)\)$`)

// harmlessLinkBits holds, for each register by its place in the line, the bits that
// NVIDIA's WORKFLOW_NVLINK_ERR says to ignore or to run on with.
var harmlessLinkBits = map[int]uint32{
	0: 1<<0 | 1<<23 | 1<<30,
	4: 1<<20 | 1<<23 | 1<<26 | 1<<29, // a threshold of corrected errors
}

// decodeNVLink goes by the registers: the driver prints "fatal" whatever they hold.
func decodeNVLink(known entry, detail string) entry {
	if hasOnlyHarmlessBits(detail) {
		return entry{notable, known.name, "An NVLink had an error that NVIDIA lists as harmless."}
	}
	detail = strings.ToLower(detail)
	words := detail[max(strings.LastIndex(detail, "nvlink:"), 0):]
	if strings.HasPrefix(words, "nvlink: non-fatal") || strings.HasPrefix(words, "nvlink: nonfatal") {
		return entry{notable, known.name, "An NVLink had an error that the driver calls non-fatal."}
	}
	return known
}

func hasOnlyHarmlessBits(detail string) (isHarmless bool) {
	match := nvlinkRegisters.FindStringSubmatch(detail)
	if match == nil {
		return false
	}
	for place, text := range strings.Split(match[1], ",") {
		bits := hex(strings.TrimPrefix(strings.TrimSpace(text), "0x"))
		if bits&^harmlessLinkBits[place] != 0 {
			return false
		}
		isHarmless = isHarmless || bits != 0
	}
	return isHarmless
}

// An nvlinkUnit is one source of NVLink 5 errors. The driver prints two words
// for an error: the interrupt, whose low bits name the unit, and a status.
type nvlinkUnit struct {
	code int
	// The unit's number in the interrupt word, before driver 575 and since.
	before575, since575 uint32
	// The statuses that need a reset, that cost one application its work, and
	// that need nothing.
	fatal, restart, benign []uint32
}

const injected = 0x80000000 // a status that most units have, and that needs nothing

// nvlinkUnits follows the sheet for Xids 144 to 150 in NVIDIA's Xid catalog.
var nvlinkUnits = []nvlinkUnit{
	{144, 0x021, 0x01, []uint32{0x2, 0x10}, nil, []uint32{0x1, 0x4, 0x8, 0x20}},                                          // SAW_MVB
	{145, 0x062, 0x03, nil, nil, []uint32{injected}},                                                                     // RLW_CTRL
	{145, 0x082, 0x04, []uint32{0x40, 0x80}, []uint32{0x1, 0x2, 0x4, 0x8, 0x10, 0x20}, []uint32{0x100, 0x200, injected}}, // RLW_REMAP
	{145, 0x0a2, 0x05, []uint32{0x2}, nil, []uint32{0x1, injected}},                                                      // RLW_RSPCOL
	{145, 0x0c2, 0x06, nil, nil, []uint32{0x1, 0x2, 0x4, 0x8, injected}},                                                 // RLW_RXPIPE
	{145, 0x0e2, 0x07, []uint32{0x1, 0x10, 0x20}, []uint32{0x4, 0x8}, []uint32{0x2, injected}},                           // RLW_SRC_TRACK
	{145, 0x102, 0x08, []uint32{0x2, 0x20000, 0x100000}, nil, []uint32{0x1, 0x10000, injected}},                          // RLW_TAGSTATE
	{146, 0x123, 0x09, []uint32{0x4}, nil, []uint32{0x1, 0x2, injected}},                                                 // TLW_CTRL
	{146, 0x143, 0x0a, []uint32{0x4}, nil, []uint32{0x1, 0x2, injected}},                                                 // TLW_RX, pipe 0
	{146, 0x143, 0x0b, []uint32{0x4}, nil, []uint32{0x1, 0x2, injected}},                                                 // TLW_RX, pipe 1
	{146, 0x163, 0x0c, []uint32{0x4}, nil, []uint32{0x1, 0x2, injected}},                                                 // TLW_TX, pipe 0
	{146, 0x163, 0x0d, []uint32{0x4}, nil, []uint32{0x1, 0x2, injected}},                                                 // TLW_TX, pipe 1
	{147, 0x184, 0x0e, nil, nil, []uint32{0x1, injected}},                                                                // TREX
	{148, 0x005, 0x0f, nil, nil, []uint32{injected}},                                                                     // NVLPW_CTRL
	{149, 0x226, 0x13, nil, nil, []uint32{0, 1, 2, 3}},                                                                   // NETIR_BER_EVENT
	{149, 0x246, 0x14, []uint32{1, 4, 5, 7}, nil, []uint32{3}},                                                           // NETIR_MFDE_EVENT
	{150, 0x000, 0x00, []uint32{0, 0xffffffff}, nil, nil},                                                                // MSE
}

// The units that their status alone does not decide.
var (
	receivePipe  = nvlinkUnit{code: 145, before575: 0x0c2, since575: 0x06}
	netInterrupt = nvlinkUnit{code: 149, before575: 0x006, since575: 0x18}
	linkDown     = nvlinkUnit{code: 149, before575: 0x1c6, since575: 0x11}

	fatalLinkDownReasons  = []uint32{0x00, 0x01, 0x02, 0x04, 0x0a, 0x0f, 0x10, 0x11, 0x12, 0x15, 0x16, 0x20, 0x21, 0x22, 0x23, 0x24, 0x25, 0x2a, 0x2b}
	benignLinkDownReasons = []uint32{0x26, 0x28}
)

// An nvlinkError is the two words of one line, read in one driver's layout.
type nvlinkError struct {
	code              int
	interrupt, status uint32
	since575          bool
}

func (e nvlinkError) from(unit nvlinkUnit) bool {
	if e.since575 {
		return e.code == unit.code && e.interrupt&0x7f == unit.since575
	}
	return e.code == unit.code && e.interrupt&0x3ff == unit.before575
}

// promoted reports whether the driver raised a non-fatal error to a fatal one.
func (e nvlinkError) promoted() bool {
	if e.since575 {
		return e.interrupt&0x80 != 0
	}
	return e.interrupt&0x400 != 0
}

func (e nvlinkError) effect() (effect, bool) {
	reason := e.interrupt >> 20 & 0x3f
	switch {
	case e.from(linkDown) && slices.Contains(fatalLinkDownReasons, reason):
		return needsReset, true
	case e.from(linkDown):
		return notable, slices.Contains(benignLinkDownReasons, reason)
	case reason != 0:
		return effect{}, false
	case e.from(netInterrupt),
		e.from(receivePipe) && e.promoted() && slices.Contains([]uint32{0x1, 0x2, 0x4}, e.status):
		return needsReset, true
	}
	for _, unit := range nvlinkUnits {
		switch {
		case !e.from(unit):
		case slices.Contains(unit.fatal, e.status):
			return needsReset, true
		case slices.Contains(unit.restart, e.status):
			return contained, true
		case slices.Contains(unit.benign, e.status):
			return notable, true
		}
	}
	return effect{}, false
}

var nvlink5Line = regexp.MustCompile(`(?i)(non-?fatal|fatal) +XC *\d+ +i\d+ +Link +-?\d+` +
	`(?: +\(0x([[:xdigit:]]{1,8}) +0x([[:xdigit:]]{1,8})[[:xdigit:]x ]*\))?$`)

// decodeNVLink5 looks a line's words up, and falls back on the severity that it prints.
func decodeNVLink5(known entry, fault model.Fault, driverVersion string) entry {
	match := nvlink5Line.FindStringSubmatch(fault.Detail)
	if match == nil {
		return known
	}
	known.effect = notable
	if strings.EqualFold(match[1], "fatal") {
		known.effect = needsReset
	}
	for _, since575 := range layouts(driverVersion) {
		listed, ok := nvlinkError{fault.Code, hex(match[2]), hex(match[3]), since575}.effect()
		if ok && match[2] != "" {
			known.effect = listed
			break
		}
	}
	known.meaning += map[effect]string{
		needsReset: " It is fatal to the link.",
		contained:  " It ends the work that was using the link.",
		notable:    " It needs no recovery.",
	}[known.effect]
	return known
}

// layouts returns whether a driver is 575 or later, or both answers if its
// version is unknown: the two layouts have no unit of any one code in common.
func layouts(driverVersion string) []bool {
	major, _, ok := cutNumber(driverVersion)
	if !ok {
		return []bool{false, true}
	}
	return []bool{major >= 575}
}
