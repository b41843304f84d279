package fleet

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const roomForGPUs, roomForIncidents = 5, 15

// History prints the worst GPUs, and then the incidents.
func (v View) History(h *History) {
	scope := h.scope + " in the last " + show.Age(h.Since, v.Now)
	if len(h.Incidents) == 0 {
		answer := "No incidents found" + scope + ". " + show.Count(h.Answered, "agent") + " answered."
		if h.Answered == 0 {
			answer = "No agent answered, and no Event that you may read tells of an incident" + h.scope + "."
		}
		v.Paragraph("", show.Bold, answer)
		v.gaps(h.Gaps)
		return
	}
	kinds := map[string]int{}
	for i := range h.Incidents {
		kinds[classNames[classOf(&h.Incidents[i].Incident.Incident)]]++
	}
	v.Paragraph("", show.Bold, fmt.Sprintf("%s%s: %s.", show.Count(len(h.Incidents), "incident"), scope, tally(kinds, "hardware", "application", "other", "drill")))
	v.worst(h.Worst)
	v.incidents(h.Incidents)
	v.gaps(h.Gaps)
}

var classNames = [...]string{drill: "drill", harmless: "other", applicationBug: "application", warning: "hardware", failure: "hardware"}

func (v View) worst(records []Record) {
	if len(records) == 0 {
		return
	}
	shown := records
	if !v.Wide {
		shown = records[:min(len(records), roomForGPUs)]
	}
	var rows [][]show.Span
	for _, r := range shown {
		row := show.Cells(r.Node, indexOf(r.name), strconv.Itoa(r.Failures), strconv.Itoa(r.Hardware), strconv.Itoa(r.Application), show.Age(r.LastSeen, v.Now), r.Action, r.Cause)
		if v.Wide {
			row = append(row, show.Plain.Text(r.name.UUID))
		}
		rows = append(rows, row)
	}
	v.Line()
	v.Linef(show.Bold, "Worst GPUs")
	v.Table("", v.headings([]string{"NODE", "GPU", "FAILURES", "HARDWARE", "APPLICATION", "LAST", "ACTION", "WORST"}, "UUID"), rows)
	v.more(len(records) - len(shown))
}

func (v View) incidents(incidents []Incident) {
	shown := incidents
	if !v.Wide && len(shown) > roomForIncidents {
		// Every ordinary kill can leave a harmless one, and those must not crowd out the rest.
		shown = slices.DeleteFunc(slices.Clone(shown), func(i Incident) bool { return !i.Drill && i.Action == model.NoAction.String() })
		shown = shown[:min(len(shown), roomForIncidents)]
	}
	var rows [][]show.Span
	for i := range shown {
		incident := &shown[i].Incident.Incident
		gpu, class := gpuOf(incident), classOf(incident)
		row := show.Cells(show.Age(incident.FirstSeen, v.Now), shown[i].Node, indexOf(gpu), classNames[class], incident.Cause, v.whoWasHit(incident))
		if class == failure {
			row[3] = show.Bad.Text(classNames[class])
		}
		if v.Wide {
			row = append(row, show.Cells(strconv.Itoa(incident.Count), incident.Action, incident.FirstSeen.UTC().Format(time.RFC3339), gpu.UUID, shown[i].From)...)
		}
		rows = append(rows, row)
	}
	v.Line()
	v.Linef(show.Bold, "Incidents")
	v.Table("", v.headings([]string{"AGE", "NODE", "GPU", "KIND", "CAUSE", "HIT"}, "COUNT", "ACTION", "FIRST SEEN", "UUID", "FROM"), rows)
	v.more(len(incidents) - len(shown))
}

func (v View) headings(always []string, ifWide ...string) []string {
	if v.Wide {
		return append(always, ifWide...)
	}
	return always
}

func (v View) more(left int) {
	if left > 0 {
		v.Linef(show.Plain, "And %d more (-o wide shows all).", left)
	}
}

// whoWasHit names culprits first.
func (v View) whoWasHit(incident *api.Incident) string {
	if incident.Historic {
		return "(before the agent started)"
	}
	var names []string
	for _, role := range []model.Role{model.Culprit, model.Victim, model.Bystander} {
		for _, c := range incident.Containers {
			if c.Role == role.String() {
				name := cmp.Or(strings.Trim(c.Namespace+"/"+cmp.Or(c.Pod, c.UID), "/"), "a pod")
				names = append(names, name+" ("+c.Role+")")
			}
		}
	}
	if v.Wide {
		return strings.Join(names, ", ")
	}
	return show.Some(names, 1)
}
