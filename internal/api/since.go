package api

import (
	"strconv"
	"strings"
	"time"
)

// ParseSince reads a time as the filter since takes it: a duration before now such
// as 90m or 3d, or an RFC 3339 time.
func ParseSince(text string, now time.Time) (since time.Time, ok bool) {
	if ago, err := time.ParseDuration(strings.ToLower(text)); err == nil && ago >= 0 {
		return now.Add(-ago), true
	}
	if number, isDays := strings.CutSuffix(strings.ToLower(text), "d"); isDays {
		if days, err := strconv.ParseUint(number, 10, 16); err == nil {
			return now.AddDate(0, 0, -int(days)), true
		}
	}
	// A "+" that was typed into a URL arrives as a space.
	since, err := time.Parse(time.RFC3339, strings.ReplaceAll(strings.ToUpper(text), " ", "+"))
	return since, err == nil
}
