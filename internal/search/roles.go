package search

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/inmesh"
	"github.com/distattr/distattrd/program"
)

// This file says in the field's words what a plan does, by looking at the plan and not at how it was made.

// roles counts the ranks among which each kind of parallelism shares the work.
type roles struct {
	data, context, tensor, expert, stages int
	// fsdp is the ranks that store the parameters in parts, and zero the stage of that, or 0.
	fsdp, zero int
	// sequence says that the tensor axis also cuts what passes between layers.
	sequence bool
	// The rest is known only of a finished plan. expertTensor is the ways in which one expert is cut.
	expertTensor int
	// ends is the ways in which other ranks than the tensor axis's cut the embedding or the head.
	ends int
	// wholeEnds says that the tensor axis leaves the embedding or the head whole.
	wholeEnds bool
	// isUsual says that the axes do nothing else, and that the layers are cut as Megatron-LM's are.
	isUsual bool
	// isInOrder says that the mesh has data, context and tensor parallelism in that order, and its
	// stages first or, with stagesInner, after the data.
	isInOrder, stagesInner bool
}

func (s *sketch) roles() roles {
	return roles{
		data:    sizeOf(s.mesh, replicaAxis, dataAxis, expertAxis),
		context: sizeOf(s.mesh, contextAxis),
		tensor:  sizeOf(s.mesh, tensorAxis),
		expert:  sizeOf(s.mesh, expertAxis),
		stages:  s.stages,
		fsdp:    sizeOf(s.mesh, s.state.fsdp...),
	}
}

// A reading finds the digits that a plan uses in each way.
type reading struct {
	*job
	plan *frozen.Plan
	// stored holds FSDP's, and fsdp those of them that cut some weight.
	stored, fsdp digit.Set
	// The others cut the layers' weights, the experts, the insides of those, and the weights outside the layers.
	tensor, expert, inside, ends digit.Set
}

// cutsOf returns the digits that cut each dim of a variable.
func (r *reading) cutsOf(v int32) []digit.Set {
	place := r.plan.PlaceOf(v)
	if place.Layout == nil {
		return make([]digit.Set, max(place.Rank(), 0))
	}
	return digit.Grid{Mesh: r.plan.Meshes[place.Mesh]}.Usage(place.Sharding, place.Shape).Dims
}

func union(sets ...digit.Set) (all digit.Set) {
	for _, set := range sets {
		all = all.Plus(set)
	}
	return all
}

func (s *searcher) rolesOf(t *trial, planned *frozen.Plan) roles {
	r := &reading{job: s.job, plan: planned, stored: digitsOf(planned.Meshes[0], t.Spec.Fsdp...)}
	r.readWeights()
	var data, context digit.Set
	if s.Batch.Input >= 0 {
		data = r.cutsOf(s.Batch.Input)[s.Batch.Dim]
	}
	between := r.cutsBetweenLayers()
	if len(between) > 2 {
		data = data.Plus(between[0])
	}
	data, tensor := data.Minus(r.tensor), r.tensor
	var hidden digit.Set
	if last := len(between) - 1; last > 0 {
		between, hidden = between[:last], between[last]
	}
	if s.sequence > 1 {
		context = union(between...).Plus(r.cutsOf(s.tokens)[1]).Minus(tensor).Minus(data)
	}
	own := roles{
		data: int(data.Size()), context: int(context.Size()), tensor: int(tensor.Size()), stages: max(t.stages, 1),
		expert: int(r.expert.Size()), expertTensor: int(r.inside.Size()), fsdp: int(r.fsdp.Size()),
		sequence: len(between) > 0 && len(common(between[len(between)-1], tensor)) > 0 && s.sequence > 1,
		ends:     int(r.ends.Minus(tensor).Size()),
	}
	isLeft := func(axis string) bool {
		return sizeOf(t.mesh, axis) > 1 && (own.fsdp == 1 || !slices.Contains(t.Spec.Fsdp, axis))
	}
	if o := t.Spec.Optimizer; slices.ContainsFunc(o.GetShard(), isLeft) {
		own.zero = max(int(o.GetStage()), 1)
	}
	own.wholeEnds = !r.cutsEnd(0, tensor) || !r.cutsEnd(len(s.blocks)-1, tensor)
	usesAll := own.data*own.context*own.tensor*own.stages == int(planned.Summary.Ranks)
	cutsSequences := len(common(union(between...), tensor)) == 0 || len(between) == 2 && between[1].Has(tensor)
	own.isUsual = usesAll && cutsSequences && own.ends == 1 && len(hidden) == 0 &&
		r.pairsColumnsWithRows(tensor) && r.sharesHeads(tensor)
	var stages digit.Set
	if axis, err := planned.Meshes[0].Index(t.Spec.Pipeline.GetAxis()); err == nil && own.stages > 1 {
		stages = digit.Cover(digit.Span{Axis: axis, Lo: 1, Hi: int64(own.stages)})
	}
	own.isInOrder = isInOrder(stages, data, context, tensor)
	own.stagesInner = !own.isInOrder && isInOrder(data, stages, context, tensor)
	own.isInOrder = own.isInOrder || own.stagesInner
	return own
}

