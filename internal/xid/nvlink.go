package xid

import (
	"regexp"
	"strings"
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
