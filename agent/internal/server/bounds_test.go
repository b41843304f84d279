package server

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"iter"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A request in two parts, so that a test can hold a connection that is not yet answered.
const probeBegun, requestEnd = "GET /probe/live?uid=a HTTP/1.1\r\nHost: agent\r\n", "\r\n"

// withRoom takes the timeouts away too, so that only shedding closes a connection.
func withRoom(room int) func(*Server) {
	return func(s *Server) { s.room, s.http.ReadTimeout, s.http.IdleTimeout = room, 0, 0 }
}

// isAnswered finishes the request that was begun on a connection.
func isAnswered(conn net.Conn) bool {
	_, _ = io.WriteString(conn, requestEnd) // if it is closed, the read says so
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	return err == nil && response.Body.Close() == nil
}

func TestAFloodCostsOnlyItsOwnOldestConnections(t *testing.T) {
	const room, flood = 60, 200
	for _, c := range []struct {
		name        string
		flooder     func(i int) string
		undisturbed []string
		kept        int
	}{
		{"from a pod", func(int) string { return tenant }, []string{node, neighbour}, room/3 - 1},
		{"from many addresses", func(i int) string { return fmt.Sprint("127.1.0.", 1+i) }, []string{node}, room / 3},
		{"from the node", func(int) string { return node }, []string{neighbour}, room * 2 / 3},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := listen(t, smallAgent(), withRoom(room))
			var early, flooding []net.Conn
			for _, from := range c.undisturbed {
				early = append(early, p.open(from, probeBegun))
			}
			for i := range flood {
				flooding = append(flooding, p.open(c.flooder(i), probeBegun))
			}
			// Connections are accepted in order, so this one comes after the flood.
			if !isAnswered(p.open(c.undisturbed[0], probeBegun)) {
				t.Error("a probe after the flood gets no answer")
			}
			for i, conn := range flooding {
				if want := i >= flood-c.kept; isAnswered(conn) != want {
					t.Errorf("connection %d of the flood is answered: %t", i, !want)
				}
			}
			for i, conn := range early {
				if !isAnswered(conn) {
					t.Errorf("the flood cost %s its connection", c.undisturbed[i])
				}
			}
		})
	}
}

func TestOnlyTheNodeKeepsAConnectionOpen(t *testing.T) {
	p := listen(t, smallAgent())
	for from, isKept := range map[string]bool{node: true, tenant: false} {
		conn := p.open(from, probeBegun)
		isAnswered(conn)
		_, _ = io.WriteString(conn, probeBegun) // if it is closed, the read says so
		if isAnswered(conn) != isKept {
			t.Errorf("a second request from %s is answered: %t", from, !isKept)
		}
	}
}

func TestARequestOfVeryManyLinesIsRefused(t *testing.T) {
	p := listen(t, smallAgent())
	for lines, want := range map[int]bool{mostLines / 2: true, 2 * mostLines: false} {
		conn := p.open(tenant, "GET /readyz HTTP/1.1\r\nHost: agent\r\n"+strings.Repeat("a:\r\n", lines)+requestEnd)
		if answer, _ := io.ReadAll(conn); strings.HasPrefix(string(answer), "HTTP/1.1 200") != want {
			t.Errorf("%d lines get %q", lines, answer)
		}
	}
}

// A longJournal has far more than a socket holds, and counts what is read of it.
type longJournal struct {
	stuckAgent
	read *atomic.Int64
}

func (j longJournal) Archived() iter.Seq[*model.Incident] {
	lines := []string{strings.Repeat("x", 16<<10)}
	return func(yield func(*model.Incident) bool) {
		for serial := uint64(highestLimit); serial > 0; serial-- {
			if j.read.Add(1); !yield(&model.Incident{Serial: serial, Lines: lines, GPU: model.GPUName{UUID: lines[0]}}) {
				return
			}
		}
	}
}

// leaveUnread returns once the longest answer has begun to arrive.
func (p port) leaveUnread(from string) net.Conn {
	p.t.Helper()
	conn := p.open(from, fmt.Sprintf("GET /incidents?limit=%d HTTP/1.1\r\nHost: agent\r\n\r\n", highestLimit))
	status := make([]byte, len("HTTP/1.1 200"))
	if _, err := io.ReadFull(conn, status); err != nil || !strings.HasSuffix(string(status), "200") {
		p.t.Fatalf("got %q, %v", status, err)
	}
	return conn
}

func TestAnUnreadAnswerIsNotMadeAndGivesWayToAReader(t *testing.T) {
	for _, from := range [][2]string{{node, node}, {tenant, neighbour}} {
		journal := longJournal{read: new(atomic.Int64)}
		p := listen(t, journal, func(s *Server) {
			s.incidentsLane.places, s.outsideLane.places = make(chan struct{}, 1), make(chan struct{}, 1)
		})
		unread := p.leaveUnread(from[0])
		if status, _ := p.get(from[1], "/incidents?limit=1"); status != http.StatusOK {
			t.Errorf("behind %s, %s gets %d", from[0], from[1], status)
		}
		if _, err := io.Copy(io.Discard, unread); errors.Is(err, os.ErrDeadlineExceeded) || journal.read.Load() > highestLimit/10 {
			t.Errorf("the unread answer took %d incidents, and ended with %v", journal.read.Load(), err)
		}
	}
}

func TestOnePodTakesOnePlaceHoweverOftenItAsks(t *testing.T) {
	var outside *lane
	p := listen(t, longJournal{read: new(atomic.Int64)}, func(s *Server) { outside = s.outsideLane })
	p.leaveUnread(tenant)
	for range 3 * cap(outside.places) {
		p.open(tenant, "GET /incidents HTTP/1.1\r\nHost: agent\r\n\r\n")
	}
	for _, from := range []string{node, neighbour} {
		for _, path := range []string{"/probe/live?uid=a", "/gpus", "/metrics", "/incidents?limit=1"} {
			if status, _ := p.get(from, path); status != http.StatusOK {
				t.Errorf("%s from %s gets %d", path, from, status)
			}
		}
	}
	// The neighbour's last request may have yet to leave.
	if taken := len(outside.places); taken > 2 {
		t.Errorf("%d places are taken", taken)
	}
}
