package server

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const archiveWait = 5 * time.Second

func (r routes) incidents(w http.ResponseWriter, request *http.Request) {
	audience := audienceOf(request)
	wanted, err := parseFilter(request.URL.RawQuery, time.Now())
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	if audience != api.OnNode && (wanted.namespace != "" || wanted.pod != "") {
		http.Error(w, "namespace and pod would reveal pod names: only callers on the node may filter by them", http.StatusForbidden)
		return
	}
	found, err := r.find(request.Context(), wanted)
	if err != nil {
		w.Header().Set("Retry-After", "5")
		http.Error(w, "too many callers are reading the journal: try again", http.StatusTooManyRequests)
		return
	}
	answer := api.Incidents{Incidents: []api.Incident{}, Truncated: len(found) > wanted.limit}
	for _, incident := range found[:min(len(found), wanted.limit)] {
		answer.Incidents = append(answer.Incidents, api.IncidentOf(incident, audience))
	}
	writeJSON(w, answer)
}

// find returns the newest incidents that match, and more than the limit if there are.
func (r routes) find(ctx context.Context, wanted filter) (found []*model.Incident, err error) {
	inMemory := map[uint64]bool{}
	for _, incident := range r.agent.Snapshot().Incidents {
		inMemory[incident.Serial] = true
		if wanted.matches(incident) {
			found = append(found, incident)
		}
	}
	if archive := r.agent.Archived(); archive != nil {
		ctx, cancel := context.WithTimeout(ctx, archiveWait)
		defer cancel()
		if err := r.archiveReads.Wait(ctx); err != nil {
			return nil, err
		}
		enough := len(found) + wanted.limit + 1
		for incident := range archive {
			if !inMemory[incident.Serial] && wanted.matches(incident) {
				found = append(found, incident)
			}
			if len(found) == enough {
				break
			}
		}
	}
	slices.SortFunc(found, func(a, b *model.Incident) int { return cmp.Compare(b.Serial, a.Serial) })
	return found, nil
}
