package agent

import (
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// fans is a whole source, with one check. It reports each state that it is sent.
type fans struct{ hasStopped chan bool }

var fanStopped = model.Check{Code: "fan-stopped", Layer: model.LayerHardware, State: model.Degraded, Action: model.Inspect}

func (f fans) Watch(ctx context.Context, report func(model.Observation)) error {
	report(model.SourceStatus{Source: "fans", State: model.SourceOK})
	problem := model.Problem{Check: fanStopped, Subject: model.Subject{Kind: model.SubjectNode, ID: "n1"}, Message: "Fan 2 has stopped."}
	for {
		select {
		case <-ctx.Done():
			return nil
		case hasStopped := <-f.hasStopped:
			report(model.Results{At: clock.Uptime(), Results: []model.Result{{Problem: problem, Failing: hasStopped}}})
		}
	}
}

func TestANewSourceNeedsOnlyItsLineInTheTable(t *testing.T) {
	f := fans{make(chan bool, 1)}
	url := startAgent(t, source{name: "fans", Source: f})
	const series = `gpuwitness_problem{UUID="",action="inspect",code="fan-stopped"`

	f.hasStopped <- true
	node, problem := awaitProblem(t, url, true)
	want := api.Problem{
		Code: "fan-stopped", Layer: "hardware", Subject: api.Subject{Kind: "node", ID: "n1"},
		State: "degraded", Action: "inspect", Message: "Fan 2 has stopped.", Since: problem.Since,
	}
	if problem != want || problem.Since.IsZero() || node.Sources["fans"].State != "ok" {
		t.Errorf("/gpus has %+v, and the sources %+v", problem, node.Sources)
	}
	if metrics := get(t, url+"/metrics"); !strings.Contains(metrics, series) || !strings.Contains(metrics, `source="fans"} 1`) {
		t.Errorf("/metrics has\n%s", metrics)
	}
	if table := get(t, url+"/gpus?format=table"); !strings.Contains(table, "fans ok") {
		t.Errorf("the table is\n%s", table)
	}

	f.hasStopped <- false
	awaitProblem(t, url, false)
	if metrics := get(t, url+"/metrics"); strings.Contains(metrics, series) {
		t.Errorf("once the fan turns again, /metrics has\n%s", metrics)
	}
}

// startAgent runs an agent on an empty node, and returns its URL.
func startAgent(t *testing.T, extra source) string {
	t.Helper()
	dir, address := t.TempDir(), make(chan string, 1)
	findAddress := func(_ []string, attr slog.Attr) slog.Attr {
		if attr.Key == "listen" {
			address <- attr.Value.String()
		}
		return attr
	}
	config := Config{
		NodeName: "n1", Listen: "127.0.0.1:0", Kube: Off, Kmsg: Off, NVMLLibrary: Off, DCGM: Off, FailOn: "fatal", RemedyBudget: "1",
		PodResourcesDir: dir, DevicePluginsDir: dir, ProcRoot: dir, SysRoot: dir, StateDir: filepath.Join(dir, "state"),
		Log: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{ReplaceAttr: findAddress})),
	}
	ended := make(chan error, 1)
	go func() { ended <- run(t.Context(), config, extra) }()
	select {
	case err := <-ended:
		t.Fatal(err)
		return ""
	case listening := <-address:
		t.Cleanup(func() { <-ended })
		return "http://" + listening
	}
}

func awaitProblem(t *testing.T, url string, isWanted bool) (api.GPUs, api.Problem) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		var node api.GPUs
		if err := json.Unmarshal([]byte(get(t, url+"/gpus")), &node); err != nil || node.Problems == nil {
			t.Fatalf("/gpus has no array of problems: %v", err)
		}
		i := slices.IndexFunc(node.Problems, func(p api.Problem) bool { return p.Code == fanStopped.Code })
		switch {
		case isWanted && i >= 0:
			return node, node.Problems[i]
		case !isWanted && i < 0:
			return node, api.Problem{}
		}
	}
	t.Fatalf("gave up waiting for the problem to be shown: %t", isWanted)
	return api.GPUs{}, api.Problem{}
}

func get(t *testing.T, url string) string {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	if err != nil {
		t.Fatal(err)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return string(body)
}
