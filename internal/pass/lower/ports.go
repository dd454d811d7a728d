package lower

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// addPorts lists the program's inputs and results.
func (l *lowerer) addPorts() error {
	g := l.graph
	inputs, results := slices.Clone(g.Root.In), slices.Clone(g.Root.Out)
	listed := map[int32]bool{}
	for _, v := range inputs {
		listed[v] = true
	}
	for v := range int32(len(g.Vars)) {
		if l.isFed(v) && !listed[v] {
			inputs = append(inputs, v)
		}
		if len(g.Root.Out) == 0 && g.Vars[v].Result {
			results = append(results, v)
		}
	}
	inputs = slices.DeleteFunc(inputs, func(v int32) bool { return g.Vars[v].Role.Persistent() || g.Vars[v].Opaque })
	var errInputs, errResults error
	l.out.Inputs, errInputs = l.ports(inputs, false)
	l.out.Results, errResults = l.ports(results, true)
	return cmp.Or(errInputs, errResults)
}

// isFed reports whether the caller supplies variable v: an input, or an activation that is read and never written.
func (l *lowerer) isFed(v int32) bool {
	source := l.graph.Vars[v]
	unwritten := source.Role == program.Activation && source.Writes == 0 && !source.Nested
	return source.Role == program.Input || unwritten && int(l.graph.FirstRead(v)) < len(l.graph.Ops)
}

func (l *lowerer) ports(vars []int32, output bool) ([]lowered.Port, error) {
	ports := make([]lowered.Port, len(vars))
	for i, v := range vars {
		ports[i].Value = v
		if !l.WholePorts {
			continue
		}
		to := l.Graph.VarPlaces[v]
		from, err := l.table.With(to, distattr.Replicated(len(l.Graph.TypeOf(v).Shape)))
		if err != nil {
			return nil, err
		}
		if output {
			from, to = to, from
		}
		route, err := l.table.Route(from, to)
		if err != nil {
			return nil, fmt.Errorf("the whole of %q: %w", l.graph.Name(v), err)
		}
		l.work.Hold(budget.Reshards, 200)
		ports[i].Whole = &lowered.Move{Reshard: sharded.Reshard{Output: output, Var: v, Route: route}}
	}
	return ports, nil
}
