package ras

import (
	"context"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuwitness/gpuwitness/test/fakeras"
)

func ask(t *testing.T, serve func(io.ReadWriter)) (report Report, err error) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		report, err = Client{GreetingTimeout: time.Second, ReportTimeout: time.Minute, Dial: func(context.Context, int) (io.ReadWriteCloser, error) {
			near, far := net.Pipe()
			go func() {
				defer far.Close()
				serve(far)
			}()
			return near, nil
		}}.Status(t.Context())
	})
	return report, err
}

func TestItSendsOneStatusRequestThoughItLandsOnAStoppedRank(t *testing.T) {
	server := &fakeras.Server{Version: "2.30.7", Unanswered: 3, Ranks: []fakeras.Rank{
		{Host: "10.0.0.1", AllReduces: 42}, {Host: "10.0.0.1", Device: 1, IsStopped: true},
	}}
	report, err := ask(t, server.Serve)
	if err != nil {
		t.Fatal(err)
	}
	world := report.Communicators[0]
	if gone := world.Missing[0]; world.Ranks[0].Launched["AllReduce"] != 42 || !gone.Status.Unresponsive || gone.Device != 1 || gone.Host != "10.0.0.1" {
		t.Errorf("got %+v", report)
	}
	if want := []string{"CLIENT PROTOCOL 2", "TIMEOUT 5", "SET FORMAT json", "STATUS"}; !slices.Equal(server.Commands(), want) {
		t.Errorf("it sent %q, want %q", server.Commands(), want)
	}
}

func TestAnOldReleaseIsSentNoRequest(t *testing.T) {
	server := &fakeras.Server{LacksJSON: true}
	if _, err := ask(t, server.Serve); err == nil || !strings.Contains(err.Error(), "Unknown command") || slices.Contains(server.Commands(), "STATUS") {
		t.Errorf("got %v after %q", err, server.Commands())
	}
}

// The client may hang up at any time, so these ignore errors.
func drain(conn io.Reader)              { _, _ = io.Copy(io.Discard, conn) }
func write(conn io.Writer, text string) { _, _ = io.WriteString(conn, text) }

func TestABadAnswerIsAnError(t *testing.T) {
	// says writes its texts, and then the last one for ever if it has to.
	says := func(isEndless bool, texts ...string) func(io.ReadWriter) {
		return func(conn io.ReadWriter) {
			go drain(conn)
			_, err := io.WriteString(conn, strings.Join(texts, ""))
			for isEndless && err == nil {
				_, err = io.WriteString(conn, texts[len(texts)-1])
			}
		}
	}
	const agreed = "SERVER PROTOCOL 2\nOK\nOK\n"
	for want, serve := range map[string]func(io.ReadWriter){
		"in 6 attempts: no greeting in 1s": (&fakeras.Server{Unanswered: 100}).Serve,
		`it answers "HTTP/1.1 400"`:        says(false, "HTTP/1.1 400\r\n"),
		"unexpected EOF": func(conn io.ReadWriter) {
			go write(conn, agreed+`{"communicators": [`)
			drain(io.LimitReader(conn, int64(len(greeting+options+request))))
			synctest.Wait()
		},
		"larger than 64 MiB": says(true, agreed, `{"timestamp": "`, strings.Repeat("x", 1<<20)),
		"no report in 1m0s": func(conn io.ReadWriter) {
			go write(conn, agreed)
			drain(conn)
		},
	} {
		if _, err := ask(t, serve); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestOnlyAReleaseThatIsNotKnownToCrashPasses(t *testing.T) {
	for release, isSafe := range map[string]bool{
		"2.9.9": false, "2.27.3": false, "2.28.9": false, "2.29.7": false, "": false, "new": false, "2.30": false, "23007": false,
		"2.29.2": true, "2.29.3": true, "v2.30.7-1": true, "2.32.3+cuda12.9": true, "3.0.0": true,
	} {
		if err := CheckVersion(release); (err == nil) != isSafe {
			t.Errorf("%q: got %v", release, err)
		}
	}
	got := VersionsIn("NCCL version 2.20.5+cuda12.4\nneeds NCCL version 2.30.0 or later\nh:1:1 [0] NCCL INFO NCCL version 2.30.7+cuda12.9\n")
	if !slices.Equal(got, []string{"2.20.5", "2.30.7"}) {
		t.Errorf("got %q", got)
	}
}
