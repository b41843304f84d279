package model

import "testing"

func TestEverySpellingOfAnAddressReadsAlike(t *testing.T) {
	for text, want := range map[string]PCI{
		"0000:3b:00":       "0000:3b:00",
		"0000:3B:00.0":     "0000:3b:00",
		"00000000:3B:00.0": "0000:3b:00",
		"00000009:01:1C.0": "0009:01:1c",
		"10000:01:00.0":    "10000:01:00",
		"":                 "",
		"3b:00.0":          "",
		"0000:3b:00.":      "",
		"0000:3b:0g":       "",
		"0000:13b:00":      "",
	} {
		if got, ok := ParsePCI(text); got != want || ok != (want != "") {
			t.Errorf("ParsePCI(%q) = %q, %t; want %q", text, got, ok, want)
		}
	}
}
