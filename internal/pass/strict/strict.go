// Package strict gathers what looks like a mistake in the stated shardings: cuts
// through heads, weights that could not be loaded, and ops whose attributes
// disagree with what they compute.
package strict

import (
	"errors"
	"fmt"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/pass/spmd"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/internal/strategy"
)

// An Input is placed tensors, with what earlier passes found wrong with the ops.
type Input struct {
	Tensors  sharded.Tensors
	Findings []spmd.Finding
	File     *planfile.File
}

// Run returns the findings as warnings or, if the plan file is strict, as an error.
// A batch of 1 that is cut is only ever a warning.
func Run(work *budget.Meter, in Input) (warnings []string, err error) {
	in.Tensors.Flat.Charge(work)
	texts := append(cutUnits(work, &in.Tensors), unloadable(work, &in.Tensors, in.File)...)
	for _, f := range in.Findings {
		text := in.Tensors.Flat.Label(f.Op) + ": " + f.Text
		work.Hold(budget.Names, len(text))
		if f.Count > 1 {
			text += fmt.Sprintf(" (%d more ops are alike)", f.Count-1)
		}
		texts = append(texts, text)
	}
	if more := len(texts) - sharded.MaxWarnings; more > 0 {
		texts = append(texts[:sharded.MaxWarnings], fmt.Sprintf("%d more findings of the strict check", more))
	}
	if in.File.Strict && len(texts) > 0 {
		return nil, errors.New("strict check: " + strings.Join(texts, "\n"))
	}
	return append(texts, cutBatchesOfOne(work, &in.Tensors)...), nil
}

// cutUnits reports the stated shardings that name a unit in one cut and go through it in another.
func cutUnits(work *budget.Meter, t *sharded.Tensors) (texts []string) {
	seen := map[int32]bool{}
	for v, id := range t.VarPlaces {
		if t.Origins[v] == sharded.ByNobody || seen[id] || t.Places[id].Layout == nil {
			continue
		}
		seen[id] = true
		if text := strategy.CutThroughUnit(work, t.Places[id].Layout); text != "" {
			texts = append(texts, fmt.Sprintf("tensor %q %s", t.Name(int32(v)), text))
		}
	}
	return texts
}
