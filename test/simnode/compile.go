package simnode

import (
	"bytes"
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
)

//go:embed standin/nvml.c
var librarySource string

// compileLibrary returns the stand-in for NVML, from the user's cache if it was
// compiled before.
func compileLibrary(withoutSymbols []string) ([]byte, error) {
	parts := []string{librarySource}
	for _, symbol := range withoutSymbols {
		if !strings.Contains(librarySource, symbol+"(") && !strings.Contains(librarySource, symbol+",") {
			return nil, fmt.Errorf("the stand-in for NVML has no function %s to leave out", symbol)
		}
		parts = append(parts, fmt.Sprintf(`__asm__(".hidden %s");`, symbol))
	}
	source := strings.Join(parts, "\n")
	headerDir, err := findHeaderDir()
	if err != nil {
		return nil, err
	}
	cacheDir, err := os.UserCacheDir()
	if err != nil {
		return runCompiler(source, headerDir)
	}
	// The header's directory names the binding's version.
	key := sha256.Sum256([]byte(runtime.GOARCH + headerDir + source))
	cached := filepath.Join(cacheDir, "gpuwitness-simnode", fmt.Sprintf("%x.so", key[:16]))
	if library, err := os.ReadFile(cached); err == nil {
		return library, nil
	}
	library, err := runCompiler(source, headerDir)
	if err == nil {
		_ = replaceFile(cached, library) // without a cache it is only slower
	}
	return library, err
}

func runCompiler(source, headerDir string) ([]byte, error) {
	dir, err := os.MkdirTemp("", "simnode-gcc")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	library := filepath.Join(dir, "library.so")
	gcc := exec.CommandContext(context.Background(), "gcc", "-shared", "-fPIC", "-O1", "-Wall", "-Wextra",
		"-isystem", headerDir, "-Wl,-soname,libnvidia-ml.so.1", "-o", library, "-x", "c", "-", "-ldl")
	gcc.Stdin = strings.NewReader(source)
	if output, err := gcc.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("compile the stand-in for NVML (needs gcc): %w %s", err, bytes.TrimSpace(output))
	}
	return os.ReadFile(library)
}

// findHeaderDir asks go where the binding keeps nvml.h. That works from inside
// the repository, where either the caller or its executable usually is.
var findHeaderDir = sync.OnceValues(func() (string, error) {
	executable, _ := os.Executable()
	for _, dir := range []string{".", filepath.Dir(executable)} {
		list := exec.CommandContext(context.Background(), "go", "list", "-e", "-find", "-f", "{{.Dir}}", "github.com/NVIDIA/go-nvml/pkg/nvml")
		list.Dir = dir
		output, err := list.Output()
		if errors.Is(err, exec.ErrNotFound) {
			return "", errors.New("cannot find go-nvml's nvml.h: put go on PATH")
		}
		if found := strings.TrimSpace(string(output)); err == nil && found != "" {
			return found, nil
		}
	}
	return "", errors.New("cannot find go-nvml's nvml.h: run this in the gpuwitness repository, after go mod download")
})
