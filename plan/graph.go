package plan

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
)

// A Graph is a program made ready for planning. It is safe for concurrent use,
// and remembers the work that plan files have in common.
type Graph struct {
	flat *flat.Graph
	// names holds each variable's name in plan files and reports, and other
	// finds those that the outermost block does not declare under that name.
	names []string
	other map[string]int32
	// persistent lists the persistent tensors in the order of their slots.
	persistent []int32

	packed   func() ([]byte, error)
	opNames  func() map[string]int32
	named    func() *nameIndex
	matches  memo[[]int32]
	inferred memo[*inference]
}

// Prepare verifies a program, which must not be changed afterwards. Nil is a
// program with nothing in it, for plan files that declare their own tensors.
func Prepare(p *program.Program) (*Graph, error) {
	if p == nil {
		p = &program.Program{}
	}
	if err := p.Verify(); err != nil {
		return nil, err
	}
	g := &Graph{flat: flat.New(p), other: map[string]int32{}, packed: sync.OnceValues(p.MarshalBinary)}
	g.matches.limit, g.inferred.limit = 1024, 4
	g.named = sync.OnceValue(g.indexNames)
	g.names = make([]string, len(g.flat.Vars))
	claim := func(name string, v int) bool {
		_, taken := g.find(name)
		if !taken && name != "" {
			g.other[name] = int32(v)
		}
		return !taken && name != ""
	}
	for i, v := range g.flat.Vars {
		g.names[i] = v.Name
		// Bodies may reuse a name; a tied weight may be stored twice.
		if v.Nested && !claim(v.Name, i) {
			g.names[i] = v.Name + "#" + strconv.Itoa(i)
			claim(g.names[i], i)
		}
		if v.OriginalName != "" && claim(v.OriginalName, i) {
			g.names[i] = v.OriginalName
		}
		if v.Role.Persistent() && !v.Opaque {
			g.persistent = append(g.persistent, int32(i))
		}
	}
	for i, v := range g.flat.Vars {
		for _, alias := range v.Aliases {
			claim(alias, i)
		}
	}
	// Ordering by name gives every export of a model the same offsets.
	roles := []program.Role{program.Parameter, program.Buffer, program.State, program.Const}
	slices.SortFunc(g.persistent, func(a, b int32) int {
		return cmp.Or(slices.Index(roles, g.flat.Vars[a].Role)-slices.Index(roles, g.flat.Vars[b].Role), naturalCompare(g.names[a], g.names[b]))
	})
	g.opNames = sync.OnceValue(func() map[string]int32 {
		names := make(map[string]int32, len(g.flat.Ops))
		for i, op := range g.flat.Ops {
			if _, repeated := names[op.Name]; repeated {
				i = -1
			}
			names[op.Name] = int32(i)
		}
		delete(names, "")
		return names
	})
	return g, nil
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

// New prepares a program and plans it.
func New(ctx context.Context, p *program.Program, spec *Spec) (*Plan, error) {
	g, err := Prepare(p)
	if err != nil {
		return nil, err
	}
	return g.Plan(ctx, spec)
}

// Program returns the program as it was submitted. It must not be changed.
func (g *Graph) Program() *program.Program { return g.flat.Program }

// Plan completes the program: it infers every shape, propagates the stated
// shardings to every tensor and op, and lays out memory. The mesh may be left
// to the program, and spec may then be nil.
func (g *Graph) Plan(ctx context.Context, spec *Spec) (*Plan, error) { return g.build(ctx, spec, true) }

// AsStated checks the attributes that the program and spec state, and fills in
// nothing. Tensors with none count as replicated, and activations are not
// counted. spec may be nil.
func (g *Graph) AsStated(ctx context.Context, spec *Spec) (*Plan, error) {
	return g.build(ctx, spec, false)
}

func (g *Graph) build(ctx context.Context, spec *Spec, complete bool) (_ *Plan, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	if spec == nil {
		spec = &Spec{}
	}
	fallback := g.firstMesh()
	if fallback.IsZero() && !complete {
		fallback = mesh.MustParse("ranks=1")
	}
	work.Spend(budget.Program, 20_000+100*proto.Size(spec))
	work.Check()
	cfg, err := newConfig(work, proto.CloneOf(spec), fallback)
	if err != nil {
		return nil, err
	}
	d := newDraft(work, g, cfg, complete)
	steps := []func() error{d.declare, d.bind, d.annotate, d.placeAsStated, d.checkAsStated, d.addOptimizer, d.checkSources, d.layOut}
	if complete {
		steps = []func() error{d.declare, d.infer, d.annotate, d.complete, d.placeReshards, d.addOptimizer, d.checkSources, d.layOut}
	}
	for _, step := range steps {
		// Every step makes a few passes over the graph.
		work.Spend(budget.Program, 15*(len(g.flat.Vars)+len(g.flat.Ops)+g.flat.Operands)+100*len(d.frozen.Extras))
		work.Check()
		if err := step(); err != nil {
			return nil, err
		}
	}
	d.chargeForReports()
	return d.finish(), nil
}

// firstMesh returns the first mesh that the program lists or uses.
func (g *Graph) firstMesh() mesh.Mesh {
	if meshes := g.flat.Program.Meshes; len(meshes) > 0 {
		return meshes[0]
	}
	for _, v := range g.flat.Vars {
		if v.DistAttr != nil && !v.DistAttr.Mesh.IsZero() {
			return v.DistAttr.Mesh
		}
	}
	for _, op := range g.flat.Ops {
		if op.DistAttr != nil && !op.DistAttr.Mesh().IsZero() {
			return op.DistAttr.Mesh()
		}
	}
	return mesh.Mesh{}
}

func (g *Graph) find(name string) (int32, bool) {
	v, ok := g.flat.Names[name]
	if !ok {
		v, ok = g.other[name]
	}
	return v, ok
}

// findOp resolves an op's name, or its index.
func (g *Graph) findOp(work *budget.Meter, ref string) (int32, error) {
	i, named := g.opNames()[ref]
	if named && i < 0 {
		return 0, fmt.Errorf("several ops are named %q; give the index of one", ref)
	}
	if named {
		return i, nil
	}
	if n, err := strconv.Atoi(ref); err == nil && n >= 0 && n < len(g.flat.Ops) {
		return int32(n), nil
	}
	var names []string
	for _, op := range g.flat.Ops {
		if op.Name != "" {
			names = append(names, op.Name)
		}
	}
	return 0, fmt.Errorf("op %q %w: give a name%s or an index below %d", ref, ErrNotFound, suggest.HintAmong(work, ref, names), len(g.flat.Ops))
}

// A nameIndex holds every name of some variables.
type nameIndex struct {
	*glob.Index
	// vars holds each name's variable, and never falls.
	vars []int32
}

func (x *nameIndex) match(work *budget.Meter, pattern glob.Pattern) (found []int32) {
	for _, i := range x.Find(work, pattern) {
		found = append(found, x.vars[i])
	}
	return slices.Compact(found)
}

func (g *Graph) indexNames() *nameIndex {
	names, vars := make([]string, 0, len(g.flat.Vars)), make([]int32, 0, len(g.flat.Vars))
	for i, v := range g.flat.Vars {
		if v.Opaque {
			continue
		}
		names = append(append(names, v.Name), originalNames(v.Var)...)
		for len(vars) < len(names) {
			vars = append(vars, int32(i))
		}
	}
	return &nameIndex{glob.NewIndex(names), vars}
}

// match returns the variables that a pattern matches under any of their names.
func (g *Graph) match(work *budget.Meter, text string, pattern glob.Pattern) []int32 {
	found, _ := g.matches.get(text, func() ([]int32, error) {
		found := g.named().match(work, pattern)
		work.Hold(budget.Patterns, 8*len(found))
		return found, nil
	})
	return found
}

// originalNames returns v's names in the model that the program was exported from.
func originalNames(v *program.Var) []string {
	if v.OriginalName == "" {
		return v.Aliases
	}
	return append([]string{v.OriginalName}, v.Aliases...)
}

// A memo remembers up to limit results, and forgets them all when full.
type memo[T any] struct {
	mu      sync.Mutex
	limit   int
	results map[string]T
}

func (m *memo[T]) get(key string, compute func() (T, error)) (T, error) {
	m.mu.Lock()
	result, ok := m.results[key]
	m.mu.Unlock()
	if ok {
		return result, nil
	}
	result, err := compute()
	if err != nil {
		return result, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.results == nil || len(m.results) >= m.limit {
		m.results = map[string]T{}
	}
	m.results[key] = result
	return result, nil
}
