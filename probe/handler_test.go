package probe

import (
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// byAddress lets cmp compare queries.
var byAddress = cmp.Comparer(func(a, b netip.Addr) bool { return a == b })

// serve puts rawQuery to a handler whose judge gives verdict, and returns the
// reply and what the judge was asked.
func serve(t *testing.T, rawQuery string, verdict model.Verdict) (*httptest.ResponseRecorder, []model.Query) {
	t.Helper()
	var asked []model.Query
	handler := Handler(model.Readiness, func(query model.Query) model.Verdict {
		asked = append(asked, query)
		return verdict
	})
	request := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/probe/ready", nil)
	request.URL.RawQuery = rawQuery
	recorder := httptest.NewRecorder()
	handler.ServeHTTP(recorder, request)
	return recorder, asked
}

func TestOnlyAFailingVerdictIsA503(t *testing.T) {
	for _, test := range []struct {
		verdict      model.Verdict
		status       int
		header, body string
	}{
		{model.Verdict{Outcome: model.OK, Reason: "no fault"}, 200, "ok", "no fault\n"},
		{model.Verdict{Outcome: model.Unknown, Reason: "blind"}, 200, "unknown", "blind\n"},
		{model.Verdict{}, 200, "unknown", "unknown\n"},
		{model.Verdict{Outcome: model.Fail, Reason: "Xid 31\nby \x1b[2J"}, 503, "fail", `Xid 31\x0aby \x1b[2J` + "\n"},
	} {
		got, _ := serve(t, "uid=u", test.verdict)
		if got.Code != test.status || got.Body.String() != test.body {
			t.Errorf("%+v: got %d %q, want %d %q", test.verdict, got.Code, got.Body, test.status, test.body)
		}
		want := http.Header{
			"X-Gpuwitness-Verdict":   {test.header},
			"Content-Type":           {"text/plain; charset=utf-8"},
			"Cache-Control":          {"no-store"},
			"X-Content-Type-Options": {"nosniff"},
		}
		if diff := cmp.Diff(want, got.Header()); diff != "" {
			t.Errorf("%+v: headers (-want +got):\n%s", test.verdict, diff)
		}
	}
}

func TestTheJudgeGetsWhatWasAsked(t *testing.T) {
	for raw, want := range map[string]model.Query{
		"":                          {},
		"uid=&age=&":                {},
		"container=c":               {Who: model.ContainerRef{Container: "c"}},
		"uid=u&uid=u&age=0":         {Who: model.ContainerRef{UID: "u"}, Age: model.Some(time.Duration(0))},
		"scope=Node&fail%2Don=ANY":  {WholeNode: true, FailOn: model.FailOnAny},
		"namespace=n&pod=p%2E1":     {Who: model.ContainerRef{Namespace: "n", Pod: "p.1"}},
		"uid=u&namespace=n&pod=p":   {Who: model.ContainerRef{UID: "u", Namespace: "n", Pod: "p"}},
		"scope=node&age=3153600000": {WholeNode: true, Age: model.Some(maxAge)},
	} {
		want.Check = model.Readiness
		got, asked := serve(t, raw, model.Verdict{})
		if diff := cmp.Diff([]model.Query{want}, asked, byAddress); diff != "" {
			t.Errorf("%q: %s(-want +got):\n%s", raw, got.Body, diff)
		}
	}
}

func TestAMalformedQueryGetsA400ThatNamesTheParameter(t *testing.T) {
	for raw, start := range map[string]string{
		"uid=u&age=-1":                     `age: "-1" is not whole seconds`,
		"uid=u&age=1.5":                    `age: "1.5" is not whole seconds`,
		"uid=u&age=5s":                     `age: "5s" is not whole seconds`,
		"uid=u&age=3153600001":             `age: "3153600001" is not whole seconds`,
		"uid=u&age=99999999999999999999":   "age: ",
		"uid=u&fail-on=all":                `fail-on: "all" is not one of fatal, any`,
		"scope=pod":                        `scope: "pod" is not a scope`,
		"scope=a%0Ab":                      `scope: "a\nb" is not a scope`,
		"scope=node&uid=u":                 "scope: ",
		"scope=node&namespace=n&pod=p":     "scope: ",
		"namespace=n":                      "pod: missing",
		"uid=u&pod=p":                      "namespace: missing",
		"uid=u&uid=v":                      `uid: given as both "u" and "v"`,
		"uid=%zz":                          `uid: invalid URL escape "%zz"`,
		"uid=u;age=3":                      `uid: "u;age=3" has a semicolon`,
		"uid=" + strings.Repeat("u", 254):  "uid: 254 bytes is too long",
		"scope=node&failon=any":            `"failon" is not a parameter; use uid, `,
		"%zz=1":                            `"%zz" is not a parameter`,
		strings.Repeat("x", 1<<20) + "=no": `"xxx`,
	} {
		got, asked := serve(t, raw, model.Verdict{Outcome: model.Fail})
		body := got.Body.String()
		if got.Code != http.StatusBadRequest || !strings.HasPrefix(body, start) || strings.Count(body, "\n") != 1 || len(body) > 200 {
			t.Errorf("%.40q: got %d %q, want 400 and one short line that starts %q", raw, got.Code, body, start)
		}
		if len(asked) > 0 || got.Header().Get(verdictHeader) != "" {
			t.Errorf("%.40q got a verdict", raw)
		}
	}
}

func TestBothEndsAgreeOnTheQuery(t *testing.T) {
	want := model.Query{
		Check:  model.Liveness,
		Who:    model.ContainerRef{UID: "u&1", Namespace: "n;2", Pod: "p=3", Container: "c 4"},
		Age:    model.Some(42 * time.Second),
		FailOn: model.FailOnHardware,
	}
	got, err := parseQuery(model.Liveness, encodeQuery(want))
	if err != nil || got != want {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
}
