// Package bind fits a plan file's dims, shapes and rules to a program.
package bind

import (
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/dimexpr"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/planfile"
)

// A Result holds what inference starts from.
type Result struct {
	// Types holds each variable's declared type, with the sizes that the plan file gives filled in.
	Types []flat.Type
	// Rules holds the plan file's rules by op type.
	Rules map[string]*ops.Custom
	// Dims holds the values of symbolic dims: those under dims, and those that shapes imply.
	Dims map[string]int64
	// Warnings lists the rules that are not used.
	Warnings []string

	graph *flat.Graph
}

// Type returns variable v's type.
func (r *Result) Type(v int32) flat.Type { return r.Types[v] }

// Run binds the file to the graph. Sizes that it does not give stay unknown.
func Run(work *budget.Meter, g *flat.Graph, file *planfile.File) (*Result, error) {
	g.Charge(work)
	rules, warnings, err := parseRules(work, g, file)
	if err != nil {
		return nil, err
	}
	shapes, err := matchShapes(work, g, file)
	if err != nil {
		return nil, err
	}
	r := &Result{Rules: rules, graph: g, Dims: dimValues(g, file, shapes), Warnings: warnings}
	r.Types = r.declaredTypes(work)
	for _, s := range shapes {
		if err := r.setShape(work, s); err != nil {
			return nil, file.At("shapes", s.entry, err)
		}
	}
	return r, nil
}

// dimValues adds to the file's dims those that an input's shape gives a value.
func dimValues(g *flat.Graph, file *planfile.File, shapes []shape) map[string]int64 {
	dims := map[string]int64{}
	maps.Copy(dims, file.Dims)
	for _, s := range shapes {
		if len(g.Vars[s.v].DimNames) != len(s.Sizes) {
			continue
		}
		for dim, name := range g.Vars[s.v].DimNames {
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
