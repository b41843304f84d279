package podresources

import (
	"context"
	"os"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

// The API has no watch, and each answer lists every pod. So while the node is calm, only the
// kubelet's files are looked at. It writes its checkpoint whenever a plugin's devices change
// or one is handed out (writeCheckpoint in its device manager).
const (
	pollPeriod = 2 * time.Second
	// longestRest bounds the wait for what leaves no mark there, such as a plugin that is killed.
	longestRest = 20 * time.Second
	// blindRest is for holders that the checkpoint does not show. It is short enough to count as watching.
	blindRest = 4 * time.Second
)

// writeTimes is when the kubelet last changed each of its files, or zero for one that is missing.
type writeTimes struct{ checkpoint, plugins, socket int64 }

func (k *Kubelet) writeTimes() writeTimes {
	of := func(path string) int64 {
		if info, err := os.Stat(path); err == nil {
			return info.ModTime().UnixNano()
		}
		return 0
	}
	return writeTimes{of(k.checkpoint), of(k.pluginsDir), of(k.socket)}
}

// rest returns when the kubelet is to be asked again. It is given the files as they were
// before the last question, and returns the last time at which they showed that answer to stand.
func (k *Kubelet) rest(ctx context.Context, before writeTimes, wasAnswered bool) (sameUntil model.Uptime) {
	usesDRA := slices.ContainsFunc(k.previous.Claims, func(claim model.Claim) bool { return claim.Device.IsDRA() })
	filesTell, longest := before.checkpoint != 0 && !usesDRA, blindRest
	if filesTell {
		longest = longestRest
	}
	for {
		wasNudged := k.Pace.Wait(ctx, pace.Periods{Alert: pollPeriod, Calm: pollPeriod}, k.nudged)
		now := clock.Uptime()
		if ctx.Err() != nil || !wasAnswered || k.writeTimes() != before {
			return sameUntil
		}
		if filesTell {
			sameUntil = now
		}
		if wasNudged || !k.Pace.IsCalm() || pace.HasTicked(longest, k.previous.Asked, now) {
			return sameUntil
		}
	}
}
