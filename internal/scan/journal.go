package scan

import (
	"bytes"
	"encoding/json"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A journalEntry is one object of journalctl's JSON.
type journalEntry struct {
	Message   journalField `json:"MESSAGE"`
	Transport journalField `json:"_TRANSPORT"`
	Facility  journalField `json:"SYSLOG_FACILITY"`
	Host      journalField `json:"_HOSTNAME"`
	Realtime  journalField `json:"__REALTIME_TIMESTAMP"`
	Monotonic journalField `json:"__MONOTONIC_TIMESTAMP"`
}

// journalFieldName matches the fields that tell an entry from other JSON.
var journalFieldName = regexp.MustCompile(`"_(TRANSPORT|HOSTNAME|_REALTIME_TIMESTAMP)"`)

// parseJournalEntry reports false for JSON that has none of those.
func parseJournalEntry(object []byte) (journal journalEntry, ok bool) {
	err := json.Unmarshal(object, &journal)
	return journal, err == nil && (journal.Transport != "" || journal.Realtime != "" || journal.Host != "")
}

// A journalField is written as a string, as an array of bytes where the text is
// unprintable, or as an array of either where an entry has it several times. A
// program that passed the log on may have made it a number.
type journalField string

func (f *journalField) UnmarshalJSON(value []byte) error {
	switch value[0] {
	case '"', 'n':
		return json.Unmarshal(value, (*string)(f))
	case '[':
		var unprintable []byte
		if json.Unmarshal(value, &unprintable) == nil {
			*f = journalField(unprintable)
			return nil
		}
		return json.Unmarshal(value, &[1]*journalField{f}) // takes the first
	default:
		*f = journalField(value)
		return nil
	}
}

// flatObjectLength measures the object that text starts with. It returns 0 unless
// that could be an entry, which holds no other object.
func flatObjectLength(text []byte) (length int, isCutShort bool) {
	const (
		decoration     = "\u00a0\x1b;mK"
		betweenStrings = ":, \t\r\n[]0123456789+-.eE" + "null" + "true" + "false" + decoration
	)
	inString := false
	for i := 1; i < len(text); i++ {
		switch b := text[i]; {
		case b == '"':
			inString = !inString
		case inString && b == '\\':
			i++
		case inString && strings.IndexByte(lineEnds, b) >= 0:
			return 0, false
		case inString:
		case b == '}':
			return i + 1, false
		case strings.IndexByte(betweenStrings, b) < 0:
			return 0, false
		}
	}
	return 0, true
}

// entryAsLine rewrites an entry as plain JSON on one line. It reports false for any
// other object, and for an entry that is plainly of no interest.
func entryAsLine(object []byte) ([]byte, bool) {
	text := withoutDecoration(object)
	if !hasClue(text, clues) && !bytes.Contains(text, []byte("[")) { // an array of bytes would hide a clue
		return nil, false
	}
	fields := bytes.TrimRight(text[:len(text)-1], ", \t\r\n")
	journal, ok := parseJournalEntry(slices.Concat(fields, []byte("}")))
	line, _ := json.Marshal(journal) // strings cannot fail
	return line, ok
}

// readJournalEntry reads a line that is one entry.
func readJournalEntry(text []byte) (entry, bool) {
	text = bytes.TrimLeft(text, " \t\x1e") // json-seq starts each with a separator
	if !bytes.HasPrefix(text, []byte("{")) {
		return entry{}, false
	}
	journal, ok := parseJournalEntry(text)
	if !ok {
		return entry{}, false
	}
	found := entry{envelope{host: string(journal.Host)}, bytes.TrimSpace(withoutDecoration([]byte(journal.Message)))}
	// What a program writes to /dev/kmsg has the kernel's transport, and not its facility.
	found.foreign = journal.Transport != "" && journal.Transport != "kernel" || journal.Facility != "" && journal.Facility != "0"
	found.setUnixMicro(string(journal.Realtime))
	if micros, err := strconv.ParseUint(string(journal.Monotonic), 10, 50); err == nil {
		found.uptime = model.Some(time.Duration(micros) * time.Microsecond)
	}
	return found, true
}
