// Package ras asks NCCL's RAS service, which every rank runs from NCCL 2.24, for the state of its job.
package ras

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// DefaultPort is where RAS listens on a pod's loopback, unless NCCL_RAS_ADDR says otherwise.
const DefaultPort = 28028

const (
	// The greeting is answered by the process that accepted the connection, without asking the others.
	greeting = "CLIENT PROTOCOL 2\n"
	// TIMEOUT is how many seconds RAS waits for the other ranks. A stopped one makes it take about twice that.
	options = "TIMEOUT 5\nSET FORMAT json\n"
	request = "STATUS\n"

	// A report has about 600 bytes for each rank of each communicator.
	largestReport = 64 << 20
	mostAttempts  = 6
)

// A Report is RAS's answer to a status request.
type Report struct {
	Version       string         `json:"nccl_version"`
	Communicators []Communicator `json:"communicators"`
}

// A Communicator is a group of ranks that run collectives together.
type Communicator struct {
	// Size is 0 for one that is still being set up. The report may then lack others.
	Size    int    `json:"size"`
	Ranks   []Rank `json:"ranks"`
	Missing []Rank `json:"missing_ranks"`
}

// A Rank is one member of a communicator.
type Rank struct {
	// Rank counts within the communicator.
	Rank int `json:"rank"`
	Process
	// Device is the GPU's index in the container.
	Device int    `json:"nvml_dev"`
	Status Status `json:"status"`
	// Launched counts collectives by type. They need not have completed.
	Launched map[string]int64 `json:"collective_counts"`
}

// A Process is the same in every communicator that it belongs to.
type Process struct {
	Host string `json:"host"` // an IP address
	PID  int    `json:"pid"`
}

// A Status says whether a rank takes part.
type Status struct {
	// InitState is 0 once the communicator is running.
	InitState    int  `json:"init_state"`
	Unresponsive bool `json:"unresponsive"`
	Dead         bool `json:"considered_dead"`
}

// A Client asks one job.
type Client struct {
	// Dial connects to the RAS port of one of the job's pods. The attempts count from 0.
	Dial func(ctx context.Context, attempt int) (io.ReadWriteCloser, error)
	// GreetingTimeout bounds the wait for a first word, and ReportTimeout a whole attempt.
	GreetingTimeout, ReportTimeout time.Duration
}

// Status sends one status request. A pod's ranks share the port, and the kernel also hands connections
// to one that is stopped, so it tries again until a rank answers the greeting.
func (c Client) Status(ctx context.Context) (report Report, err error) {
	for attempt := range mostAttempts {
		var wasAsked bool
		if report, wasAsked, err = c.try(ctx, attempt); wasAsked || ctx.Err() != nil {
			return report, err
		}
	}
	return report, fmt.Errorf("no rank answered in %d attempts: %w", mostAttempts, err)
}

func (c Client) try(ctx context.Context, attempt int) (report Report, wasAsked bool, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, c.ReportTimeout, fmt.Errorf("no report in %s", c.ReportTimeout))
	defer cancel()
	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	impatience := time.AfterFunc(c.GreetingTimeout, func() { giveUp(fmt.Errorf("no greeting in %s", c.GreetingTimeout)) })
	defer impatience.Stop()
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
	}()

	conn, err := c.Dial(ctx, attempt)
	if err != nil {
		return report, false, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	limited := &io.LimitedReader{R: conn, N: largestReport}
	replies := bufio.NewReader(limited)
	if err := exchange(conn, replies, greeting, "SERVER PROTOCOL "); err != nil {
		return report, false, err
	}
	impatience.Stop()
	// A release that refuses the format is older than the fixes for its crashes, and is not asked.
	if err := exchange(conn, replies, options, "OK"); err != nil {
		return report, true, err
	}
	if _, err := io.WriteString(conn, request); err != nil {
		return report, true, err
	}
	switch err := json.NewDecoder(replies).Decode(&report); {
	case err != nil && limited.N == 0:
		return Report{}, true, fmt.Errorf("its report is larger than %d MiB", largestReport>>20)
	case err != nil:
		return Report{}, true, fmt.Errorf("read its report: %w", err)
	}
	return report, true, nil
}

// exchange sends commands, and wants for each a line that starts with a prefix.
func exchange(conn io.Writer, replies *bufio.Reader, commands, prefix string) error {
	if _, err := io.WriteString(conn, commands); err != nil {
		return err
	}
	for command := range strings.Lines(commands) {
		line, err := replies.ReadSlice('\n')
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return fmt.Errorf("read its answer to %s: %w", strings.TrimSpace(command), err)
		}
		if answer := strings.TrimSpace(string(line)); !strings.HasPrefix(answer, prefix) {
			return fmt.Errorf("it answers %q to %s", plain.Cut(answer, 80), strings.TrimSpace(command))
		}
	}
	return nil
}
