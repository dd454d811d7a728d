package flat

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/memo"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/program"
)

// ErrNotFound is wrapped when a name or an index stands for nothing.
var ErrNotFound = errors.New("not found")

// maxPatterns is how many patterns a graph remembers the matches of.
const maxPatterns = 1024

// naming holds the names by which users know a graph's variables and ops.
type naming struct {
	// names holds each variable's name in plan files and reports.
	names []string
	// otherNames finds the variables that the outermost block does not declare under that name.
	otherNames map[string]int32
	// opNames maps a name to its op, or to -1 if several ops have it.
	opNames func() map[string]int32
	index   func() *NameIndex
	matches memo.Map[[]int32]
}

// name gives every variable a name of its own: its original one, if it has one that is free.
func (g *Graph) name() {
	g.names = make([]string, len(g.Vars))
	g.otherNames = map[string]int32{}
	g.opNames = sync.OnceValue(g.indexOpNames)
	g.index = sync.OnceValue(g.indexNames)
	g.matches.Limit = maxPatterns
	for i, v := range g.Vars {
		g.names[i] = v.Name
		// Bodies may reuse a name.
		if v.Nested && !g.claim(v.Name, i) {
			g.names[i] = v.Name + "#" + strconv.Itoa(i)
			g.claim(g.names[i], i)
		}
		// A tied weight may be stored twice, and only the first copy gets the original name.
		if g.claim(v.OriginalName, i) {
			g.names[i] = v.OriginalName
		}
	}
	for i, v := range g.Vars {
		for _, alias := range v.Aliases {
			g.claim(alias, i)
		}
	}
}

// claim makes a name stand for variable v, and reports whether it was free.
func (g *Graph) claim(name string, v int) bool {
	if name == "" {
		return false
	}
	if _, taken := g.Find(name); taken {
		return false
	}
	g.otherNames[name] = int32(v)
	return true
}

// listPersistent orders by role and name, which gives every export of a model the same offsets.
func (g *Graph) listPersistent() []int32 {
	var vars []int32
	for i, v := range g.Vars {
		if v.Role.Persistent() && !v.Opaque {
			vars = append(vars, int32(i))
		}
	}
	roles := []program.Role{program.Parameter, program.Buffer, program.State, program.Const}
	slices.SortFunc(vars, func(a, b int32) int {
		byRole := slices.Index(roles, g.Vars[a].Role) - slices.Index(roles, g.Vars[b].Role)
		return cmp.Or(byRole, naturalCompare(g.names[a], g.names[b]))
	})
	return vars
}

// naturalCompare orders names so that layers.2 comes before layers.10.
func naturalCompare(a, b string) int {
	i := 0
	for i < len(a) && i < len(b) && a[i] == b[i] {
		i++
	}
	digits := func(s string) int { return len(s) - len(strings.TrimLeft(s, "0123456789")) }
	i = len(strings.TrimRight(a[:i], "0123456789"))
	if m, n := digits(a[i:]), digits(b[i:]); m > 0 && n > 0 && m != n {
		return m - n
	}
	return strings.Compare(a, b)
}

// Name returns variable v's name in plan files and reports.
func (g *Graph) Name(v int32) string { return g.names[v] }

// Find returns the variable that has a name, be it stored, original or an alias.
func (g *Graph) Find(name string) (int32, bool) {
	v, ok := g.Names[name]
	if !ok {
		v, ok = g.otherNames[name]
	}
	return v, ok
}

func (g *Graph) indexOpNames() map[string]int32 {
	names := make(map[string]int32, len(g.Ops))
	for i, op := range g.Ops {
		if _, repeated := names[op.Name]; repeated {
			i = -1
		}
		names[op.Name] = int32(i)
	}
	delete(names, "")
	return names
}

// FindOp resolves an op's name, or its index.
func (g *Graph) FindOp(work *budget.Meter, ref string) (int32, error) {
	i, named := g.opNames()[ref]
	if named && i < 0 {
		return 0, fmt.Errorf("several ops are named %q; give the index of one", ref)
	}
	if named {
		return i, nil
	}
	if n, err := strconv.Atoi(ref); err == nil && n >= 0 && n < len(g.Ops) {
		return int32(n), nil
	}
	var names []string
	for _, op := range g.Ops {
		if op.Name != "" {
			names = append(names, op.Name)
		}
	}
	hint := suggest.HintAmong(work, ref, names)
	return 0, fmt.Errorf("op %q %w: give a name%s or an index below %d", ref, ErrNotFound, hint, len(g.Ops))
}

// Label names op i in an error or a warning.
func (g *Graph) Label(i int32) string { return g.Ops[i].Label(int(i)) }

// Title names op i in a report. Op -1 is the optimiser's step.
func (g *Graph) Title(i int32) string {
	if i < 0 {
		return "the optimizer"
	}
	if len(g.Ops) == 0 { // the moves of its inputs and results are still put beside op 0
		return "the program"
	}
	title := fmt.Sprintf("%s #%d", g.Ops[i].Type, i)
	if scope := g.Ops[i].Scope; scope != "" {
		title += " in " + scope
	}
	return title
}

// TitleIn is Title for an op or, if backward is set, for its derived backward pass.
func (g *Graph) TitleIn(i int32, backward bool) string {
	if backward && i >= 0 {
		return "the backward pass of " + g.Title(i)
	}
	return g.Title(i)
}

// A NameIndex finds variables by pattern.
type NameIndex struct {
	index *glob.Index
	vars  []int32
}

// NewNameIndex takes some names, and the variable of each in ascending order.
func NewNameIndex(names []string, vars []int32) *NameIndex {
	return &NameIndex{glob.NewIndex(names), vars}
}

// Match returns the variables that have a name which matches, in ascending order.
func (x *NameIndex) Match(work *budget.Meter, pattern glob.Pattern) (found []int32) {
	for _, i := range x.index.Find(work, pattern) {
		found = append(found, x.vars[i])
	}
	return slices.Compact(found)
}

func (g *Graph) indexNames() *NameIndex {
	names := make([]string, 0, len(g.Vars))
	vars := make([]int32, 0, len(g.Vars))
	for i, v := range g.Vars {
		if v.Opaque {
			continue
		}
		names = append(names, v.Name)
		names = append(names, OriginalNames(v.Var)...)
		for len(vars) < len(names) {
			vars = append(vars, int32(i))
		}
	}
	return NewNameIndex(names, vars)
}

// Match returns the variables that a pattern, compiled from text, matches under
// any of their names. The result is shared.
func (g *Graph) Match(work *budget.Meter, text string, pattern glob.Pattern) []int32 {
	found, _ := g.matches.Get(text, func() ([]int32, error) {
		found := g.index().Match(work, pattern)
		work.Hold(budget.Patterns, 8*len(found))
		return found, nil
	})
	return found
}

// OriginalNames returns v's names in the model that the program was exported from.
func OriginalNames(v *program.Var) []string {
	if v.OriginalName == "" {
		return v.Aliases
	}
	return append([]string{v.OriginalName}, v.Aliases...)
}
