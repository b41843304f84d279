package show

import (
	"os/exec"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestWorkloadTextStaysText(t *testing.T) {
	const hostile = "a\x1b[2J\nb\u202e"
	var out strings.Builder
	p := NewPrinter(&out)
	p.Linef(Bad, "%s", hostile)
	p.Paragraph(hostile, Bold, hostile)
	p.Fix("", []string{hostile})
	p.Table([]string{hostile}, [][]Span{Cells(hostile)})
	if strings.ContainsAny(out.String(), "\x1b\u202e") || strings.Count(out.String(), "\n") != 5 {
		t.Errorf("got %q", &out)
	}
}

func TestTerminalGetsColourAndWrappingThatKeepColumnsAndCommands(t *testing.T) {
	var out strings.Builder
	p := &Printer{out: &out, coloured: true, width: 40}
	p.Table([]string{"A", "B"}, [][]Span{{Bad.Text("né"), Plain.Text("")}})
	p.Paragraph("> ", Plain, "one two three four five six seven eight nine")
	p.Fix("", []string{"kubectl one two three four five six seven eight"})
	want := "A   B\n\x1b[1;31mné\x1b[0m  -\n> one two three four five six seven\n  eight nine\n\x1b[36mkubectl one two three four five six seven eight\x1b[0m\n"
	if out.String() != want {
		t.Errorf("got %q, want %q", &out, want)
	}
}

func TestShellGetsBackEachWordAsItWas(t *testing.T) {
	words := []string{"plain", "", "a b", "$(echo no)", "`echo no`", "it's", "*", "~", "a;b", `\n`, "k=v", "#", "{a,b}"}
	got, err := exec.CommandContext(t.Context(), "sh", "-c", `printf '%s\n' `+Shell(words...)).Output()
	if want := strings.Join(words, "\n") + "\n"; err != nil || string(got) != want {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestProgressShowsOnlyForLongWorkAndLeavesNothing(t *testing.T) {
	for took, want := range map[time.Duration]string{patience / 2: "", patience + progressPeriod/2: "\r\x1b[Kbusy\r\x1b[K"} {
		synctest.Test(t, func(t *testing.T) {
			var terminal, pipe strings.Builder
			describe := func() string { return "busy" }
			stop, stopPipe := startProgress(&terminal, describe), Progress(&pipe, describe)
			time.Sleep(took)
			stop()
			stopPipe()
			if terminal.String() != want || pipe.Len() > 0 {
				t.Errorf("after %s a terminal got %q, and a pipe %q", took, &terminal, &pipe)
			}
		})
	}
}
