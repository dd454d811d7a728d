package inmesh

// This file prices what an optimiser does with each layout of a parameter.

// priceUpdates fills in the times of a tensor's options: its trained parameters' sums and updates.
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
