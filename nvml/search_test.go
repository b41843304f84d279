package nvml

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// driverTree makes a root out of entries "path" for a file, and "path -> target".
func driverTree(t *testing.T, entries ...string) string {
	t.Helper()
	root := t.TempDir()
	for _, entry := range entries {
		path, target, isLink := strings.Cut(entry, " -> ")
		path = filepath.Join(root, path)
		err := os.MkdirAll(filepath.Dir(path), 0o755)
		if err == nil && isLink {
			err = os.Symlink(target, path)
		} else if err == nil {
			err = os.WriteFile(path, nil, 0o644)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func TestSearchFindsEachKindOfInstall(t *testing.T) {
	// The first entry is the file to find.
	for name, entries := range map[string][]string{
		"relative link": {"usr/lib64/libnvidia-ml.so.570.1", "usr/lib64/libnvidia-ml.so.1 -> libnvidia-ml.so.570.1"},
		"alternatives": {
			"usr/lib/nvidia/current/libnvidia-ml.so.1",
			"usr/lib64/libnvidia-ml.so.1 -> /etc/alternatives/nvidia-ml",
			"etc/alternatives/nvidia-ml -> /usr/lib/nvidia/current/libnvidia-ml.so.1",
		},
		"linked directory":      {"opt/lib/libnvidia-ml.so.1", "lib64 -> /opt/lib"},
		"link above the root":   {"opt/ml.so", "usr/lib64/libnvidia-ml.so.1 -> ../../../../opt/ml.so"},
		"GKE":                   {"home/kubernetes/bin/nvidia/lib64/libnvidia-ml.so.1"},
		"Talos after dead link": {"usr/local/glibc/usr/lib/libnvidia-ml.so.1", "usr/lib64/libnvidia-ml.so.1 -> gone"},
		"Talos after a loop":    {"usr/local/lib/libnvidia-ml.so.1", "usr/lib64/libnvidia-ml.so.1 -> libnvidia-ml.so.1"},
	} {
		t.Run(name, func(t *testing.T) {
			root := driverTree(t, entries...)
			got, err := searchLibrary(t.TempDir(), root)
			if want := filepath.Join(root, entries[0]); got != want || err != nil {
				t.Errorf("searchLibrary = %q, %v; want %q", got, err, want)
			}
		})
	}
}

func TestAGivenPathIsResolvedInsideTheDriverRoot(t *testing.T) {
	root := driverTree(t, "opt/ml.so", "lib/link -> /opt/ml.so")
	if got, err := findLibrary(root+"/lib/link", root+"/"); got != root+"/opt/ml.so" || err != nil {
		t.Errorf("findLibrary = %q, %v", got, err)
	}
}

func TestAWrongLibraryPathSaysWhatToChange(t *testing.T) {
	empty := t.TempDir()
	for _, test := range []struct{ path, root, want string }{
		{empty + "/gone.so", "", "--nvml-library: stat " + empty + "/gone.so: no such file"},
		{empty, "", "--nvml-library: " + empty + " is not a file"},
		{"", empty + "/gone", "--driver-root: stat " + empty + "/gone: no such file"},
		{"", empty, "not found under " + empty + " (in /usr/lib64, "},
	} {
		if _, err := findLibrary(test.path, test.root); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("findLibrary(%q, %q) = %v, want %q", test.path, test.root, err, test.want)
		}
	}
}
