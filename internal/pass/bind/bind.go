// Package bind fits a plan file's dims, shapes and rules to a program.
package bind

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/dimexpr"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/program"
)

// A Result holds what inference starts from.
type Result struct {
	// Types holds each variable's declared type, with the sizes that the plan file gives filled in.
	Types []flat.Type
	// Rules holds the plan file's rules by op type.
	Rules map[string]*ops.Custom
	// Dims holds the values of symbolic dims: those under dims, and those that shapes imply.
	Dims map[string]int64

	graph *flat.Graph
}

// Type returns variable v's type.
func (r *Result) Type(v int32) flat.Type { return r.Types[v] }

// Run binds the file to the graph. Sizes that it does not give stay unknown.
func Run(work *budget.Meter, g *flat.Graph, file *planfile.File) (*Result, error) {
	g.Charge(work)
	rules, err := parseRules(work, g, file)
	if err != nil {
		return nil, err
	}
	r := &Result{Rules: rules, graph: g, Dims: dimValues(g, file)}
	r.Types = r.declaredTypes(work)
	for i, s := range file.Shapes {
		if err := r.setShape(work, s); err != nil {
			return nil, file.At("shapes", i, err)
		}
	}
	return r, nil
}

func parseRules(work *budget.Meter, g *flat.Graph, file *planfile.File) (map[string]*ops.Custom, error) {
	if len(file.Rules) == 0 {
		return nil, nil
	}
	opTypes := map[string]bool{}
	for _, op := range g.Ops {
		opTypes[op.Type] = true
	}
	rules := map[string]*ops.Custom{}
	for i, r := range file.Rules {
		parsed, err := ops.ParseCustom(work, r.Text)
		if err == nil && (!opTypes[r.OpType] || rules[r.OpType] != nil) {
			hint := suggest.HintAmong(work, r.OpType, slices.Sorted(maps.Keys(opTypes)))
			err = fmt.Errorf("no op has the type %q, or it has a rule already%s", r.OpType, hint)
		}
		if err != nil {
			return nil, file.At("rules", i, err)
		}
		rules[r.OpType] = parsed
	}
	return rules, nil
}

// dimValues adds to the file's dims those that an input's shape gives a value.
func dimValues(g *flat.Graph, file *planfile.File) map[string]int64 {
	dims := map[string]int64{}
	maps.Copy(dims, file.Dims)
	for _, s := range file.Shapes {
		v, ok := g.Find(s.Name)
		if !ok || len(g.Vars[v].DimNames) != len(s.Sizes) {
			continue
		}
		for dim, name := range g.Vars[v].DimNames {
			if _, bound := dims[name]; !bound && name != "" && s.Sizes[dim] >= 0 {
				dims[name] = s.Sizes[dim]
			}
		}
	}
	return dims
}

func (r *Result) declaredTypes(work *budget.Meter) []flat.Type {
	types := make([]flat.Type, len(r.graph.Vars))
	sizes := map[string]int64{} // by a dim's name, which may be an expression
	for i, v := range r.graph.Vars {
		t := flat.Type{DType: v.DType, Shape: v.Shape, Unranked: v.Unranked}
		for dim, name := range v.DimNames {
			if name == "" || v.Shape[dim] != -1 {
				continue
			}
			if _, seen := sizes[name]; !seen {
				sizes[name] = r.evaluate(work, name)
			}
			work.Spend(budget.Program, 100+8*len(t.Shape))
			t.Shape = slices.Clone(t.Shape)
			t.Shape[dim] = sizes[name]
		}
		types[i] = t
	}
	return types
}

// evaluate returns the size that an expression such as "2*seq" stands for, or -1.
func (r *Result) evaluate(work *budget.Meter, expression string) int64 {
	work.Spend(budget.Names, 2000+1000*min(len(expression), 1024))
	size, ok := dimexpr.Eval(expression, r.Dims)
	if !ok {
		return -1
	}
	return size
}

func (r *Result) setShape(work *budget.Meter, s planfile.Shape) error {
	v, ok := r.graph.Find(s.Name)
	if !ok {
		var inputs []string
		for _, v := range r.graph.Vars {
			if v.Role == program.Input {
				inputs = append(inputs, v.Name)
			}
		}
		return fmt.Errorf("the program has no tensor %q%s", s.Name, suggest.HintAmong(work, s.Name, inputs))
	}
	if _, err := distattr.Elements(s.Sizes); err != nil {
		return fmt.Errorf("%q: %w", s.Name, err)
	}
	t := &r.Types[v]
	agrees := func(declared, given int64) bool { return declared == -1 || declared == given }
	if !t.Unranked && !slices.EqualFunc(t.Shape, s.Sizes, agrees) {
		return fmt.Errorf("%q has shape %v (-1 is free), which %v contradicts", s.Name, t.Shape, s.Sizes)
	}
	*t = flat.Type{DType: t.DType, Shape: s.Sizes}
	return nil
}

// CheckInputs reports an input that an op reads, and whose shape the plan file has left open.
func (r *Result) CheckInputs(work *budget.Meter) error {
	g := r.graph
	for i, op := range g.Ops {
		for _, v := range op.In {
			if v >= 0 && g.Vars[v].Role == program.Input && !g.Vars[v].Opaque && !r.Types[v].Known() {
				return fmt.Errorf("%s reads %q, whose %s", g.Label(int32(i)), g.Vars[v].Name, r.whatIsMissing(work, v))
			}
		}
	}
	return nil
}

func (r *Result) whatIsMissing(work *budget.Meter, v int32) string {
	source, shape := r.graph.Vars[v], r.Types[v].Shape
	var missing []string
	for dim, text := range source.DimNames {
		work.Spend(budget.Names, (1000+10*len(missing))*min(len(text), 1024))
		for _, name := range dimexpr.Names(text) {
			_, bound := r.Dims[name]
			if !bound && name != "" && shape[dim] < 0 && !slices.Contains(missing, name+": N") {
				missing = append(missing, name+": N")
			}
		}
	}
	if len(missing) > 0 {
		return fmt.Sprintf("symbolic dims %q are not all bound; add to the plan file dims: {%s}",
			source.DimNames, strings.Join(missing, ", "))
	}
	return fmt.Sprintf("shape %v is not fully known; add to the plan file shapes: {%q: [SIZES]}", shape, source.Name)
}
