// Package operands gives every op its mesh and its way of running, and each of
// its operands a place.
package operands

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/pass/annotate"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/pass/pipeline"
	"github.com/distattr/distattrd/internal/pass/spmd"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
)

// An Input is placed tensors, with the solution that they came from.
type Input struct {
	Tensors  sharded.Tensors
	Typed    *infer.Result
	Stated   *annotate.Result
	Solution *spmd.Result
	// Stages is nil without a pipeline.
	Stages *pipeline.Stages
	File   *planfile.File
}

// A Result is the whole graph, sharded.
type Result struct {
	Graph sharded.Graph
	// Findings holds the stated attributes that disagree with their op's body.
	Findings []spmd.Finding
	// OpsWithoutRule counts the ops that run replicated for want of a rule.
	OpsWithoutRule int
	Warnings       []string
}

// Run places the operands. A stated sharding keeps its spelling.
func Run(work *budget.Meter, in Input) (*Result, error) {
	g := in.Tensors.Flat
	g.Charge(work)
	p := &placer{Input: in, work: work, table: in.Tensors.Extend(work, in.File.Prices)}
	out := sharded.Graph{
		Tensors:       in.Tensors,
		OperandPlaces: make([]int32, g.Operands),
		OpMeshes:      in.Solution.OpMeshes,
	}
	if in.Stages != nil {
		out.OpMeshes, out.ChunkStarts = in.Stages.OpMeshes, in.Stages.ChunkStarts
	}
	out.ImplTypes, out.OpImpls = numberImpls(in.Solution.Impls)
	for i := range int32(len(g.Ops)) {
		op := &g.Ops[i]
		stated := in.Stated.Ops[i]
		for k := range op.Operands() {
			id, err := p.place(i, k, out.OpMeshes[i], stated.Operand(k))
			if err != nil {
				return nil, fmt.Errorf("%s: operand %q: %w", g.Label(i), g.Name(op.Operand(k)), err)
			}
			out.OperandPlaces[op.InputIndex(k)] = id
		}
	}
	out.Table = p.table.Table
	r := &Result{Graph: out, Findings: p.findings}
	r.OpsWithoutRule, r.Warnings = p.missingRules()
	return r, nil
}

// numberImpls returns the distinct impls, and each op's index among them.
func numberImpls(impls []string) (distinct []string, indexes []int32) {
	indexes = make([]int32, len(impls))
	for i, impl := range impls {
		if !slices.Contains(distinct, impl) {
			distinct = append(distinct, impl)
		}
		indexes[i] = int32(slices.Index(distinct, impl))
	}
	return distinct, indexes
}

type placer struct {
	Input
	work     *budget.Meter
	table    *sharded.Builder
	findings []spmd.Finding
}

// place returns the place of operand k of op i, which runs on mesh m.
func (p *placer) place(i int32, k int, m int32, stated *distattr.Sharding) (int32, error) {
	op := &p.Tensors.Flat.Ops[i]
	v, layout := op.Operand(k), p.Solution.Operands[op.InputIndex(k)]
	switch {
	case v < 0:
		return -1, nil
	case stated != nil:
		return p.placeStated(i, k, m, *stated)
	case layout == p.Solution.Vars[v] && p.Tensors.PlaceOf(v).Mesh == m:
		return p.Tensors.VarPlaces[v], nil
	}
	return p.table.PlaceShared(p.Tensors.TypeOf(v), m, &p.Solution.Layouts[layout].Sharding)
}

func (p *placer) placeStated(i int32, k int, m int32, stated distattr.Sharding) (int32, error) {
	op := &p.Tensors.Flat.Ops[i]
	v := op.Operand(k)
	t := p.Tensors.TypeOf(v)
	if !t.Known() && !p.Tensors.Var(v).Opaque && digit.AxesOf(stated) != 0 {
		return 0, errors.New("it must stay whole, since its shape is not known; declare the shape")
	}
	id, err := p.table.Place(t, m, sharded.FillAuto(stated, distattr.Sharding{}))
	if err != nil || len(op.Bodies) == 0 || p.Typed.Rules[i].Operand(k).Use != rule.Any {
		return id, err
	}
	return id, p.compareWithBody(i, v, id)
}

// compareWithBody notes a stated place that cannot hold. A loop's or branch's
// operands take the shardings of its body's arguments and results, even if the
// op's attribute gives others.
func (p *placer) compareWithBody(i, v, stated int32) error {
	solved := &p.Solution.Layouts[p.Solution.Vars[v]].Sharding
	inBody, err := p.table.PlaceShared(p.Tensors.TypeOf(v), p.table.Places[stated].Mesh, solved)
	if err != nil {
		return err
	}
	id, err := p.table.Route(inBody, stated)
	if err != nil || len(p.table.Routes[id].Steps) == 0 {
		return err
	}
	text := fmt.Sprintf("its stated attribute does not agree with its body: %q must be %s, not %s",
		p.Tensors.Name(v), p.table.Places[inBody].Text, p.table.Places[stated].Text)
	p.findings = append(p.findings, spmd.Finding{Op: i, Count: 1, Text: text})
	return nil
}

// missingRules counts the ops that have neither a rule nor stated operands, and warns once for each type.
func (p *placer) missingRules() (total int, warnings []string) {
	g := p.Tensors.Flat
	var firsts []int
	counts := map[string]int{}
	for i, op := range g.Ops {
		if !p.Typed.Rules[i].Missing || p.Stated.Ops[int32(i)].HasEntries() {
			continue
		}
		if counts[op.Type] == 0 {
			firsts = append(firsts, i)
		}
		counts[op.Type]++
		total++
	}
	for _, i := range firsts[:min(len(firsts), sharded.MaxWarnings)] {
		advice := "add one under rules:"
		if reason := p.Typed.Reasons[p.Typed.Rules[i]]; reason != "" {
			advice = "for that one, " + reason
		}
		const format = "%d op(s) of type %q have no rule and run replicated, starting with op %d; %s"
		warnings = append(warnings, fmt.Sprintf(format, counts[g.Ops[i].Type], g.Ops[i].Type, i, advice))
	}
	if more := len(firsts) - sharded.MaxWarnings; more > 0 {
		warnings = append(warnings, fmt.Sprintf("%d more op types have no rule", more))
	}
	return total, warnings
}
