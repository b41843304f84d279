package main

import (
	"encoding/csv"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/report"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

func reportOnADay(t *testing.T, objects ...runtime.Object) report.Report {
	t.Helper()
	c := fakecluster.Start(t, append(objects, fleetNode("a", 8), fleetNode("b", 8))...)
	return answerOf[report.Report](t, c, "report", "--since", hoursBack(24).Format(time.RFC3339))
}

func TestReportCountsEachGPUsHoursOnce(t *testing.T) {
	onlyAnAddress := func(i *v1alpha1.GPUIncident) { i.Spec.Device.UUID, i.Spec.Device.Serial = "", "" }
	tested := repaired(v1alpha1.Repair{Step: v1alpha1.Done, Tried: v1alpha1.Resetting, Since: *hoursBack(2)})
	for name, test := range map[string]struct {
		incidents []runtime.Object
		hours     float64
		lasts     bool
		recovered int
	}{
		"overlaps":           {[]runtime.Object{keptFailure("a", 1, 10, wellSince(6)), keptFailure("a", 1, 9, wellSince(8)), keptFailure("a", 1, 7, wellSince(5))}, 5, false, 1},
		"twice":              {[]runtime.Object{keptFailure("a", 1, 10, wellSince(9)), keptFailure("a", 1, 7, wellSince(5))}, 3, false, 2},
		"two GPUs":           {[]runtime.Object{keptFailure("a", 1, 10, wellSince(6)), keptFailure("a", 2, 10, wellSince(6))}, 8, false, 2},
		"its UUID lost":      {[]runtime.Object{keptFailure("a", 1, 10, wellSince(6)), keptFailure("a", 1, 9, wellSince(6), onlyAnAddress)}, 4, false, 1},
		"into the window":    {[]runtime.Object{keptFailure("a", 1, 100, wellSince(20))}, 4, false, 1},
		"before the window":  {[]runtime.Object{keptFailure("a", 1, 100, wellSince(30))}, 0, false, 0},
		"its node went":      {[]runtime.Object{keptFailure("gone", 1, 10, goneSince(7))}, 3, false, 0},
		"it went afterwards": {[]runtime.Object{keptFailure("gone", 1, 10, wellSince(9), goneSince(7))}, 1, false, 1},
		"it went unnoticed":  {[]runtime.Object{keptFailure("gone", 1, 10)}, 0, false, 0},
		"tested afterwards":  {[]runtime.Object{keptFailure("a", 1, 10, wellSince(6), tested)}, 8, false, 1},
		"only degraded":      {[]runtime.Object{keptFailure("a", 1, 10, overheated)}, 0, false, 0},
		"a clock ahead":      {[]runtime.Object{keptFailure("a", 1, -5)}, 0, false, 0},
		"still failed":       {[]runtime.Object{keptFailure("a", 1, 10), keptFailure("a", 1, 9, wellSince(8))}, 10, true, 0},
		"well, but isolated": {[]runtime.Object{keptFailure("a", 1, 10, wellSince(6), repaired(v1alpha1.Repair{Step: v1alpha1.Testing}))}, 10, true, 0},
	} {
		r := reportOnADay(t, test.incidents...)
		if test.lasts {
			test.hours = (time.Duration(test.hours)*time.Hour + r.Until.Sub(testsBegan)).Hours()
		}
		if r.GPUHoursLost != test.hours || r.TimeToRecover.Recovered != test.recovered {
			t.Errorf("%s: %v hours and %d recovered, want %v and %d", name, r.GPUHoursLost, r.TimeToRecover.Recovered, test.hours, test.recovered)
		}
	}
}

func TestReportRanksTheWorstAndTimesWholeOutages(t *testing.T) {
	r := reportOnADay(t, keptFailure("a", 1, 30, wellSince(23)), keptFailure("b", 9, 10, wellSince(8)), keptFailure("b", 10, 10, wellSince(7)),
		keptFailure("b", 11, 3, overheated), keptFailure("gone", 17, 2))
	var got []string
	for _, node := range r.Nodes {
		got = append(got, fmt.Sprintf("%s %v", node.Node, node.Loss))
	}
	for _, gpu := range r.GPUs {
		got = append(got, gpu.Serial)
	}
	if diff := cmp.Diff([]string{"b {5 2 3}", "a {1 1 1}", "gone {0 1 1}", "SN10", "SN9", "SN1", "SN17", "SN11"}, got); diff != "" {
		t.Error(diff)
	}
	if diff := cmp.Diff(report.Recovery{Recovered: 3, MedianSeconds: new(3 * 3600.0), LongestSeconds: new(7 * 3600.0)}, r.TimeToRecover); diff != "" {
		t.Error(diff)
	}
	wantInOrder(t, strings.Join(r.Notes, " "), "No agent runs on a, b", "Nothing says when gone left", "Applications' own faults")
}

func TestReportListsAGPUUntilItIsReplacedOrBackInService(t *testing.T) {
	replace, replaced := asking("replace-gpu"), func(i *v1alpha1.GPUIncident) { i.Spec.Progress.ReplacedBy = "GPU-new" }
	escalated := func(step v1alpha1.Step) keptChange { return repaired(v1alpha1.Repair{Step: step, IsEscalated: true}) }
	r := reportOnADay(t,
		keptFailure("a", 1, 900, replace), keptFailure("a", 1, 5, replace),
		keptFailure("gone", 2, 800, replace, goneSince(700)),
		keptFailure("a", 3, 700, wellSince(600), escalated(v1alpha1.AwaitingReplacement)),
		keptFailure("gone", 4, 600, wellSince(500), escalated(v1alpha1.Done), goneSince(400)),
		keptFailure("b", 9, 9, replace, replaced), keptFailure("b", 10, 9, wellSince(1), replaced, escalated(v1alpha1.Testing)),
		keptFailure("b", 11, 9, replace, wellSince(1)), keptFailure("b", 12, 9, wellSince(1), escalated(v1alpha1.Done)), keptFailure("b", 13, 9))
	var got []string
	for _, due := range r.Replace {
		got = append(got, fmt.Sprint(due.Serial, " ", due.IsEscalated, due.IsNodeGone))
	}
	if diff := cmp.Diff([]string{"SN1 false false", "SN2 false true", "SN3 true false", "SN4 true true"}, got); diff != "" {
		t.Error(diff)
	}
}

func TestReportKeepsTextTextInEveryFormat(t *testing.T) {
	c := fakecluster.Start(t, keptFailure("gone", 1, 5, asking("replace-gpu"), goneSince(1), func(i *v1alpha1.GPUIncident) {
		i.Spec.Device.Serial, i.Spec.Device.Model = "=1+1", " @SUM(1);-2"
		i.Spec.Cause, i.Spec.Evidence = "a|b <b>[c](d)\n\x1b[2J", "+ECC\r\n```\n<img>\x1b[2J"
	}))
	for _, format := range []string{"", "wide", "csv", "markdown", "json", "yaml"} {
		if output := outputOf(t, c, "report", "-o", format); strings.ContainsAny(output, "\x1b\r") || !strings.Contains(output, "=1+1") {
			t.Errorf("-o %q has a control character, or no serial: %q", format, output)
		}
	}
	wantInOrder(t, outputOf(t, c, "report"), "4.00 GPU-hours lost", "1 to replace", "=1+1 gone (gone) GPU 1", "Worst nodes", "gone 4.00 1 1")
	wantInOrder(t, outputOf(t, c, "report", "-o", "Markdown"), `| a\|b &lt;b>\[c\](d)\\x0a\\x1b\[2J |`, "````text +ECC ``` <img>\\x1b[2J ````")

	rows, err := csv.NewReader(strings.NewReader(outputOf(t, c, "report", "-o", "csv"))).ReadAll()
	if err != nil {
		t.Fatal(err)
	}
	due := rows[slices.IndexFunc(rows, func(row []string) bool { return row[0] == "replace" })]
	for column, want := range map[string]string{"serial": "'=1+1", "model": "' @SUM(1);'-2", "evidence": "'+ECC\n```\n<img>\\x1b[2J"} {
		if got := due[slices.Index(rows[0], column)]; got != want {
			t.Errorf("the %s is %q, want %q", column, got, want)
		}
	}
	wantOneError(t, "is not one of json", slices.Concat([]string{"report", "-o", "xml"}, c.Flags())...)
}
