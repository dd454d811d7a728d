// Package precision gives a graph the types that it has when its parameters are used in another dtype.
//
// The parameters and the floating-point inputs take that dtype. So does the result of an op that
// reads one of them, if the graph gives both the same. A cast keeps its own, and so does all
// that is computed from its result alone: a norm that goes to float32 stays there until it meets its weight.
package precision

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/pass/dataflow"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/program"
)

// An Input is a typed graph.
type Input struct {
	Graph *flat.Graph
	Typed *infer.Result
	Flow  *dataflow.Result
	// Compute is the dtype in which parameters are used, or "" for their own.
	Compute program.DType
}

// A Result has the new types.
type Result struct {
	Typed    *infer.Result
	Warnings []string
}

// Run converts the types. A graph whose parameters have the dtype already stays as it is.
func Run(work *budget.Meter, in Input) *Result {
	g := in.Graph
	if in.Compute == "" {
		return &Result{Typed: in.Typed}
	}
	first := slices.IndexFunc(g.Persistent, func(v int32) bool {
		return g.Vars[v].Role == program.Parameter && in.convertible(v)
	})
	if first < 0 {
		return &Result{Typed: in.Typed}
	}
	work.Spend(budget.Program, 50*(len(g.Vars)+g.Operands))
	work.Hold(budget.Program, 8*len(g.Vars)+200*len(in.Typed.Types))
	r := &Result{Typed: in.retyped(in.findConverted())}
	// A graph that was built for this dtype declares it for its activations already.
	built := g.Program.Build != nil && g.Program.Build.Compute == in.Compute
	if len(g.Ops) > 0 && !built {
		r.Warnings = []string{fmt.Sprintf("precision: the graph has %s parameters, so which activations are %s is "+
			"worked out from its casts; for exact figures, export the model in %[2]s",
			in.Typed.Type(g.Persistent[first]).DType, in.Compute)}
	}
	return r
}

// convertible is false for a dtype of 8 bits or fewer, which is quantised, and for the scales in a config's graph.
func (in Input) convertible(v int32) bool {
	if in.Graph.Program.Build != nil && in.Graph.Vars[v].Frozen {
		return false
	}
	dtype := in.Typed.Type(v).DType
	return dtype.IsFloat() && dtype.Bits() >= 16 && dtype != in.Compute
}

// findConverted marks the classes of variables that take the new dtype.
func (in Input) findConverted() []bool {
	g, class := in.Graph, in.Flow.Class
	converted, fixed := make([]bool, len(g.Vars)), make([]bool, len(g.Vars))
	for v, source := range g.Vars {
		if source.Role == program.Parameter || source.Role == program.Input {
			converted[class[v]] = in.convertible(int32(v))
		} else if source.Role.Persistent() {
			fixed[class[v]] = true
		}
	}
	var dtypes []program.DType
	for i, op := range g.Ops {
		inputs, r := op.In, in.Typed.Rules[i]
		if _, inPlace := in.Typed.InPlace[int32(i)]; inPlace || r.SharesMemory() {
			inputs = inputs[:min(len(inputs), 1)]
		}
		if r.Converts || len(op.Bodies) > 0 {
			continue
		}
		dtypes = dtypes[:0]
		for _, v := range inputs {
			if v >= 0 && converted[class[v]] && !slices.Contains(dtypes, in.Typed.Type(v).DType) {
				dtypes = append(dtypes, in.Typed.Type(v).DType)
			}
		}
		for _, v := range op.Out {
			if v >= 0 && !fixed[class[v]] && slices.Contains(dtypes, in.Typed.Type(v).DType) {
				converted[class[v]] = true
			}
		}
	}
	return converted
}

func (in Input) retyped(converted []bool) *infer.Result {
	out := *in.Typed
	out.TypeOf, out.Types = slices.Clone(out.TypeOf), slices.Clip(out.Types)
	// Equal types must have one index.
	known := map[string]int32{}
	key := func(t flat.Type) string { return fmt.Sprint(t.Unranked, t.Shape) }
	for id, t := range out.Types {
		if t.DType == in.Compute {
			known[key(t)] = int32(id)
		}
	}
	replacements := map[int32]int32{}
	for v, old := range in.Typed.TypeOf {
		if !converted[in.Flow.Class[v]] {
			continue
		}
		if _, done := replacements[old]; !done {
			t := out.Types[old]
			t.DType = in.Compute
			if _, exists := known[key(t)]; !exists {
				known[key(t)] = int32(len(out.Types))
				out.Types = append(out.Types, t)
			}
			replacements[old] = known[key(t)]
		}
		out.TypeOf[v] = replacements[old]
	}
	return &out
}
