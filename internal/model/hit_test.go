package model

import "testing"

func TestHitFieldsAreReadAsTheyWereWritten(t *testing.T) {
	for _, want := range []HitFields{
		{Signal{Xid, 31}, Culprit, RestartApplication, "GPU-1a-2b", ""},
		{Signal{SXid, 20034}, Victim, ResetGPU, "", "main"},
		{Signal{OffBus, 0}, Victim, RebootNode, "GPU-3", "rank-0"},
	} {
		if got, ok := ParseHitFields("Liveness probe failed: some words. " + want.String() + "\n"); !ok || got != want {
			t.Errorf("%s reads as %+v", want, got)
		}
	}
}

func TestWhatALaterReleaseNamedIsNotTakenForHealth(t *testing.T) {
	if state, action := ParseState("quarantined"), ParseAction("reseat"); state != Unseen || action != Inspect {
		t.Errorf("got %s, %s; want unknown, inspect", state, action)
	}
}