// isInOrder reports whether the digits of each set are all major to those of the later ones.
func isInOrder(sets ...digit.Set) bool {
	var earlier digit.Set
	for _, set := range sets {
		for _, a := range earlier {
			isMajor := func(b digit.Span) bool { return b.Axis < a.Axis || b.Axis == a.Axis && b.Lo > a.Lo }
			if slices.ContainsFunc(set, isMajor) {
				return false
			}
		}
		earlier = append(earlier, set...)
	}
	return true
}

// readWeights looks at the two ends, and at a few of the layers, which are mostly alike.
func (r *reading) readWeights() {
	last := len(r.blocks) - 1
	for _, k := range []int{0, last / 2, last/2 + 1, last} {
		isEnd := len(r.blocks.layers()) > 0 && k >= 0 && k <= last && r.blocks[k].stack == ""
		for _, v := range r.parametersOf(k) {
			cuts := r.cutsOf(v)
			used := union(cuts...).Minus(r.stored)
			r.fsdp = r.fsdp.Plus(common(union(cuts...), r.stored))
			switch dim, isExpert := r.expertDims[v]; {
			case isExpert:
				r.expert, r.inside = r.expert.Plus(common(used, cuts[dim])), r.inside.Plus(used.Minus(cuts[dim]))
			case isEnd:
				r.ends = r.ends.Plus(used)
			default:
				r.tensor = r.tensor.Plus(used)
			}
		}
	}
	r.tensor = r.tensor.Plus(r.inside)
}

func common(a, b digit.Set) digit.Set { return a.Minus(a.Minus(b)) }

func (r *reading) parametersOf(block int) []int32 {
	if block < 0 || block >= len(r.blocks) {
		return nil
	}
	return r.blocks[block].parameters
}

// cutsBetweenLayers returns the cuts of the largest activation which passes into the middle block.
func (r *reading) cutsBetweenLayers() []digit.Set {
	if len(r.blocks) == 0 {
		return nil
	}
	g, start, end := r.Graph, r.blocks[len(r.blocks)/2].start, int32(inmesh.ForwardOps(r.Graph))
	largest, most := int32(-1), int64(0)
	for i := start; i < end && r.blocks.at(i) == len(r.blocks)/2; i++ {
		for _, v := range g.Ops[i].In {
			if v < 0 || g.Vars[v].Writer >= start || g.Vars[v].Role != program.Activation || r.probe.Flow.Weight[v] {
				continue
			}
			typ := r.plan.TypeOf(v)
			if typ.Known() && typ.Rank() <= 3 && typ.DType.IsFloat() && digit.Product(typ.Shape) >= most {
				largest, most = v, digit.Product(typ.Shape)
			}
		}
	}
	if largest < 0 {
		return nil
	}
	return r.cutsOf(largest)
}

// cutsEnd reports whether some digits cut all the matrices of a block.
func (r *reading) cutsEnd(block int, digits digit.Set) bool {
	isWhole := func(v int32) bool { return r.plan.PlaceOf(v).Rank() > 1 && !union(r.cutsOf(v)...).Has(digits) }
	return !slices.ContainsFunc(r.parametersOf(block), isWhole)
}

