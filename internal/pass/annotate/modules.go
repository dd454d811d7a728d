package annotate

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/modules"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/program"
)

// The endings of a pattern that names what passes into or out of a module.
const (
	inputSuffix  = ":input"
	outputSuffix = ":output"
)

func namesModules(pattern string) bool {
	return strings.HasSuffix(pattern, inputSuffix) || strings.HasSuffix(pattern, outputSuffix)
}

// matchModules returns the tensors that such a pattern names. Only those count whose number of dims suits its sharding.
func (a *annotator) matchModules(entry planfile.Pattern) (found []int32, err error) {
	colon := strings.LastIndexByte(entry.Match, ':')
	suffix := entry.Match[colon:]
	calls, err := modules.Find(a.work, a.tensors.Flat, entry.Match[:colon])
	if err != nil {
		return nil, err
	}
	a.tensors.Flat.Charge(a.work)
	suits := map[int]bool{}
	unsuitable := func(v int32) bool {
		rank := a.tensors.TypeOf(v).Rank()
		if _, known := suits[rank]; !known {
			metered.ShardingText(a.work, entry.Sharding)
			_, err := distattr.Parse(entry.Sharding, a.file.Mesh, rank)
			suits[rank] = err == nil
		}
		return !suits[rank]
	}
	for _, call := range calls {
		all := a.outputsOf(call)
		if suffix == inputSuffix {
			all = a.inputsOf(call)
		}
		if len(all) == 0 {
			continue
		}
		own := slices.DeleteFunc(slices.Clone(all), unsuitable)
		switch {
		case len(own) == 0:
			own = all[:1] // the error that it leads to says what is wrong with the sharding
		case suffix == inputSuffix:
			own = own[:1]
		}
		found = append(found, own...)
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("the modules that %q matches, such as %q, have no %s in the graph",
			entry.Match, calls[0].Module, suffix[1:])
	}
	return found, nil
}

// inputsOf returns the activations and inputs that a call reads from before it, in that order.
func (a *annotator) inputsOf(call modules.Call) (vars []int32) {
	g := a.tensors.Flat
	for _, op := range g.Ops[call.Start:call.End] {
		for _, v := range op.In {
			if v >= 0 && g.Vars[v].Writer < call.Start && a.passes(v) {
				vars = append(vars, v)
			}
		}
	}
	return vars
}

// outputsOf returns what a call writes that is a result, or that the forward pass reads after it.
func (a *annotator) outputsOf(call modules.Call) (vars []int32) {
	g := a.tensors.Flat
	readsLater := func(i int32) bool { return i >= call.End && g.Ops[i].Phase == program.Forward }
	for _, op := range g.Ops[call.Start:call.End] {
		for _, v := range op.Out {
			if v < 0 || !a.passes(v) {
				continue
			}
			a.work.Spend(budget.Patterns, 5*len(g.Readers(v)))
			if g.Vars[v].Result || slices.ContainsFunc(g.Readers(v), readsLater) {
				vars = append(vars, v)
			}
		}
	}
	return vars
}

// passes reports whether variable v is of a kind that passes between modules.
func (a *annotator) passes(v int32) bool {
	source := a.tensors.Flat.Vars[v]
	return !source.Role.Persistent() && !source.Nested && !source.Opaque
}
