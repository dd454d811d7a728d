package bind

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/program"
)

// A shape is what an entry under shapes gives one variable, under that variable's name.
type shape struct {
	planfile.Shape
	v     int32
	entry int
}

// matchShapes finds the variables of each entry. One that is no tensor's name is a pattern of inputs, and
// leaves out those that another entry names or an earlier one matches.
func matchShapes(work *budget.Meter, g *flat.Graph, file *planfile.File) (shapes []shape, err error) {
	given := map[int32]bool{}
	for _, s := range file.Shapes {
		if v, ok := g.Find(s.Name); ok {
			given[v] = true
		}
	}
	for i, s := range file.Shapes {
		if v, ok := g.Find(s.Name); ok {
			shapes = append(shapes, shape{s, v, i})
			continue
		}
		inputs, err := matchInputs(work, g, s.Name)
		if err != nil {
			return nil, file.At("shapes", i, err)
		}
		for _, v := range inputs {
			if !given[v] {
				given[v] = true
				shapes = append(shapes, shape{planfile.Shape{Name: g.Name(v), Sizes: s.Sizes}, v, i})
			}
		}
	}
	return shapes, nil
}

// matchInputs returns the inputs that a pattern matches. It is an error if there are none.
func matchInputs(work *budget.Meter, g *flat.Graph, text string) ([]int32, error) {
	pattern, err := glob.Compile(work, text)
	if err != nil {
		return nil, err
	}
	found := slices.Clone(g.Match(work, text, pattern))
	work.Spend(budget.Patterns, 50*len(found))
	found = slices.DeleteFunc(found, func(v int32) bool { return g.Vars[v].Role != program.Input })
	if len(found) > 0 {
		return found, nil
	}
	var inputs []string
	for _, v := range g.Vars {
		if v.Role == program.Input {
			inputs = append(inputs, v.Name)
		}
	}
	hint := suggest.HintAmong(work, text, inputs)
	return nil, fmt.Errorf("the program has no tensor %q, and no input matches that%s", text, hint)
}

func (r *Result) setShape(work *budget.Meter, s shape) error {
	work.Spend(budget.Program, 100+20*len(s.Sizes))
	if _, err := distattr.Elements(s.Sizes); err != nil {
		return fmt.Errorf("%q: %w", s.Name, err)
	}
	t := &r.Types[s.v]
	agrees := func(declared, given int64) bool { return declared == -1 || declared == given }
	if !t.Unranked && !slices.EqualFunc(t.Shape, s.Sizes, agrees) {
		return fmt.Errorf("%q has shape %v (-1 is free), which %v contradicts", s.Name, t.Shape, s.Sizes)
	}
	*t = flat.Type{DType: t.DType, Shape: s.Sizes}
	return nil
}
