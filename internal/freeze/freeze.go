// Package freeze finds the parameters that are not trained.
package freeze

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/program"
)

// Find marks the parameters that the model or the plan file keeps from
// training. gradients holds, by parameter, those that the graph computes itself.
func Find(
	work *budget.Meter, tensors *flat.Roster, file *planfile.File, gradients map[int32]int32,
) (map[int32]bool, error) {
	frozen := map[int32]bool{}
	parameters := slices.DeleteFunc(tensors.Persistent(), func(v int32) bool {
		return tensors.Role(v) != program.Parameter.String()
	})
	for _, v := range parameters {
		if _, trained := gradients[v]; tensors.Var(v).Frozen && !trained {
			frozen[v] = true
		}
	}
	for i, text := range file.Frozen {
		found, err := matchParameters(work, tensors, parameters, text)
		if err != nil {
			return nil, file.At("frozen", i, err)
		}
		for _, v := range found {
			if _, trained := gradients[v]; trained {
				err := fmt.Errorf("the graph has a backward pass of its own, which computes the gradient of %q; "+
					"freeze it before the export, or plan the forward graph", tensors.Name(v))
				return nil, file.At("frozen", i, err)
			}
			frozen[v] = true
		}
	}
	return frozen, nil
}

func matchParameters(work *budget.Meter, tensors *flat.Roster, parameters []int32, text string) ([]int32, error) {
	pattern, err := glob.Compile(work, text)
	if err != nil {
		return nil, err
	}
	work.Spend(budget.Patterns, 100*len(parameters))
	var found []int32
	for _, v := range parameters {
		if pattern.Match(work, append(tensors.CheckpointNames(v), tensors.Var(v).Name)...) {
			found = append(found, v)
		}
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("pattern %q matches no parameter%s", text, tensors.Hint(work, pattern))
	}
	return found, nil
}
