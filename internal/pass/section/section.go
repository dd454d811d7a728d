// Package section divides the code into the pipeline's chunks, and into the modules that are recomputed.
package section

import (
	"cmp"
	"errors"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/modules"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// An Input is a program with its derived backward pass, if it has one.
type Input struct {
	Program lowered.Program
	// Typed is nil for a plan that is as stated.
	Typed *infer.Result
	File  *planfile.File
}

// Run gives each instruction its section. It leaves a program that needs none as it is.
func Run(work *budget.Meter, in Input) (lowered.Program, error) {
	chunked := in.File.Pipeline != nil && in.File.Pipeline.Chunks > 1
	if !chunked && len(in.File.Recompute) == 0 {
		return in.Program, nil
	}
	in.Program.Flat.Charge(work)
	calls, err := in.findCalls(work)
	if err != nil || in.hasOwnBackward() {
		return in.Program, err
	}
	work.Spend(budget.Program, 300*len(in.Program.Code)+100*in.Program.Flat.Operands)
	work.Hold(budget.Program, 200*len(in.Program.Code))
	d := &divider{Input: in, work: work, out: in.Program}
	d.out.Code = make([]lowered.Instruction, 0, len(in.Program.Code))
	for code := in.Program.Code; len(code) > 0; {
		var own []lowered.Instruction
		own, code, calls = d.next(code, calls)
		if err := d.add(own, calls); err != nil {
			return in.Program, in.File.At("recompute", planfile.Whole, err)
		}
	}
	return d.out, nil
}

func (in Input) hasOwnBackward() bool {
	g := in.Program.Flat
	return slices.ContainsFunc(g.Ops, func(op flat.Op) bool { return op.Phase == program.Backward }) ||
		slices.ContainsFunc(g.Vars, func(v flat.Var) bool { return v.GradientOf != "" })
}

// findCalls returns those of the recomputed modules, in order. Of two that overlap, it keeps the outer.
func (in Input) findCalls(work *budget.Meter) (calls []modules.Call, err error) {
	switch {
	case len(in.File.Recompute) == 0:
	case in.Typed == nil:
		err = errors.New("it needs a derived backward pass, so the program cannot be stored as stated")
	case in.hasOwnBackward():
		err = errors.New("the graph has a backward pass of its own, which decides what is kept; plan the forward graph")
	}
	if err != nil {
		return nil, in.File.At("recompute", planfile.Whole, err)
	}
	var all []modules.Call
	for i, pattern := range in.File.Recompute {
		found, err := modules.Find(work, in.Program.Flat, pattern)
		if err != nil {
			return nil, in.File.At("recompute", i, err)
		}
		work.Hold(budget.Patterns, 64*len(found))
		all = append(all, found...)
	}
	slices.SortStableFunc(all, func(a, b modules.Call) int {
		return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(b.End, a.End))
	})
	for _, call := range all {
		if len(calls) == 0 || calls[len(calls)-1].End <= call.Start {
			calls = append(calls, call)
		}
	}
	return calls, nil
}

type divider struct {
	Input
	work *budget.Meter
	out  lowered.Program
}

// next cuts the first section off some code, and drops the calls that end before that.
func (d *divider) next(
	code []lowered.Instruction, calls []modules.Call,
) (own, rest []lowered.Instruction, later []modules.Call) {
	op, starts := code[0].Op, d.Program.ChunkStarts
	for len(calls) > 0 && calls[0].End <= op {
		calls = calls[1:]
	}
	end := int32(len(d.Program.Flat.Ops))
	if chunk := sharded.ChunkAt(starts, op); chunk < len(starts) {
		end = starts[chunk]
	}
	switch {
	case len(calls) == 0:
	case calls[0].Start <= op:
		end = min(end, calls[0].End)
	default:
		end = min(end, calls[0].Start)
	}
	n := 1
	for n < len(code) && code[n].Op < end {
		n++
	}
	return code[:n], code[n:], calls
}

// add appends some code, which is recomputed if it is in the first call and a gradient passes through it.
func (d *divider) add(code []lowered.Instruction, calls []modules.Call) error {
	s := lowered.Section{Chunk: sharded.ChunkAt(d.Program.ChunkStarts, code[0].Op), Tick: code[0].Tick}
	differentiated := slices.ContainsFunc(code, func(in lowered.Instruction) bool { return in.Derivative != nil })
	if len(calls) == 0 || calls[0].Start > code[0].Op || !differentiated {
		d.append(s, code)
		return nil
	}
	return d.addRecomputed(s, calls[0].Module, code)
}

// append adds a section with its code. One that is not recomputed joins the one before, if that is alike.
func (d *divider) append(s lowered.Section, code []lowered.Instruction) {
	last := len(d.out.Sections) - 1
	if last < 0 || s.Module != "" || d.out.Sections[last].Module != "" || d.out.Sections[last].Chunk != s.Chunk {
		d.out.Sections = append(d.out.Sections, s)
	}
	for _, in := range code {
		in.Section = int32(len(d.out.Sections) - 1)
		d.out.Code = append(d.out.Code, in)
	}
}
