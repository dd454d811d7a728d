package plan

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/spmd"
)

// A completion is what a draft has only if it completes its program.
type completion struct {
	*inference
	solution *spmd.Solution
	// stages is nil without a pipeline.
	stages *staging
	placed map[[2]int32]int32 // by layout and mesh
	// reads holds, per operand, the reshard whose result it uses, or -1.
	reads []int32
	// sources holds, per reshard, the one whose result it starts from, or -1.
	sources []int32
}

func (d *draft) problem(known *inference, base int32) *spmd.Problem {
	g := d.graph.flat
	p := &spmd.Problem{Structure: known.structure, Base: base, Vars: make([]*spmd.Statement, len(g.Vars)),
		Ops: map[int32]*spmd.StatedOp{}}
	converted := map[*statement]*spmd.Statement{}
	for v, st := range d.stated[:len(g.Vars)] {
		if st == nil {
			continue
		}
		if converted[st] == nil {
			converted[st] = &spmd.Statement{Mesh: max(st.mesh, base), Sharding: st.sharding}
		}
		p.Vars[v] = converted[st]
	}
	for i, attr := range d.opAttrs {
		op := g.Ops[i]
		stated := &spmd.StatedOp{Mesh: max(d.meshIndex(attr.Mesh()), base)}
		for k := range len(op.In) + len(op.Out) {
			stated.Entries = append(stated.Entries, d.entry(i, k))
		}
		p.Ops[i] = stated
	}
	p.Meshes = d.meshes
	for _, m := range d.meshes {
		p.FSDP, p.Rates = append(p.FSDP, d.cfg.fsdpOn(m)), append(p.Rates, d.cfg.ratesOn(m))
	}
	return p
}

// operand returns the variable of op i's operand k, counting outputs after inputs.
func (p *Plan) operand(i int32, k int) int32 {
	op := &p.graph.flat.Ops[i]
	if k < len(op.In) {
		return op.In[k]
	}
	return op.Out[k-len(op.In)]
}

// entry returns the sharding that is stated for op i's operand k, or nil.
func (d *draft) entry(i int32, k int) *distattr.Sharding {
	attr, v := d.opAttrs[i], d.operand(i, k)
	if attr == nil || v < 0 {
		return nil
	}
	name, inputs := d.graph.flat.Vars[v].Name, len(d.graph.flat.Ops[i].In)
	entry := attr.InputAt(k, name)
	if k >= inputs {
		entry = attr.OutputAt(k-inputs, name)
	}
	if entry == nil {
		return nil
	}
	return &entry.Sharding
}

// checkEntries checks the stated entries against the inferred shapes, which the program may not have declared.
func (d *draft) checkEntries(known *inference) error {
	for i, op := range d.graph.flat.Ops {
		for k := 0; len(d.opAttrs) > 0 && k < len(op.In)+len(op.Out); k++ {
			entry, v := d.entry(int32(i), k), d.operand(int32(i), k)
			if entry == nil || known.Types[known.TypeOf[v]].Unranked {
				continue
			}
			metered.Sharding(d.work, *entry)
			err := entry.Check(d.meshes[d.meshIndex(d.opAttrs[int32(i)].Mesh())], known.Types[known.TypeOf[v]].Shape)
			if err == nil && d.cfg.stageAxis >= 0 && axesOf(*entry)&(1<<d.cfg.stageAxis) != 0 {
				err = fmt.Errorf("axis %q is the pipeline's, so it cannot also cut a tensor", d.cfg.Pipeline.Axis)
			}
			if err != nil {
				return fmt.Errorf("%s: operand %q: %w", op.Label(i), d.name(v), err)
			}
		}
	}
	return nil
}

// complete propagates, and gives every variable and operand its place.
func (d *draft) complete() (err error) {
	var base int32
	if d.cfg.Pipeline != nil {
		if err := d.addStageMeshes(); err != nil {
			return at(d.cfg.Spec, "pipeline", -1, err)
		}
		base = d.stageMeshes[0]
	}
	if err := d.checkEntries(d.completion.inference); err != nil {
		return err
	}
	if d.solution, err = spmd.Solve(d.work.Context(), d.problem(d.completion.inference, base)); err != nil {
		return err
	}
	d.placed = map[[2]int32]int32{}
	d.frozen.VarPulled = d.solution.Pulled
	if err := d.placeVariables(); err != nil {
		return err
	}
	if d.cfg.Pipeline != nil {
		if err := d.assignStages(); err != nil {
			return at(d.cfg.Spec, "pipeline", -1, err)
		}
		if err := d.placeVariables(); err != nil {
			return err
		}
		d.warnOfMovedTensors()
	}
	if err := d.placeOperands(); err != nil {
		return err
	}
	d.warnOfMissingRules()
	if slices.Contains(d.frozen.ImplTypes, rule.GlobalStats) {
		d.warn("ops with impl_type %s exchange statistics themselves; those bytes are not among the collectives", rule.GlobalStats)
	}
	return d.report(d.solution.Findings)
}

