package xid

import (
	"bytes"
	"math"
	"time"
)

// A Record is one entry of /dev/kmsg: "priority,sequence,microseconds,flags;message".
type Record struct {
	// FromKernel is false for what a program wrote, which can imitate any line.
	FromKernel bool
	Sequence   uint64
	Stamp      time.Duration // on the log's own clock, which drifts
	Message    []byte        // part of the line that was parsed
}

// ParseRecord reads the first line of a record.
func ParseRecord(line []byte) (Record, bool) {
	var header [3]uint64
	for i := range header {
		number, rest, ok := cutNumber(line)
		if !ok || len(rest) == 0 || rest[0] != ',' {
			return Record{}, false
		}
		header[i], line = number, rest[1:]
	}
	_, message, ok := bytes.Cut(line, []byte(";"))
	const facilityShift = 3
	if header[2] > uint64(math.MaxInt64/time.Microsecond) {
		return Record{}, false
	}
	return Record{
		FromKernel: header[0]>>facilityShift == 0,
		Sequence:   header[1],
		Stamp:      time.Duration(header[2]) * time.Microsecond,
		Message:    message,
	}, ok
}

// cutNumber splits a leading decimal number from text.
func cutNumber[Text string | []byte](text Text) (number uint64, rest Text, ok bool) {
	const mostDigits = 18 // cannot overflow
	digits := 0
	for digits < len(text) && '0' <= text[digits] && text[digits] <= '9' {
		number = number*10 + uint64(text[digits]-'0')
		digits++
	}
	return number, text[digits:], 0 < digits && digits <= mostDigits
}
