package agent

import (
	"context"
	"log/slog"
	"sync"

	"github.com/gpuwitness/gpuwitness/agent/internal/server"
)

// An admin carries out the commands that change something.
type admin struct {
	loop   *loop
	driver *driverManager
	log    *slog.Logger

	releasing sync.Mutex // keeps the note and the driverManager in step
	note      releaseNote
}

// start serves the admin socket until ctx ends. The agent can do without it.
func (a *admin) start(ctx context.Context, wg *sync.WaitGroup, stateDir string) {
	warn := func(err error) {
		a.log.Warn("no admin socket, so `gpuwitness clear` and `release` will not work: "+
			"give the agent a --state-dir that it can write to, and restart it",
			"dir", stateDir, "error", err)
	}
	listener, err := server.ListenAdmin(ctx, stateDir)
	if err != nil {
		warn(err)
		return
	}
	wg.Go(func() {
		if err := serve(ctx, server.NewAdmin(a), listener); err != nil {
			warn(err)
		}
	})
}
