package show

import (
	"fmt"
	"regexp"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/gpuwitness/gpuwitness/internal/plain"
)

var needsNoQuotes = regexp.MustCompile(`^[\w@%+:,./-][\w@%+=:,./-]*$`)

// Quote returns text as one word that a POSIX shell will not act on.
func Quote(text string) string {
	if needsNoQuotes.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(plain.Line(text), "'", `'\''`) + "'"
}

// Shell returns a command to paste, with each word quoted if it needs to be.
func Shell(words ...string) string { return strings.Join(Each(words, Quote), " ") }

// Each returns the text of each item. It is never nil.
func Each[Item any](items []Item, text func(Item) string) []string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = text(item)
	}
	return texts
}

// Age says how long before now something happened, as kubectl does: "5m", "3d2h".
// It is empty for the zero time.
func Age(then, now time.Time) string {
	if then.IsZero() {
		return ""
	}
	return duration.HumanDuration(max(now.Sub(then), 0)) // a node's clock may be ahead
}

// Count returns "1 node" or "3 nodes".
func Count[Number int | int32 | int64](n Number, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Some lists at most limit names, and counts the rest: "a, b and 3 more".
func Some(names []string, limit int) string {
	if len(names) <= limit {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:limit], ", "), len(names)-limit)
}
