package scan

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A stamp is all that a line says of its time, which may be nothing.
type stamp struct {
	date   time.Time // in UTC if the line names no zone
	form   dateForm
	month  string // as printed, in the form monthUnknown
	uptime model.Optional[time.Duration]
	// sinceLast is the gap to the line before, where dmesg prints only that.
	sinceLast model.Optional[time.Duration]
}

// A dateForm says how much of a date a log prints, poorest first.
type dateForm int

const (
	noDate       dateForm = iota
	monthUnknown          // it is named in another language
	toTheMinute
	toTheSecond
	withYear
	withZone
)

func (s stamp) isKnown() bool { return s.form != noDate || s.uptime.Known }

// hasFormOf reports whether one program could have printed both stamps.
func (s stamp) hasFormOf(other stamp) bool {
	return s.form == other.form && s.month == other.month && s.uptime.Known == other.uptime.Known
}

// String shows no more than the log does.
func (s stamp) String() string {
	switch {
	case s.form == monthUnknown:
		return s.month + s.date.Format(" 2 15:04:05")
	case s.form != noDate:
		return s.date.Format([...]string{
			toTheMinute: "Jan 2 15:04", toTheSecond: "Jan 2 15:04:05",
			withYear: time.DateTime, withZone: time.DateTime + " -07:00",
		}[s.form])
	case s.uptime.Known:
		return fmt.Sprintf("uptime %.3f s", s.uptime.Value.Seconds())
	default:
		return ""
	}
}

// asPrinted returns the date without its year and zone, to compare it with one
// that has neither.
func (s stamp) asPrinted() time.Time {
	_, month, day := s.date.Date()
	hour, minute, second := s.date.Clock()
	return time.Date(0, month, day, hour, minute, second, s.date.Nanosecond(), time.UTC)
}

// gapAfter returns how much later s is than a stamp of the same form. It reports
// false if time ran backwards by more than logging can explain.
func (s stamp) gapAfter(earlier stamp) (gap time.Duration, ok bool) {
	const (
		leapYear     = 366 * 24 * time.Hour
		dateJitter   = time.Second
		uptimeJitter = 10 * time.Millisecond
	)
	byDate, byUptime := s.date.Sub(earlier.date), s.uptime.Value-earlier.uptime.Value
	if s.form < withYear && earlier.date.Month() == time.December && s.date.Month() == time.January {
		byDate += leapYear
	}
	if s.form == toTheMinute && byDate == time.Minute {
		byDate = 0 // it may be the very next second
	}
	if s.uptime.Known && byDate.Abs() <= quiet {
		byDate = 0 // the kernel's own clock is the finer one
	}
	return max(byDate, byUptime, 0), byDate >= -dateJitter && byUptime >= -uptimeJitter
}

// readBracket reads what dmesg, journalctl and Talos put between [ and ].
func (s *stamp) readBracket(text string) bool {
	text, delta, hasDelta := strings.Cut(text, "<")
	text = strings.TrimSpace(text)
	if text == "" && hasDelta {
		text = "+" + strings.Trim(delta, " >")
	}
	if number, isGap := strings.CutPrefix(text, "+"); isGap {
		s.sinceLast = seconds(number)
		return s.sinceLast.Known
	}
	if uptime := seconds(text); uptime.Known {
		s.uptime = uptime
		return true
	}
	_, ok := s.cutDate(text)
	return ok
}

// seconds reads "1843.308145".
func seconds(text string) model.Optional[time.Duration] {
	whole, fraction, _ := strings.Cut(text, ".")
	if !isNumber(whole) || !isNumber(fraction) || len(whole) > 9 {
		return model.Optional[time.Duration]{}
	}
	duration, err := time.ParseDuration(text + "s")
	return model.Optional[time.Duration]{Value: duration, Known: err == nil}
}

func isNumber(text string) bool {
	return text != "" && !strings.ContainsFunc(text, func(r rune) bool { return r < '0' || r > '9' })
}

const timeOfDay = `(\d\d:\d\d:\d\d(?:[.,]\d+)?)`

var (
	// "2026-03-09T17:37:45,283302+01:00", and short-full's "Mon 2026-03-09 17:37:45 CET".
	isoDate = regexp.MustCompile(`^(?:[A-Z][a-z]{2} )?(\d{4}-\d\d-\d\d)[T ]` + timeOfDay + `(?: ?(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)\b| [A-Z]{2,3}T\b)?`)
	// syslog's "Mar  9 17:37:45", and dmesg -T's "Mon Mar  9 17:37:45 2026".
	bsdDate = regexp.MustCompile(`^(?:\pL{1,4}\.? +)?(\d{0,2}\pL{1,5}\.?) +(\d\d?) +` + timeOfDay + `( \d{4}\b)?`)
	// dmesg -H's "Mar 9 17:37" and "Mar19 17:37".
	minuteDate = regexp.MustCompile(`^([A-Z][a-z]{2}) *(\d\d?) (\d\d:\d\d)$`)
	// journalctl -o short-unix.
	unixDate = regexp.MustCompile(`^(\d{10})\.(\d{6}) `)
)

// cutDate reads the date that text starts with.
func (s *stamp) cutDate(text string) (rest string, ok bool) {
	if m := unixDate.FindStringSubmatch(text); m != nil {
		s.setUnixMicro(m[1] + m[2])
		return text[len(m[0]):], true
	}
	if m := bsdDate.FindStringSubmatch(text); m != nil {
		return text[len(m[0]):], s.setBSDDate(m[1], m[2]+" "+m[3], m[4])
	}
	if m := isoDate.FindStringSubmatch(text); m != nil {
		if m[3] != "" {
			return text[len(m[0]):], s.setDate(withZone, time.DateTime+"-0700", m[1]+" "+m[2]+offsetOf(m[3]))
		}
		return text[len(m[0]):], s.setDate(withYear, time.DateTime, m[1]+" "+m[2])
	}
	if m := minuteDate.FindStringSubmatch(text); m != nil {
		return "", s.setDate(toTheMinute, "Jan 2 15:04", m[1]+" "+m[2]+" "+m[3])
	}
	return text, false
}

func (s *stamp) setBSDDate(month, dayAndTime, year string) bool {
	form, layout := toTheSecond, "Jan 2 15:04:05"
	if year != "" {
		form, layout = withYear, layout+" 2006"
	}
	if s.setDate(form, layout, month+" "+dayAndTime+year) {
		return true
	}
	s.month = month
	return s.setDate(monthUnknown, "2 15:04:05", dayAndTime)
}

// offsetOf spells a zone as "+0100".
func offsetOf(zone string) string {
	if zone[0] != '+' && zone[0] != '-' {
		return "+0000"
	}
	return (strings.ReplaceAll(zone, ":", "") + "00")[:len("+0100")]
}

func (s *stamp) setDate(form dateForm, layout, value string) bool {
	date, err := time.ParseInLocation(layout, value, time.UTC)
	if err == nil {
		s.date, s.form = date, form
	}
	return err == nil
}

func (s *stamp) setUnixMicro(digits string) {
	if micros, err := strconv.ParseUint(digits, 10, 53); err == nil {
		s.date, s.form = time.UnixMicro(int64(micros)).UTC(), withZone
	}
}
