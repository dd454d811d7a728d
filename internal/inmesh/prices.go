package inmesh

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file gives the time of each option and move. It asks package cost what the simulator asks, op by op.

// settings are those of a plan file that change the prices, and not the options.
type settings struct {
	file      *planfile.File
	framework *cost.Framework
	cluster   *cost.Cluster
	// fsdp holds FSDP's atoms, and zero those over which the optimiser's state is cut.
	fsdp, zero atoms
	// eachMicrobatch and eachStep say how often a stage does, in a step, the work that the whole model has
	// for one of those. Idle time counts as more microbatches.
	eachMicrobatch, eachStep float64
	// section holds, by op, 1 + the first of its recomputed module, or 0.
	section []int32
}

func (s *Space) settingsOf(file *planfile.File) settings {
	own := settings{
		file: file, framework: &file.Framework, cluster: file.Cluster, fsdp: s.atomsOfAxes(file.FSDPOn(s.grid.Mesh)),
		eachMicrobatch: float64(file.Microbatches), eachStep: 1, section: make([]int32, len(s.Graph.Ops)),
	}
	for axis, set := range s.ofAxis {
		if file.Optimizer != nil && slices.Contains(file.Optimizer.Shard, s.grid.Axis(axis).Name) {
			own.zero |= set
		}
	}
	if p := file.Pipeline; p != nil {
		own.eachStep = 1 / float64(p.Stages)
		own.eachMicrobatch = (own.eachMicrobatch + float64(p.Stages-1)/float64(p.Chunks)) * own.eachStep
	}
	return own
}

// A lane says what a collective carries, and so what may hide it.
type lane uint8

const (
	activationsLane lane = iota
	weightsLane
	gradientsLane
	// exposedLane is for gradients that come too late to be hidden.
	exposedLane
)

// timeOf returns that of one move of a tensor that has so many bytes where it is largest.
func (s *settings) timeOf(m *move, in lane, bytes float64, backward bool) Time {
	if m.calls == 0 {
		return Time{}
	}
	launch := m.calls * s.framework.CollectiveTime
	if backward {
		launch *= cost.BackwardLaunch
	}
	if in == activationsLane {
		seconds := m.alone
		if s.framework.Overlap.Activations {
			seconds *= 1 - s.framework.Hiding
		}
		return Time{GPU: seconds + m.calls*s.framework.Skew, Host: launch}
	}
	// Small ones share their calls.
	seconds, share := m.alone, 1.0
	if bucket := float64(s.file.Bucket); bytes < bucket {
		share = bytes / bucket
		seconds = m.Seconds + share*m.Latency
	}
	if in == weightsLane && s.framework.Overlap.Weights || in == gradientsLane && s.framework.Overlap.Gradients {
		return Time{GPU: s.cluster.Contention * seconds, Links: seconds, Host: share * launch}
	}
	return Time{GPU: seconds, Links: seconds, Host: share * launch}
}

func gradientsOf(exposed bool) lane {
	if exposed {
		return exposedLane
	}
	return gradientsLane
}

// edgeTime returns what all of an edge's uses take between two options, and false if those do not go together.
// slices counts the moves that only slice.
func (p *Problem) edgeTime(e *edge, a, b int) (total Time, slices float64, possible bool) {
	c := &e.carries
	if c.agrees[0] != nil {
		return Time{}, 0, c.agrees[0].options[a].routing == c.agrees[1].options[b].routing
	}
	from, to := e.from.ports.values[a], e.to.ports.values[b]
	if c.asItIs {
		return Time{}, 0, from == to
	}
	if c.unread {
		from, to = p.withPartial(from, 0), p.withPartial(to, 0)
	}
	forth, bytes := p.move(from, to), max(from.bytes(), to.bytes())
	times := e.count + e.again
	// A plan keeps what it has gathered along the last dim. That counts as gathered again too, since its memory does.
	if c.regathers && (c.gathered || forth.gathers) {
		times += e.count
	}
	total.add(p.timeOf(forth, c.lane, bytes, c.backward), times*p.eachMicrobatch)
	total.add(p.partingTime(c, forth, from, to), (e.count+e.again)*p.eachMicrobatch)
	if from != to {
		slices = e.count
	}
	if e.from.ports.gradients == nil || e.to.ports.gradients == nil || !p.derives {
		return total, slices, !forth.impossible
	}
	from, to = e.to.ports.gradients[b], e.from.ports.gradients[a]
	if forth.calls == 0 && forth.slices != 0 && forth.slices&^to.partial == 0 {
		to = p.withPartial(from, from.partial&to.partial) // it is padded with zeros, and summed later
	}
	back, in := p.move(from, to), c.lane
	if in == weightsLane {
		in = gradientsOf(c.exposed)
		bytes *= p.widening(from)
	}
	total.add(p.timeOf(back, in, bytes, true), e.count*p.eachMicrobatch*bytes/max(from.bytes(), to.bytes(), 1))
	total.add(p.partingTime(c, forth, from, to), e.count*p.eachMicrobatch)
	return total, slices, !forth.impossible && !back.impossible
}

