package probe

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// controlDevice is the first thing that NVML and CUDA open.
const controlDevice = "/dev/nvidiactl"

// deviceVerdict is --devices. It looks for a container whose device cgroup has
// lost the rules that NVIDIA's runtime hook added behind the runtime's back.
// The node and the agent see nothing wrong, and a restart adds the rules again.
func (p program) deviceVerdict(ctx context.Context, opts options) model.Verdict {
	verdict := within(ctx, opts.timeout, controlDevice, func(context.Context) model.Verdict { return p.checkDevice() })
	if isFailure(verdict) && opts.failOn == model.FailOnNone {
		verdict.Outcome = model.Unknown
	}
	return verdict
}

func (p program) checkDevice() model.Verdict {
	self, _ := p.identity()
	if self.run == "" {
		return unknown("--devices cannot tell this run of the container from the last, " +
			"since /proc/self/mountinfo shows no termination log; remove the flag")
	}
	// A restart cures only access that this run once had. If it never had any,
	// neither will the next, and failing would restart the container for ever.
	hadAccess := filepath.Join(p.shmDir, ".gpuwitness-"+self.podUID+"-"+self.run)

	// access(2) asks the device cgroup as open(2) does, but never enters the
	// driver. The cgroup refuses with EPERM; file modes and SELinux with EACCES.
	switch err := p.access(controlDevice, unix.R_OK); {
	case err == nil:
		if err := touch(hadAccess); err != nil {
			return unknown("--devices cannot note that this run has access (%v); make /dev/shm writable", err)
		}
		return passed("this container may open %s", controlDevice)
	case !errors.Is(err, unix.EPERM):
		return unknown("--devices cannot check %s (%v); "+
			"use the flag only in a container that has a GPU and whose user may open it", controlDevice, err)
	case !exists(hadAccess):
		return unknown("the device cgroup denies %s, and no probe of this run saw it allowed, so a restart may not help; "+
			"check how the NVIDIA container runtime grants devices on this node", controlDevice)
	default:
		return failed("This container has lost access to its GPU: the device cgroup now denies %s, so new processes get "+
			`"Failed to initialize NVML: Unknown Error". The usual cause is a systemd reload on the node, not the GPU. `+
			"A restart restores access; to prevent it, have the runtime inject GPUs through CDI.", controlDevice)
	}
}

// touch creates an empty file, and follows no link that is there already.
func touch(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o444)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return file.Close()
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