// pairsColumnsWithRows reports whether some digits cut most of a layer's dense matrices: some along one dim, then one
// along the other, and so on.
func (r *reading) pairsColumnsWithRows(digits digit.Set) bool {
	var order []int
	var all, cut int64
	for _, v := range r.parametersOf(len(r.blocks) / 2) {
		place := r.plan.PlaceOf(v)
		if _, isExpert := r.expertDims[v]; isExpert || place.Rank() != 2 || !place.Known() {
			continue
		}
		all += digit.Product(place.Shape)
		isCut := func(set digit.Set) bool { return len(common(set, digits)) > 0 }
		if dim := slices.IndexFunc(r.cutsOf(v), isCut); dim >= 0 {
			if !r.cutsOf(v)[dim].Has(digits) {
				return false
			}
			order, cut = append(order, dim), cut+digit.Product(place.Shape)
		}
	}
	if len(digits) == 0 || len(order) == 0 {
		return len(digits) == 0
	}
	for k := 1; k < len(order); k++ {
		if order[k] != order[0] && order[k] == order[k-1] {
			return false
		}
	}
	return order[len(order)-1] != order[0] && 10*cut >= 8*all
}

// sharesHeads reports whether some digits cut an attention's queries by heads, and divide those and the keys' too.
func (r *reading) sharesHeads(digits digit.Set) bool {
	const fromEnd = 3 // the dims end in heads, sequence and width
	if r.attention == nil || len(digits) == 0 {
		return true
	}
	op := &r.Graph.Ops[r.attention.Open]
	queries := &r.plan.Places[r.plan.OperandPlace(r.attention.Open, r.attention.Queries)]
	keys, heads := r.plan.TypeOf(op.In[r.attention.Queries+1]).Shape, queries.Rank()-fromEnd
	if queries.Layout == nil || len(keys) < fromEnd || keys[len(keys)-fromEnd]%digits.Size() != 0 {
		return false
	}
	cuts := digit.Grid{Mesh: r.plan.Meshes[queries.Mesh]}.Usage(queries.Sharding, queries.Shape).Dims
	return queries.Shape[heads]%digits.Size() == 0 && union(cuts[min(1, heads):heads+1]...).Has(digits)
}

// description says what sets a trial apart.
func (s *searcher) description(t *trial) string {
	var parts []string
	say := func(applies bool, format string, args ...any) {
		if applies {
			parts = append(parts, fmt.Sprintf(format, args...))
		}
	}
	r := t.roles
	// A chosen mesh's names say the degrees, unless the plan does something else with an axis.
	isUnsaid := !s.mesh.IsZero() || r.tensor != sizeOf(t.mesh, tensorAxis) || r.context != sizeOf(t.mesh, contextAxis)
	say(isUnsaid && r.data > 1, "data over %d", r.data)
	say(isUnsaid && r.context > 1, "context over %d", r.context)
	say(isUnsaid && r.expert > 1, "experts over %d", r.expert)
	say(isUnsaid && r.tensor > 1, "tensor over %d", r.tensor)
	say(isUnsaid && r.stages > 1, "%d stages", r.stages)
	say(r.sequence, "sequence parallel")
	say(r.ends > 1, "embedding or head over %d", r.ends)
	say(t.chunks > 1 && r.stages > 1, "%d chunks", t.chunks)
	say(r.fsdp > 1, "FSDP over %d", r.fsdp)
	say(r.zero > 0, "ZeRO-%d", r.zero)
	say(s.batch == 0, "microbatch %d", max(t.batch/int64(r.data), 1))
	say(len(t.recomputed) > 0, "%d of %d layers recomputed", len(t.recomputed), len(s.blocks.layers()))
	say(slices.Contains(t.Spec.Recompute, attentionCore), "scores recomputed")
	say(len(parts) == 0 && t.Summary.Ranks > 1 && r.data*r.context*r.tensor*r.stages == 1, "replicated")
	return strings.Join(parts, ", ")
}