// partingTime returns what it costs that a move parts a kernel, whose other tensors are taken to be cut by all ranks.
func (p *Problem) partingTime(c *carriage, m *move, from, to *form) Time {
	if c.parts == 0 || m.calls == 0 {
		return Time{}
	}
	bytes := max(float64(c.parts)/float64(p.grid.Size()), from.bytes()+to.bytes())
	traffic := p.cluster.TrafficSeconds(bytes / p.framework.MemorySpeed)
	return Time{GPU: p.cluster.KernelLatency + traffic, Host: p.framework.KernelTime}
}

// keepsWeight reports whether an op takes a weight with no move but FSDP's, as propagation has it do if it can.
func (p *Problem) keepsWeight(e *edge, a, b int) bool {
	from, to := e.from.ports.values[a], e.to.ports.values[b]
	key := keyOf(from, to)
	if e.carries.gathered {
		return key.gathered&^p.fsdp|key.exchanged == 0 && to.cut&p.fsdp == 0
	}
	return key.gathered|key.exchanged == 0
}

// widening returns how many times its bytes a weight's gradient has while it is summed.
func (p *Problem) widening(f *form) float64 {
	own := p.types[f.layout.Type].DType.Bits()
	if reduce := p.file.Precision.Reduce; reduce != "" && own > 0 {
		return float64(reduce.Bits()) / float64(own)
	}
	return 1
}

// priceOps fills in the times of a class of ops.
func (p *Problem) priceOps(n *node, ops []int32) {
	// The first and the last of a class may be fused with other neighbours than the rest.
	var firsts []int32
	var counts, again []float64
	for _, i := range ops {
		k := slices.IndexFunc(firsts, func(first int32) bool { return p.runsAlike(first, i) })
		if k < 0 {
			k, firsts, counts, again = len(firsts), append(firsts, i), append(counts, 0), append(again, 0)
		}
		counts[k]++
		if p.section[i] != 0 {
			again[k]++
		}
	}
	for j, i := range firsts {
		own := p.siteOf[i]
		priced := &pricedOp{Problem: p, op: i, rule: own.Rule, inputs: p.differentiated(i)}
		priced.exchanges, priced.exchanged = own.Rule.Exchanges(), p.exchangedOperands(i)
		p.work.Spend(budget.Propagation, 200*len(own.options)+50*len(ops))
		var forward, backward Time
		for k, o := range own.options {
			if k == 0 || o.Way != own.options[k-1].Way || o.routing != own.options[k-1].routing {
				forward, backward = priced.kernelTimes(o)
				priced.addCollectives(o, &forward, &backward)
			}
			n.times[k].add(forward, (counts[j]+again[j])*p.eachMicrobatch)
			n.times[k].add(backward, counts[j]*p.eachMicrobatch)
		}
	}
}

// runsAlike reports whether two ops of one site have the same launches and traffic.
func (u *usage) runsAlike(i, j int32) bool {
	a, b := &u.graph.Ops[i], &u.graph.Ops[j]
	return u.kernels[i] == u.kernels[j] && a.Phase == b.Phase &&
		slices.Equal(u.passes[a.First:][:a.Operands()], u.passes[b.First:][:b.Operands()])
}

// A pricedOp holds what an op's options have in common.
type pricedOp struct {
	*Problem
	op   int32
	rule *rule.Rule
	// inputs lists those that get a gradient, and exchanged the operands that travel between tokens and experts.
	inputs, exchanged []int
	exchanges         []rule.Exchange
}

