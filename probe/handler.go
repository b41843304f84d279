package probe

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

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
		w.Header().Set("Cache-Control", "no-store")
		query, err := parseQuery(check, r.URL.RawQuery)
		if err != nil {
			http.Error(w, oneLine(err.Error()), http.StatusBadRequest)
			return
		}
		verdict := judge(query)
		outcome := cmp.Or(verdict.Outcome, model.Unknown)
		status := http.StatusOK
		if outcome == model.Fail {
			status = http.StatusServiceUnavailable
		}
		w.Header().Set(verdictHeader, string(outcome))
		http.Error(w, oneLine(cmp.Or(verdict.Reason, string(outcome))), status) // a line of plain text, whatever the status
	})
}

// oneLine makes text from elsewhere safe to show as a reason.
func oneLine(text string) string { return plain.Cut(plain.Line(text), maxReason) }

const (
	maxValue = 253 // the longest name in Kubernetes
	maxAge   = 100 * 365 * 24 * time.Hour
)

var parameterNames = []string{"uid", "namespace", "pod", "container", "age", "fail-on", "scope"}

// parseQuery reads a query string. Its errors name the parameter at fault.
func parseQuery(check model.ProbeKind, raw string) (model.Query, error) {
	values, err := parseParameters(raw)
	if err != nil {
		return model.Query{}, err
	}
	query := model.Query{Check: check, Who: model.ContainerRef{
		UID:       values["uid"],
		Namespace: values["namespace"],
		Pod:       values["pod"],
		Container: values["container"],
	}}
	if text, given := values["age"]; given {
		age, err := parseAge(text)
		if err != nil {
			return model.Query{}, fmt.Errorf("age: %w", err)
		}
		query.Age = model.Some(age)
	}
	if text, given := values["fail-on"]; given {
		if query.FailOn, err = model.ParseFailOn(text); err != nil {
			return model.Query{}, fmt.Errorf("fail-on: %w", err)
		}
	}
	if text, given := values["scope"]; given {
		if !strings.EqualFold(text, "node") {
			return model.Query{}, fmt.Errorf("scope: %q is not a scope; use scope=node, or leave it out and name a pod", text)
		}
		query.WholeNode = true
	}
	return query, checkSubject(query)
}

// parseParameters is stricter than url.ParseQuery, since a misspelt parameter
// that was ignored would leave a pod unprotected with nobody told. An empty
// value, which is what an unset variable gives, counts as none.
func parseParameters(raw string) (map[string]string, error) {
	values := make(map[string]string, len(parameterNames))
	for pair := range strings.SplitSeq(raw, "&") {
		if pair == "" {
			continue
		}
		name, value, err := parseParameter(pair)
		if err != nil {
			return nil, err
		}
		if value == "" {
			continue
		}
		if earlier, seen := values[name]; seen && earlier != value {
			return nil, fmt.Errorf("%s: given as both %q and %q; give it once", name, earlier, value)
		}
		values[name] = value
	}
	return values, nil
}

func parseParameter(pair string) (name, value string, err error) {
	name, escaped, _ := strings.Cut(pair, "=")
	if unescaped, err := url.QueryUnescape(name); err == nil {
		name = unescaped
	}
	if !slices.Contains(parameterNames, name) {
		return "", "", fmt.Errorf("%q is not a parameter; use %s", plain.Cut(name, 64), strings.Join(parameterNames, ", "))
	}
	value, err = url.QueryUnescape(escaped)
	switch {
	case err != nil:
		return "", "", fmt.Errorf("%s: %w; a %% must be followed by two hex digits", name, err)
	case len(value) > maxValue:
		return "", "", fmt.Errorf("%s: %d bytes is too long; the most is %d", name, len(value), maxValue)
	case strings.Contains(escaped, ";"):
		return "", "", fmt.Errorf("%s: %q has a semicolon; separate parameters with &", name, value)
	}
	return name, value, nil
}

func parseAge(text string) (time.Duration, error) {
	const most = uint64(maxAge / time.Second)
	seconds, err := strconv.ParseUint(text, 10, 64)
	if err != nil || seconds > most {
		return 0, fmt.Errorf("%q is not whole seconds since the container started, from 0 to %d", text, most)
	}
	return time.Duration(seconds) * time.Second, nil
}

// checkSubject refuses a query that is unclear about whom it asks.
func checkSubject(query model.Query) error {
	who := query.Who
	switch {
	case query.WholeNode && who != model.ContainerRef{}:
		return errors.New("scope: scope=node asks about the whole node; leave out either it, or uid, namespace, pod and container")
	case who.Namespace != "" && who.Pod == "":
		return errors.New("pod: missing; give it together with namespace")
	case who.Pod != "" && who.Namespace == "":
		return errors.New("namespace: missing; give it together with pod")
	}
	return nil
}
