package lint

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"
)

// assignmentsInHeaders finds the if and switch statements whose header assigns to,
// increments or decrements an existing variable. Declaring one with := is allowed.
func assignmentsInHeaders(file *ast.File) []token.Pos {
	var found []token.Pos
	for node := range ast.Preorder(file) {
		var header ast.Stmt
		switch node := node.(type) {
		case *ast.IfStmt:
			header = node.Init
		case *ast.SwitchStmt:
			header = node.Init
		case *ast.TypeSwitchStmt:
			header = node.Init
		}
		switch header := header.(type) {
		case *ast.AssignStmt:
			if header.Tok != token.DEFINE {
				found = append(found, header.Pos())
			}
		case *ast.IncDecStmt:
			found = append(found, header.Pos())
		}
	}
	return found
}

func TestNoHeaderAssigns(t *testing.T) {
	const root = "../.."
	positions, checked := token.NewFileSet(), 0
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != root && (strings.HasPrefix(entry.Name(), ".") || entry.Name() == "testdata"):
			return filepath.SkipDir
		case entry.IsDir() || filepath.Ext(path) != ".go":
			return nil
		}
		file, err := parser.ParseFile(positions, path, nil, parser.ParseComments|parser.SkipObjectResolution)
		if err != nil || ast.IsGenerated(file) {
			return err
		}
		checked++
		for _, at := range assignmentsInHeaders(file) {
			t.Errorf("%s: move this assignment out of the header of its if or switch", positions.Position(at))
		}
		return nil
	})
	if err != nil || checked < 100 {
		t.Fatalf("checked only %d files under %s: %v", checked, root, err)
	}
}

func TestAssignmentsInHeadersAreFound(t *testing.T) {
	for statement, want := range map[string]int{
		"if err := f(); err != nil {}":          0,
		"switch v := x.(type) {}":               0,
		"for i = 0; i < n; i++ {}":              0,
		"if x, err = f(); err != nil {}":        1,
		"if n++; n > 1 {}":                      1,
		"if s.n += 2; s.n > 1 {}":               1,
		"if a {} else if b = f(); b {}":         1,
		"switch n--; {}":                        1,
		"switch x = f(); x.(type) {}":           1,
		"go func() { if x = f(); x != 0 {} }()": 1,
	} {
		file, err := parser.ParseFile(token.NewFileSet(), "", "package p; func _() { "+statement+" }", 0)
		if err != nil {
			t.Fatal(err)
		}
		if got := len(assignmentsInHeaders(file)); got != want {
			t.Errorf("%s: found %d, want %d", statement, got, want)
		}
	}
}
