package record

import (
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestWhatALaterReleaseStoredIsNotTakenForHealth(t *testing.T) {
	if state, action := ParseState("quarantined"), ParseAction("reseat"); state != model.Unseen || action != model.Inspect {
		t.Errorf("got %s, %s; want unknown, inspect", state, action)
	}
}
