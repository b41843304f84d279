package scan

import (
	"bytes"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// An envelope is what a logger put before a message.
type envelope struct {
	stamp
	host    string
	repeats int // as syslog counts them; 0 for a line that stands for itself
	// foreign marks a message that is plainly not the driver's own: a program
	// logged it, or another message quotes it.
	foreign bool
}

// An envelopeReader takes an envelope apart from the left. Loggers nest, and
// people add marks of their own, so it knows parts and not whole formats.
type envelopeReader struct {
	envelope
	label     string   // "node1:" before the time, from talosctl, pdsh or grep
	timed     bool     // a time has been read
	bracketed bool     // and was the kernel's, which the message follows at once
	words     []string // since the time
	inKernel  bool     // the rest is the kernel's own text
}

func readEnvelope(text string) envelope {
	var r envelopeReader
	for text != "" && !r.foreign {
		text = r.cutPart(strings.TrimLeft(text, " \t`\ufeff"))
	}
	switch {
	case r.inKernel || len(r.words) == 0:
	case r.bracketed, r.form == toTheSecond:
		r.foreign = true // syslog would have said "kernel:"
	case len(r.words) == 1 && isHostName(r.words[0]):
		r.host = r.words[0]
	}
	if r.host == "" && (r.timed || r.inKernel) {
		r.host = r.label
	}
	return r.envelope
}

// isHostName rules out the debris of JSON, CSV and the like.
func isHostName(word string) bool { return !strings.ContainsAny(word, `",;=|`) }

// cutPart reads the part that text starts with, and returns the rest.
func (r *envelopeReader) cutPart(text string) (rest string) {
	if text == "" {
		return ""
	}
	for _, cut := range [...]func(*envelopeReader, string) (string, bool){
		(*envelopeReader).cutBracket,
		(*envelopeReader).cutRecord,
		(*envelopeReader).cutPriority,
		(*envelopeReader).cutFacility,
		(*envelopeReader).cutRepeats,
		(*envelopeReader).cutTime,
	} {
		if rest, ok := cut(r, text); ok {
			return rest
		}
	}
	return r.cutWord(text)
}

// cutBracket reads a time, and passes over a caller's id and the like.
func (r *envelopeReader) cutBracket(text string) (rest string, ok bool) {
	if text[0] != '[' {
		return "", false
	}
	inside, rest, ok := strings.Cut(text[1:], "]")
	if ok && r.readBracket(inside) {
		if len(r.words) == 1 && isHostName(r.words[0]) { // netconsole's lines have no tag
			r.host = r.words[0]
		}
		r.timed, r.words = true, nil
		r.bracketed = r.uptime.Known || r.form == withYear
	}
	return strings.TrimPrefix(rest, ":"), ok
}

// cutRecord reads the header of a record of /dev/kmsg.
func (r *envelopeReader) cutRecord(text string) (rest string, ok bool) {
	record, ok := xid.ParseRecord([]byte(text))
	if ok {
		r.uptime, r.inKernel = model.Some(record.Stamp), true
		r.foreign = !record.FromKernel || len(bytes.TrimSpace(record.Message)) > 0 // a stack's frames are indented
	}
	return "", ok
}

// cutPriority reads "<4>", and after it the header of RFC 5424 if there is one.
func (r *envelopeReader) cutPriority(text string) (rest string, ok bool) {
	if text[0] != '<' {
		return "", false
	}
	digits, rest, ok := strings.Cut(text[1:], ">")
	priority, err := strconv.Atoi(digits)
	if !ok || err != nil {
		return "", false
	}
	const firstUserPriority = 8
	r.foreign = priority >= firstUserPriority
	if fields := strings.SplitN(rest, " ", 7); len(fields) == 7 && fields[0] == "1" {
		r.cutDate(fields[1])
		r.host, r.inKernel = strings.TrimPrefix(fields[2], "-"), true
		return fields[6], true
	}
	return rest, true
}

var (
	facilities = strings.Fields("kern user mail daemon auth authpriv syslog lpr news uucp cron ftp " +
		"local0 local1 local2 local3 local4 local5 local6 local7")
	levels = strings.Fields("emerg alert crit critical err error warn warning notice info debug")
)

// cutFacility reads dmesg -x's "kern  :warn  :", Talos's "user: warning:" and
// BusyBox's "kern.warn".
func (r *envelopeReader) cutFacility(text string) (rest string, ok bool) {
	facility, rest := cutName(text)
	if !slices.Contains(facilities, facility) {
		return "", false
	}
	level, rest := cutName(rest)
	if !slices.Contains(levels, level) {
		return "", false
	}
	r.foreign = facility != "kern"
	return rest, true
}

func cutName(text string) (name, rest string) {
	const separators = " :."
	end := strings.IndexAny(text, separators)
	if end < 0 {
		return text, ""
	}
	return text[:end], strings.TrimLeft(text[end:], separators)
}

var repeated = regexp.MustCompile(`^message repeated (\d{1,9}) times: \[`)

func (r *envelopeReader) cutRepeats(text string) (rest string, ok bool) {
	match := repeated.FindStringSubmatch(text)
	if match == nil {
		return "", false
	}
	r.repeats, _ = strconv.Atoi(match[1]) // the pattern has checked it
	return text[len(match[0]):], true
}

func (r *envelopeReader) cutTime(text string) (rest string, ok bool) {
	if rest, ok = r.cutDate(text); ok {
		r.timed, r.words = true, nil
	}
	return strings.TrimPrefix(rest, ":"), ok
}

var kernelTags = []string{"kernel", "kernel[0]", "kernel[-]", "vmunix"}

// cutWord reads a host's name, a program's tag, or something of no meaning.
func (r *envelopeReader) cutWord(text string) (rest string) {
	word := text
	if end := strings.IndexAny(text, " \t"); end >= 0 {
		word = text[:end]
	}
	if !r.timed && !strings.HasSuffix(word, ":") {
		// grep and JSON leave no space between their own text and the log's.
		if end := strings.IndexAny(word, `:"`); end >= 0 {
			word = word[:end+1]
		}
	}
	name, isTag := strings.CutSuffix(word, ":")
	isTag = isTag && !strings.Contains(name, `"`)
	switch lower := strings.ToLower(name); {
	case !strings.ContainsFunc(word, unicode.IsLetter) && !strings.Contains(word, "."):
	case slices.Contains(levels, lower) && !r.inKernel: // from a log viewer
	case slices.Contains(kernelTags, lower):
		if len(r.words) > 0 {
			r.host = r.words[0]
		}
		r.inKernel = true
	case r.inKernel, isTag && (r.timed || strings.HasSuffix(name, "]")):
		r.foreign = true
	case isTag:
		r.label = name
	case r.timed:
		r.words = append(r.words, word)
	}
	return text[len(word):]
}
