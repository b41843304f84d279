package scan

import (
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/textfile"
)

const gzipMagic = "\x1f\x8b"

// unreadable lists the files that people mistake for a log, by their first bytes.
var unreadable = [...]struct{ magic, advice string }{
	{"\xfd7zXZ\x00", "it is compressed with xz: use `xzcat FILE | gpuwitness scan -`"},
	{"\x28\xb5\x2f\xfd", "it is compressed with zstd: use `zstdcat FILE | gpuwitness scan -`"},
	{"\x04\x22\x4d\x18", "it is compressed with lz4: use `lz4cat FILE | gpuwitness scan -`"},
	{"BZh", "it is compressed with bzip2: use `bzcat FILE | gpuwitness scan -`"},
	{"PK\x03\x04", "it is a zip archive: use `unzip -p FILE | gpuwitness scan -`"},
	{"7z\xbc\xaf\x27\x1c", "it is a 7z archive: use `7z x -so FILE | gpuwitness scan -`"},
	{"LPKSHHRH", "it is a binary journal: use `journalctl --file FILE | gpuwitness scan -`"},
	{"\xff\xfe\x00\x00", "it is UTF-32: save it as UTF-8"},
	{"\x00\x00\xfe\xff", "it is UTF-32: save it as UTF-8"},
}

// Open returns a log's text as UTF-8, unpacked if it is gzip.
func Open(input io.Reader) (io.Reader, error) {
	const mostLayers = 3 // a log's archive is sometimes compressed again for upload
	for range mostLayers {
		buffered := bufio.NewReaderSize(input, 64<<10)
		head, err := buffered.Peek(8)
		if len(head) == 0 && !errors.Is(err, io.EOF) {
			return nil, err
		}
		for _, format := range unreadable {
			if strings.HasPrefix(string(head), format.magic) {
				return nil, errors.New(format.advice)
			}
		}
		if isOtherArray(buffered) {
			return nil, errors.New("it is a JSON array, and not of journalctl's entries: use `jq -c '.[]' FILE | gpuwitness scan -`")
		}
		if !strings.HasPrefix(string(head), gzipMagic) {
			return textfile.Decode(buffered), nil
		}
		unpacked, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, damaged(err)
		}
		input = gzipText{unpacked}
	}
	return nil, errors.New("it is compressed several times over: unpack it with gunzip first")
}

// isOtherArray finds an array that would be read as one line, and so one fault.
func isOtherArray(text *bufio.Reader) bool {
	const opening = `[{"`
	if head, _ := text.Peek(len(opening)); string(head) != opening {
		return false
	}
	head, _ := text.Peek(text.Size()) // the next read meets the same error
	return !journalFieldName.Match(head)
}

// gzipText explains the errors of a gzip stream.
type gzipText struct{ unpacked *gzip.Reader }

func (g gzipText) Read(buffer []byte) (int, error) {
	n, err := g.unpacked.Read(buffer)
	if err != nil && !errors.Is(err, io.EOF) {
		err = damaged(err)
	}
	return n, err
}

func damaged(err error) error {
	return fmt.Errorf("the gzip data is cut short or damaged (%w), so faults past that point are missing: copy the file again", err)
}
