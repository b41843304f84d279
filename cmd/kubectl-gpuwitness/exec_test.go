package main

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"

	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

// echoingFlags name a cluster in which a command prints itself, and fails if it ends in "bad".
func echoingFlags(t *testing.T) []string {
	t.Helper()
	c := fakecluster.Start(t, installedAgent("gpuwitness", "a"), fleetPod("ml", "chat", "a", 1))
	config, err := clientcmd.BuildConfigFromFlags("", c.Kubeconfig)
	if err != nil {
		t.Fatal(err)
	}
	routes := http.NewServeMux()
	routes.Handle("/", httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: strings.TrimPrefix(config.Host, "http://")}))
	routes.HandleFunc("POST /api/v1/namespaces/gpuwitness/pods/agent-a/exec", echoCommand)
	server := httptest.NewServer(routes)
	t.Cleanup(server.Close)
	return append(c.Flags(), "--server", server.URL)
}

// echoCommand speaks version 4 of the protocol, as client-go's tools/remotecommand/v4.go reads it.
func echoCommand(w http.ResponseWriter, r *http.Request) {
	if _, err := httpstream.Handshake(r, w, []string{remotecommand.StreamProtocolV4Name}); err != nil {
		return
	}
	opened := make(chan httpstream.Stream, 3)
	conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, replied <-chan struct{}) error {
		go func() { <-replied; opened <- stream }()
		return nil
	})
	defer conn.Close()
	command := strings.Join(r.URL.Query()["command"], " ")
	status := metav1.Status{Status: metav1.StatusSuccess}
	says := map[string]string{corev1.StreamTypeStdout: command + "\n\x1b[2J\n"}
	if strings.HasSuffix(command, "bad") {
		says[corev1.StreamTypeStderr] = "gpuwitness: this node has no such GPU\n"
		exit := metav1.StatusCause{Type: remotecommand.ExitCodeCauseType, Message: "1"}
		status = metav1.Status{Status: metav1.StatusFailure, Reason: remotecommand.NonZeroExitCodeReason, Details: &metav1.StatusDetails{Causes: []metav1.StatusCause{exit}}}
	}
	ending, _ := json.Marshal(status)
	says[corev1.StreamTypeError] = string(ending)
	for range cap(opened) {
		stream := <-opened
		_, _ = io.WriteString(stream, says[stream.Headers().Get(corev1.StreamType)]) // the test sees what is missing
		stream.Close()
	}
	<-conn.CloseChan()
}

func TestCommandsReachTheAgentAsTypedAndItsAnswerStaysText(t *testing.T) {
	flags := echoingFlags(t)
	for args, want := range map[string]string{
		"clear a 3 mlx5_0":         "clear --all=false -- 3 mlx5_0",
		"clear a --all":            "clear --all=true --",
		"clear a -- --state-dir=/": "clear --all=false -- --state-dir=/",
		"drill -n ml chat -c main": "drill --for=5m0s -- ml/chat/main",
		"drill ml/chat --for 1m":   "drill --for=1m0s -- ml/chat",
		"drill node/a":             "drill --for=5m0s --",
		"release a":                "release --for=10m0s --",
		"release a --resume":       "release --resume --",
		"gpus a":                   "gpus --agent=http://127.0.0.1:9479 --",
	} {
		var stdout, stderr bytes.Buffer
		code := execute(t.Context(), slices.Concat(flags, strings.Fields(args)), &stdout, &stderr)
		if code != 0 || stdout.String() != "gpuwitness "+want+"\n\\x1b[2J\n" {
			t.Errorf("%s: exit code %d, stdout %q, stderr %q; want %q", args, code, &stdout, &stderr, want)
		}
	}
	wantOneError(t, "error: on a: this node has no such GPU", append(flags, "clear", "a", "bad")...)
}
