package probe

import (
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func (c *container) deviceAnswers(err error) {
	c.access = func(path string, mode uint32) error {
		if path == controlDevice {
			return err
		}
		return unix.Access(path, mode)
	}
}

// withDevice returns a container whose first probe found its device allowed.
func withDevice(t *testing.T) *container {
	t.Helper()
	c := newContainer(t)
	c.deviceAnswers(nil)
	c.run("live", "--devices").want(t, exitOK, "may open", "")
	return c
}

func TestALostDeviceRestartsTheContainerOnce(t *testing.T) {
	c := withDevice(t)
	c.deviceAnswers(unix.EPERM)
	c.run("live").want(t, exitOK, "", "")
	c.run("live", "--devices", "--fail-on=none").want(t, exitOK, "", "lost access")

	got := c.run("live", "--devices")
	got.want(t, exitFailed, "Failed to initialize NVML: Unknown Error", "no address for the agent")
	if log := readFile(t, c.terminationLog); log != got.stdout {
		t.Errorf("the termination log holds %q", log)
	}

	c.startRun("77aa00bb")
	c.run("live", "--devices").want(t, exitOK, "", "a restart may not help")
	c.run("check", "--devices").want(t, exitFailed, "a restart may not help", "")
}

func TestOtherDeviceTroubleKillsNothing(t *testing.T) {
	c := withDevice(t)
	for _, err := range []error{unix.EACCES, unix.ENOENT, unix.ENXIO, unix.ENODEV, unix.EIO} {
		c.deviceAnswers(err)
		c.run("live", "--devices").want(t, exitOK, "", err.Error())
	}

	c.deviceAnswers(unix.EPERM)
	c.setMounts()
	c.run("live", "--devices").want(t, exitOK, "", "cannot tell this run")
}

func TestTheDeviceCheckKeepsTheDeadline(t *testing.T) {
	c := withDevice(t)
	c.access = func(string, uint32) error {
		<-t.Context().Done()
		return unix.EPERM
	}
	c.run("live", "--devices", "--timeout=20ms").want(t, exitOK, "", "no answer from /dev/nvidiactl")
}

func TestTheDeviceCheckSaysWhenItCannotRemember(t *testing.T) {
	c := newContainer(t)
	c.deviceAnswers(nil)
	c.shmDir = filepath.Join(c.shmDir, "missing")
	c.run("live", "--devices").want(t, exitOK, "", "make /dev/shm writable")
}
