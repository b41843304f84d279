package fleet

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

const roomForGPUs, roomForIncidents = 5, 15

// History prints the worst GPUs, the incidents, and then the problems.
func (v View) History(h *History) {
	scope := h.scope + " in the last " + show.Age(h.Since, v.Now)
	if len(h.Incidents)+len(h.Problems) == 0 {
		answer := "No incidents found" + scope + ", and no lasting problem. " + show.Count(h.Answered, "agent") + " answered."
		if h.Answered == 0 {
			answer = "No agent answered, and nothing else that you may read tells of an incident" + h.scope + "."
		}
		v.Paragraph("", show.Bold, answer)
		v.gaps(h.Gaps)
		return
	}
	kinds := map[string]int{}
	for i := range h.Incidents {
		kinds[classNames[classOf(&h.Incidents[i].Incident.Incident)]]++
	}
	switch incidents, problems := show.Count(len(h.Incidents), "incident"), show.Count(len(h.Problems), "lasting problem"); {
	case len(h.Incidents) == 0:
		v.Paragraph("", show.Bold, problems+scope+", and no incident.")
	case len(h.Problems) == 0:
		v.Paragraph("", show.Bold, incidents+scope+": "+tally(kinds, incidentKinds...)+".")
	default:
		v.Paragraph("", show.Bold, incidents+scope+": "+tally(kinds, incidentKinds...)+". Also "+problems+".")
	}
	v.worst(h.Worst)
	v.incidents(h.Incidents)
	v.episodes(h.Problems)
	v.gaps(h.Gaps)
}

var incidentKinds = []string{"hardware", "application", "other", "drill"}

var classNames = [...]string{drill: "drill", harmless: "other", applicationBug: "application", warning: "hardware", failure: "hardware"}

func (v View) worst(records []Record) {
	if len(records) == 0 {
		return
	}
	shown := fitting(v, records, roomForGPUs)
	var rows [][]show.Span
	for _, r := range shown {
		row := show.Cells(r.Node, indexOf(r.name), strconv.Itoa(r.Failures), strconv.Itoa(r.Hardware), strconv.Itoa(r.Application),
			show.Age(r.LastSeen, v.Now), r.Action, r.Cause, r.Serial)
		if v.Wide {
			row = append(row, show.Plain.Text(r.name.UUID))
		}
		rows = append(rows, row)
	}
	v.Line()
	v.Linef(show.Bold, "Worst GPUs")
	v.Table(v.headings([]string{"NODE", "GPU", "FAILURES", "HARDWARE", "APPLICATION", "LAST", "ACTION", "WORST", "SERIAL"}, "UUID"), rows)
	v.more(len(records) - len(shown))
}

func (v View) incidents(incidents []Incident) {
	if len(incidents) == 0 {
		return
	}
	shown := incidents
	if !v.Wide && len(shown) > roomForIncidents {
		// Every ordinary kill can leave a harmless one, and those must not crowd out the rest.
		shown = slices.DeleteFunc(slices.Clone(shown), func(i Incident) bool { return !i.Drill && i.Action == model.NoAction.String() })
		shown = shown[:min(len(shown), roomForIncidents)]
	}
	var entries []entry
	for _, incident := range shown {
		entries = append(entries, entriesOf(incident)...)
	}
	slices.SortStableFunc(entries, func(a, b entry) int { return b.FirstSeen.Compare(a.FirstSeen) })
	var rows [][]show.Span
	for _, e := range entries {
		incident := &e.Incident.Incident
		gpu, class := incident.GPUName(), classOf(&incident.Incident)
		row := show.Cells(show.Age(e.FirstSeen, v.Now), e.Node, indexOf(gpu), classNames[class], e.Cause+e.more, v.whoWasHit(&incident.Incident))
		if class == failure {
			row[3] = show.Bad.Text(classNames[class])
		}
		if v.Wide {
			row = append(row, show.Cells(strconv.Itoa(e.Count), e.Action, e.FirstSeen.UTC().Format(time.RFC3339), gpu.UUID, string(e.Repair), e.From)...)
		}
		rows = append(rows, row)
	}
	v.Line()
	v.Linef(show.Bold, "Incidents")
	v.Table(v.headings([]string{"AGE", "NODE", "GPU", "KIND", "CAUSE", "HIT"}, "COUNT", "ACTION", "FIRST SEEN", "UUID", "REPAIR", "FROM"), rows)
	v.more(len(incidents) - len(shown))
}

