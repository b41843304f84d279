package restart

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestTheReasonGoesOnlyIntoTheKubeletsOwnFile(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	in := func(name string) string { return filepath.Join(dir, name) }
	if err := errors.Join(err,
		os.WriteFile(in("message"), []byte("the application's own"), 0o600),
		os.WriteFile(in("precious"), nil, 0o600), os.WriteFile(in("twice"), nil, 0o600),
		os.Symlink(in("precious"), in("link")), os.Symlink(dir, in("linked-dir")), os.Link(in("twice"), in("hard")),
		unix.Mkfifo(in("fifo"), 0o600),
	); err != nil {
		t.Fatal(err)
	}
	const inside = "/dev/termination-log"
	leave := func(messagePath string, mounts ...*cri.Mount) error {
		return writeReason(mounts, messagePath, "Xid 31\nof \x1b[2J")
	}
	at := func(hostPath string) *cri.Mount { return &cri.Mount{ContainerPath: inside, HostPath: hostPath} }

	for name, err := range map[string]error{
		"a link":                leave(inside, at(in("link"))),
		"a link on the way":     leave(inside, at(in("linked-dir/precious"))),
		"a second name":         leave(inside, at(in("hard"))),
		"a pipe":                leave(inside, at(in("fifo"))),
		"a missing file":        leave(inside, at(in("missing"))),
		"a relative path":       leave(inside, at("precious")),
		"two mounts":            leave(inside, at(in("precious")), at(in("message"))),
		"a read-only mount":     leave(inside, &cri.Mount{ContainerPath: inside, HostPath: in("precious"), Readonly: true}),
		"one of the pod's own":  leave("", &cri.Mount{HostPath: in("precious")}),
		"no mount at that path": leave("/other", at(in("precious"))),
	} {
		if err == nil {
			t.Errorf("it wrote to %s", name)
		}
	}
	if err := leave(inside, at(in("message"))); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{"precious": "", "twice": "", "message": "the application's own\ngpuwitness: Xid 31\\x0aof \\x1b[2J\n"} {
		if got, err := os.ReadFile(in(name)); err != nil || string(got) != want {
			t.Errorf("%s holds %q, want %q (%v)", name, got, want, err)
		}
	}
}
