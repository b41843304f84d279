// Package fakeras stands in for the RAS service of a job's ranks. It follows rasClientEventLoop and
// the JSON writers in NCCL 2.30.7's src/ras/client_support.cc, and knows only the JSON report.
package fakeras

import (
	"bufio"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// A Rank is a member of the job's one communicator.
type Rank struct {
	Host       string
	Device     int
	AllReduces int
	// IsStopped makes it a missing rank.
	IsStopped bool
}

// A Server answers for a job. Set its fields before the first connection.
type Server struct {
	Version string
	Ranks   []Rank
	// Unanswered is how many of the first connections the kernel hands to a stopped process,
	// since the ranks share the port through SO_REUSEPORT.
	Unanswered int
	// LacksJSON makes it a release before 2.28.7.
	LacksJSON bool
	// Pace is how many collectives each rank launches between two reports.
	Pace int

	mu                   sync.Mutex
	connections, reports int
	commands             []string
}

// Commands returns all that the running ranks were sent.
func (s *Server) Commands() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.commands)
}

// Serve answers one connection. The caller then closes it.
func (s *Server) Serve(conn io.ReadWriter) {
	s.mu.Lock()
	s.connections++
	isStopped := s.connections <= s.Unanswered
	s.mu.Unlock()
	if isStopped {
		_, _ = io.Copy(io.Discard, conn) // until the client gives up
		return
	}
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		answer, isLast := s.answer(lines.Text())
		if _, err := io.WriteString(conn, answer); err != nil || isLast {
			return
		}
	}
}

func (s *Server) answer(command string) (answer string, isLast bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.commands = append(s.commands, command)
	lower := strings.ToLower(command)
	if seconds, ok := strings.CutPrefix(lower, "timeout "); ok {
		if n, err := strconv.Atoi(seconds); err != nil || n < 0 {
			return "ERROR: Invalid timeout value " + seconds + "\n", false
		}
		return "OK\n", false
	}
	switch {
	case strings.HasPrefix(lower, "client protocol "):
		return "SERVER PROTOCOL 2\n", false
	case lower == "set format json" && !s.LacksJSON:
		return "OK\n", false
	case lower == "status", lower == "verbose status":
		s.reports++
		return s.report(), true
	}
	return "ERROR: Unknown command " + command + "\n", false
}

func (s *Server) report() string {
	var present, missing []string
	for i, rank := range s.Ranks {
		who := fmt.Sprintf(`"rank": %d, "host": %q, "pid": %d, "cuda_dev": %d, "nvml_dev": %[4]d`, i, rank.Host, 100+rank.Device, rank.Device)
		if rank.IsStopped {
			missing = append(missing, fmt.Sprintf(`{%s, "status": {"unresponsive": true, "considered_dead": false}}`, who))
			continue
		}
		present = append(present, fmt.Sprintf(`{%s,
  "status": {"init_state": 0, "async_error": 0, "finalize_called": false, "destroy_flag": false, "abort_flag": false},
  "collective_counts": {"Broadcast": 0, "Reduce": 0, "AllGather": 0, "ReduceScatter": 0, "AllReduce": %d}}`, who, rank.AllReduces+s.Pace*(s.reports-1)))
	}
	return fmt.Sprintf(`{
"nccl_version": %q, "cuda_runtime_version": 12090, "cuda_driver_version": 12090, "timestamp": "2026-03-01 08:00:00", "communicators_count": 1,
"communicators": [{"hash": "0x5e1f", "secondary_hash": "0x1:0x2", "size": %d, "ranks_count": %d, "missing_ranks_count": %d,
"ranks": [%s],
"missing_ranks": [%s]}],
"ras": {"collection_time_sec": 0.002, "timeouts_count": 0}
}
`, s.Version, len(s.Ranks), len(present), len(missing), strings.Join(present, ",\n"), strings.Join(missing, ",\n"))
}
