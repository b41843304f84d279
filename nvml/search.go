package nvml

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
)

const (
	libraryName = "libnvidia-ml.so.1"
	dcgmName    = "libdcgm.so.4"
	// hostRoot is where the manifest mounts the node's root.
	hostRoot = "/host"
	// operatorRoot is where the GPU Operator shows its driver container's root.
	operatorRoot = "/run/nvidia/driver"
)

// libraryDirs lists where installers put the library, under a root.
func libraryDirs() []string {
	multiarch := map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH] + "-linux-gnu"
	return []string{
		"/usr/lib64", "/usr/lib/" + multiarch, "/lib64", "/lib/" + multiarch, "/usr/lib",
		"/home/kubernetes/bin/nvidia/lib64",                                  // GKE
		"/usr/lib/nvidia/tesla",                                              // Bottlerocket
		"/usr/local/lib", "/usr/local/glibc/usr/lib", "/usr/local/glibc/lib", // Talos
		"/usr/lib/wsl/lib", // WSL
	}
}

// findLibrary returns the file to load, given the two flags.
func findLibrary(path, driverRoot string) (string, error) {
	switch {
	case path != "":
		return checkLibrary("--nvml-library", libraryName, path, cmp.Or(driverRoot, hostRoot))
	case driverRoot != "":
		if _, err := os.Stat(driverRoot); err != nil {
			return "", fmt.Errorf("--driver-root: %w: give the directory that the driver is installed under, or leave it out to search", err)
		}
		return searchLibrary(driverRoot)
	default:
		// A driver container, if there is one, has loaded the running module.
		return searchLibrary("/", operatorRoot, hostRoot+operatorRoot, hostRoot)
	}
}

// checkLibrary checks the path that a flag gives for a library, which may lie under root.
func checkLibrary(flag, name, path, root string) (string, error) {
	path, err := filepath.Abs(path) // dlopen would search for a bare name
	if inside, found := strings.CutPrefix(path, filepath.Clean(root)+"/"); found {
		path, err = resolveIn(root, inside)
	}
	if err := cmp.Or(err, checkRegular(path)); err != nil {
		return "", fmt.Errorf("%s: %w: give the path of %s, or leave it out to search", flag, err, name)
	}
	return path, nil
}

func searchLibrary(roots ...string) (string, error) {
	path, err := search(libraryName, roots)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return "", fmt.Errorf("%s not found under %s (in %s): install the NVIDIA driver, or set --driver-root or --nvml-library",
			libraryName, strings.Join(roots, ", "), strings.Join(libraryDirs(), ", "))
	case err != nil:
		return "", fmt.Errorf("cannot search for %s (%w): run the agent as root, or set --nvml-library", libraryName, err)
	default:
		return path, nil
	}
}

// findDCGM returns the library to load, given --dcgm-library.
func findDCGM(path string) (string, error) {
	if path == "" {
		found, _ := search(dcgmName, []string{"/", hostRoot})
		return cmp.Or(found, dcgmName), nil // the loader has places of its own to look
	}
	return checkLibrary("--dcgm-library", dcgmName, path, hostRoot)
}

// search returns the first library of this name. Failing that, its error is the
// first refusal of permission, or else fs.ErrNotExist.
func search(name string, roots []string) (string, error) {
	var denied error
	for _, root := range roots {
		for _, dir := range libraryDirs() {
			path, err := resolveIn(root, filepath.Join(dir, name))
			if err == nil && checkRegular(path) == nil {
				return filepath.Abs(path)
			}
			if denied == nil && errors.Is(err, fs.ErrPermission) {
				denied = err
			}
		}
	}
	return "", cmp.Or(denied, fs.ErrNotExist)
}

func checkRegular(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a file", path)
	}
	return err
}

// resolveIn follows path's symbolic links as if root were "/". Debian links the
// library through /etc/alternatives, which means the node's and not the agent's.
// os.Root refuses such links, and openat2 needs Linux 5.6.
func resolveIn(root, path string) (string, error) {
	const maxLinks = 40
	resolved := "/"
	for links := 0; path != ""; {
		var element string
		element, path, _ = strings.Cut(path, "/")
		next := filepath.Join(resolved, element)
		info, err := os.Lstat(filepath.Join(root, next))
		if err != nil {
			return "", err
		}
		if info.Mode()&fs.ModeSymlink == 0 {
			resolved = next
			continue
		}
		if links++; links > maxLinks {
			return "", &fs.PathError{Op: "resolve", Path: filepath.Join(root, next), Err: syscall.ELOOP}
		}
		target, err := os.Readlink(filepath.Join(root, next))
		if err != nil {
			return "", err
		}
		if filepath.IsAbs(target) {
			resolved = "/"
		}
		path = target + "/" + path
	}
	return filepath.Join(root, resolved), nil
}
