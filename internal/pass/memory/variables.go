package memory

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// A slotKind is what tensors have in common that take the same bytes on every rank, under the same heading.
type slotKind struct {
	place int32
	role  string
}

// layOutVariables gives each persistent tensor of a group a slot that fits its largest shard.
func (l *planner) layOutVariables(group *Group, ranks rankSet, persistent []int32) error {
	counts := map[slotKind]int64{}
	for _, v := range persistent {
		p := l.Program.PlaceOf(v)
		if !slices.Contains(ranks.meshes, p.Mesh) {
			continue
		}
		l.work.Hold(budget.Program, 50)
		group.Vars = append(group.Vars, v)
		group.Offsets = append(group.Offsets, group.VariableRegionBytes)
		group.VariableRegionBytes += sharded.Align(p.Bytes, Alignment)
		if group.VariableRegionBytes > sharded.MaxBytes {
			return errOverflow
		}
		counts[slotKind{l.Program.VarPlaces[v], l.Program.Role(v)}]++
	}
	group.Held = l.heaviest(ranks, counts)
	return nil
}

// heaviest returns what the first of the ranks that hold the most holds.
func (l *planner) heaviest(ranks rankSet, counts map[slotKind]int64) Held {
	most, full := l.heldBy(ranks.id(0), counts)
	if full {
		return most
	}
	for i := 1; i < ranks.size(); i++ {
		if held, _ := l.heldBy(ranks.id(i), counts); held.total() > most.total() {
			most = held
		}
	}
	return most
}

// heldBy returns a rank's bytes, and whether it fills every slot, so that no rank can hold more.
func (l *planner) heldBy(rank int, counts map[slotKind]int64) (held Held, full bool) {
	full = true
	for kind, count := range counts {
		p := &l.Program.Places[kind.place]
		l.work.Spend(budget.Ranks, 300+40*metered.Terms(p.Sharding.Dims...))
		local, _ := p.Layout.LocalShape(rank)
		bytes := p.DType.Bytes(digit.Product(local))
		*held.of(kind.role) += bytes * count
		full = full && bytes == p.Bytes
	}
	return held, full
}

func (h *Held) of(role string) *int64 {
	switch role {
	case program.Parameter.String():
		return &h.Parameter
	case program.State.String():
		return &h.State
	case flat.RoleGradient:
		return &h.Gradient
	case flat.RoleOptimizer:
		return &h.Optimizer
	}
	return &h.Constant
}

func (h Held) total() int64 { return h.Parameter + h.Constant + h.State + h.Gradient + h.Optimizer }
