//go:build e2e

package e2e

import (
	"strings"
	"testing"
)

func TestHelmSkipsAdoptsUpgradesAndKeepsTheDefinition(t *testing.T) {
	const namespace, definition = "defined", "crd/gpuincidents.gpuwitness.io"
	uninstall := func() { mustRun(t, "helm", "uninstall", helmRelease, "-n", namespace, "--ignore-not-found") }
	t.Cleanup(func() {
		uninstall()
		kubectl(t, "delete", definition, "namespace/"+namespace, "--ignore-not-found", "--wait=false")
	})
	upgrade := func(flags ...string) (notes string) {
		t.Helper()
		return mustRun(t, append([]string{
			"helm", "upgrade", "--install", helmRelease, chartDir, "-n", namespace, "--create-namespace",
			"--set=nodeSelector.no=node,injection.enabled=false,confinement.enabled=false,controller.enabled=false",
		}, flags...)...)
	}
	edition := func() string { return kubectl(t, "get", definition, "-o", "jsonpath={.metadata.labels.edition}") }

	kubectl(t, "apply", "-f", "../../deploy/crds.yaml")
	waitFor(t, "the definition", func() error { return create(incidentJSON(`"name": "kept"`, "a", "")) })
	if notes := upgrade("--set=commonLabels.edition=first"); edition() != "" || !strings.Contains(notes, "--take-ownership") {
		t.Errorf("kubectl's definition became the edition %q, and the notes are:\n%s", edition(), notes)
	}
	upgrade("--take-ownership", "--force-conflicts", "--set=crds.install=true")
	if upgrade("--set=commonLabels.edition=second"); edition() != "second" {
		t.Errorf("after an upgrade, the definition is the edition %q", edition())
	}

	uninstall()
	kubectl(t, "get", "gpuincident", "kept")
	upgrade("--set=crds.keep=false")
	uninstall()
	kubectl(t, "wait", "--for=delete", definition, "--timeout=100s")
}
