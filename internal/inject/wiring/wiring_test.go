package wiring

import (
	"os"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func TestTheExamplesAreFlawless(t *testing.T) {
	for _, name := range []string{"exec-probe.yaml", "httpget-probe.yaml"} {
		text, err := os.ReadFile("../../../deploy/examples/" + name)
		if err != nil {
			t.Fatal(err)
		}
		var example appsv1.Deployment
		if err := yaml.Unmarshal(text, &example); err != nil {
			t.Fatal(err)
		}
		if w := Of(&example.Spec.Template.Spec.Containers[0]); !w.Liveness || len(w.Flaws) > 0 {
			t.Errorf("%s: %+v", name, w)
		}
	}
}

func TestFlawsAreNamed(t *testing.T) {
	const host = "env: [{name: GPUWITNESS_HOST, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}]\n"
	exec := func(command string) string {
		return "livenessProbe: {timeoutSeconds: 5, exec: {command: [" + command + "]}}"
	}
	for _, c := range []struct {
		container string
		wired     bool
		effects   []Effect
		words     string
	}{
		{container: ""},
		{container: exec("/app/health")},
		{container: "livenessProbe: {httpGet: {path: /probe/live, port: 8080}}"},
		{container: host + exec("gpuwitness-probe, --fail-on, any, --devices, live, --, check, --fail-on=x"), wired: true},
		{container: host + exec(`sh, -c, 'exec gpuwitness-probe live --pod "$POD"'`), wired: true},
		{container: exec("gpuwitness-probe, live, --agent=127.0.0.1"), wired: true},
		{"envFrom: [{configMapRef: {name: a}}]\n" + exec("gpuwitness-probe, live"), true, nil, ""},
		{exec("gpuwitness-probe, live"), true, []Effect{AlwaysPasses}, "no address"},
		{host + exec("gpuwitness-probe, live, --agent, $(GPUWITNESS_HOST)"), true, []Effect{AlwaysPasses}, "no address"},
		{host + exec("/gpuwitness/gpuwitness-probe, live"), true, []Effect{AlwaysPasses}, "no volume"},
		{host + exec("gpuwitness-probe, ready"), true, []Effect{RestartLoop}, "as long as"},
		{host + exec("gpuwitness-probe, check"), true, []Effect{RestartLoop}, "agent is down"},
		{host + exec("gpuwitness-probe, alive"), true, []Effect{AlwaysPasses}, "neither"},
		{host + exec("gpuwitness-probe, live, --fail-on=all"), true, []Effect{AlwaysPasses}, `"all"`},
		{host + "livenessProbe: {exec: {command: [gpuwitness-probe, live]}}", true, []Effect{TimesOutEarly}, "after 1 s"},
		{"livenessProbe: {timeoutSeconds: 5, httpGet: {path: /probe/live, port: 9479}}", true, []Effect{AlwaysPasses}, "which pod"},
		{"livenessProbe: {timeoutSeconds: 5, httpGet: {path: '/probe/live?scope=node&fail-on=all', port: 1}}", true, []Effect{RestartLoop}, `"all"`},
	} {
		var container corev1.Container
		if err := yaml.UnmarshalStrict([]byte(c.container), &container); err != nil {
			t.Fatal(err)
		}
		got := Of(&container)
		sameHarms := slices.EqualFunc(got.Flaws, c.effects, func(flaw Flaw, effect Effect) bool {
			return flaw.Effect == effect && strings.Contains(flaw.Problem, c.words)
		})
		if got.Liveness != c.wired || !sameHarms {
			t.Errorf("%s\ngot %+v, want wired %t and harms %v with %q", c.container, got, c.wired, c.effects, c.words)
		}
	}
}
