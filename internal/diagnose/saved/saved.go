// Package saved reads API objects from the JSON and YAML files that kubectl writes.
package saved

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/textfile"
)

// The most that one file may hold. Parsed YAML takes many times its own size.
const (
	largestFile = 512 << 20
	largestYAML = 64 << 20
)

var errTooLarge = fmt.Errorf("it is over the limit of %d MiB: save less of it", largestFile>>20)

// Contents is what some files hold.
type Contents struct {
	cluster.Objects
	// indexes says where each object is in its list, so that a later copy replaces it.
	indexes map[identity]int
}

// Read reads files, and the .json, .yaml and .yml files of directories. The path
// "-" stands for stdin. Of two copies of an object, the later counts.
func Read(paths []string, stdin io.Reader) (Contents, error) {
	contents := Contents{indexes: map[identity]int{}}
	for _, path := range withDirectories(paths) {
		text, err := readText(path, stdin)
		if err == nil {
			err = contents.parse(text)
		}
		if err != nil {
			return Contents{}, fmt.Errorf("cannot read %s: %w", Name(path), err)
		}
	}
	contents.HasAllPods = spansCluster(contents.Pods)
	return contents, nil
}

// Name is what messages call the file at path.
func Name(path string) string {
	if path == "-" {
		return "standard input"
	}
	return path
}

// spansCluster tells the output of `kubectl get pods -A` from one namespace's.
func spansCluster(pods []corev1.Pod) bool {
	isSystem := func(pod corev1.Pod) bool { return pod.Namespace == metav1.NamespaceSystem }
	return slices.ContainsFunc(pods, isSystem) && slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return !isSystem(pod) })
}

func withDirectories(paths []string) (files []string) {
	for _, path := range paths {
		entries, _ := os.ReadDir(path) // what is no directory is opened as a file
		before := len(files)
		for _, entry := range entries {
			if slices.Contains([]string{".json", ".yaml", ".yml"}, strings.ToLower(filepath.Ext(entry.Name()))) {
				files = append(files, filepath.Join(path, entry.Name()))
			}
		}
		if len(files) == before {
			files = append(files, path)
		}
	}
	return files
}

func readText(path string, stdin io.Reader) ([]byte, error) {
	source := stdin
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, errors.Unwrap(err)
		}
		defer file.Close()
		switch info, err := file.Stat(); {
		case err != nil:
			return nil, errors.Unwrap(err)
		case info.IsDir():
			return nil, errors.New("it is a directory, with nothing to read in it")
		case info.Size() > largestFile:
			return nil, errTooLarge
		}
		source = file
	}
	text, err := io.ReadAll(io.LimitReader(textfile.Decode(bufio.NewReader(source)), largestFile+1))
	if len(text) > largestFile {
		return nil, errTooLarge
	}
	return text, err
}

// mistakes are what people save in place of objects.
var mistakes = []struct {
	pattern *regexp.Regexp
	what    string
}{
	{regexp.MustCompile(`(?m)^Name: +\S+\s*\n(Namespace|Roles|Labels): +\S`), "the text of `kubectl describe`"},
	{regexp.MustCompile(`(?m)^(NAMESPACE|NAME|LAST SEEN) {2,}[A-Z]`), "a table from `kubectl get`"},
	{
		regexp.MustCompile(`(?m)^(Error from server|error: |No resources found|The connection to|Unable to connect)`),
		"an error message from kubectl",
	},
	{regexp.MustCompile(`^(\x1f|PK\x03\x04)`), "compressed data"},
}

func notObjects(what string) error {
	return fmt.Errorf("it holds %s, not API objects: save them with `kubectl get pod,events,nodes -o yaml`", what)
}

func (c *Contents) parse(text []byte) error {
	head := text[:min(len(text), 4<<10)]
	for _, mistake := range mistakes {
		if mistake.pattern.Match(head) {
			return notObjects(mistake.what)
		}
	}
	values, err := decode(text)
	if err != nil {
		return err
	}
	return c.addAll(values, metav1.TypeMeta{}, 0)
}

// ReadLog returns the end of a saved log, which is where a crash shows.
func ReadLog(path string, stdin io.Reader) (string, error) {
	const kept = 1 << 20
	text, err := readText(path, stdin)
	if err != nil {
		return "", fmt.Errorf("cannot read the log %s: %w", Name(path), err)
	}
	// A log that was copied from a chat or a web page has no-break spaces.
	return strings.TrimSpace(strings.ReplaceAll(string(text[max(len(text)-kept, 0):]), "\u00a0", " ")), nil
}
