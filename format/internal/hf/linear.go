package hf

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/program"
)

// A weight is a projection's matrix, or a stack of them.
type weight struct {
	// values is the matrix itself, or the codes of a quantised one.
	values          tensor
	outputs, inputs int64
	// The rest is for a quantised one. tensors has those of storage.members.
	scheme  *scheme
	storage storage
	tensors []tensor
}

// weight declares the current module's.
func (b *builder) weight(outputs, inputs int64) weight {
	q := b.quantisation
	if q != nil && !q.onlyExperts && (q.head || b.scope != "lm_head") {
		if s := q.schemeOf(b.scope); s != nil {
			return b.quantised(s, "weight", nil, outputs, inputs)
		}
	}
	return weight{values: b.parameter("weight", outputs, inputs), outputs: outputs}
}

// schemeOf returns nil for a module that is not quantised.
func (q *quantisation) schemeOf(module string) *scheme {
	paths := checkpointPaths(module)
	if q.exempt.match(paths) {
		return nil
	}
	for _, g := range q.groups {
		if g.targets == nil || g.targets.match(paths) {
			return g.scheme
		}
	}
	return nil
}

// quantised declares the tensors of a matrix. stack is nil, or has the number of experts.
func (b *builder) quantised(s *scheme, name string, stack []int64, outputs, inputs int64) weight {
	b.quantises = true
	w := weight{outputs: outputs, inputs: inputs, scheme: s, storage: s.storageOf(name, outputs, inputs)}
	for i, n := range []int64{outputs, inputs} {
		if pack := w.storage.packs[i]; n%pack != 0 {
			b.fail("%s has %d %s, but its quantisation packs %d at a time; the nearest that work are %s",
				b.path(name), n, []string{"outputs", "inputs"}[i], pack, either(n-n%pack, n-n%pack+pack))
		}
	}
	for i, m := range w.storage.members {
		t, v := b.stored(m.name, program.Parameter, m.dtype, slices.Concat(stack, m.shape)...)
		v.Frozen = true
		if i == 0 {
			v.ActOrder, w.values = s.reordered, t
		}
		if i == 0 && s.layout == bytesLayout && s.outputs > 1 {
			v.ScaleBlock = []int64{s.outputs, s.inputs}
		}
		w.tensors = append(w.tensors, t)
	}
	return w
}

// reading gives an op all the tensors of a quantised weight, and says how they lie. It has the codes already.
func (c call) reading(w weight) call {
	var axes []string
	var others []tensor
	for i, m := range w.storage.members {
		switch {
		case m.slot == "others":
			others = append(others, w.tensors[i])
			continue
		case i > 0:
			c.in(m.slot, w.tensors[i])
		}
		axes = append(axes, m.slot+":"+m.axes)
	}
	if others != nil {
		c.in("others", others...)
	}
	c.set("layout", w.scheme.layout).setNonZero("bits", w.scheme.bits).set("axes", axes).set("unit", w.storage.unit[:])
	return c.set("block", []int64{w.scheme.outputs, w.scheme.inputs}).setNonZero("reordered", w.scheme.reordered)
}

// project runs one of a layer's linear modules.
func (b *builder) project(module string, x tensor, outputs int64, biased bool) tensor {
	defer b.enter(module)()
	var w weight
	if b.transposed {
		w = weight{values: b.transpose(b.parameter("weight", x.width(), outputs), 0, 1), outputs: outputs}
	} else {
		w = b.weight(outputs, x.width())
	}
	var bias tensor
	if biased {
		bias = b.parameter("bias", outputs)
	}
	return b.linear(x, w, bias)
}

func (b *builder) linear(x tensor, w weight, bias tensor) tensor {
	var c call
	if w.scheme == nil {
		c = b.aten("linear.default").in("input", x).in("weight", w.values).in("bias", bias)
	} else {
		c = b.kernel("quantized_linear").in("input", x).in("weight", w.values).in("bias", bias).reading(w)
	}
	return c.gives(x.dtype, x.with(-1, fixed(w.outputs))...)
}

// matrix returns a weight's values, for a use other than its projection.
func (b *builder) matrix(w weight) tensor {
	if w.scheme == nil {
		return w.values
	}
	return b.kernel("dequantize").in("weight", w.values).reading(w).gives(b.compute, fixed(w.outputs), fixed(w.inputs))
}

// projectByExpert multiplies sorted rows by their experts' matrices. ends says where each expert's rows end.
func (b *builder) projectByExpert(name string, rows, ends tensor, outputs int64) tensor {
	shape, count := rows.with(-1, fixed(outputs)), b.experts.count
	if s := b.schemeOfExperts(name); s != nil {
		w := b.quantised(s, name, []int64{count}, outputs, rows.width())
		if b.experts.clamped && name == "gate_up_proj" {
			w.storage.unit[0] = lcm(w.storage.unit[0], 2)
		}
		c := b.kernel("quantized_grouped_linear").in("input", rows).in("weight", w.values).in("offs", ends)
		return c.reading(w).gives(rows.dtype, shape...)
	}
	var matrices tensor
	if b.experts.clamped {
		matrices = b.parameter(name, count, rows.width(), outputs)
	} else {
		matrices = b.transpose(b.parameter(name, count, outputs, rows.width()), 1, 2)
	}
	c := b.aten("_grouped_mm.default").in("self", rows).in("mat2", matrices).in("offs", ends)
	return c.gives(rows.dtype, shape...)
}

// maxNamedExperts bounds the experts of a layer that patterns are tried on.
const maxNamedExperts = 4096

// schemeOfExperts returns that of a stack, or nil. Checkpoints, and so their patterns, name each expert's matrices.
func (b *builder) schemeOfExperts(name string) *scheme {
	q := b.quantisation
	if q == nil || q.exempt.match([]string{b.path(name)}) {
		return nil
	}
	parts, count := []string{name}, int64(1)
	if name == "gate_up_proj" {
		parts = []string{"gate_proj", "up_proj"}
	}
	numbers := func(g group) bool { return g.targets != nil && g.targets.numbersExperts }
	if q.exempt.numbersExperts || slices.ContainsFunc(q.groups, numbers) {
		count = min(b.experts.count, maxNamedExperts)
	}
	first := q.schemeOf(b.path("0." + parts[0]))
	for expert := range count {
		for _, part := range parts {
			if module := b.path(fmt.Sprintf("%d.%s", expert, part)); q.schemeOf(module) != first {
				b.fail("%s is not quantised as the first expert's %s is, and a layer's experts are one tensor; %s",
					module, parts[0], planUnquantised)
				return first
			}
		}
	}
	if first != nil && b.experts.clamped && first.layout != blocksLayout {
		b.fail("of gpt_oss's quantised experts only mxfp4 is modelled; %s", planUnquantised)
	}
	return first
}
