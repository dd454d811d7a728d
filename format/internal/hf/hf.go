// Package hf builds the graph of a language model from its Hugging Face config.json.
//
// A family's entry reads the config into a [model], which has no trace of the
// config's spellings. The blocks write ATen ops from that, under the names that
// transformers gives its parameters and modules.
package hf

import (
	"cmp"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/program"
)

// Options holds what a graph depends on besides its config.
type Options struct {
	planfile.Model
	// Compute is the dtype of the activations, or "" for the config's.
	Compute program.DType
}

// Build returns a config's graph, with the symbolic dims batch and seq.
func Build(work *budget.Meter, config Object, options Options) (*program.Program, error) {
	m, notes, err := readModel(work, config, options)
	if err != nil {
		return nil, err
	}
	b := &builder{graph: newGraph(work), model: m, options: options, compute: cmp.Or(options.Compute, m.dtype)}
	b.languageModel()
	if b.err != nil {
		return nil, b.err
	}
	if m.quantisation != nil && len(m.quantisation.groups) > 0 && !b.quantises {
		notes = append(notes, "config: its quantisation applies to no weight; check its targets and exempt modules")
	}
	built := &program.Build{
		Task: options.Task, Attention: options.Attention, Loss: options.Loss, Quantised: options.Quantised,
		Positions: m.positions, Notes: notes,
	}
	if b.compute != m.dtype {
		built.Compute = b.compute
	}
	return &program.Program{Block: b.block, Build: built}, nil
}