// placeLayout returns the place of variable v in one of the solution's layouts, on mesh m.
func (d *draft) placeLayout(v, layout, m int32) (int32, error) {
	id, ok := d.placed[[2]int32{layout, m}]
	if ok {
		return id, nil
	}
	id, err := d.place(d.kinds[v], m, d.solution.Layouts[layout].Sharding)
	d.placed[[2]int32{layout, m}] = id
	return id, err
}

// asWritten returns a stated sharding with its auto dims filled in.
func asWritten(stated, solved distattr.Sharding) distattr.Sharding {
	out := distattr.Sharding{Dims: slices.Clone(stated.Dims), Partial: stated.Partial}
	for i, dim := range out.Dims {
		if dim.Auto {
			if out.Dims[i] = (distattr.Dim{}); i < len(solved.Dims) {
				out.Dims[i] = solved.Dims[i]
			}
		}
	}
	return out
}

func (d *draft) placeVariables() error {
	type use struct {
		*statement
		layout, mesh int32
	}
	written := map[use]int32{}
	d.frozen.VarPlaces = make([]int32, len(d.kinds))
	for i, kind := range d.kinds {
		v, st := int32(i), d.stated[i]
		u, solved := use{statement: st, layout: -1 - v}, distattr.Sharding{}
		if d.extra(v) == nil {
			u.layout = d.solution.Vars[v]
			u.mesh, solved = d.solution.Layouts[u.layout].Mesh, d.solution.Layouts[u.layout].Sharding
		} else if st == nil {
			st = &statement{sharding: distattr.Replicated(len(kind.shape))}
		} else {
			u.mesh = st.mesh
		}
		if d.stages != nil && d.staged(v) {
			u.mesh = d.stages.mesh(d.stages.vars[v])
		}
		var err error
		id, known := written[u]
		if st == nil {
			id, err = d.placeLayout(v, u.layout, u.mesh)
		} else if !known {
			id, err = d.place(kind, u.mesh, asWritten(st.sharding, solved))
			written[u] = id
		}
		if d.frozen.VarPlaces[v] = id; err != nil {
			return fmt.Errorf("tensor %q: %w", d.name(v), err)
		}
	}
	return nil
}

func (d *draft) placeOperands() (err error) {
	f, g := d.frozen, d.graph.flat
	f.OperandPlaces, f.OpImpls, f.OpMeshes = make([]int32, g.Operands), make([]int32, len(g.Ops)), d.solution.OpMeshes
	for index, op := range g.Ops {
		i := int32(index)
		if d.stages != nil {
			f.OpMeshes[i] = d.stages.mesh(d.stages.ops[i])
		}
		impl := slices.Index(f.ImplTypes, d.solution.Impls[i])
		if impl < 0 {
			impl, f.ImplTypes = len(f.ImplTypes), append(f.ImplTypes, d.solution.Impls[i])
		}
		f.OpImpls[i] = int32(impl)
		for k := range len(op.In) + len(op.Out) {
			at := &f.OperandPlaces[int(op.First)+k]
			v, layout := d.operand(i, k), d.solution.Operands[int(op.First)+k]
			switch entry := d.entry(i, k); {
			case v < 0:
				*at = -1
			case entry != nil:
				*at, err = d.placeEntry(i, k, *entry)
			case layout == d.solution.Vars[v] && d.placeOf(v).mesh == f.OpMeshes[i]:
				*at = f.VarPlaces[v]
			default:
				*at, err = d.placeLayout(v, layout, f.OpMeshes[i])
			}
			if err != nil {
				return fmt.Errorf("%s: operand %q: %w", op.Label(index), d.name(v), err)
			}
		}
	}
	return nil
}

// placeEntry returns the place of an operand whose sharding is stated.
func (d *draft) placeEntry(i int32, k int, entry distattr.Sharding) (int32, error) {
	v, m, op := d.operand(i, k), d.frozen.OpMeshes[i], &d.graph.flat.Ops[i]
	if !d.kinds[v].known() && !d.variable(v).Opaque && axesOf(entry) != 0 {
		return 0, errors.New("it must stay whole, since its shape is not known; declare the shape")
	}
	id, err := d.place(d.kinds[v], m, asWritten(entry, distattr.Sharding{}))
	if err != nil || len(op.Bodies) == 0 {
		return id, err
	}
	d.work.Spend(budget.Program, 50*(len(op.In)+len(op.Out)))
	if slices.Concat(d.Rules[i].In, d.Rules[i].Out)[k].Use != rule.Any {
		return id, nil
	}
	// What passes to or from a body lies as the body has it, whatever the entry says.
	inside, err := d.placeLayout(v, d.solution.Vars[v], m)
	if err != nil {
		return 0, err
	}
	route, err := d.route(inside, id)
	if err == nil && len(d.steps(route)) > 0 {
		d.solution.Findings = append(d.solution.Findings, spmd.Finding{Op: i, Count: 1, Text: fmt.Sprintf(
			"its stated attribute does not agree with its body: %q must be %s, not %s", d.name(v), d.frozen.Places[inside].Sharding, d.frozen.Places[id].Sharding)})
	}
	return id, err
}

