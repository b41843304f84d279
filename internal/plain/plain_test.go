package plain

import "testing"

func TestLineEscapesWhatATerminalWouldActOn(t *testing.T) {
	for text, want := range map[string]string{
		"VLLM::Worker": "VLLM::Worker",
		"größe":        "größe",
		"a\r\nb":       `a\x0d\x0ab`,
		"\x1b[2J":      `\x1b[2J`,
		"cut\xc3":      `cut\xc3`,
		"\u202eevil":   `\xe2\x80\xaeevil`,
	} {
		if got := Line(text); got != want {
			t.Errorf("Line(%q) = %q, want %q", text, got, want)
		}
	}
}

func TestCutKeepsWholeCharacters(t *testing.T) {
	for text, want := range map[string]string{"short": "short", "ääääää": "ää..."} {
		if got := Cut(text, 8); got != want {
			t.Errorf("Cut(%q, 8) = %q, want %q", text, got, want)
		}
	}
}