// sameMoment is how far apart the lines that one fault prints may be.
const sameMoment = 5 * time.Second

// An entry is one row of the table: an incident, or one of its faults.
type entry struct {
	Incident
	// more follows the cause: how often it came, and what came with it.
	more string
}

// entriesOf dates an incident by its cause, and gives a row to each other fault that came at
// another moment. Faults that ask for no action, such as the driver's clean-up, are left out.
func entriesOf(incident Incident) []entry {
	signalOf := func(f api.Tally) model.Signal { return model.Signal{Kind: model.FaultKind(f.Kind), Code: f.Code} }
	at := slices.IndexFunc(incident.Faults, func(f api.Tally) bool { // a title starts with its signal
		return strings.HasPrefix(incident.Cause+" ", signalOf(f).String()+" ")
	})
	if at < 0 {
		return []entry{{Incident: incident}}
	}
	entryOf := func(f api.Tally) entry {
		e := entry{Incident: incident}
		if e.FirstSeen = cmp.Or(f.FirstSeen, e.FirstSeen); f.Count > 1 {
			e.more = fmt.Sprintf(", %d times", f.Count)
		}
		return e
	}
	main := entryOf(incident.Faults[at])
	var others []entry
	for i, f := range incident.Faults {
		known, e := xid.Policy{}.Diagnose(model.Fault{Signal: signalOf(f)}, ""), entryOf(f)
		switch {
		case i == at, known.Action == model.NoAction:
		case e.FirstSeen.Sub(main.FirstSeen).Abs() <= sameMoment:
			main.more += ", with " + signalOf(f).String()
		default:
			e.Cause, e.Codes, e.Count, e.Containers = known.Title(), []int{f.Code}, f.Count, nil
			e.Reach, e.State, e.Action = known.Reach.String(), known.State.String(), known.Action.String()
			main.Count -= f.Count
			others = append(others, e)
		}
	}
	return append(others, main)
}

func (v View) episodes(episodes []Episode) {
	if len(episodes) == 0 {
		return
	}
	const room, longestMessage = 10, 70
	shown := episodes
	if !v.Wide {
		// Those that last come first, however old.
		shown = slices.SortedStableFunc(slices.Values(episodes), func(a, b Episode) int { return finding.FalseFirst(a.isOver(), b.isOver()) })
	}
	shown = fitting(v, shown, room)
	var rows [][]show.Span
	for _, e := range shown {
		device, lasted, message := e.Subject.ID, show.Warning.Text("ongoing"), e.Message
		if e.isOnGPU() {
			device = "GPU " + indexOf(e.gpuName())
		}
		if e.isOver() {
			lasted = show.Plain.Text(show.Age(e.Since, e.ended()))
		}
		if !v.Wide {
			message = plain.Cut(message, longestMessage)
		}
		if !v.Wide && e.Serial != "" && e.State == model.Failed.String() {
			device += " (serial " + e.Serial + ")"
		}
		row := slices.Insert(show.Cells(show.Age(e.Since, v.Now), e.Node, device, e.Layer, e.Code, message), 1, lasted)
		if v.Wide {
			row = append(row, show.Cells(strings.Join(podsAmong(e.Containers), ", "), e.Serial, e.From)...)
		}
		rows = append(rows, row)
	}
	v.Line()
	v.Linef(show.Bold, "Problems")
	v.Table(v.headings([]string{"AGE", "LASTED", "NODE", "DEVICE", "KIND", "PROBLEM", "MESSAGE"}, "PODS", "SERIAL", "FROM"), rows)
	v.more(len(episodes) - len(shown))
}

// whoWasHit names culprits first. Bystanders were not harmed, so only the wide view has them.
func (v View) whoWasHit(incident *api.Incident) string {
	if incident.Historic {
		return "(before the agent started)"
	}
	var names []string
	for _, role := range []model.Role{model.Culprit, model.Victim, model.Bystander} {
		for _, c := range incident.Containers {
			if c.Role == role.String() && (v.Wide || role != model.Bystander) {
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
