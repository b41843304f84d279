package server

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// A filter is the query of /incidents. What is empty matches all.
type filter struct {
	since               time.Time
	gpu, namespace, pod string
	limit               int
}

const defaultLimit, highestLimit = 1000, 10_000

func parseFilter(rawQuery string, now time.Time) (filter, error) {
	f := filter{limit: defaultLimit}
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return f, fmt.Errorf("the query %s is malformed: %w", quote(rawQuery), err)
	}
	for name, values := range query {
		value := strings.TrimSpace(values[0])
		if len(slices.Compact(values)) > 1 {
			return f, fmt.Errorf("%s is given more than once: give one value", quote(name))
		}
		switch name {
		case "since":
			since, ok := api.ParseSince(value, now)
			if !ok && value != "" {
				return f, fmt.Errorf("since=%s is neither a duration such as 90m or 3d, nor a time such as 2026-01-02T15:04:05Z", quote(value))
			}
			f.since = since
		case "limit":
			if f.limit, err = strconv.Atoi(cmp.Or(value, strconv.Itoa(defaultLimit))); err != nil || f.limit < 1 || f.limit > highestLimit {
				return f, fmt.Errorf("limit=%s is not a whole number from 1 to %d", quote(value), highestLimit)
			}
		case "gpu":
			f.gpu = value
		case "namespace":
			f.namespace = value
		case "pod":
			f.pod = value
		default:
			return f, fmt.Errorf("%s is not a filter: use since, gpu, namespace, pod or limit", quote(name))
		}
	}
	return f, nil
}

func quote(text string) string { return strconv.Quote(plain.Cut(text, 64)) }

func (f filter) matchesEpisode(episode model.Episode) bool {
	if !episode.Lasts() && episode.Until.Before(f.since) || f.gpu != "" && !episode.GPU.Matches(f.gpu) {
		return false
	}
	return f.namespace == "" && f.pod == "" || episode.Touches(f.namespace, f.pod)
}

func (f filter) matches(incident *model.Incident) bool {
	if incident.Last.Before(f.since) || f.gpu != "" && !incident.GPU.Matches(f.gpu) {
		return false
	}
	return f.namespace == "" && f.pod == "" || slices.ContainsFunc(incident.Containers, func(c model.Involvement) bool {
		return (f.namespace == "" || c.Namespace == f.namespace) && (f.pod == "" || c.Pod == f.pod)
	})
}
