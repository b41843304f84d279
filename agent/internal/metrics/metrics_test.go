package metrics

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestThePodsWithAProblemShareOneSeriesAndAreNamedOnlyOnTheNode(t *testing.T) {
	snapshot := &health.Snapshot{}
	for _, name := range []string{"secret-a", "secret-b"} {
		snapshot.Problems = append(snapshot.Problems, model.Problem{
			Check: model.Check{Code: "restart-stuck"}, Subject: model.Subject{Kind: model.SubjectPod, ID: name}, Private: name,
		})
	}
	answer := httptest.NewRecorder()
	exporter := New("n1", true, func() State { return State{Snapshot: snapshot} })
	exporter.Authorized.ServeHTTP(answer, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/metrics", nil))
	if text := answer.Body.String(); strings.Count(text, "restart-stuck") != 1 || strings.Contains(text, "secret") {
		t.Errorf("/metrics has:\n%s", text)
	}
	for audience, isNamed := range map[api.Audience]bool{api.OnNode: true, api.Outside: false} {
		text, err := json.Marshal(api.GPUsOf("n1", &snapshot.Snapshot, audience))
		if err != nil || strings.Contains(string(text), "secret") != isNamed {
			t.Errorf("/gpus has %s (%v)", text, err)
		}
	}
}
