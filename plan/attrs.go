package plan

import (
	"cmp"
	"fmt"
	"slices"
	"sort"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// readEdits parses the overrides, which were checked when the plan was made.
func (p *Plan) readEdits() {
	p.tensorEdits, p.opEdits = map[int32]*distattr.TensorAttr{}, map[int32]*distattr.OpAttr{}
	kindOf := func(v int32) tensorKind { return p.placeOf(v).tensorKind }
	for _, e := range p.Spec().Overrides {
		if v, ok := p.find(e.Tensor); ok && e.TensorAttr != nil {
			p.tensorEdits[v], _ = p.editedTensor(e, v, kindOf(v))
		}
		if e.OpAttr == nil {
			continue
		}
		if i, err := p.graph.findOp(nil, e.Op); err == nil {
			p.opEdits[i], _ = p.editedOp(e, i, kindOf)
		}
	}
}

// tensorAttr returns a new copy of v's attribute in the stored dim order, or
// nil if a plan that is as stated has none.
func (p *Plan) tensorAttr(v int32) *distattr.TensorAttr {
	p.editsOnce.Do(p.readEdits)
	attr := cmp.Or(p.tensorEdits[v], p.variable(v).DistAttr).Clone()
	origin := p.frozen.VarOrigins[v]
	if !p.Completed() && origin < byPattern {
		return attr
	}
	pl := p.placeOf(v)
	if attr == nil {
		attr = distattr.NewTensorAttr(len(pl.shape))
	}
	attr.Mesh, attr.Sharding = p.meshes[pl.mesh], pl.sharding.Clone()
	if origin >= byPattern {
		attr.Annotated |= distattr.FieldMesh | distattr.FieldSharding
	}
	return attr
}

// opAttr is tensorAttr for op i.
func (p *Plan) opAttr(i int32) *distattr.OpAttr {
	p.editsOnce.Do(p.readEdits)
	op := p.graph.flat.Ops[i]
	stated := cmp.Or(p.opEdits[i], op.DistAttr)
	attr := stated.Clone()
	if !p.Completed() {
		return attr
	}
	if attr == nil {
		attr, stated = distattr.NewOpAttr(), distattr.NewOpAttr()
	}
	if attr.ImplType == distattr.Default {
		attr.ImplType = p.frozen.ImplTypes[p.frozen.OpImpls[i]]
	}
	attr.SetMesh(p.meshes[p.frozen.OpMeshes[i]])
	fill := func(vars, places []int32, has func(int, string) *distattr.TensorAttr, set func(int, string, *distattr.TensorAttr)) {
		first := map[int32]int32{} // each variable's place at its first operand
		for _, k := range p.operandsByName(vars, places) {
			v := vars[k]
			name, pl := p.graph.flat.Vars[v].Name, &p.places[places[k]]
			entry := cmp.Or(has(k, name).Clone(), distattr.NewTensorAttr(len(pl.shape)))
			entry.Sharding = pl.sharding
			if earlier, seen := first[v]; !seen {
				first[v] = places[k]
				set(distattr.AnyOperand, name, entry)
			} else if earlier != places[k] {
				set(k, name, entry)
			}
		}
	}
	places := p.frozen.OperandPlaces[op.First:]
	fill(op.In, places, stated.InputAt, attr.SetInputAt)
	fill(op.Out, places[len(op.In):], stated.OutputAt, attr.SetOutputAt)
	return attr
}

// operandsByName lists the operands that have a place, in the order of an
// attribute's entries. In any other, adding each entry would move the rest.
func (p *Plan) operandsByName(vars, places []int32) []int {
	operands := make([]int, 0, len(vars))
	for k, v := range vars {
		if v >= 0 && places[k] >= 0 {
			operands = append(operands, k)
		}
	}
	name := func(k int) string { return p.graph.flat.Vars[vars[k]].Name }
	slices.SortFunc(operands, func(a, b int) int { return cmp.Or(cmp.Compare(name(a), name(b)), a-b) })
	return operands
}

// Program returns the program with the plan's edits and, if it is completed,
// with every shape and attribute filled in. Its blocks, variables and ops are
// the caller's, but their slices and maps are shared.
func (p *Plan) Program() *program.Program {
	source := p.graph.flat.Program
	var nextVar, nextOp int32
	var copyBlock func(b *program.Block) *program.Block
	copyBlock = func(b *program.Block) *program.Block {
		out := &program.Block{Name: b.Name, Inputs: b.Inputs, Outputs: b.Outputs}
		for _, declared := range b.Vars {
			v := *declared
			v.DistAttr = p.tensorAttr(nextVar)
			if pl := p.placeOf(nextVar); p.Completed() {
				v.DType, v.Shape, v.Unranked = pl.dtype, pl.shape, pl.unranked
				if len(v.DimNames) != len(v.Shape) {
					v.DimNames = nil
				}
			}
			out.Vars = append(out.Vars, &v)
			nextVar++
		}
		for _, declared := range b.Ops {
			op := *declared
			op.DistAttr, op.Blocks = p.opAttr(nextOp), nil
			nextOp++
			for _, inner := range declared.Blocks {
				op.Blocks = append(op.Blocks, copyBlock(inner))
			}
			out.Ops = append(out.Ops, &op)
		}
		return out
	}
	out := &program.Program{Block: *copyBlock(&source.Block), Meshes: slices.Clone(source.Meshes),
		ONNXOpset: source.ONNXOpset, Origin: source.Origin}
	if p.Completed() {
		for _, m := range p.meshes {
			out.Meshes.Index(m)
		}
	}
	return out
}

// Tensor describes one tensor, found by any of its names. Under a name that an
// exporter gave it, it has the stored dim order, as an edit by that name does.
func (p *Plan) Tensor(name string) (*TensorInfo, error) {
	v, err := p.lookup(nil, name)
	if err != nil {
		return nil, err
	}
	info := p.tensorInfo(v)
	if len(p.originalDims(v)) > 0 && p.renamed(v) && name == p.variable(v).Name {
		info.Aliases = append([]string{info.Name}, info.Aliases...)
		info.Name, info.Shape, info.Sharding, info.Stored = name, slices.Clone(p.placeOf(v).shape), info.Stored.Sharding, nil
		info.Attr = p.tensorAttr(v).Proto(nil)
		return info, nil
	}
	info.Attr = reorderAttr(p.tensorAttr(v), inverse(p.originalDims(v))).Proto(nil)
	return info, nil
}

// Layout returns how a tensor is spread, in its original dim order.
func (p *Plan) Layout(name string) (*distattr.Layout, error) {
	v, err := p.lookup(nil, name)
	if err != nil {
		return nil, err
	}
	return p.originalLayout(v)
}

func (p *Plan) originalLayout(v int32) (*distattr.Layout, error) {
	pl, order := p.placeOf(v), p.originalDims(v)
	if pl.layout == nil {
		return nil, fmt.Errorf("tensor %q has no known shape", p.name(v))
	}
	if len(order) == 0 {
		return pl.layout, nil
	}
	s := distattr.Sharding{Dims: toOriginal(pl.sharding.Dims, order), Partial: pl.sharding.Partial}
	return distattr.NewLayout(p.meshes[pl.mesh], toOriginal(pl.shape, order), s)
}

// Tensors describes the inputs and the persistent tensors, without their Attr.
func (p *Plan) Tensors() []*TensorInfo {
	var vars []int32
	for i, v := range p.graph.flat.Vars {
		if v.Role == program.Input && !v.Opaque {
			vars = append(vars, int32(i))
		}
	}
	return p.tensorInfos(append(vars, p.persistent()...))
}

// Activations is Tensors for all the others, in the program's order.
func (p *Plan) Activations() []*TensorInfo {
	var vars []int32
	for i, v := range p.graph.flat.Vars {
		if v.Role == program.Activation && !v.Opaque && !p.keepsGradient(int32(i)) {
			vars = append(vars, int32(i))
		}
	}
	return p.tensorInfos(vars)
}

// keepsGradient reports whether v is a gradient that the optimiser keeps between microbatches.
func (p *Plan) keepsGradient(v int32) bool {
	source := p.graph.flat.Vars[v]
	return p.Spec().Optimizer != nil && source.GradientOf != "" && !source.Role.Persistent()
}

// persistent lists the tensors of the variable regions, in order.
func (p *Plan) persistent() []int32 {
	vars := slices.Clone(p.graph.persistent)
	for v := range int32(len(p.frozen.VarPlaces)) {
		if p.extra(v) != nil || p.keepsGradient(v) {
			vars = append(vars, v)
		}
	}
	return vars
}

func (p *Plan) tensorInfos(vars []int32) []*TensorInfo {
	infos := make([]*TensorInfo, len(vars))
	for i, v := range vars {
		infos[i] = p.tensorInfo(v)
	}
	return infos
}

func (p *Plan) tensorInfo(v int32) *TensorInfo {
	pl := p.placeOf(v)
	return &TensorInfo{Name: p.name(v), Dtype: string(pl.dtype), Shape: toOriginal(pl.shape, p.originalDims(v)), Role: p.role(v),
		Mesh: p.meshText(pl.mesh), Sharding: p.shardingText(v), ShardBytes: pl.bytes, Origin: p.origin(v), Aliases: p.aliases(v), Stored: p.stored(v, nil)}
}

func (p *Plan) origin(v int32) string {
	switch origin := p.frozen.VarOrigins[v]; {
	case origin >= byPattern:
		return "shard: " + p.Spec().Shard[origin-byPattern].Match
	case origin == byOverride:
		return "override"
	case origin == byProgram:
		return "program"
	case p.Completed() && axesOf(p.placeOf(v).sharding) != 0:
		return "propagation"
	}
	return "default"
}

// Op describes one op and its reshards. ref is its name, or its index in
// execution order, in which a body's ops follow their owner.
func (p *Plan) Op(ref string) (*OpInfo, error) {
	i, err := p.graph.findOp(nil, ref)
	if err != nil {
		return nil, err
	}
	op := p.graph.flat.Ops[i]
	info := &OpInfo{Index: i, Name: op.Name, Type: op.Type, Scope: op.Scope,
		Inputs: op.InputNames(), Outputs: op.OutputNames(), Attr: p.opAttr(i).Proto(nil)}
	// Reshards are in the order of their ops, and the optimiser's come last.
	reshards := p.frozen.Reshards
	first := sort.Search(len(reshards), func(k int) bool { return reshards[k].Op >= i || reshards[k].Op < 0 })
	for _, r := range reshards[first:] {
		if r.Op != i {
			break
		}
		info.Reshards = append(info.Reshards, &distattrv1.OpReshard{
			Tensor: p.variable(r.Var).Name, Output: r.Output, Operand: r.Operand, Reshard: p.frozen.Routes[r.Route].Reshard})
	}
	return info, nil
}

// moves reports whether a step communicates.
func moves(step *distattrv1.Step) bool { return step.Kind != "slice" && step.Kind != "to_partial" }

// eachCollective visits the steps that communicate, in execution order.
func (p *Plan) eachCollective(visit func(r *distattrv1.FrozenReshard, route *distattrv1.FrozenRoute, step int)) {
	for _, r := range p.frozen.Reshards {
		route := p.frozen.Routes[r.Route]
		for k, step := range route.Reshard.Steps {
			if moves(step) {
				visit(r, route, k)
			}
		}
	}
}

// Collectives lists the plan's communication in execution order. Shardings are
// in the stored dim order.
func (p *Plan) Collectives() []*Collective {
	var all []*Collective
	p.eachCollective(func(r *distattrv1.FrozenReshard, route *distattrv1.FrozenRoute, k int) {
		c := &Collective{Index: int32(len(all)), Tensor: p.name(r.Var), OpIndex: r.Op, Op: p.opTitle(r.Op), From: route.Reshard.From,
			Step: route.Reshard.Steps[k], Seconds: route.Seconds[k], Bucket: r.Bucket, BucketOffset: r.BucketOffset}
		if k > 0 {
			c.From = route.Reshard.Steps[k-1].Sharding
		}
		all = append(all, c)
	})
	return all
}

// opTitle names an op for people.
func (p *Plan) opTitle(i int32) string {
	if i < 0 {
		return "the optimizer"
	}
	op := p.graph.flat.Ops[i]
	title := fmt.Sprintf("%s #%d", op.Type, i)
	if op.Scope != "" {
		title += " in " + op.Scope
	}
	return title
}
