//go:build deploy

package deploy

import (
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

const (
	rulesPath        = checkout + "/deploy/chart/files/rules.yaml"
	dashboardPath    = checkout + "/deploy/chart/files/dashboard.json"
	alertmanagerPath = checkout + "/deploy/monitoring/alertmanager.yaml"
)

type ruleFile struct {
	Groups []struct{ Rules []rule }
}

type rule struct {
	Alert, Record, Expr, For string
	KeepFiringFor            string `json:"keep_firing_for"`
	Labels, Annotations      map[string]string
}

func (f ruleFile) alerts() map[string]rule {
	alerts := map[string]rule{}
	for _, group := range f.Groups {
		for _, rule := range group.Rules {
			if rule.Alert != "" {
				alerts[rule.Alert] = rule
			}
		}
	}
	return alerts
}

func shippedAlerts(t *testing.T) map[string]rule {
	t.Helper()
	return parseAs[ruleFile](t, textOf(t, rulesPath)).alerts()
}

// amtoolLabels returns an alert's labels as amtool takes them.
func (r rule) amtoolLabels(more ...string) []string {
	labels := append([]string{"alertname=" + r.Alert}, more...)
	for name, value := range r.Labels {
		labels = append(labels, name+"="+value)
	}
	return labels
}

// renderMonitoring returns the chart's one object of templates/monitoring-NAME.yaml.
func renderMonitoring[T any](t *testing.T, name, values string) T {
	t.Helper()
	return parseAs[T](t, runIn(t, checkout, "helm", "template", "gpuwitness", "deploy/chart",
		"--show-only", "templates/monitoring-"+name+".yaml", "--set", values))
}

func TestOneFaultAlertsOneOwner(t *testing.T) {
	t.Parallel()
	cases, err := filepath.Glob("testdata/alerts/*.yaml")
	noError(t, err)
	runIn(t, ".", "promtool", "check", "rules", rulesPath)
	runIn(t, ".", "promtool", append([]string{"test", "rules"}, cases...)...)

	var text strings.Builder
	for _, path := range cases {
		text.WriteString(textOf(t, path))
	}
	for name := range shippedAlerts(t) {
		if !strings.Contains(text.String(), `alertname="`+name+`"`) {
			t.Errorf("no case expects %s", name)
		}
	}
}

func TestEveryAlertHasItsRunbook(t *testing.T) {
	manual, alerts := textOf(t, checkout, "docs/alerts.md"), shippedAlerts(t)
	var sections []string
	for _, match := range regexp.MustCompile(`(?m)^### (GPU\w+)\n\n[^#]`).FindAllStringSubmatch(manual, -1) {
		sections = append(sections, match[1])
	}
	slices.Sort(sections)
	if diff := cmp.Diff(slices.Sorted(maps.Keys(alerts)), sections); diff != "" {
		t.Errorf("-alerts +sections:\n%s", diff)
	}
	for name, alert := range alerts {
		anchor := "#" + strings.ToLower(name)
		if got := alert.Annotations["runbook_url"]; got != "docs/alerts.md"+anchor {
			t.Errorf("%s points to %q", name, got)
		}
		row := fmt.Sprintf("| [%s](%s) | `%s` | %s |", name, anchor, alert.Labels["layer"], alert.Labels["severity"])
		if !strings.Contains(manual, row) {
			t.Errorf("the manual's table lacks %s", row)
		}
	}
}

func TestRulesAndDashboardUseOnlyPromisedMetrics(t *testing.T) {
	manual := textOf(t, checkout, "docs/reference.md")
	for _, match := range regexp.MustCompile(`gpuwitness_(\w+)`).FindAllStringSubmatch(textOf(t, rulesPath)+textOf(t, dashboardPath), -1) {
		if !strings.Contains(manual, "`"+match[1]+"`") {
			t.Errorf("docs/reference.md has no %s", match[0])
		}
	}
}

func TestChartCarriesTheRulesAndTheDashboardUnchanged(t *testing.T) {
	t.Parallel()
	type object struct {
		Metadata struct{ Labels map[string]string }
		Spec     ruleFile
		Data     map[string]string
	}
	rules := renderMonitoring[object](t, "rules", "prometheusRule.enabled=true,prometheusRule.labels.release=monitoring")
	if diff := cmp.Diff(parseAs[ruleFile](t, textOf(t, rulesPath)), rules.Spec); diff != "" || rules.Metadata.Labels["release"] != "monitoring" {
		t.Errorf("labels %v, -file +chart:\n%s", rules.Metadata.Labels, diff)
	}
	linked := renderMonitoring[object](t, "rules", "prometheusRule.enabled=true,prometheusRule.runbookURL=https://example.com/gpu")
	if got := linked.Spec.alerts()["GPUFailed"].Annotations["runbook_url"]; got != "https://example.com/gpu#gpufailed" {
		t.Errorf("the runbook is at %q", got)
	}
	dashboard := renderMonitoring[object](t, "dashboard", "dashboard.enabled=true")
	if diff := cmp.Diff(textOf(t, dashboardPath), dashboard.Data["gpuwitness.json"]); diff != "" || dashboard.Metadata.Labels["grafana_dashboard"] != "1" {
		t.Errorf("labels %v, -file +chart:\n%s", dashboard.Metadata.Labels, diff)
	}
}

func TestEachLayerIsRoutedToItsOwnerAlone(t *testing.T) {
	t.Parallel()
	owners := map[string]string{
		"hardware": "gpu-hardware", "application": "gpu-applications", "device-plugin": "gpu-device-plugin",
		"capacity": "gpu-capacity", "monitoring": "gpu-platform", "network": "gpu-network",
	}
	wantRoute := func(receiver string, labels ...string) {
		t.Helper()
		got := runIn(t, ".", "amtool", append([]string{"config", "routes", "test", "--config.file", alertmanagerPath}, labels...)...)
		if got != receiver+"\n" {
			t.Errorf("%v goes to %q, want %q", labels, got, receiver)
		}
	}
	alerts := shippedAlerts(t)
	for _, alert := range alerts {
		wantRoute(owners[alert.Labels["layer"]], alert.amtoolLabels()...)
	}
	wantRoute("team-serving", alerts["GPUApplicationFault"].amtoolLabels("namespace=serving")...)
	wantRoute("gpu-applications", alerts["GPUApplicationFault"].amtoolLabels("namespace=research")...)
	wantRoute("gpu-hardware", alerts["GPUFailed"].amtoolLabels("namespace=serving")...)
	wantRoute("default", "alertname=DiskFailed", "layer=hardware")
}

func TestACauseInhibitsItsSymptomsOnItsOwnNodeOnly(t *testing.T) {
	t.Parallel()
	alertmanager := startDaemon(t, exec.CommandContext(t.Context(), "prometheus-alertmanager", "--config.file", alertmanagerPath,
		"--storage.path", t.TempDir(), "--web.listen-address=127.0.0.1:0", "--cluster.listen-address="))
	alerts := shippedAlerts(t)
	// What fires, as "alert node", and whether its owner hears of it.
	want := map[string]bool{
		"GPUFailed lost": true, "GPUNeedsMaintenance lost": false, "GPUDevicePluginDown lost": false, "GPUMonitoringBlind lost": false,
		"GPUApplicationFault lost":  true, // the rules have found it to be another fault
		"GPUDevicePluginDown other": true, "GPUWithheld other": false, "GPUNeedsMaintenance other": true,
		"GPUNetworkDown lost": true, "GPUNetworkDegraded lost": false, "GPUNetworkDegraded other": true,
		"GPUMonitoringBlind blind": true, "GPUWitnessSourceDown blind": false,
		"GPURepairStuck lost": true, "GPUBudgetFull ": true,
		"GPUWitnessAbsent ": true, "GPUWitnessDown down": false,
	}
	for key := range want {
		name, node, _ := strings.Cut(key, " ")
		labels := alerts[name].amtoolLabels(fmt.Sprintf("hostname=%q", node))
		runIn(t, ".", "amtool", append([]string{"alert", "add", "--alertmanager.url=http://" + alertmanager.address}, labels...)...)
	}
	awaitNoError(t, func() error {
		listed, err := getJSON[[]struct {
			Labels map[string]string
			Status struct{ State string }
		}](t, alertmanager, "/api/v2/alerts")
		got := map[string]bool{}
		for _, alert := range listed {
			got[alert.Labels["alertname"]+" "+alert.Labels["hostname"]] = alert.Status.State == "active"
		}
		if diff := cmp.Diff(want, got); err == nil && diff != "" {
			return fmt.Errorf("-want +got:\n%s", diff)
		}
		return err
	})
}
