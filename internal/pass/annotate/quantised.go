package annotate

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/planfile"
)

// This file lets a pattern name the codes of a config's quantised weight as it would the unquantised weight.

// A renamedWeight is a weight whose codes have another name than its own.
type renamedWeight struct {
	codes int32
	name  string
	// swapped says that the codes have its last two dims the other way round, and spare counts their dims after those.
	swapped bool
	spare   int
}

// renamedWeights finds them by the endings that checkpoints use.
func (a *annotator) renamedWeights() (weights []renamedWeight) {
	g := a.tensors.Flat
	if g.Program.Build == nil {
		return nil
	}
	g.Charge(a.work)
	for _, v := range g.Persistent {
		name := g.Name(v)
		if module, ok := strings.CutSuffix(name, ".qweight"); ok {
			weights = append(weights, renamedWeight{v, module + ".weight", true, 0})
		} else if stack, ok := strings.CutSuffix(name, "_qweight"); ok {
			weights = append(weights, renamedWeight{v, stack, true, 0})
		} else if stack, ok := strings.CutSuffix(name, "_blocks"); ok {
			weights = append(weights, renamedWeight{v, stack, true, 1})
		} else if weight, ok := strings.CutSuffix(name, "_packed"); ok {
			weights = append(weights, renamedWeight{v, weight, false, 0})
		}
	}
	return weights
}

// applyToCodes gives an entry's sharding to the weights that it matches by their own names alone.
// It counts those, and those of them that no earlier entry has matched.
func (a *annotator) applyToCodes(
	weights []renamedWeight, entry planfile.Pattern, pattern glob.Pattern, origin int32,
) (matched, applied int, err error) {
	a.work.Spend(budget.Patterns, 100*len(weights))
	for _, w := range weights {
		stored := a.tensors.Name(w.codes)
		if !pattern.Match(a.work, w.name) || pattern.Match(a.work, stored) {
			continue
		}
		matched++
		if a.Tensors[w.codes] != nil {
			continue
		}
		applied++
		metered.ShardingText(a.work, entry.Sharding)
		s, err := distattr.Parse(entry.Sharding, a.file.Mesh, a.tensors.TypeOf(w.codes).Rank()-w.spare)
		if err == nil {
			s, err = w.onCodes(s, stored)
		}
		if err == nil {
			err = a.state(w.codes, &Tensor{Sharding: s}, origin)
		}
		if err != nil {
			return 0, 0, fmt.Errorf("pattern %q, on the quantised weight %q: %w", entry.Match, w.name, err)
		}
	}
	return matched, applied, nil
}

// onCodes returns the sharding of the codes that cuts the weight as s does.
func (w renamedWeight) onCodes(s distattr.Sharding, stored string) (distattr.Sharding, error) {
	for _, d := range s.Dims {
		if len(d.Segments) > 0 || slices.ContainsFunc(d.Cuts, func(c distattr.Cut) bool { return c.Unit > 1 }) {
			return s, fmt.Errorf("its elements are packed, so sizes and units would count something else; "+
				"give %q a sharding, by its own dims", stored)
		}
	}
	if last := len(s.Dims) - 1; w.swapped && last > 0 {
		s.Dims[last-1], s.Dims[last] = s.Dims[last], s.Dims[last-1]
	}
	s.Dims = append(s.Dims, make([]distattr.Dim, w.spare)...)
	return s, nil
}
