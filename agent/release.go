package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// releasePatience is how long `gpuwitness release` waits for the children to go.
const releasePatience = 30 * time.Second

var errFragile = errors.New("this node's GPUs are confidential and not all in persistence mode, so to let go of the driver " +
	"could leave them unusable until they are reset: start nvidia-persistenced, and try again")

// Release lets go of the driver for a time, or takes it back. It returns when
// that is in effect.
func (a *admin) Release(ctx context.Context, caller string, request api.ReleaseRequest) (answer api.Released, err error) {
	if err := request.Check(); err != nil {
		return answer, err
	}
	if len(a.driver.sources) == 0 {
		return api.Released{Outcome: "The agent never holds the driver: --nvml-library and --dcgm are off."}, nil
	}
	if !request.Resume && a.driver.input().fragile {
		return answer, errFragile
	}
	var until model.Moment
	if request.Resume {
		a.log.Info("release ended", "by", caller)
	} else {
		now := clock.Now()
		until = model.Moment{Boot: now.Boot + request.For, Wall: now.Wall.Add(request.For)}
		a.log.Warn("releasing the driver", "for", request.For.String(), "by", caller)
	}
	if err := a.setRelease(until); err != nil {
		answer.Warnings = append(answer.Warnings, fmt.Sprintf("a restart of the agent would undo this (%v).", err))
	}

	ctx, cancel := context.WithTimeout(ctx, releasePatience)
	defer cancel()
	current, ok := a.driver.awaitPlan(ctx)
	switch {
	case !ok:
		return answer, errChildStuck
	case !request.Resume && current.mode != released:
		return answer, errors.New("the release ran out, or was ended, before the driver was free: try again, with a longer --for")
	case current.mode == holding, current.mode == undecided:
		answer.Outcome = "The agent is reading the driver again."
	case request.Resume:
		answer.Outcome = "The release is over, but the agent keeps off the driver: " + current.why + "."
	default:
		answer.Outcome = "The driver is " + current.why + "."
		answer.Warnings = append(answer.Warnings, a.releaseWarnings()...)
	}
	return answer, nil
}

func (a *admin) setRelease(until model.Moment) error {
	a.releasing.Lock()
	defer a.releasing.Unlock()
	a.driver.update(func(s *planInput) { s.releaseUntil = until })
	return a.note.write(until)
}

func (a *admin) releaseWarnings() (warnings []string) {
	if a.loop.Snapshot().Sources[model.KernelLog].State != model.SourceOK {
		warnings = append(warnings, "the agent does not read the kernel log, so it sees no Xids until then.")
	}
	for _, src := range a.driver.sources {
		if src.releaseWarning != "" {
			warnings = append(warnings, src.releaseWarning)
		}
	}
	return warnings
}

// A releaseNote is the file that carries a release over a restart of the agent.
// A reboot ends it.
type releaseNote struct {
	path, bootID string
}

type notedRelease struct {
	BootID string       `json:"bootID"`
	Uptime model.Uptime `json:"uptime"`
	Until  time.Time    `json:"until"`
}

func newReleaseNote(stateDir, bootID string) releaseNote {
	return releaseNote{filepath.Join(stateDir, "release.json"), bootID}
}

func (n releaseNote) write(until model.Moment) error {
	if until.Boot == 0 {
		if err := os.Remove(n.path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	text, err := json.Marshal(notedRelease{n.bootID, until.Boot, until.Wall})
	if err != nil {
		return err
	}
	draft := n.path + ".new"
	if err := os.WriteFile(draft, text, 0o600); err != nil {
		return err
	}
	return os.Rename(draft, n.path)
}

// read ignores a note that is damaged, of another boot, or longer than any release.
func (n releaseNote) read(now model.Uptime) (until model.Moment) {
	var noted notedRelease
	text, err := os.ReadFile(n.path)
	if err != nil || json.Unmarshal(text, &noted) != nil || noted.BootID != n.bootID || noted.Uptime > now+api.LongestRelease {
		return until
	}
	return model.Moment{Boot: noted.Uptime, Wall: noted.Until}
}
