package bind

import (
	"fmt"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/dimexpr"
	"github.com/distattr/distattrd/program"
)

// maxListed bounds each list in the error of CheckInputs.
const maxListed = 256

// CheckInputs reports all the inputs that some op reads, and whose shapes the plan file has left open.
func (r *Result) CheckInputs(work *budget.Meter) error {
	if err := r.checkConfigDims(); err != nil {
		return err
	}
	var names, dims, shapes []string
	listed := map[string]bool{}
	open := r.openInputs()
	for _, v := range open {
		name := fmt.Sprintf("%.200q", r.graph.Vars[v].Name)
		names = append(names, name+r.shapeText(work, v))
		unbound, suffices := r.unboundDims(work, v)
		if !suffices {
			shapes = append(shapes, name+": [SIZES]")
			continue
		}
		for _, dim := range unbound {
			if !listed[dim] {
				listed[dim] = true
				dims = append(dims, dim+": N")
			}
		}
	}
	if len(names) == 0 {
		return nil
	}
	var keys []string
	if len(dims) > 0 {
		keys = append(keys, "dims: {"+list(dims)+"}")
	}
	if len(shapes) > 0 {
		keys = append(keys, "shapes: {"+list(shapes)+"}")
	}
	return fmt.Errorf("from %s on, ops read %d input(s) whose shapes are not fully known: %s; add to the plan file %s",
		r.graph.Label(r.graph.Readers(open[0])[0]), len(names), list(names), strings.Join(keys, " and "))
}

// openInputs lists them in the order in which they are first read.
func (r *Result) openInputs() (open []int32) {
	g := r.graph
	seen := map[int32]bool{}
	for _, op := range g.Ops {
		for _, v := range op.In {
			if v >= 0 && g.Vars[v].Role == program.Input && !g.Vars[v].Opaque && !r.Types[v].Known() && !seen[v] {
				seen[v] = true
				open = append(open, v)
			}
		}
	}
	return open
}

// unboundDims returns the symbolic dims that v's shape waits for, and whether their values would complete it.
func (r *Result) unboundDims(work *budget.Meter, v int32) (unbound []string, suffices bool) {
	texts := r.graph.Vars[v].DimNames
	if len(texts) == 0 {
		return nil, false
	}
	for dim, size := range r.Types[v].Shape {
		if size >= 0 {
			continue
		}
		work.Spend(budget.Names, 1000*min(len(texts[dim]), 1024))
		before := len(unbound)
		for _, name := range dimexpr.Names(texts[dim]) {
			if _, bound := r.Dims[name]; !bound && name != "" {
				unbound = append(unbound, name)
			}
		}
		if len(unbound) == before {
			return nil, false
		}
	}
	return unbound, true
}

// shapeText gives what is known of v's shape, after a space.
func (r *Result) shapeText(work *budget.Meter, v int32) string {
	if r.Types[v].Unranked {
		return ""
	}
	work.Hold(budget.Names, 24*r.Types[v].Rank())
	return fmt.Sprint(" ", r.Types[v].Shape)
}

func list(items []string) string {
	text := strings.Join(items[:min(len(items), maxListed)], ", ")
	if more := len(items) - maxListed; more > 0 {
		text += fmt.Sprintf(" and %d more", more)
	}
	return text
}
