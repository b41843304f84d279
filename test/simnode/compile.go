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

var (
	//go:embed standin/state.h
	stateHeader string
	//go:embed standin/nvml.c
	nvmlSource string
	//go:embed standin/dcgm.c
	dcgmSource string
)

// A standIn is a C library that takes the place of one of NVIDIA's.
type standIn struct {
	soname, source string
	headerDir      func() (string, error)
}

var (
	nvmlStandIn = standIn{"libnvidia-ml.so.1", nvmlSource, headersOf("github.com/NVIDIA/go-nvml/pkg/nvml")}
	dcgmStandIn = standIn{"libdcgm.so.4", dcgmSource, headersOf("github.com/NVIDIA/go-dcgm/pkg/dcgm")}
)

// compile returns the library, from the user's cache if it was compiled before.
func (s standIn) compile(withoutSymbols []string) ([]byte, error) {
	parts := []string{strings.Replace(s.source, `#include "state.h"`, stateHeader, 1)}
	for _, symbol := range withoutSymbols {
		if !strings.Contains(s.source, symbol+"(") && !strings.Contains(s.source, symbol+",") {
			return nil, fmt.Errorf("the stand-in for %s has no function %s to leave out", s.soname, symbol)
		}
		parts = append(parts, fmt.Sprintf(`__asm__(".hidden %s");`, symbol))
	}
	source := strings.Join(parts, "\n")
	headerDir, err := s.headerDir()
	if err != nil {
		return nil, err
	}
	cacheDir, err := os.UserCacheDir()
	if err != nil {
		return s.runCompiler(source, headerDir)
	}
	// The header's directory names the binding's version.
	key := sha256.Sum256([]byte(runtime.GOARCH + headerDir + source))
	cached := filepath.Join(cacheDir, "gpuwitness-simnode", fmt.Sprintf("%x.so", key[:16]))
	if library, err := os.ReadFile(cached); err == nil {
		return library, nil
	}
	library, err := s.runCompiler(source, headerDir)
	if err == nil {
		_ = replaceFile(cached, library) // without a cache it is only slower
	}
	return library, err
}

func (s standIn) runCompiler(source, headerDir string) ([]byte, error) {
	dir, err := os.MkdirTemp("", "simnode-gcc")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	library := filepath.Join(dir, "library.so")
	gcc := exec.CommandContext(context.Background(), "gcc", "-shared", "-fPIC", "-Wall", "-Wextra",
		"-isystem", headerDir, "-Wl,-soname,"+s.soname, "-o", library, "-x", "c", "-", "-ldl")
	gcc.Stdin = strings.NewReader(source)
	if output, err := gcc.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("compile the stand-in for %s (needs gcc): %w %s", s.soname, err, bytes.TrimSpace(output))
	}
	return os.ReadFile(library)
}

// headersOf asks go, once, where a binding keeps its headers. That works from
// inside the repository, where either the caller or its executable usually is.
func headersOf(binding string) func() (string, error) {
	return sync.OnceValues(func() (string, error) {
		executable, _ := os.Executable()
		for _, dir := range []string{".", filepath.Dir(executable)} {
			list := exec.CommandContext(context.Background(), "go", "list", "-e", "-find", "-f", "{{.Dir}}", binding)
			list.Dir = dir
			output, err := list.Output()
			if errors.Is(err, exec.ErrNotFound) {
				return "", fmt.Errorf("cannot find the headers of %s: put go on PATH", binding)
			}
			if found := strings.TrimSpace(string(output)); err == nil && found != "" {
				return found, nil
			}
		}
		return "", fmt.Errorf("cannot find the headers of %s: run this in the gpuwitness repository, after go mod download", binding)
	})
}
