// Package saved reads API objects from files, however kubectl, the API server or
// a person wrote them.
package saved

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/textfile"
)

// The most that one file may hold. Parsed YAML takes many times its own size.
const (
	largestFile = 512 << 20
	largestYAML = 64 << 20
)

var (
	errTooLarge = fmt.Errorf("it is over the limit of %d MiB: save less of it", largestFile>>20)
	errCutShort = errors.New("it ends in the middle of an object, so it was cut short: save it again")
)

// Contents is what some files hold.
type Contents struct {
	cluster.Objects
	DeviceClasses []resourcev1.DeviceClass
	// Others are the objects of kinds that Objects has no place for, such as a JobSet.
	Others []metav1.PartialObjectMetadata

	// places says where each object is in its list, so that a later copy replaces it.
	places map[identity]int
}

// Read reads files, and the .json, .yaml and .yml files of directories. The path
// "-" stands for stdin. Of two copies of an object, the later counts.
func Read(paths []string, stdin io.Reader) (Contents, error) {
	contents := Contents{places: map[identity]int{}}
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
	{regexp.MustCompile(`^(\x1f|PK\x03\x04)`), "compressed data"},
}

func notObjects(what string) error {
	return fmt.Errorf("it holds %s, not API objects: save them with `kubectl get pod,events,nodes -o yaml`", what)
}

// chatter matches the lines that a terminal or a bug report has around objects:
// the command, kubectl's messages and the fences of a code block.
var (
	chatter    = regexp.MustCompile("^(\\$ |```|Warning: |[IWE]\\d{4} \\d\\d:)")
	complaints = regexp.MustCompile(`^(Error from server|error: |No resources found|The connection to the server|Unable to connect)`)
)

// withoutChatter blanks such lines in place, so that line numbers stay right.
func withoutChatter(text []byte) (_ []byte, complaint string) {
	kept := text[:0]
	for line := range bytes.Lines(text) {
		switch {
		case line[0] == ' ':
		case complaints.Match(line):
			complaint, line = string(bytes.TrimSpace(line)), []byte("\n")
		case chatter.Match(line):
			line = []byte("\n")
		}
		kept = append(kept, line...)
	}
	return kept, complaint
}

func (c *Contents) parse(text []byte) error {
	const sniffLength = 4 << 10
	// Files that were joined may each have had a byte-order mark.
	text = bytes.ReplaceAll(text, []byte("\n\ufeff"), []byte("\n"))
	text, complaint := withoutChatter(text)
	trimmed := bytes.TrimSpace(text)
	switch {
	case len(trimmed) == 0 && complaint != "":
		return notObjects("an error message from kubectl (" + plain.Cut(complaint, 200) + ")")
	case len(trimmed) == 0:
		return nil
	}
	if trimmed[0] == '{' || trimmed[0] == '[' {
		err := c.parseJSON(text)
		// YAML can begin as JSON does.
		if errors.Is(err, errNotJSON) && c.parseYAML(text) == nil {
			return nil
		}
		return err
	}
	for _, mistake := range mistakes {
		if mistake.pattern.Match(text[:min(len(text), sniffLength)]) {
			return notObjects(mistake.what)
		}
	}
	return c.parseYAML(text)
}
