// Package optest runs the data-driven cases of the op tables through package plan.
//
// A file holds cases between blank lines. Each is a comment, a small program, a
// line "----", and its plan:
//
//	# Cutting the contracted dim leaves a partial sum.
//	MatMul(f32[4,6][x,y], f32[6,8][y,_])
//	----
//	[x, y], [y, _] -> out f32[4,8] [x, _] partial(y)
//	out: all_reduce(y)
//
// The plan has a line for each op, with the shardings in which it takes its
// inputs, the types and shardings of its outputs, and its impl_type unless that
// is the default. The collectives follow by tensor, and then the warnings.
//
// The lines of a program are:
//
//	TYPE(ARG, ...) -> TENSOR, ...   an op; its outputs default to one, "out", and () is none
//	var TENSOR                      an input of the program
//	body NAME(TENSOR, ...)          opens a body of the last op, with its arguments
//	yield NAME, ...                 closes it, with its results
//	each TYPE ...                   runs the case with each of these for $op
//	mesh AXES                       the default is x=2,y=2,z=2,w=2
//	opset N                         the version of ONNX's operator set
//	rule TYPE TEXT                  an entry under the plan file's rules
//
// A line goes on in the next if it ends in a comma or "->". An ARG is a TENSOR
// or an attribute, NAME=JSON. A TENSOR is "-" if it is omitted, and otherwise
//
//	SLOT: NAME DTYPE[SHAPE]{ELEMENTS}[SHARDING]
//
// of which any part may be left out. A tensor with no slot is in that of the one
// before it, and one with elements is a constant. Input k is named "ink" unless
// it has a name.
//
// To record the plans, run the tests with -rewrite, and then read the diff.
package optest

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

var rewrite = flag.Bool("rewrite", false, "record the plans of the cases in testdata")

const separator = "\n----"

// Run checks the cases in testdata/*.txt.
func Run(t *testing.T) {
	for _, path := range caseFiles(t) {
		t.Run(filepath.Base(path), func(t *testing.T) { runFile(t, path) })
	}
}

// CheckCoverage reports each op type of a dialect that no case in testdata/*.txt has.
func CheckCoverage(t *testing.T, d *ops.Dialect) {
	missing := slices.AppendSeq(slices.Collect(maps.Keys(d.Builders)), maps.Keys(d.Controls))
	for _, path := range caseFiles(t) {
		for _, text := range readCases(t, path) {
			input, _, _ := strings.Cut(text, separator)
			variants, err := parseCase(input)
			if err != nil {
				t.Fatalf("%s: %v", path, err)
			}
			for _, v := range variants {
				missing = slices.DeleteFunc(missing, v.hasOp)
			}
		}
	}
	if len(missing) > 0 {
		slices.Sort(missing)
		t.Errorf("these op types have no case in testdata: %s", strings.Join(missing, " "))
	}
}

// hasOp reports whether the outermost block has an op of the given type, or of an overload of it.
func (v variant) hasOp(opType string) bool {
	return slices.ContainsFunc(v.program.Ops, func(op *program.Op) bool {
		rest, ok := strings.CutPrefix(op.Type, opType)
		return ok && (rest == "" || rest[0] == '.')
	})
}

func caseFiles(t *testing.T) []string {
	paths, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(paths) == 0 {
		t.Fatalf("no cases in testdata: %v", err)
	}
	return paths
}

// readCases returns the paragraphs of a file.
func readCases(t *testing.T, path string) []string {
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return strings.Split(strings.TrimSpace(string(data)), "\n\n")
}

func runFile(t *testing.T, path string) {
	cases := readCases(t, path)
	line := 1
	for i, text := range cases {
		input, want, _ := strings.Cut(text, separator)
		got, err := planCase(t, input)
		switch {
		case err != nil:
			t.Errorf("%s:%d: %v", path, line, err)
		case *rewrite:
			cases[i] = input + separator + "\n" + got
		case got != strings.TrimSpace(want):
			t.Errorf("%s:%d:\n%s\n---- got\n%s\n---- want%s", path, line, input, got, want)
		}
		line += strings.Count(text, "\n") + 2
	}
	if *rewrite {
		if err := os.WriteFile(path, []byte(strings.Join(cases, "\n\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}

// planCase returns a case's plan as text. If the op types after "each" do not
// all give the same, every distinct plan follows a line with its types.
func planCase(t *testing.T, input string) (string, error) {
	variants, err := parseCase(input)
	if err != nil {
		return "", err
	}
	var plans []string
	types := map[string][]string{}
	for _, v := range variants {
		text := describe(t.Context(), v.program, v.spec)
		if !slices.Contains(plans, text) {
			plans = append(plans, text)
		}
		types[text] = append(types[text], v.opType)
	}
	if len(plans) > 1 {
		for i, text := range plans {
			plans[i] = fmt.Sprintf("for %s:\n%s", strings.Join(types[text], " "), text)
		}
	}
	return strings.Join(plans, "\n"), nil
}
