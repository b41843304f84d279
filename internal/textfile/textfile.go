// Package textfile reads text as editors and shells save it.
package textfile

import (
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode returns text as UTF-8 without a byte-order mark. It converts UTF-16 that
// starts with a mark, and passes all other bytes unchanged.
func Decode(text io.Reader) io.Reader {
	return transform.NewReader(text, unicode.BOMOverride(transform.Nop))
}
