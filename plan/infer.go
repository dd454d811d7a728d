package plan

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/dimexpr"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/spmd"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/program"
)

// An inference is all that follows from a graph and a plan file's dims, shapes
// and rules. Plan files that agree on those share it.
type inference struct {
	*infer.Result
	structure *spmd.Structure
}

func (d *draft) inference() (*inference, error) {
	var key strings.Builder
	for _, dim := range d.cfg.Dims {
		fmt.Fprintf(&key, "d%q%d", dim.GetName(), dim.GetValue())
	}
	for _, s := range d.cfg.Shapes {
		fmt.Fprintf(&key, "s%q%d", s.GetName(), s.GetShape())
	}
	for _, r := range d.cfg.Rules {
		fmt.Fprintf(&key, "r%q%q", r.GetOpType(), r.GetRule())
	}
	return d.graph.inferred.get(key.String(), func() (*inference, error) {
		g := d.graph.flat
		custom, err := d.customRules()
		if err != nil {
			return nil, err
		}
		for _, check := range []func() error{g.CheckOrder, d.bind, d.checkBound} {
			if err := check(); err != nil {
				return nil, err
			}
		}
		d.work.Spend(budget.Program, 300*(len(g.Vars)+len(g.Ops)))
		declared := make([]flat.Type, len(g.Vars))
		for v, kind := range d.kinds[:len(g.Vars)] {
			declared[v] = flat.Type{DType: kind.dtype, Shape: kind.shape, Unranked: kind.unranked}
		}
		result, err := infer.Run(d.work, g, declared, custom)
		if err != nil {
			return nil, err
		}
		types := make([]rule.Type, len(result.Types))
		for i, t := range result.Types {
			types[i] = rule.Type{Shape: t.Shape, Bits: t.DType.Bits(), Known: t.Known()}
		}
		return &inference{result, spmd.NewStructure(g, result.Rules, result.TypeOf, types, result.Ties, result.Whole)}, nil
	})
}

// infer gives every variable its type.
func (d *draft) infer() error {
	known, err := d.inference()
	if err != nil {
		return err
	}
	d.completion = &completion{inference: known}
	for v, i := range known.TypeOf {
		t := known.Types[i]
		d.kinds[v] = tensorKind{t.DType, t.Shape, t.Unranked}
	}
	return nil
}

func (d *draft) customRules() (map[string]*ops.Custom, error) {
	custom := map[string]*ops.Custom{}
	if len(d.cfg.Rules) == 0 {
		return custom, nil
	}
	types := map[string]bool{}
	for _, op := range d.graph.flat.Ops {
		types[op.Type] = true
	}
	for i, r := range d.cfg.Rules {
		parsed, err := ops.ParseCustom(d.work, r.GetRule())
		if err == nil && (!types[r.GetOpType()] || custom[r.GetOpType()] != nil) {
			hint := suggest.HintAmong(d.work, r.GetOpType(), slices.Sorted(maps.Keys(types)))
			err = fmt.Errorf("no op has the type %q, or it has a rule already%s", r.GetOpType(), hint)
		}
		if err != nil {
			return nil, at(d.cfg.Spec, "rules", i, err)
		}
		custom[r.OpType] = parsed
	}
	return custom, nil
}

// checkBound reports an input whose shape the plan file has left open.
func (d *draft) checkBound() error {
	g := d.graph.flat
	for i, op := range g.Ops {
		for _, v := range op.In {
			if v < 0 || d.kinds[v].known() || g.Vars[v].Opaque || g.Vars[v].Role != program.Input {
				continue
			}
			source := g.Vars[v]
			var missing []string
			for dim, text := range source.DimNames {
				d.work.Spend(budget.Names, (1000+10*len(missing))*min(len(text), 1024))
				for _, name := range dimexpr.Names(text) {
					if _, bound := d.cfg.dims[name]; !bound && name != "" && d.kinds[v].shape[dim] < 0 && !slices.Contains(missing, name+": N") {
						missing = append(missing, name+": N")
					}
				}
			}
			if len(missing) > 0 {
				return fmt.Errorf("%s reads %q, whose symbolic dims %q are not all bound; add to the plan file dims: {%s}",
					g.Label(int32(i)), source.Name, source.DimNames, strings.Join(missing, ", "))
			}
			return fmt.Errorf("%s reads %q, whose shape %v is not fully known; add to the plan file shapes: {%q: [SIZES]}",
				g.Label(int32(i)), source.Name, d.kinds[v].shape, source.Name)
		}
	}
	return nil
}
