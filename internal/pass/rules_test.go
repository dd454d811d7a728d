package pass_test

import (
	"bytes"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

const (
	module = "github.com/distattr/distattrd/"
	// maxFrontLines keeps package plan a front for the passes.
	maxFrontLines = 2500
)

// A tree is the source files of a repository, without its tests, by folder.
type tree struct {
	files map[string][]*ast.File
	lines map[string]int
	// driver is plan/passes.go.
	driver *ast.File
}

func readTree(t *testing.T, root fs.FS) *tree {
	t.Helper()
	read := &tree{files: map[string][]*ast.File{}, lines: map[string]int{}}
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return err
		}
		text, err := fs.ReadFile(root, name)
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, text, parser.SkipObjectResolution)
		read.files[path.Dir(name)] = append(read.files[path.Dir(name)], file)
		read.lines[path.Dir(name)] += bytes.Count(text, []byte("\n"))
		if name == "plan/passes.go" {
			read.driver = file
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return read
}

// selectors lists every x.y of a file, in order.
func selectors(file *ast.File) (all [][2]string) {
	ast.Inspect(file, func(node ast.Node) bool {
		if s, ok := node.(*ast.SelectorExpr); ok {
			if x, ok := s.X.(*ast.Ident); ok {
				all = append(all, [2]string{x.Name, s.Sel.Name})
			}
		}
		return true
	})
	return all
}

// order lists the passes' folders as the driver first calls them.
func (t *tree) order() (folders []string) {
	for _, s := range selectors(t.driver) {
		folder := "internal/pass/" + s[0]
		if s[1] == "Run" && t.files[folder] != nil && !slices.Contains(folders, folder) {
			folders = append(folders, folder)
		}
	}
	return folders
}

// imports lists the folders of this module that a folder imports itself.
func (t *tree) imports(folder string) (folders []string) {
	for _, file := range t.files[folder] {
		for _, spec := range file.Imports {
			if own, ok := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), module); ok {
				folders = append(folders, own)
			}
		}
	}
	return folders
}

// dependencies is imports, with all that those import in turn.
func (t *tree) dependencies(folder string) []string {
	all := []string{folder}
	for i := 0; i < len(all); i++ {
		for _, next := range t.imports(all[i]) {
			if !slices.Contains(all, next) {
				all = append(all, next)
			}
		}
	}
	return all[1:]
}

func (t *tree) exportedFunctions(folder string) (names []string) {
	for _, file := range t.files[folder] {
		for _, declaration := range file.Decls {
			if f, ok := declaration.(*ast.FuncDecl); ok && f.Recv == nil && f.Name.IsExported() {
				names = append(names, f.Name.Name)
			}
		}
	}
	return names
}

func (t *tree) namesStoredMessage(folder string) bool {
	return slices.ContainsFunc(t.files[folder], func(file *ast.File) bool {
		return slices.ContainsFunc(selectors(file), func(s [2]string) bool {
			return s[1] == "FrozenPlan" || s[0] == "distattrv1" && strings.HasPrefix(s[1], "Frozen")
		})
	})
}

func (t *tree) brokenRules() (broken []string) {
	report := func(format string, args ...any) { broken = append(broken, fmt.Sprintf(format, args...)) }
	order := t.order()
	for i, folder := range order {
		if names := t.exportedFunctions(folder); !slices.Equal(names, []string{"Run"}) {
			report("%s exports the functions %v, and not Run alone", folder, names)
		}
		for _, dependency := range t.dependencies(folder) {
			if slices.Contains(order[i:], dependency) || dependency == "plan" || dependency == "internal/frozen" {
				report("%s depends on %s, which comes after it", folder, dependency)
			}
		}
		// Packages such as mesh convert their own values to messages, so only a direct import counts.
		if slices.Contains(t.imports(folder), "proto/distattr/v1") {
			report("%s imports the messages", folder)
		}
	}
	for _, folder := range slices.Sorted(maps.Keys(t.files)) {
		if path.Dir(folder) == "internal/pass" && !slices.Contains(order, folder) {
			report("plan/passes.go does not call %s", folder)
		}
		if folder != "internal/frozen" && t.namesStoredMessage(folder) {
			report("%s uses the stored message, which belongs to internal/frozen", folder)
		}
	}
	if t.lines["plan"] > maxFrontLines {
		report("plan has %d lines, over the limit of %d", t.lines["plan"], maxFrontLines)
	}
	return broken
}

func TestThePassesKeepToTheRules(t *testing.T) {
	repository := readTree(t, os.DirFS("../.."))
	if len(repository.order()) < 2 {
		t.Fatalf("found only the passes %v", repository.order())
	}
	for _, broken := range repository.brokenRules() {
		t.Error(broken)
	}
}

func TestEachRuleCanBeBroken(t *testing.T) {
	importing := func(folder string) string { return fmt.Sprintf("import _ %q", module+folder) }
	for _, c := range []struct{ file, source, want string }{
		{"internal/pass/b/more.go", importing("internal/pass/a"), ""},
		{"internal/pass/a/more.go", importing("internal/pass/b"), "internal/pass/a depends on internal/pass/b"},
		{"internal/helper/more.go", importing("internal/pass/b"), "internal/pass/a depends on internal/pass/b"},
		{"internal/pass/b/more.go", importing("plan"), "depends on plan"},
		{"internal/pass/b/more.go", importing("internal/frozen"), "depends on internal/frozen"},
		{"internal/pass/b/more.go", importing("proto/distattr/v1"), "imports the messages"},
		{"internal/pass/b/more.go", "func Solve() {}", "not Run alone"},
		{"internal/pass/c/c.go", "func Run() {}", "does not call internal/pass/c"},
		{"server/get.go", "var _ distattrv1.FrozenStage", "server uses the stored message"},
		{"plan/long.go", strings.Repeat("\n", maxFrontLines), "over the limit"},
	} {
		files := fstest.MapFS{}
		for name, source := range map[string]string{
			"plan/passes.go":       "func run() { a.Run(); b.Run(); a.Run() }",
			"internal/pass/a/a.go": importing("internal/helper") + "\nfunc Run() {}",
			"internal/pass/b/b.go": "func Run() {}",
			c.file:                 c.source,
		} {
			files[name] = &fstest.MapFile{Data: []byte("package p\n" + source)}
		}
		got := strings.Join(readTree(t, files).brokenRules(), "; ")
		if !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("with %.60q in %s: got %q, want %q", c.source, c.file, got, c.want)
		}
	}
}
