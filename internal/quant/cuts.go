package quant

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
)

// A Placed is one tensor of a quantised weight, with the layout that a plan gives it.
type Placed struct {
	Name   string
	Layout *distattr.Layout
	// Stated says that the user chose the layout.
	Stated bool
}

// A Fault is a sharding that separates a weight's quantised codes from the scales or zero points that they need.
type Fault struct {
	// Lacks says that a rank could not work out the values of its codes at all.
	// Any other fault would mislead only a kernel that counts blocks from the
	// start of its shard, as they all do.
	Lacks bool
	Text  string
}

// CheckCuts returns the worst fault of a weight whose members are sharded as placed says, or nil.
// The text names cuts that work, if there are any.
func (w *Weight) CheckCuts(work *budget.Meter, placed []Placed) *Fault {
	fault := w.worstFault(work, placed)
	if fault == nil {
		return nil
	}
	if w.Guessed {
		fault.Text += " (the size of a block is assumed: " +
			"the shapes allow others, and no config.json that can be read gives it)"
	}
	fault.Text += "; " + w.advise(work, placed)
	return fault
}

func (w *Weight) worstFault(work *budget.Meter, placed []Placed) (worst *Fault) {
	defer work.Scratch()()
	shards := metered.Shards(work, placed[0].Layout)
	// Check the codes (member 0) last, since a fault found on a scale gives a more useful message.
	for k := range w.Members {
		i := (k + 1) % len(w.Members)
		own := placed[i].Layout
		steps := 500 + 50*int(placed[0].Layout.RangeBound()+own.RangeBound()) +
			100*metered.Terms(own.Sharding().Dims...)
		for _, codes := range shards {
			work.Spend(budget.Ranks, steps)
			fault := w.faultOn(codes, placed[0], &w.Members[i], placed[i])
			if fault != nil && fault.Lacks {
				return fault
			}
			if worst == nil {
				worst = fault
			}
		}
	}
	return worst
}

// faultOn checks one member on the rank that holds a shard of the codes.
func (w *Weight) faultOn(shard distattr.Shard, codes Placed, m *Member, own Placed) (fault *Fault) {
	if slices.Contains(shard.Shape(), 0) {
		return nil
	}
	lacks := func(format string, args ...any) *Fault {
		return &Fault{Lacks: m.Role.Essential() && !w.Guessed, Text: fmt.Sprintf(format, args...)}
	}
	held, ok := own.Layout.Shard(shard.Rank)
	if !ok {
		return lacks("rank %d holds some of it, but none of its %s %q", shard.Rank, m.Role, own.Name)
	}
	sizes, codeSizes := own.Layout.Shape(), codes.Layout.Shape()
	for dim, l := range m.Links {
		has, whole := held.Dims[dim], held.Shape()[dim] == sizes[dim]
		switch {
		case whole && (l.Dim < 0 || w.indexed(m, l)):
			continue
		case l.Dim == Unknown:
			fault = &Fault{Text: fmt.Sprintf("its %s %q is cut along dim %d, "+
				"and the shapes do not show how that dim lies along the weight",
				m.Role, own.Name, dim)}
			continue
		case w.ActOrder && w.indexed(m, l):
			return lacks("its inputs are not in the order of their groups, so rank %d needs all of dim %d of its %s %q",
				shard.Rank, dim, m.Role, own.Name)
		case l.Dim == Everywhere:
			return lacks("rank %d needs all of dim %d of its %s %q", shard.Rank, dim, m.Role, own.Name)
		}
		ranges := shard.Dims[l.Dim]
		needs := l.needs(ranges, sizes[dim])
		switch {
		case m.Role != Codes && !covers(has, needs):
			return lacks("rank %d holds %s of its dim %d, which needs %s of its %s %q, but has %s of that",
				shard.Rank, rangesText(ranges), l.Dim, rangesText(needs), m.Role, own.Name, rangesText(has))
		case !l.aligned(ranges, codeSizes[l.Dim]):
			fault = &Fault{Text: fmt.Sprintf("rank %d holds %s of its dim %d, which cuts through a block of %d",
				shard.Rank, rangesText(ranges), l.Dim, l.Codes)}
		case !slices.Equal(has, needs) && (!whole || !own.Stated):
			fault = &Fault{Text: fmt.Sprintf("its %s %q is not cut with it: rank %d needs %s of dim %d, but has %s",
				m.Role, own.Name, shard.Rank, rangesText(needs), dim, rangesText(has))}
		}
	}
	return fault
}

// indexed reports whether a member's dim can be looked up through the group index.
func (w *Weight) indexed(m *Member, l Link) bool {
	return (m.Role == Scale || m.Role == Zero) && l.Dim == w.inputDim() && (w.ActOrder || w.Member(Groups) != nil)
}

// needs returns the indexes of a member's dim of some size that go with ranges of the codes.
func (l Link) needs(ranges []distattr.Range, size int64) (out []distattr.Range) {
	for _, r := range ranges {
		need := distattr.Range{Start: r.Start / l.Codes * l.Own, Stop: min(ceilDiv(r.Stop, l.Codes)*l.Own, size)}
		if n := len(out); n > 0 && out[n-1].Stop >= need.Start {
			out[n-1].Stop = need.Stop
		} else {
			out = append(out, need)
		}
	}
	return out
}

// aligned reports whether ranges of a dim of the codes are whole blocks.
func (l Link) aligned(ranges []distattr.Range, size int64) bool {
	return !slices.ContainsFunc(ranges, func(r distattr.Range) bool {
		return r.Start%l.Codes != 0 || r.Stop%l.Codes != 0 && r.Stop != size
	})
}

// covers reports whether one list of ranges includes another. Neither has ranges that touch.
func covers(has, needs []distattr.Range) bool {
	for _, need := range needs {
		for len(has) > 0 && has[0].Stop < need.Stop {
			has = has[1:]
		}
		if len(has) == 0 || has[0].Start > need.Start {
			return false
		}
	}
	return true
}

func rangesText(ranges []distattr.Range) string {
	if len(ranges) == 0 {
		return "none"
	}
	var text string
	for i, r := range ranges[:min(len(ranges), 3)] {
		if i > 0 {
			text += " "
		}
		text += fmt.Sprintf("[%d,%d)", r.Start, r.Stop)
	}
	if len(ranges) > 3 {
		text += " and more"
	}
	return text
}
