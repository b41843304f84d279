//go:build deploy

package deploy

import (
	"fmt"
	"io"
	"log"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// panels says what each of the dashboard's panels shows after the faults below.
var panels = map[string]table{
	"Healthy GPUs":              {"value", []string{"3"}},
	"Failed GPUs":               {"value", []string{"1"}},
	"Degraded or draining":      {"value", []string{"0"}},
	"GPUs with a faulted run":   {"value", []string{"2"}},
	"Device plugins down":       {"value", []string{"0"}},
	"Blind or silent agents":    {"value", []string{"0"}},
	"GPUs that are not healthy": {"state value", []string{"degraded 0", "draining 0", "failed 1", "unknown 0"}},
	"Xids over time":            {"xid value", []string{"69 1", "79 1"}},
	"GPUs that need attention":  {"hostname gpu state action", []string{"simnode 1 failed reboot-node"}},
	"Worst GPUs":                {"gpu value", []string{"0 1", "1 1"}},
	"Pods hit": {"namespace pod container role layer cause", []string{
		"serving chat main culprit application Xid 69", "training llm main victim hardware Xid 79",
	}},
	"Incidents":                 {"cause layer action", []string{"Xid 69 application restart-application", "Xid 79 hardware reboot-node"}},
	"NICs that are not healthy": {"state value", []string{"degraded 0", "failed 1", "unknown 0"}},
	"Lasting problems":          {"layer kind subject code", []string{"network nic mlx5_0 nic-port-down"}},
	"Sources down":              {"source", []string{"dcgm"}},
	"Kernel log records lost":   {"value", []string{"0"}},
	// Nothing gets into these two in under 30 s.
	"Device plugin disagrees": {},
	"Silent probes":           {},
}

func TestRulesAndDashboardWorkOnAPrometheusThatScrapesTheAgent(t *testing.T) {
	t.Parallel()
	bin := t.TempDir()
	runIn(t, checkout, "make", "build-node", "BIN="+bin, "STATIC_PROGRAMS=gpuwitness")
	node := simnode.ForTest(t, simnode.Options{GPUs: 4, LogFile: true})
	chat := admitHolder(t, node, "serving", "chat", 0)
	admitHolder(t, node, "training", "llm", 1)
	noError(t, node.Sysfs().AddNIC(simnode.NIC{Name: "mlx5_0", Path: []string{"0000:81:00.0"}}))
	plugin, err := node.ListenPlugin()
	noError(t, err)
	t.Cleanup(plugin.Kill)
	noError(t, plugin.Register())

	// Each start of the agent has a new port, and Prometheus needs one that stays.
	var agent atomic.Pointer[daemon]
	start := func() {
		agent.Store(startAgentOn(t, node, bin, "./gpuwitness", "agent", "--dcgm=127.0.0.1:5555", "--dcgm-library=missing.so"))
	}
	start()
	front := httptest.NewServer(&httputil.ReverseProxy{
		Rewrite:  func(r *httputil.ProxyRequest) { r.SetURL(&url.URL{Scheme: "http", Host: agent.Load().address}) },
		ErrorLog: log.New(io.Discard, "", 0),
	})
	t.Cleanup(front.Close)
	p := startPrometheus(t, scrapeWays(t, front.Listener.Addr().String(), writeToken(t, t.TempDir(), "unneeded-on-the-node")))
	p.await("count(count_over_time(gpuwitness_device_plugin_registered[5m]) >= 2)", "value", "3")
	p.await(`ALERTS{alertstate="firing"} or gpuwitness_xids_total{xid="69"}`, "")

	quiet := time.Now()
	// A sample is dated by the start of its scrape, so one that is under way would put the faults before quiet.
	p.await(fmt.Sprintf("count(timestamp(up) > %f)", float64(quiet.UnixMilli()+1)/1000), "value", "3")
	noError(t, node.Raise(simnode.Xid{GPU: 0, Code: 69, PID: chat}))
	noError(t, node.Raise(simnode.Xid{GPU: 1, Code: 79}))
	noError(t, node.Sysfs().Set(simnode.PortDir("mlx5_0"), simnode.PortDown))
	noError(t, node.Kubelet.Offer(simnode.GPUResource, node.GPUs[0].UUID, node.GPUs[2].UUID, node.GPUs[3].UUID))
	// Each of the three clusters has each alert.
	const firing = `count without (cluster) (count_over_time(ALERTS{alertstate="firing", layer!="network"}[1h]))`
	const columns = "alertname layer hostname pci_bus_id action namespace pod container value"
	alerts := []string{"GPUApplicationFault application simnode serving chat main 3", "GPUFailed hardware simnode 00000000:3B:00.0 reboot-node 3"}
	p.await(firing, columns, alerts...)
	p.await(`count(ALERTS{alertname="GPUNetworkDown", subject="mlx5_0"})`, "value", "3")
	checkDashboard(p, quiet)

	agent.Load().stop()
	p.await("count(up == 0)", "value", "3")
	p.awaitEvaluation("gpuwitness:gpu_failed:recent")
	start()
	p.await("count(up == 1)", "value", "3")
	p.awaitEvaluation("gpuwitness:gpu_failed:recent")
	p.await(firing, columns, alerts...)
	// The series' value is when its alert last began.
	p.await(`count(changes(ALERTS_FOR_STATE{alertname=~"GPUFailed|GPUApplicationFault"}[1h]) == 0 and ALERTS_FOR_STATE)`, "value", "6")

	evaluated, err := getJSON[struct {
		Data struct {
			Groups []struct {
				Rules []struct{ Name, Health, LastError string }
			}
		}
	}](t, p.daemon, "/api/v1/rules")
	noError(t, err)
	for _, rule := range evaluated.Data.Groups[0].Rules {
		if rule.Health != "ok" {
			t.Errorf("%s is %s: %s", rule.Name, rule.Health, rule.LastError)
		}
	}
}

// checkDashboard runs each panel's query over the time since the node was quiet.
func checkDashboard(p prometheus, quiet time.Time) {
	dashboard := parseAs[struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}](p.t, textOf(p.t, dashboardPath))
	if len(dashboard.Panels) != len(panels) {
		p.t.Fatalf("the dashboard has %d panels, and the test knows %d", len(dashboard.Panels), len(panels))
	}
	for _, panel := range dashboard.Panels {
		want, known := panels[panel.Title]
		if !known || len(panel.Targets) != 1 {
			p.t.Fatalf("the test does not know what %q shows", panel.Title)
		}
		// One scrape that times out empties a panel until the next.
		awaitNoError(p.t, func() error {
			now := time.Now()
			variables := strings.NewReplacer("$node", simnode.Name, "$__range_s", "3600", "$__range", "1h", "$__rate_interval", "5m",
				"$__interval", fmt.Sprintf("%dms", now.Sub(quiet).Milliseconds()))
			return p.check(variables.Replace(panel.Targets[0].Expr), now, want)
		})
	}
}
