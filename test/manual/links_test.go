// Package manual checks the repository's Markdown files.
package manual

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

var (
	codeBlock   = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	link        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading     = regexp.MustCompile(`(?m)^#+ +(.+)$`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

// prose returns a page without its code blocks, where a comment would pass for a heading.
func prose(files fs.FS, page string) (string, error) {
	text, err := fs.ReadFile(files, page)
	return codeBlock.ReplaceAllString(string(text), ""), err
}

// hasAnchor names each heading as GitHub does.
func hasAnchor(text, anchor string) bool {
	return slices.ContainsFunc(heading.FindAllStringSubmatch(text, -1), func(match []string) bool {
		return anchor == strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-")
	})
}

func resolves(files fs.FS, page, target string) bool {
	file, anchor, _ := strings.Cut(target, "#")
	switch {
	case strings.Contains(target, "://"):
		return true
	case file == "":
		file = page
	case page == "release/node/README.md": // it ships beside docs/ and deploy/
		file = path.Clean(file)
	default:
		file = path.Join(path.Dir(page), file)
	}
	if anchor == "" {
		_, err := fs.Stat(files, file)
		return err == nil
	}
	text, err := prose(files, file)
	return err == nil && hasAnchor(text, anchor)
}

func brokenLinks(t *testing.T, files fs.FS) (broken []string) {
	t.Helper()
	err := fs.WalkDir(files, ".", func(page string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && slices.Contains([]string{".git", "bin", "dist"}, page):
			return fs.SkipDir
		case path.Ext(page) != ".md":
			return nil
		}
		text, err := prose(files, page)
		for _, match := range link.FindAllStringSubmatch(text, -1) {
			if !resolves(files, page, match[1]) {
				broken = append(broken, fmt.Sprintf("%s: %s", page, match[1]))
			}
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return broken
}

func TestEveryLinkAndAnchorResolves(t *testing.T) {
	for _, broken := range brokenLinks(t, os.DirFS("../..")) {
		t.Errorf("broken link in %s", broken)
	}
}

func TestAMissingFileOrHeadingIsFound(t *testing.T) {
	got := brokenLinks(t, fstest.MapFS{
		"README.md": {Data: []byte("[a](docs/a.md#the-probes-flags) [b](docs/b.md) [c](docs/a.md#comment) [d](https://example.com)")},
		"docs/a.md": {Data: []byte("## The probe's `flags`\n```sh\n# comment\n```\n[up](../README.md) [here](#gone)")},
	})
	if want := []string{"README.md: docs/b.md", "README.md: docs/a.md#comment", "docs/a.md: #gone"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