// warnOfMovedTensors reports the tensors that name one stage's mesh and are put on another's.
func (d *draft) warnOfMovedTensors() {
	var moved []int32
	for v, st := range d.stated {
		if st != nil && !st.named.IsZero() && !st.named.Equal(d.cfg.mesh) && !st.named.Equal(d.meshes[d.placeOf(int32(v)).mesh]) {
			moved = append(moved, int32(v))
		}
	}
	if len(moved) > 0 {
		v := moved[0]
		d.warn("the pipeline moves %d tensor(s) off their stated meshes, such as %q from ranks %.60s to %.60s",
			len(moved), d.name(v), d.stated[v].named.IDsText(), d.meshes[d.placeOf(v).mesh].IDsText())
	}
}

func (d *draft) warnOfMissingRules() {
	var types []string
	counts, first := map[string]int{}, map[string]int32{}
	for i, op := range d.graph.flat.Ops {
		if !d.Rules[i].Missing {
			continue
		}
		if attr := d.opAttrs[int32(i)]; attr != nil && len(attr.Inputs())+len(attr.Outputs()) > 0 {
			continue
		}
		if counts[op.Type]++; counts[op.Type] == 1 {
			types, first[op.Type] = append(types, op.Type), int32(i)
		}
		d.frozen.Summary.OpsWithoutRule++
	}
	for _, t := range types[:min(len(types), maxFindings)] {
		advice := "add one under rules:"
		if reason := d.Reasons[d.Rules[first[t]]]; reason != "" {
			advice = "for that one, " + reason
		}
		d.warn("%d op(s) of type %q have no rule and run replicated, starting with op %d; %s", counts[t], t, first[t], advice)
	}
	if len(types) > maxFindings {
		d.warn("%d more op types have no rule", len(types)-maxFindings)
	}
}

// maxFindings bounds the warnings of one kind.
const maxFindings = 50

// checkAsStated runs the strict check on a program that is not being completed.
func (d *draft) checkAsStated() error {
	if len(d.opAttrs) == 0 && len(d.cfg.Rules) == 0 {
		return d.report(nil)
	}
	if _, err := d.customRules(); err != nil {
		return err
	}
	known, err := d.inference()
	if err == nil {
		err = d.checkEntries(known)
	}
	var findings []spmd.Finding
	if err == nil {
		p := d.problem(known, 0)
		clear(p.Vars) // an op is judged by its own entries
		findings, err = spmd.Check(d.work.Context(), p)
	}
	d.work.Check()
	if err != nil && d.cfg.Strict {
		return fmt.Errorf("strict check: %w", err)
	}
	if err != nil {
		d.warn("the ops' attributes were not checked against what they compute: %v", err)
	}
	return d.report(findings)
}

// report turns the strict check's findings into warnings, or under strict, an error.
func (d *draft) report(findings []spmd.Finding) error {
	texts := append(d.cutUnits(), d.loadingFindings()...)
	for _, f := range findings {
		text := d.graph.flat.Label(f.Op) + ": " + f.Text
		d.work.Hold(budget.Names, len(text))
		if f.Count > 1 {
			text += fmt.Sprintf(" (%d more ops are alike)", f.Count-1)
		}
		texts = append(texts, text)
	}
	if len(texts) > maxFindings {
		texts = append(texts[:maxFindings], fmt.Sprintf("%d more findings of the strict check", len(texts)-maxFindings))
	}
	if d.cfg.Strict && len(texts) > 0 {
		return errors.New("strict check: " + strings.Join(texts, "\n"))
	}
	d.frozen.Warnings = append(d.frozen.Warnings, texts...)
	return nil
}

// cutUnits reports the stated shardings that name a unit in one cut and go through it in another.
func (d *draft) cutUnits() (texts []string) {
	seen := map[int32]bool{}
	for v, st := range d.stated {
		if id := d.frozen.VarPlaces[v]; st != nil && !seen[id] && d.places[id].layout != nil {
			seen[id] = true
			if text := spmd.CutUnit(d.work, d.places[id].layout); text != "" {
				texts = append(texts, fmt.Sprintf("tensor %q %s", d.name(int32(v)), text))
			}
		}
	}
	return texts
}