func (p *pricedOp) kernelTimes(o option) (forward, backward Time) {
	op := &p.Graph.Ops[p.op]
	var there, back float64
	for k, l := range o.Operands {
		if l != nil {
			bytes, own := float64(l.Bytes)*p.shareRead(o, k), p.passes[int(op.First)+k]
			there += bytes * float64(own.forward)
			back += bytes * float64(own.backward)
		}
	}
	launch, calls := p.framework.KernelTime, p.kernels[p.op]
	if op.Phase == program.Backward {
		launch *= cost.BackwardLaunch
	}
	forward.Host = float64(calls.forward) * launch
	backward.Host = float64(calls.backward) * launch * cost.BackwardLaunch
	if len(p.rule.Products) == 0 {
		perByte := p.cluster.TrafficSeconds(1 / p.framework.MemorySpeed)
		forward.GPU = float64(calls.forward)*p.cluster.KernelLatency + there*perByte
		backward.GPU = float64(calls.backward)*p.cluster.KernelLatency + back*perByte
		return forward, backward
	}
	kernel, share := p.kernel(), p.share(o)
	flops, gradient, count := p.rule.FLOPs(), p.rule.GradientFLOPs(p.inputs), 1.0
	switch a := p.rule.Attention; {
	case a != nil && a.Backward:
		flops *= cost.AttentionRecompute
	case a != nil:
		gradient *= cost.AttentionRecompute
	case gradient > 0:
		count = max(math.Round(gradient/flops), 1)
	}
	kernel.FLOPs, kernel.Bytes = flops*share, there
	forward.GPU = p.cluster.KernelSeconds(kernel)
	if len(p.inputs) > 0 {
		kernel.FLOPs, kernel.Bytes = gradient*share/count, back/count
		backward.GPU = count * p.cluster.KernelSeconds(kernel)
		backward.Host *= count
	}
	return forward, backward
}

// kernel returns a product's, without its sizes.
func (p *pricedOp) kernel() cost.Kernel {
	op := &p.Graph.Ops[p.op]
	k := cost.Kernel{Bits: 64}
	for _, operands := range [][]int32{op.In, op.Out} {
		if len(operands) > 0 && operands[0] >= 0 {
			k.Bits = min(k.Bits, p.Typed.Type(operands[0]).DType.Bits())
		}
	}
	isUnstored := func(v int32) bool { return p.Unstored[v] }
	spelledOut := slices.ContainsFunc(op.In, isUnstored) || slices.ContainsFunc(op.Out, isUnstored)
	if spelledOut {
		k.Bits = 16
	}
	if spelledOut || p.rule.Attention != nil {
		k.AttentionSpeed = p.framework.AttentionSpeed
	}
	return k
}

func (p *pricedOp) local(o option, factor int) int64 {
	_, most := p.grid.Bounds(o.Cut(factor), p.rule.Factors[factor].Size)
	return most
}

// shareRead returns how much of an operand's bytes count. Experts that get no row are not read.
func (p *pricedOp) shareRead(o option, k int) float64 {
	rows, groups := p.rule.Pinned(rule.Rows), p.rule.Pinned(rule.Experts)
	if p.rule.Meaning.Does != rule.MultipliesGroups || k != 1 || rows < 0 || groups < 0 {
		return 1
	}
	return rule.ShareWithRows(max(p.local(o, groups), 1), p.local(o, rows))
}

// share returns how much of the op's products the busiest rank does.
func (p *pricedOp) share(o option) float64 {
	r, share := p.rule, 1.0
	for f, factor := range r.Factors {
		// A rank has fewer groups because it has fewer rows, and those count already.
		isCounted := factor.Pin == rule.Experts && r.Pinned(rule.Rows) >= 0
		if !isCounted && factor.Size > 0 {
			share *= float64(p.local(o, f)) / float64(factor.Size)
		}
	}
	if p.away[p.op] && o.routing.over != 0 {
		share *= p.file.Imbalance
	}
	if r.Attention != nil && r.Attention.Causal {
		share *= r.SeenShare(p.lastQueries(o))
	}
	return share
}

// lastQueries returns the ranges of them that the last rank has, which see the most keys.
func (p *pricedOp) lastQueries(o option) []distattr.Range {
	const maxRanges = 4096
	all := []distattr.Range{{Stop: p.rule.Queries()}}
	operand, dim, found := p.rule.Find(p.rule.Attention.Queries)
	if !found || o.Operands[operand] == nil || o.Operands[operand].Dims[dim].Whole() {
		return all
	}
	cut := distattr.Sharding{Dims: []distattr.Dim{p.grid.Dim(o.Operands[operand].Dims[dim], all[0].Stop)}}
	layout, err := metered.NewLayout(p.work, p.grid.Mesh, []int64{all[0].Stop}, cut)
	if err != nil || layout.RangeBound() > maxRanges {
		return all
	}
	if last, _ := layout.Shard(p.grid.ID(p.grid.Size() - 1)); len(last.Dims[0]) > 0 {
		return last.Dims[0]
	}
	return all
}

