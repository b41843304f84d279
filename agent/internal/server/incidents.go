package server

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"iter"
	"net/http"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const archiveWait = 5 * time.Second

func (s *Server) incidents(w http.ResponseWriter, request *http.Request) {
	audience := connOf(request).audience()
	wanted, err := parseFilter(request.URL.RawQuery, time.Now())
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	if audience != api.OnNode && (wanted.namespace != "" || wanted.pod != "") {
		http.Error(w, "namespace and pod would reveal pod names: only callers on the node may filter by them", http.StatusForbidden)
		return
	}
	archive := s.Agent.Archived()
	if archive != nil {
		ctx, cancel := context.WithTimeout(request.Context(), archiveWait)
		defer cancel()
		if s.archiveReads[audience].Wait(ctx) != nil {
			replyBusy(w)
			return
		}
	}
	setContentType(w, "application/json")
	snapshot := s.Agent.Snapshot()
	_ = writeIncidents(w, newestFirst(snapshot.Incidents, archive), snapshot.Episodes, wanted, audience) // it fails only if the caller has gone
}

// newestFirst merges the incidents in memory with those of the journal, which may
// be nil. Of one that is in both, memory has the later state.
func newestFirst(inMemory []*model.Incident, archive iter.Seq[*model.Incident]) iter.Seq[*model.Incident] {
	sorted := slices.SortedFunc(slices.Values(inMemory), func(a, b *model.Incident) int { return cmp.Compare(b.Serial, a.Serial) })
	if archive == nil {
		return slices.Values(sorted)
	}
	return func(yield func(*model.Incident) bool) {
		rest := sorted
		for archived := range archive {
			isInMemory := false
			for ; len(rest) > 0 && rest[0].Serial >= archived.Serial; rest = rest[1:] {
				isInMemory = rest[0].Serial == archived.Serial
				if !yield(rest[0]) {
					return
				}
			}
			if !isInMemory && !yield(archived) {
				return
			}
		}
		slices.Values(rest)(yield)
	}
}

// writeIncidents writes an api.Incidents, and holds only one incident at a time.
func writeIncidents(w io.Writer, incidents iter.Seq[*model.Incident], episodes []model.Episode, wanted filter, audience api.Audience) error {
	const indent = "    "
	var one bytes.Buffer
	encoder := json.NewEncoder(&one)
	encoder.SetIndent(indent, "  ")
	encoder.SetEscapeHTML(false)
	out := bufio.NewWriterSize(w, 16<<10) // it keeps the first error, for a later write to return
	_, _ = out.WriteString("{\n  \"incidents\": [")
	count, separator, end, isTruncated := 0, "\n", "]", false
	for incident := range incidents {
		if !wanted.matches(incident) {
			continue
		}
		if count++; count > wanted.limit {
			isTruncated = true
			break
		}
		one.Reset()
		one.WriteString(separator + indent)
		if err := encoder.Encode(api.IncidentOf(incident, audience)); err != nil {
			return err
		}
		if _, err := out.Write(bytes.TrimSuffix(one.Bytes(), []byte("\n"))); err != nil {
			return err
		}
		separator, end = ",\n", "\n  ]"
	}
	_, _ = out.WriteString(end)
	if problems := matchingEpisodes(episodes, wanted, audience); len(problems) > 0 {
		one.Reset()
		one.WriteString(",\n  \"problems\": ")
		encoder.SetIndent("  ", "  ")
		if err := encoder.Encode(problems[:min(len(problems), wanted.limit)]); err != nil {
			return err
		}
		_, _ = out.Write(bytes.TrimSuffix(one.Bytes(), []byte("\n")))
		isTruncated = isTruncated || len(problems) > wanted.limit
	}
	if isTruncated {
		_, _ = out.WriteString(",\n  \"truncated\": true")
	}
	_, _ = out.WriteString("\n}\n")
	return out.Flush()
}

// matchingEpisodes returns the newest first.
func matchingEpisodes(episodes []model.Episode, wanted filter, audience api.Audience) (matching []api.Episode) {
	for _, episode := range slices.Backward(episodes) {
		if wanted.matchesEpisode(episode) {
			matching = append(matching, api.EpisodeOf(episode, audience))
		}
	}
	return matching
}

func setContentType(w http.ResponseWriter, contentType string) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
}
