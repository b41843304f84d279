// Package textfile reads text as editors and shells save it.
package textfile

import (
	"bufio"
	"bytes"
	"io"

	"golang.org/x/text/encoding/unicode"
)

// sniffLength is how much of a file decides its encoding.
const sniffLength = 512

// Decode returns text as UTF-8 without a byte-order mark. It takes UTF-8 and
// UTF-16, with or without a mark. Other bytes pass unchanged.
func Decode(text *bufio.Reader) io.Reader {
	head, _ := text.Peek(sniffLength) // the next read meets the same error
	if order, ok := utf16Order(head); ok {
		return unicode.UTF16(order, unicode.UseBOM).NewDecoder().Reader(text)
	}
	if mark := []byte("\ufeff"); bytes.HasPrefix(head, mark) {
		_, _ = text.Discard(len(mark)) // cannot fail: it is in the buffer
	}
	return text
}

// utf16Order tells unmarked UTF-16 by its ASCII characters, which leave a zero
// in every other byte.
func utf16Order(head []byte) (order unicode.Endianness, ok bool) {
	var zeroFirst, zeroSecond int
	for i := 0; i+1 < len(head); i += 2 {
		switch {
		case head[i] == 0 && head[i+1] != 0:
			zeroFirst++
		case head[i] != 0 && head[i+1] == 0:
			zeroSecond++
		}
	}
	half := len(head) / 4
	switch {
	case bytes.HasPrefix(head, []byte{0xfe, 0xff}), zeroFirst > half:
		return unicode.BigEndian, true
	case bytes.HasPrefix(head, []byte{0xff, 0xfe}), zeroSecond > half:
		return unicode.LittleEndian, true
	default:
		return order, false
	}
}
