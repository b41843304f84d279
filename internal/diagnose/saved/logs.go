package saved

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// A Log is the end of one pod's log.
type Log struct {
	Text string
	// IsTail says that earlier lines were left out.
	IsTail bool
	// Err says why the file could not be read.
	Err error
}

// ReadLogs returns each POD.log of a directory, by the pod's name.
func ReadLogs(directory string, stderr io.Writer) (map[string]Log, error) {
	const mostLogs = 4096
	entries, err := os.ReadDir(directory)
	if err != nil {
		return nil, fmt.Errorf("cannot read the logs in %s: %w", Name(directory), errors.Unwrap(err))
	}
	var done atomic.Int64
	defer show.Progress(stderr, func() string { return fmt.Sprintf("Reading the logs: %d of %d", done.Load(), len(entries)) })()
	logs := map[string]Log{}
	for _, entry := range entries {
		done.Add(1)
		pod, isLog := strings.CutSuffix(strings.ToLower(entry.Name()), ".log")
		if !isLog {
			continue
		}
		if len(logs) == mostLogs {
			return nil, fmt.Errorf("%s has more than %d logs: give a directory with those of one job", Name(directory), mostLogs)
		}
		logs[pod] = readTail(filepath.Join(directory, entry.Name()))
	}
	if len(logs) == 0 {
		return nil, fmt.Errorf("the directory %s has no logs: save each pod's as POD.log", Name(directory))
	}
	return logs, nil
}

func readTail(path string) Log {
	const kept = 512 << 10
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() { // opening a pipe would wait for ever
		return Log{Err: errors.New("it is not a plain file")}
	}
	whole, err := readText(path, nil)
	if err != nil {
		return Log{Err: err}
	}
	log := Log{Text: string(whole[max(len(whole)-kept, 0):]), IsTail: len(whole) > kept}
	if log.IsTail {
		_, log.Text, _ = strings.Cut(log.Text, "\n")
	}
	log.Text = strings.NewReplacer("\r\n", "\n", "\u00a0", " ").Replace(log.Text)
	// This is what `kubectl logs POD > POD.log` saves, with or without 2>&1, when there is no log.
	for _, refusal := range []string{"Error from server", "error: ", "unable to retrieve container logs"} {
		if text := strings.TrimSpace(log.Text); strings.HasPrefix(text, refusal) && !strings.Contains(text, "\n") {
			return Log{Err: errors.New("it holds only an error of kubectl's")}
		}
	}
	return log
}
