package agent

import (
	"os"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestOnlyASoundNoteOfThisBootCarriesARelease(t *testing.T) {
	dir := t.TempDir()
	note := newReleaseNote(dir, "this boot")
	until := model.Moment{Boot: 100 * time.Hour, Wall: time.Date(2026, 5, 1, 2, 10, 0, 0, time.UTC)}
	now := until.Boot - time.Minute
	if err := note.write(until); err != nil {
		t.Fatal(err)
	}
	if got := note.read(now); got != until {
		t.Errorf("read %v, want %v", got, until)
	}
	if got := newReleaseNote(dir, "the next").read(now); got.Boot != 0 {
		t.Errorf("after a reboot: %v", got)
	}
	if got := note.read(time.Hour); got.Boot != 0 {
		t.Errorf("longer than any release: %v", got)
	}
	if err := os.Truncate(note.path, 30); err != nil {
		t.Fatal(err)
	}
	if got := note.read(now); got.Boot != 0 {
		t.Errorf("cut short: %v", got)
	}
}
