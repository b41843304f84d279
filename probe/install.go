package probe

import (
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

const installedName = "gpuwitness-probe"

// install runs the install command, which copies this program into dir.
func (p program) install(dir string) int {
	target := filepath.Join(dir, installedName)
	if err := installBinary(procFS(p.procDir).path("self", "exe"), target); err != nil {
		p.complain(err.Error())
		return exitFailed
	}
	fmt.Fprintln(p.stdout, "installed", oneLine(target))
	return exitOK
}

func installBinary(source, target string) error {
	binary, err := os.Open(source)
	if err != nil {
		return fmt.Errorf("cannot read this program (is /proc mounted?): %w", err)
	}
	defer binary.Close()
	if err := requireStatic(binary); err != nil {
		return err
	}
	if err := requireExec(filepath.Dir(target)); err != nil {
		return err
	}
	if err := replaceFile(target, binary); err != nil {
		return explainInstallError(filepath.Dir(target), err)
	}
	return nil
}

// requireExec refuses a volume from which the probe could never start, and where its
// readiness probe would keep the pod unready without saying why.
func requireExec(dir string) error {
	var volume unix.Statfs_t
	if unix.Statfs(dir, &volume) == nil && volume.Flags&unix.ST_NOEXEC != 0 {
		return fmt.Errorf("%s is mounted noexec, so the probe could not run from it; give the emptyDir volume `medium: Memory`", dir)
	}
	return nil // the copy explains a directory that cannot be read
}

// requireStatic refuses a binary that needs a dynamic loader. In an image that
// lacks the loader it would never start, and so never report a fault.
func requireStatic(binary io.ReaderAt) error {
	file, err := elf.NewFile(binary)
	if err != nil {
		return fmt.Errorf("cannot tell whether this program is static: %w", err)
	}
	if slices.ContainsFunc(file.Progs, func(prog *elf.Prog) bool { return prog.Type == elf.PT_INTERP }) {
		return errors.New("this binary is not static, so it would not start in every image; build it with CGO_ENABLED=0, as make build does")
	}
	return nil
}

// replaceFile writes an executable so that a probe running meanwhile finds the
// whole of either the old file or the new.
func replaceFile(target string, content io.Reader) error {
	temp, err := os.CreateTemp(filepath.Dir(target), "."+installedName+"-*")
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	_, err = io.Copy(temp, content)
	if err := errors.Join(err, temp.Chmod(0o755), temp.Sync(), temp.Close()); err != nil {
		return err
	}
	return os.Rename(temp.Name(), target)
}

func explainInstallError(dir string, err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%s does not exist; mount an emptyDir volume there, or create it", dir)
	case errors.Is(err, syscall.ENOTDIR):
		return fmt.Errorf("%s is not a directory; name the directory to install into", dir)
	case errors.Is(err, syscall.EROFS):
		return fmt.Errorf("%s is read-only; mount an emptyDir volume there, without readOnly", dir)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("user %d may not write to %s; mount an emptyDir volume there, or set the pod's fsGroup", os.Getuid(), dir)
	case errors.Is(err, syscall.ENOSPC):
		return fmt.Errorf("%s is full; give the volume a sizeLimit of 32Mi or more", dir)
	default:
		return fmt.Errorf("cannot install into %s: %w", dir, err)
	}
}
