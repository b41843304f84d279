package probe

import (
	"cmp"
	"io"
	"net/http"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

const (
	// verdictHeader tells the agent's 503 from that of anything in between.
	verdictHeader = "X-Gpuwitness-Verdict"

	// maxReason keeps a reason within the 4 KiB of a termination message.
	maxReason = 2048
)

// Handler serves one check, with the verdicts that judge gives.
//
// It answers with one line of text: 503 for a verdict of "fail", and otherwise
// 200. A malformed query gets a 400 that carries no verdict.
func Handler(check model.ProbeKind, judge func(model.Query) model.Verdict) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		query, err := parseQuery(check, r.URL.RawQuery)
		if err != nil {
			reply(w, http.StatusBadRequest, err.Error())
			return
		}
		verdict := judge(query)
		outcome := cmp.Or(verdict.Outcome, model.Unknown)
		status := http.StatusOK
		if outcome == model.Fail {
			status = http.StatusServiceUnavailable
		}
		w.Header().Set(verdictHeader, string(outcome))
		reply(w, status, cmp.Or(verdict.Reason, string(outcome)))
	})
}

func reply(w http.ResponseWriter, status int, text string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, _ = io.WriteString(w, oneLine(text)+"\n") // the caller may have hung up
}

// oneLine makes text from elsewhere safe to show as a reason.
func oneLine(text string) string { return plain.Cut(plain.Line(text), maxReason) }
