package health

import (
	"fmt"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A link's errors keep rising if so many come, over so many readings, within this time. A
// high count that stands still is history, and one burst is what a peer's reset leaves.
const (
	manyLinkErrors  = 100
	manyLinkRises   = 3
	linkErrorWindow = 10 * time.Minute
)

// linkErrors is the recent history of one NVLink's error count.
type linkErrors struct {
	count model.Optional[uint64]
	rises rises
}

func (t *Tracker) observeLinkErrors(g *gpu, links []model.NVLink, at model.Uptime) {
	var rising []string
	for _, link := range links {
		if !link.Errors.Known {
			continue
		}
		known := g.linkErrors[link.Index]
		by := growth(known.count, link.Errors)
		if known.count = link.Errors; by > 0 && link.Up {
			if known.rises.add(at, by, linkErrorWindow) >= manyLinkErrors && len(known.rises) >= manyLinkRises {
				rising = append(rising, fmt.Sprint(link.Index))
			}
		}
		g.linkErrors[link.Index] = known
	}
	if len(rising) == 0 {
		t.expire(g.problems, nvlinkErrors)
		return
	}
	t.report(g.problems, resultOf(nvlinkErrors, true, "Errors keep rising on NVLink "+strings.Join(rising, ", ")+"."), at)
}
