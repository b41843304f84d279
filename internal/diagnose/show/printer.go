package show

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/term"

	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// A Style says how text should strike its reader. Its value is the terminal's code.
type Style string

// The styles. They show only on a terminal.
const (
	Plain   Style = ""
	Bold    Style = "1"
	Faint   Style = "2"
	Bad     Style = "1;31"
	Good    Style = "32"
	Warning Style = "33"
	Command Style = "36"
)

// A Span is text in one style.
type Span struct {
	style Style
	text  string
}

// Text returns text in this style.
func (s Style) Text(text string) Span { return Span{s, text} }

// A Printer writes lines for people. After a write fails it writes no more.
type Printer struct {
	out      io.Writer
	coloured bool
	width    int // 0 where lines are not wrapped
	err      error
}

// NewPrinter returns a Printer that colours and wraps only if out is a terminal.
func NewPrinter(out io.Writer) *Printer {
	width := terminalWidth(out)
	return &Printer{out: out, width: width, coloured: width > 0 && os.Getenv("NO_COLOR") == ""}
}

// terminalWidth is 0 for anything but a terminal that takes escape codes.
func terminalWidth(out io.Writer) int {
	const usual = 80
	file, ok := out.(*os.File)
	if !ok || !term.IsTerminal(int(file.Fd())) || os.Getenv("TERM") == "dumb" || !takesEscapes(file) {
		return 0
	}
	width, _, _ := term.GetSize(int(file.Fd()))
	return cmp.Or(max(width, 0), usual)
}

// Line prints spans as one line. With none, it prints an empty one.
func (p *Printer) Line(spans ...Span) {
	var line strings.Builder
	for _, span := range spans {
		text := plain.Line(span.text)
		if p.coloured && span.style != Plain && text != "" {
			text = "\x1b[" + string(span.style) + "m" + text + "\x1b[0m"
		}
		line.WriteString(text)
	}
	if p.err == nil {
		_, p.err = fmt.Fprintln(p.out, line.String())
	}
}

// Linef prints one formatted line in one style.
func (p *Printer) Linef(style Style, format string, args ...any) {
	p.Line(style.Text(fmt.Sprintf(format, args...)))
}

// Paragraph prints text after a lead, such as an indent or a time. On a terminal
// it wraps between words, and lines up under the first.
func (p *Printer) Paragraph(lead string, style Style, text string) {
	const narrowest = 30
	text = plain.Line(text)
	room := p.width - columns(lead) - 1
	for room >= narrowest && columns(text) > room {
		end := strings.LastIndexByte(string([]rune(text)[:room+1]), ' ')
		if end <= 0 {
			end = strings.IndexByte(text, ' ')
		}
		if end <= 0 {
			break
		}
		p.Line(Plain.Text(lead), style.Text(text[:end]))
		lead, text = strings.Repeat(" ", columns(lead)), strings.TrimLeft(text[end:], " ")
	}
	p.Line(Plain.Text(lead), style.Text(text))
}

// Fix prints commands, and comments that start with "#". They are never wrapped,
// so that they can be pasted.
func (p *Printer) Fix(indent string, lines []string) {
	for _, line := range lines {
		style := Command
		if strings.HasPrefix(line, "#") {
			style = Plain
		}
		p.Line(Plain.Text(indent), style.Text(line))
	}
}

// Table prints rows in aligned columns under headings. An empty cell shows as "-".
func (p *Printer) Table(headings []string, rows [][]Span) {
	const gap = 2
	rows = append([][]Span{Cells(headings...)}, rows...)
	cellText := func(cell Span) string { return cmp.Or(plain.Line(cell.text), "-") }
	var widths []int
	for _, row := range rows {
		for i, cell := range row {
			if i == len(widths) {
				widths = append(widths, 0)
			}
			widths[i] = max(widths[i], columns(cellText(cell)))
		}
	}
	for _, row := range rows {
		line, padding := []Span{}, ""
		for i, cell := range row {
			text := cellText(cell)
			line = append(line, Plain.Text(padding), cell.style.Text(text))
			padding = strings.Repeat(" ", widths[i]-columns(text)+gap)
		}
		p.Line(line...)
	}
}

// Cells returns a row of a table in no particular style.
func Cells(texts ...string) []Span {
	row := make([]Span, len(texts))
	for i, text := range texts {
		row[i] = Plain.Text(text)
	}
	return row
}

func columns(text string) int { return utf8.RuneCountInString(text) }
