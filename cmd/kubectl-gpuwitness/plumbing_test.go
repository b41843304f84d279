package main

import (
	"bytes"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/version"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

// outputOf runs a command that must succeed, and say nothing on stderr.
func outputOf(tb testing.TB, c *fakecluster.Cluster, args ...string) string {
	tb.Helper()
	var stdout, stderr bytes.Buffer
	if code := execute(tb.Context(), slices.Concat(args, c.Flags()), &stdout, &stderr); code != 0 || stderr.Len() > 0 {
		tb.Fatalf("%q: exit code %d: %s", args, code, &stderr)
	}
	return stdout.String()
}

func answerOf[Answer any](t *testing.T, c *fakecluster.Cluster, args ...string) (answer Answer) {
	t.Helper()
	if err := json.Unmarshal([]byte(outputOf(t, c, append(args, "-o", "json")...)), &answer); err != nil {
		t.Fatal(err)
	}
	return answer
}

// wantOneError checks that a command fails with one line, and prints nothing else.
func wantOneError(t *testing.T, want string, args ...string) {
	t.Helper()
	var stdout, stderr bytes.Buffer
	code := execute(t.Context(), args, &stdout, &stderr)
	if code != 1 || stdout.Len() > 0 || strings.Count(stderr.String(), "\n") != 1 || !strings.Contains(stderr.String(), want) {
		t.Errorf("%q: exit code %d, stdout %q, stderr %q; want one error with %q", args, code, &stdout, &stderr, want)
	}
}

func wantInOrder(t *testing.T, output string, phrases ...string) {
	t.Helper()
	rest := strings.Join(strings.Fields(output), " ")
	for _, phrase := range phrases {
		var ok bool
		if _, rest, ok = strings.Cut(rest, phrase); !ok {
			t.Fatalf("%q is missing, or out of order, in:\n%s", phrase, output)
		}
	}
}

func TestClusterThatCannotBeUsedIsOneClearError(t *testing.T) {
	answering := func(code int) string {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) }))
		t.Cleanup(server.Close)
		return server.URL
	}
	website := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte("<html>")) }))
	defer website.Close()
	flags := fakecluster.Start(t).Flags()
	for _, command := range []string{"status", "history"} {
		for want, args := range map[string][]string{
			"cannot reach the API server":      {"--server", strings.Replace(website.URL, "http:", "https:", 1)},
			"does not answer as an API server": {"--server", website.URL},
			"does not accept your credentials": {"--server", answering(http.StatusUnauthorized)},
			"unable to handle the request":     {"--server", answering(http.StatusServiceUnavailable)},
			`context "other" does not exist`:   {"--context", "other"},
		} {
			wantOneError(t, want, slices.Concat([]string{command}, flags, args)...)
		}
	}
}

func TestCompleterOffersCommandsFlagsAndNames(t *testing.T) {
	named := func(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }
	c := fakecluster.Start(t, &corev1.Node{ObjectMeta: named("gpu-1")}, &corev1.Node{ObjectMeta: named("gpu-2")}, &corev1.Node{ObjectMeta: named("cpu-1")},
		&corev1.Namespace{ObjectMeta: named("ml")})
	for typed, want := range map[string][]string{
		"hist":               {"history"},
		"status g":           {"gpu-1", "gpu-2"},
		"status gpu-1 g":     {"gpu-2"},
		"history --node c":   {"cpu-1"},
		"history -n ":        {"ml"},
		"status --context f": {"fake"},
		"status -o ":         {"json", "yaml", "wide"},
	} {
		var stdout, stderr bytes.Buffer
		execute(t.Context(), commandLine(slices.Concat([]string{"/bin/" + completerName}, c.Flags(), strings.Split(typed, " "))), &stdout, &stderr)
		var got []string
		for line := range strings.Lines(stdout.String()) {
			got = append(got, strings.Fields(line)[0])
		}
		if !slices.Equal(got, append(want, ":4")) { // which means no file names
			t.Errorf("%q completes to %q, want %q", typed, got, want)
		}
	}
}

func TestHelpLeavesKubectlsFlagsToOptions(t *testing.T) {
	c := fakecluster.Start(t)
	if help := outputOf(t, c, "status", "--help"); !strings.Contains(help, "--selector") || strings.Contains(help, "--as-group") {
		t.Errorf("the help of status is:\n%s", help)
	}
	wantInOrder(t, outputOf(t, c, "options"), "--as-group", "--context", "--namespace")
	wantInOrder(t, outputOf(t, c, "version"), version.Version)
}
