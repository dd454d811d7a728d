package lint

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
	fencedBlock = regexp.MustCompile("(?ms)^```.*?^```$")
	codeSpan    = regexp.MustCompile("`[^`]*`")
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	linkTarget  = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN _-]`)
)

// anchors returns the anchors that GitHub gives a page's headings. A repeated one is numbered from 1.
func anchors(page string) []string {
	var found []string
	seen := map[string]int{}
	for _, match := range heading.FindAllStringSubmatch(fencedBlock.ReplaceAllString(page, ""), -1) {
		title := notInAnchor.ReplaceAllString(linkTarget.ReplaceAllString(match[1], ""), "")
		anchor := strings.ReplaceAll(strings.ToLower(title), " ", "-")
		if earlier := seen[anchor]; earlier > 0 {
			found = append(found, fmt.Sprintf("%s-%d", anchor, earlier))
		} else {
			found = append(found, anchor)
		}
		seen[anchor]++
	}
	return found
}

// brokenLinks returns the targets of a page's relative links that name no file, or no heading in it.
func brokenLinks(t *testing.T, files fs.FS, name string) []string {
	t.Helper()
	page, err := fs.ReadFile(files, name)
	if err != nil {
		t.Fatal(err)
	}
	prose := codeSpan.ReplaceAllString(fencedBlock.ReplaceAllString(string(page), ""), "")
	var broken []string
	for _, match := range linkTarget.FindAllStringSubmatch(prose, -1) {
		if target := match[1]; !strings.Contains(target, ":") && !resolves(files, name, target) {
			broken = append(broken, target)
		}
	}
	return broken
}

func resolves(files fs.FS, from, target string) bool {
	file, anchor, anchored := strings.Cut(target, "#")
	name := from
	if file != "" {
		name = path.Join(path.Dir(from), file)
	}
	if !anchored {
		_, err := fs.Stat(files, name)
		return err == nil
	}
	page, err := fs.ReadFile(files, name)
	return err == nil && slices.Contains(anchors(string(page)), anchor)
}

func TestTheManualsLinksResolve(t *testing.T) {
	root := os.DirFS("../..")
	for _, pattern := range []string{"*.md", "docs/*.md"} {
		pages, err := fs.Glob(root, pattern)
		if err != nil || len(pages) == 0 {
			t.Fatalf("no pages match %s: %v", pattern, err)
		}
		for _, name := range pages {
			for _, target := range brokenLinks(t, root, name) {
				t.Errorf("%s links to %s, which does not exist", name, target)
			}
		}
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	files := fstest.MapFS{
		"README.md": {Data: []byte("# A rank's `program`\n\n## Twice\n\n## Twice\n\n```sh\n# comment\n```\n")},
		"docs/page.md": {Data: []byte("# Here\n\n[a](#here) [b](../README.md#a-ranks-program) [c](../README.md#twice-1)\n" +
			"[d](../docs) [e](https://example.com/#x) `[f](code)`\n\n```\n[g](fenced)\n```\n\n" +
			"[h](#there) ![i](lost.png) [`j`](../README.md#comment) [k](README.md)\n")},
	}
	want := []string{"#there", "lost.png", "../README.md#comment", "README.md"}
	if got := brokenLinks(t, files, "docs/page.md"); !slices.Equal(got, want) {
		t.Errorf("the broken links are %q, want %q", got, want)
	}
}
