package pending

import (
	"regexp"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// A Clause is one part of the scheduler's message: so many nodes, for this cause.
type Clause struct {
	Nodes int    `json:"nodes"`
	Cause string `json:"cause"`
	// Resource is what the nodes lack, if the cause is "insufficient".
	Resource string `json:"resource,omitempty"`
	// text has the scheduler's own words.
	text string
}

// The causes of clauses.
const (
	clauseInsufficient  = "insufficient"
	clauseTaint         = "taint"
	clauseSelector      = "selector"
	clauseAffinity      = "affinity"
	clauseAntiAffinity  = "anti-affinity"
	clauseSpread        = "spread"
	clauseUnschedulable = "unschedulable"
	clausePorts         = "ports"
	clauseVolume        = "volume"
	clauseDRA           = "dra"
	clauseOther         = "other"
)

// wordings gives the cause of a clause. The first match wins, so those that quote
// a name of the user's choice come before those that such a name could match.
var wordings = []struct {
	cause   string
	pattern *regexp.Regexp
}{
	{clauseTaint, regexp.MustCompile(`(?i)^node\(s\) had (untolerated )?taint`)},
	{clauseOther, regexp.MustCompile(`(?i)^node\(s\) didn't satisfy plugin`)},
	{clauseVolume, regexp.MustCompile(`(?i)persistentvolume|ReadWriteOncePod|CSI driver|^PVC |pvc\(s\)`)},
	{
		clauseDRA,
		regexp.MustCompile(`(?i)resource ?claim|cannot allocate all claims|device ?class|allocate devices|resource pools|^claim \S+, request `),
	},
	{clauseVolume, regexp.MustCompile(`(?i)volume (node affinity|count|zone)|persistent volumes|free storage|no available disk|storageclass`)},
	{clauseSelector, regexp.MustCompile(`(?i)node affinity|node selector|pod affinity terms conflict`)},
	{clauseAntiAffinity, regexp.MustCompile(`(?i)anti-affinity rules`)},
	{clauseAffinity, regexp.MustCompile(`(?i)pod affinity`)},
	{clauseSpread, regexp.MustCompile(`(?i)topology spread`)},
	{clauseUnschedulable, regexp.MustCompile(`(?i)were unschedulable`)},
	{clausePorts, regexp.MustCompile(`(?i)free ports`)},
}

var (
	opening = regexp.MustCompile(`\d+/(\d+) nodes are (?:un)?available:? ?`)
	// tail begins what the scheduler tried next. Its own list of nodes is about
	// preemption, and is never counted.
	tail         = regexp.MustCompile(`(?:^|[.,] ?| )(?:preemption:|no new claims to deallocate|still not schedulable|deallocation of ResourceClaim)|\. `)
	nextClause   = regexp.MustCompile(`^, \d+ `)
	counted      = regexp.MustCompile(`^(\d{1,9}) (.+)$`)
	insufficient = regexp.MustCompile(`^(?i:insufficient) (\S+)$`)
)

// cutMark ends an Event's message that was cut to 1,024 bytes.
const cutMark = " ..."

// A message is what the scheduler said, when it last tried to place the pod.
type message struct {
	text, reason string
	time         time.Time
	nodes        int // how many the cluster had
	clauses      []Clause
	// isCut says that clauses are missing from its end.
	isCut bool
}

// parsed returns the message with the clauses of its text, in the wording of any version.
// One that lists no nodes has none.
func (m message) parsed() message {
	text := strings.Join(strings.Fields(m.text), " ")
	found := opening.FindStringSubmatchIndex(text)
	if found == nil || strings.Contains(text[:found[0]], "preemption:") {
		return m
	}
	m.nodes, _ = strconv.Atoi(text[found[2]:found[3]])
	list, wasCut := strings.CutSuffix(text[found[1]:], cutMark)
	if end := tail.FindStringIndex(list); end != nil {
		list, wasCut = list[:end[0]], false
	}
	parts := splitClauses(strings.TrimRight(list, ". "))
	if m.isCut = wasCut; wasCut && len(parts) > 0 {
		// Half a clause could name the wrong resource. Half a taint is still known to be one.
		if last := m.read(parts[len(parts)-1]); last.Cause == clauseOther || last.Cause == clauseInsufficient {
			parts = parts[:len(parts)-1]
		}
	}
	for _, part := range parts {
		m.clauses = append(m.clauses, m.read(part))
	}
	return m
}

// splitClauses cuts at each comma that is followed by a count, and is not inside
// a taint's braces.
func splitClauses(list string) []string {
	var parts []string
	start, inBraces := 0, false
	for i := range len(list) {
		switch list[i] {
		case '{', '}':
			inBraces = list[i] == '{'
		case ',':
			if !inBraces && nextClause.MatchString(list[i:min(i+16, len(list))]) {
				parts, start = append(parts, list[start:i]), i+len(", ")
			}
		}
	}
	if start < len(list) {
		parts = append(parts, list[start:])
	}
	return parts
}

// read gives a clause its cause. One without a count turned the pod away before
// any node was tried, so it is about all of them.
func (m message) read(text string) Clause {
	nodes := m.nodes
	if found := counted.FindStringSubmatch(text); found != nil {
		nodes, _ = strconv.Atoi(found[1])
		text = found[2]
	}
	if found := insufficient.FindStringSubmatch(text); found != nil {
		return Clause{nodes, clauseInsufficient, found[1], text}
	}
	if strings.EqualFold(text, "Too many pods") {
		return Clause{nodes, clauseInsufficient, "pods", text}
	}
	for _, wording := range wordings {
		if wording.pattern.MatchString(text) {
			return Clause{Nodes: nodes, Cause: wording.cause, text: text}
		}
	}
	return Clause{Nodes: nodes, Cause: clauseOther, text: text}
}

// lastAttempt prefers the pod's condition: the Event expires, and is cut short.
func lastAttempt(pod *corev1.Pod, events []*corev1.Event) message {
	var m message
	if scheduled := capacity.PodCondition(pod, corev1.PodScheduled); scheduled.Status != corev1.ConditionTrue {
		m = message{text: scheduled.Message, reason: scheduled.Reason, time: scheduled.LastTransitionTime.UTC()}
	}
	event := latest(events, func(event *corev1.Event) bool {
		return event.Reason == "FailedScheduling" && !isFromKarpenter(event) || event.Reason == corev1.PodReasonUnschedulable // KAI's
	})
	if event != nil && (m.text == "" || m.text == event.Message) {
		// The condition's time is that of the first refusal, whatever it says now.
		m.text, m.time = event.Message, cluster.LastSeen(event)
	}
	return m.parsed()
}

func (m message) evidence() finding.Evidence {
	text, _, _ := strings.Cut(m.text, " preemption: 0/")
	text = strings.TrimSuffix(strings.TrimSuffix(text, " no new claims to deallocate,"), " still not schedulable,")
	text = "The scheduler said: " + quotation(text)
	if m.isCut {
		text += " (The Event was cut short, so clauses are missing.)"
	}
	return finding.Evidence{Time: m.time, Text: text}
}

// count adds up the nodes of the clauses with this cause and resource.
func (m message) count(cause string, resource corev1.ResourceName) int {
	nodes := 0
	for _, clause := range m.clauses {
		if clause.Cause == cause && clause.Resource == string(resource) {
			nodes += clause.Nodes
		}
	}
	return nodes
}

func (m message) mentions(cause string) bool { return m.count(cause, "") > 0 }
