package flat

import (
	"strings"

	"github.com/distattr/distattrd/internal/budget"
)

// A PackedWeight is a config's quantised weight whose codes have another name than its own.
type PackedWeight struct {
	Codes int32
	Name  string
	// Swapped says that the codes have its last two dims the other way round, and Spare counts their dims after those.
	Swapped bool
	Spare   int
}

// PackedWeights finds them by the endings that checkpoints use.
func (g *Graph) PackedWeights(work *budget.Meter) (weights []PackedWeight) {
	if g.Program.Build == nil {
		return nil
	}
	g.Charge(work)
	for _, v := range g.Persistent {
		name := g.Name(v)
		if module, ok := strings.CutSuffix(name, ".qweight"); ok {
			weights = append(weights, PackedWeight{v, module + ".weight", true, 0})
		} else if stack, ok := strings.CutSuffix(name, "_qweight"); ok {
			weights = append(weights, PackedWeight{v, stack, true, 0})
		} else if stack, ok := strings.CutSuffix(name, "_blocks"); ok {
			weights = append(weights, PackedWeight{v, stack, true, 1})
		} else if weight, ok := strings.CutSuffix(name, "_packed"); ok {
			weights = append(weights, PackedWeight{v, weight, false, 0})
		}
	}
	return weights
}
