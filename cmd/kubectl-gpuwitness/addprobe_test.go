package main

import "testing"

func TestAddProbeNamesAMistakeBeforeItReads(t *testing.T) {
	wantOneError(t, "add-probe < server.yaml", "add-probe", "server.yaml")
	wantOneError(t, "--fail-on", "add-probe", "--fail-on", "all")
	wantOneError(t, "--agent-port is 70000", "add-probe", "--agent-port", "70000")
	wantOneError(t, `--image is ""`, "add-probe", "--image=")
	wantOneError(t, `--image-pull-secret is "ml/registry"`, "add-probe", "--image-pull-secret=ml/registry")
	wantOneError(t, `--installer-size is "tiny"`, "add-probe", "--installer-size=tiny")
}
