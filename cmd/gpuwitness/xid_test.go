package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

func TestEverySpellingOfACodeIsExplainedAlike(t *testing.T) {
	for title, spellings := range map[string][]string{
		"Xid 79 (GPU has fallen off the bus)\n":    {"79", "079", "79,", "Xid79", "XID 79", "xid-79", "xid=79"},
		"SXid 20034 (fatal NVSwitch port error)\n": {"20034", "SXid20034", "sxid 20034"},
		"Xid 999 (unknown code)\n":                 {"999"},
	} {
		for _, spelling := range spellings {
			if got := mustExecute(t, "", append([]string{"xid"}, strings.Fields(spelling)...)...); !strings.HasPrefix(got, title) {
				t.Errorf("%s is explained as %s", spelling, got)
			}
		}
	}
}

func TestACodeIsExplainedWithWhatCanChangeItsVerdict(t *testing.T) {
	for want, args := range map[string][]string{
		"Within 30 seconds after an Xid 13": {"xid", "109"},
		"(reset-gpu)":                       {"xid", "109"},
		"not in the catalog":                {"xid", "999"},
		"The policy file sets this verdict": {"xid", "109", "--policy", savedAs(t, "policy.yaml", "xids: {109: watch}")},
	} {
		if got := mustExecute(t, "", args...); !strings.Contains(got, want) {
			t.Errorf("%q lacks %q:\n%s", args, want, got)
		}
	}
}

func TestTheListHoldsAPolicysOwnCodes(t *testing.T) {
	policy := savedAs(t, "policy.yaml", "xids: {200: {action: reset-gpu, name: new fault}}")
	var list api.Codes
	if err := json.Unmarshal([]byte(mustExecute(t, "", "xid", "-o", "json", "--policy", policy)), &list); err != nil {
		t.Fatal(err)
	}
	first, added, next := list.Codes[0], list.Codes[176], list.Codes[177]
	if first.Code != 1 || added.Name != "new fault" || added.Action != "reset-gpu" || !added.Overridden || added.Known || next.Kind != "sxid" {
		t.Errorf("the list has %+v, %+v and %+v", first, added, next)
	}
	if rows := strings.Count(mustExecute(t, "", "xid", "--policy", policy), "\n"); rows != len(list.Codes)+1 {
		t.Errorf("the table has %d rows for %d codes", rows, len(list.Codes))
	}
}
