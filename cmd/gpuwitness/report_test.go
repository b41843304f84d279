package main

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// reportingAgent has a healthy GPU, a lost one, and the incident of one that was
// replaced.
func reportingAgent(t *testing.T) (url string) {
	t.Helper()
	answers := map[string]string{
		"/gpus": `{"node": "gpu-7", "driverVersion": "580.82.07", "gpus": [
			{"index": 0, "uuid": "GPU-aaaa", "pci": "0000:3b:00", "serial": "1", "state": "healthy"},
			{"index": 1, "uuid": "GPU-bbbb", "pci": "0000:9a:00", "serial": "1650000000002", "vbios": "96.00.99.00.01",
			 "model": "H100 | <b>", "state": "failed", "reasons": ["Xid 79"], "xids": {"79": 1, "48": 2},
			 "lost": true, "readAt": "2026-03-09T17:59:55Z", "ecc": {"aggregateUncorrected": 2, "volatileCorrected": 0},
			 "holders": [{"namespace": "secret", "pod": "secret"}], "processes": [{"pid": 7, "podUID": "secret"}]}]}`,
		"/incidents": `{"incidents": [
			{"gpu": "GPU-bbbb", "pci": "0000:9a:00", "cause": "Xid 79", "count": 1, "containers": [{"pod": "secret", "role": "victim"}],
			 "lines": ["NVRM: Xid (PCI:0000:9a:00): 79, name=` + "```" + `\u001b[2J"]},
			{"gpu": "GPU-aaaa", "pci": "0000:3b:00", "cause": "Xid 31"},
			{"gpu": "0000:9a:00", "pci": "0000:9a:00", "cause": "Xid 48"},
			{"gpu": "GPU-cccc", "pci": "0000:9a:00", "cause": "Xid 64"}]}`,
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, answers[r.URL.Path])
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestAReportHoldsOneGPUsIncidentsByAnyOfItsNames(t *testing.T) {
	agent := reportingAgent(t)
	for want, names := range map[string][]string{
		"GPU-bbbb, Xid 79, Xid 48": {"1", "GPU-bbbb", "gpu-BBBB", "bbbb", "1650000000002", "0000:9a:00", "00000000:9A:00.0", "9a:00.0", "PCI:0000:9a:00"},
		"GPU-aaaa, Xid 31":         {"0"},
		"GPU-cccc, Xid 64":         {"GPU-cccc"},
	} {
		for _, name := range names {
			var report api.Report
			if err := json.Unmarshal([]byte(mustExecute(t, "", "report", "--agent", agent, "-o", "json", name)), &report); err != nil {
				t.Fatal(err)
			}
			parts := []string{report.GPU.UUID}
			for _, incident := range report.Incidents {
				parts = append(parts, incident.Cause)
			}
			if got := strings.Join(parts, ", "); got != want {
				t.Errorf("%s: got %s, want %s", name, got, want)
			}
		}
	}
	if _, _, err := execute("", "report", "--agent", agent, "7"); err == nil || !strings.Contains(err.Error(), "no GPU on gpu-7") {
		t.Errorf("an unknown GPU gives %v", err)
	}
}

func TestAReportOnALostGPUHasWhatWasLastKnown(t *testing.T) {
	page := mustExecute(t, "", "report", "--agent", reportingAgent(t), "1")
	for _, want := range []string{
		"| Serial number | 1650000000002 |", "| VBIOS | 96.00.99.00.01 |", "| Driver | 580.82.07 |", "## State: failed",
		"no longer answers", "Last read at 2026-03-09T17:59:55Z", "| Uncorrected ECC errors, lifetime | 2 |",
		"| Corrected ECC errors, since the driver loaded | 0 |", "| Xid 48 (double-bit ECC error) | 2 |", "nvidia-bug-report",
		`| Model | H100 \| &lt;b> |`, "````text\nNVRM: Xid (PCI:0000:9a:00): 79, name=```\\x1b[2J\n````\n",
	} {
		if !strings.Contains(page, want) {
			t.Errorf("no %q in:\n%s", want, page)
		}
	}
}

func TestAReportNamesNoPod(t *testing.T) {
	for _, format := range []string{"markdown", "json"} {
		if report := mustExecute(t, "", "report", "--agent", reportingAgent(t), "-o", format, "1"); strings.Contains(report, "secret") {
			t.Error(report)
		}
	}
}
