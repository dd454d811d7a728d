package grad

import (
	"math"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file decides where each pending sum is finished. A sweep forwards bounds what it
// costs to be rid of one at each value, along each axis. A sweep backwards then lets a sum
// pass through an instruction only if that bound is below the cost of finishing it there.

// Costs are in bytes of the whole local tensor: an all-reduce receives about
// twice those, and a reduce-scatter or an all-gather about once.
const allReduceCost = 2

// parameterDiscount breaks a tie in favour of summing at a parameter, which can share a bucket and run meanwhile.
const parameterDiscount = 1 - 1e-6

// A sumPlanner holds the costs, per value and axis.
type sumPlanner struct {
	*deriver
	axes  int
	costs []float64
	// forced has, per value, a bit for each axis on which some reader leaves a sum pending whatever is decided.
	forced []uint32
}

func (d *deriver) placeSums() {
	values := len(d.Program.Values)
	s := &sumPlanner{deriver: d, forced: make([]uint32, values)}
	for _, m := range d.table.Meshes {
		s.axes = max(s.axes, m.NumAxes())
	}
	d.work.Hold(budget.Program, 8*s.axes*values)
	d.work.Spend(budget.Program, 10*s.axes*(values+d.graph.Operands))
	s.costs = make([]float64, s.axes*values)
	d.pending = make([]digit.Set, values)
	d.spread = make([]digit.Set, len(d.Program.Code))
	s.findSpread()
	s.boundCosts()
	for i := len(d.Program.Code) - 1; i >= 0; i-- {
		switch in := &d.Program.Code[i]; {
		case !d.differentiated(in):
		case in.Kind == lowered.Run:
			s.decideRun(i)
		case in.Kind == lowered.Transfer:
			s.decideTransfer(in)
		}
	}
}

// findSpread starts each op's spread with the digits along which ranks run it on different data.
func (s *sumPlanner) findSpread() {
	for i := range s.Program.Code {
		in := &s.Program.Code[i]
		if in.Kind != lowered.Run || !s.differentiated(in) || len(s.graph.Ops[in.Op].Bodies) > 0 {
			continue
		}
		r := s.Typed.Rules[in.Op]
		for k := range len(in.In) + len(in.Out) {
			if place := s.Program.OperandPlace(in.Op, k); place >= 0 && r.Operand(k).Use == rule.Data {
				s.spread[i] = s.spread[i].Plus(s.table.Usage(place).Used())
			}
		}
		for k, value := range in.In {
			if len(s.spread[i]) > 0 && s.takesGradient(in, k) && !s.pinned[value] {
				s.forced[value] |= s.spread[i].Minus(s.table.Usage(s.Program.OperandPlace(in.Op, k)).Used()).Axes()
			}
		}
	}
}

func (s *sumPlanner) bytes(value int32) float64 { return float64(s.Program.PlaceOfValue(value).Bytes) }

// costAt returns what one more pending sum adds at a value.
func (s *sumPlanner) costAt(value int32, axis int) float64 {
	if s.Program.PlaceOfValue(value).Layout == nil {
		return math.Inf(1) // no step can be planned for a tensor of unknown shape
	}
	if s.forced[value]&(1<<axis) != 0 {
		return 0
	}
	return s.costs[int(value)*s.axes+axis]
}

// costOfInputs returns what it costs to let a pending sum pass through an op.
func (s *sumPlanner) costOfInputs(run *lowered.Instruction, axis int) (total float64) {
	for k, value := range run.In {
		if s.takesGradient(run, k) {
			total += s.costAt(value, axis)
		}
	}
	return total
}

func (s *sumPlanner) boundCosts() {
	for value := range int32(len(s.Program.Values)) {
		here := allReduceCost * s.bytes(value)
		if s.Program.IsVar(value) && s.graph.Vars[value].Role == program.Parameter {
			here *= parameterDiscount
		}
		for axis := range s.axes {
			s.costs[int(value)*s.axes+axis] = here
		}
	}
	for i := range s.Program.Code {
		in := &s.Program.Code[i]
		if in.Kind == lowered.Assign || !s.differentiated(in) {
			continue
		}
		for axis := range s.axes {
			through := s.costThrough(in, axis)
			for _, value := range in.Out {
				if s.isActive(value) && !s.pinned[value] {
					at := &s.costs[int(value)*s.axes+axis]
					*at = min(*at, through)
				}
			}
		}
	}
}

// costThrough returns what it costs to leave a pending sum to the instruction that gives a value.
func (s *sumPlanner) costThrough(in *lowered.Instruction, axis int) float64 {
	if in.Kind == lowered.Run {
		return s.costOfInputs(in, axis)
	}
	source := s.table.Usage(s.table.Routes[in.Move.Route].From)
	switch {
	case source.Cut.Axes()&(1<<axis) != 0:
		return s.bytes(in.Out[0])
	case source.Partial.Axes()&(1<<axis) != 0:
		return allReduceCost * s.bytes(in.In[0])
	}
	return s.costAt(in.In[0], axis)
}

// leave notes that a reader leaves a value's gradient pending over some digits.
// The other readers' gradients are then made so too.
func (s *sumPlanner) leave(value int32, digits digit.Set) {
	if len(digits) == 0 || s.pinned[value] {
		return
	}
	used := s.table.Usage(s.Program.Values[value].Place).Used()
	s.pending[value] = s.pending[value].Plus(digits).Plus(used).Minus(used)
}

// decideRun adds to an op's spread the pending sums that pass through it.
func (s *sumPlanner) decideRun(i int) {
	run := &s.Program.Code[i]
	var arriving digit.Set
	for _, value := range run.Out {
		if s.isActive(value) {
			arriving = arriving.Plus(s.pending[value])
		}
	}
	for _, span := range arriving.Minus(s.spread[i]) {
		var here float64
		for _, value := range run.Out {
			if s.isActive(value) && s.pending[value].Axes()&(1<<span.Axis) != 0 {
				here += allReduceCost * s.bytes(value)
			}
		}
		if s.costOfInputs(run, span.Axis) < here {
			s.spread[i] = s.spread[i].Plus(digit.Set{span})
		}
	}
	for k, value := range run.In {
		if len(s.spread[i]) > 0 && s.takesGradient(run, k) {
			s.leave(value, s.spread[i].Minus(s.table.Usage(s.Program.OperandPlace(run.Op, k)).Used()))
		}
	}
}

func (s *sumPlanner) decideTransfer(in *lowered.Instruction) {
	from, to, route := in.In[0], in.Out[0], &s.table.Routes[in.Move.Route]
	if !s.active[from] || !reshard.SameGrid(s.table.Grid(route.From).Mesh, s.table.Grid(route.To).Mesh) {
		return
	}
	var left digit.Set
	for _, span := range s.pending[to].Minus(s.table.Usage(route.From).Used()) {
		if s.costAt(from, span.Axis) <= allReduceCost*min(s.bytes(from), s.bytes(to)) {
			left = append(left, span)
		}
	}
	// The gradient of a slice is gathered, or else padded with zeros and summed later.
	for _, span := range s.sliced(in.Move.Route) {
		if s.costAt(from, span.Axis) < s.bytes(from) {
			left = left.Plus(digit.Set{span})
		}
	}
	s.leave(from, left)
}

// sliced returns the digits by which a route slices, if that is all that it does and no segment is copied.
func (d *deriver) sliced(route int32) digit.Set {
	r := &d.table.Routes[route]
	from, to := d.table.Usage(r.From), d.table.Usage(r.To)
	if len(r.Steps) != 1 || r.Steps[0].Kind != reshard.Slice || len(from.Copied)+len(to.Copied) > 0 {
		return nil
	}
	return to.Cut.Minus(from.Cut)
}