// addCollectives adds those inside an op: its statistics, and the ways of its rows to their experts and back.
func (p *pricedOp) addCollectives(o option, forward, backward *Time) {
	add := func(m *move, differentiated bool) {
		forward.add(p.timeOf(m, activationsLane, 0, p.Graph.Ops[p.op].Phase == program.Backward), 1)
		if differentiated {
			backward.add(p.timeOf(m, activationsLane, 0, true), 1)
		}
	}
	for _, x := range p.exchanges {
		over, rowBytes := p.statistics(o, x)
		for _, reduction := range x.Reductions {
			pattern, received := cost.AllReduce, 2*(1-1/p.size(over))
			if reduction.Gathered {
				pattern, received = cost.Ring, p.size(over)-1
			}
			bytes := received * float64(reduction.Rows) * rowBytes
			add(p.collective(pattern, over, bytes), reduction.Differentiated && len(p.inputs) > 0)
		}
	}
	for _, k := range p.exchanged {
		add(p.exchange(o.routing, float64(o.Operands[k].Bytes)), p.hasGradient(p.op, k))
	}
	if region := p.regionOf[p.op]; region != nil && region.Lead().Op == p.op {
		add(p.exchange(o.routing, 0), false) // the counts
	}
}

// statistics returns the atoms over which an op takes some, and the bytes of one row of them.
func (p *pricedOp) statistics(o option, x rule.Exchange) (over atoms, rowBytes float64) {
	input := o.Operands[x.Input]
	typ := p.types[input.Type]
	rowBytes = float64(x.ElementBytes(typ.DType.Bits()))
	for d, cut := range input.Dims {
		if slices.Contains(x.Dims, d) {
			over |= p.atomsOf(p.grid.Spans(cut)...)
		} else if !x.AllDims {
			_, most := p.grid.Bounds(cut, typ.Shape[d])
			rowBytes *= float64(most)
		}
	}
	return over, rowBytes
}

// priceUpdates fills in the times of a tensor's options: for trained parameters, their gradients' sums and their updates.
func (p *Problem) priceUpdates(t *tensor) {
	var count, exposed float64
	for _, v := range t.vars {
		if p.trained[v] {
			count++
		}
		if p.trained[v] && p.Graph.FirstRead(v) <= p.early {
			exposed++
		}
	}
	for k := 0; k < len(t.layouts) && count > 0; k++ {
		own := p.formOf(t.layouts[k])
		updated := p.formOf(p.cutFurther(own.layout, p.zero&^own.cut))
		each := p.eachStep
		if p.file.Optimizer == nil || p.file.Optimizer.CutsGradients && updated != own {
			each = p.eachMicrobatch
		}
		sum, wider := p.move(p.withPartial(own, t.pending[k]), updated), p.widening(own)
		t.times[k].add(p.timeOf(sum, gradientsLane, wider*own.bytes(), true), (count-exposed)*each*wider)
		t.times[k].add(p.timeOf(sum, exposedLane, wider*own.bytes(), true), exposed*each*wider)
		if p.file.Optimizer == nil {
			continue
		}
		t.times[k].add(p.timeOf(p.move(updated, own), weightsLane, own.bytes(), false), count*p.eachStep)
		gradient, state := p.trainingBytes(own)
		traffic := (2*state + updated.bytes() + 3*gradient*updated.bytes()/max(own.bytes(), 1)) * p.eachStep
		if p.file.Microbatches > 1 {
			traffic += 2 * gradient * p.eachMicrobatch
		}
		t.times[k].GPU += count * p.cluster.TrafficSeconds(traffic/p.framework.MemorySpeed)
	}
}

// trainingBytes returns those of a trained parameter's whole gradient, and of its optimiser's state.
func (p *Problem) trainingBytes(own *form) (gradient, state float64) {
	const stateBits = 32
	bits := float64(max(p.types[own.layout.Type].DType.Bits(), 1))
	copies := float64(len(p.file.Optimizer.Moments))
	if bits < stateBits {
		copies++
	}
	state = own.bytes() * max(bits, stateBits) / bits * copies / p.size(p.zero&^own.cut)
	return own.bytes() * max(p.widening(own), 1), state
}
