package server

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A stuckAgent has one GPU, one incident an hour ago, and a loop that has stopped.
type stuckAgent struct{}

func (stuckAgent) Responds(context.Context) bool { return false }

// Archived has the incident of the snapshot, and two older ones on another GPU.
func (stuckAgent) Archived() iter.Seq[*model.Incident] {
	other := model.GPUName{UUID: "GPU-old"}
	return slices.Values([]*model.Incident{{Serial: 3, ID: "stale copy"}, {Serial: 2, ID: "second", GPU: other}, {Serial: 1, ID: "first", GPU: other}})
}

func (stuckAgent) Snapshot() *health.Snapshot {
	ref := model.ContainerRef{Namespace: "secret-ns", Pod: "secret-pod", UID: "secret-uid", Container: "secret-name"}
	owner := model.Owner{Kind: "Job", Name: "secret-job"}
	device := model.Device{
		UUID: "GPU-2f", PCI: "0000:3b:00", Index: model.Some(2),
		Users: []model.User{{PID: 7, Process: &model.Process{PodUID: ref.UID}}},
	}
	return &health.Snapshot{Snapshot: model.Snapshot{
		GPUs:       []model.GPU{{Device: device, Holders: []model.Holder{{ContainerRef: ref, Owner: owner}}}},
		Unresolved: []model.Claim{{Container: ref}},
		Incidents: []*model.Incident{{
			Serial: 3, ID: "third", GPU: device.Name(), Last: time.Now().Add(-time.Hour), Comm: "secret-process", Lines: []string{"secret line"},
			Containers: []model.Involvement{{ContainerRef: ref, Owner: owner}},
		}},
	}}
}

const (
	loopback = "127.0.0.1:5000"
	outsider = "203.0.113.9:5000"
)

func get(t *testing.T, from, path string) *httptest.ResponseRecorder {
	t.Helper()
	request := httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil)
	request.RemoteAddr = from
	request.Header.Set("X-Forwarded-For", "127.0.0.1")
	response := httptest.NewRecorder()
	New("n1", stuckAgent{}, http.NotFoundHandler(), func(model.Query, model.Verdict) {}).Handler.ServeHTTP(response, request)
	return response
}

func TestOnlyCallersOnTheNodeLearnNames(t *testing.T) {
	for from, isTold := range map[string]bool{loopback: true, "[::1]:5000": true, outsider: false} {
		for _, path := range []string{"/gpus", "/incidents"} {
			if body := get(t, from, path).Body.String(); strings.Contains(body, "secret") != isTold || !strings.Contains(body, "GPU-2f") {
				t.Errorf("%s from %s: %s", path, from, body)
			}
		}
	}
	if status := get(t, outsider, "/incidents?pod=secret-pod").Code; status != http.StatusForbidden {
		t.Errorf("an outsider's guess at a name gets %d", status)
	}
}

func TestIncidentFilters(t *testing.T) {
	for query, matches := range map[string]bool{
		"since=2h": true, "since=3D": true, "since=30m": false, "since=2020-01-01T00:00:00+02:00": true, "since=": true,
		"gpu=2": true, "gpu=gpu-2F": true, "gpu=00000000:3B:00.0": true, "gpu=3": false,
		"namespace=secret-ns&pod=secret-pod": true, "namespace=other&pod=secret-pod": false,
	} {
		response := get(t, loopback, "/incidents?"+query)
		if response.Code != http.StatusOK || strings.Contains(response.Body.String(), "GPU-2f") != matches {
			t.Errorf("%s: %d %s", query, response.Code, response.Body)
		}
	}
}

func TestIncidentsReachIntoTheJournal(t *testing.T) {
	for query, want := range map[string]string{"": "third second first false", "limit=2": "third second true", "gpu=GPU-old&limit=1": "second true"} {
		var answer api.Incidents
		if err := json.Unmarshal(get(t, loopback, "/incidents?"+query).Body.Bytes(), &answer); err != nil {
			t.Fatal(err)
		}
		var ids []string
		for _, incident := range answer.Incidents {
			ids = append(ids, incident.ID)
		}
		if got := fmt.Sprint(strings.Join(ids, " "), " ", answer.Truncated); got != want {
			t.Errorf("%q: got %s, want %s", query, got, want)
		}
	}
}

func TestStuckLoopFailsHealthz(t *testing.T) {
	if status := get(t, loopback, "/healthz").Code; status != http.StatusServiceUnavailable {
		t.Errorf("got %d", status)
	}
}
