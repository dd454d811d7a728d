// Package modules finds the ops of a model's modules, from the scopes that an exporter gave them.
package modules

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/program"
)

// A Call is the consecutive ops [Start, End) of the forward pass that belong to a module, or to those inside it.
// It includes any ops between them that have no scope.
type Call struct {
	Module     string
	Start, End int32
}

// Find returns, in order, the calls of the outermost modules that a pattern matches. So
// "layers.*" finds "layers.0", and not "layers.0.mlp". It is an error if there are none.
func Find(work *budget.Meter, g *flat.Graph, text string) ([]Call, error) {
	pattern, err := glob.Compile(work, text)
	if err != nil {
		return nil, err
	}
	work.Spend(budget.Patterns, 50*len(g.Ops))
	var calls []Call
	matched, previous := map[string]string{}, ""
	for i := int32(0); int(i) < len(g.Ops); i = g.Ops[i].End {
		scope := scopeOf(g, i)
		if scope == "" || g.Ops[i].Phase != program.Forward {
			continue
		}
		module, known := matched[scope]
		if !known {
			module = outermost(work, pattern, scope)
			matched[scope] = module
		}
		switch module {
		case "":
		case previous:
			calls[len(calls)-1].End = g.Ops[i].End
		default:
			calls = append(calls, Call{module, i, g.Ops[i].End})
		}
		previous = module
	}
	if len(matched) == 0 {
		return nil, errors.New("the graph does not say which module each op comes from")
	}
	if len(calls) == 0 {
		hint := suggest.HintWithin(work, pattern.Fragment(), slices.Sorted(maps.Keys(matched)))
		return nil, fmt.Errorf("pattern %q matches no module%s", text, hint)
	}
	return calls, nil
}

// All returns the calls of every module, at every depth, in the order in which they start.
func All(work *budget.Meter, g *flat.Graph) []Call {
	work.Spend(budget.Patterns, 100*len(g.Ops))
	var calls []Call
	var open []int // indexes of the calls that the last op was in, outermost first
	for i := int32(0); int(i) < len(g.Ops); i = g.Ops[i].End {
		scope := scopeOf(g, i)
		if scope == "" || g.Ops[i].Phase != program.Forward {
			continue
		}
		work.Spend(budget.Patterns, 20*len(scope))
		depth := 0
		for end := 1; end <= len(scope); end++ {
			if end < len(scope) && scope[end] != '.' {
				continue
			}
			if depth == len(open) || calls[open[depth]].Module != scope[:end] {
				work.Hold(budget.Patterns, 48)
				open = append(open[:depth], len(calls))
				calls = append(calls, Call{Module: scope[:end], Start: i})
			}
			calls[open[depth]].End = g.Ops[i].End
			depth++
		}
		open = open[:depth]
	}
	return calls
}

// scopeOf returns op i's scope. One that only wraps a body may have none, and takes that of the body's first op.
func scopeOf(g *flat.Graph, i int32) string {
	for _, op := range g.Ops[i:g.Ops[i].End] {
		if op.Scope != "" {
			return op.Scope
		}
	}
	return ""
}

// outermost returns the first of "a", "a.b" and "a.b.c" that matches, or "".
func outermost(work *budget.Meter, pattern glob.Pattern, scope string) string {
	work.Spend(budget.Patterns, 100+len(scope))
	for end := 1; end <= len(scope); end++ {
		if (end == len(scope) || scope[end] == '.') && pattern.Match(work, scope[:end]) {
			return scope[:end]
		}
	}
	return ""
}
