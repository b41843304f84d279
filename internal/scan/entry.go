package scan

import (
	"bytes"
	"regexp"

	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// An entry is a kernel message and its envelope.
type entry struct {
	envelope
	message []byte
}

// longestEnvelope is more than any logger writes before a message.
const longestEnvelope = 4 << 10

// messageStart finds "nvidia-nvswitch3: ", and not a host that is named alike.
var messageStart = regexp.MustCompile(xid.GPUPrefix + "|" + bootBanner + "|" + xid.SwitchPrefix + `\d*: `)

// otherStart finds the messages that indirect faults are made of. It is much the slower.
var otherStart = regexp.MustCompile(`[\w-]+(?: |: probe of )[[:xdigit:]]{4,8}:[[:xdigit:]]{2}:[[:xdigit:]]{2}\.[0-7]` +
	`|NVRM \w|nvidia-uvm: |DMAR: ?(?:DMAR:)?\[|AMD-Vi: |arm-smmu-v3 |(?:\{\d+\})?\[Hardware Error\]` +
	`|INFO: task |task:|(?:rcu: )?INFO: rcu_|(?:NMI )?(?:watchdog: )?BUG: |kernel BUG at |(?:Oops: )?general protection fault|Unable to handle kernel ` +
	`|(?:RIP: \d+:|pc : )?(?:\[<\w+>\] +)*(?:\? )?[\w.]+\+0x`)

// readEntry splits a line at the first of the prefixes that messages start with.
// What looks like a later one is part of that message, and may be a thread's name.
func readEntry(text []byte) (entry, bool) {
	text = withoutDecoration(text)
	if journal, ok := readJournalEntry(text); ok {
		return journal, true
	}
	start := messageStart.FindIndex(text)
	if start == nil {
		start = otherStart.FindIndex(text)
	}
	if start == nil {
		return entry{}, false
	}
	before, message := text[:start[0]], text[start[0]:]
	if len(before) > longestEnvelope {
		return entry{envelope{foreign: true}, message}, true
	}
	found := entry{readEnvelope(string(before)), message}
	if bytes.Count(before, []byte(`"`))%2 == 1 { // a field of JSON or CSV
		found.message, _, _ = bytes.Cut(message, []byte(`"`))
	}
	found.message = withoutLineEnd(found.message)
	if found.repeats > 0 {
		found.message = bytes.TrimSuffix(found.message, []byte("]"))
	}
	return found, true
}

var colour = regexp.MustCompile(`\x1b\[[0-9;]*[mK]`)

// withoutDecoration removes a terminal's colours and a web page's no-break spaces.
func withoutDecoration(text []byte) []byte {
	return bytes.ReplaceAll(colour.ReplaceAll(text, nil), []byte("\u00a0"), []byte(" "))
}

// withoutLineEnd removes a line end that a logger escaped, and the marks that
// close a line in Markdown.
func withoutLineEnd(message []byte) []byte {
	message = bytes.TrimRight(message, " \t`")
	for _, escape := range [...]string{"#012", "#015", `\x0a`, `\n`} {
		message = bytes.TrimSuffix(message, []byte(escape))
	}
	return message
}
