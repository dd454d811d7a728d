package hf

// A weight is a projection's matrix, or a stack of them.
type weight struct {
	values  tensor
	outputs int64
}

func (b *builder) weight(name string, outputs, inputs int64) weight {
	return weight{values: b.parameter(name, outputs, inputs), outputs: outputs}
}

// project runs one of a layer's linear modules.
func (b *builder) project(module string, x tensor, outputs int64, biased bool) tensor {
	defer b.enter(module)()
	var w weight
	if b.transposed {
		w = weight{values: b.transpose(b.parameter("weight", x.width(), outputs), 0, 1), outputs: outputs}
	} else {
		w = b.weight("weight", outputs, x.width())
	}
	var bias tensor
	if biased {
		bias = b.parameter("bias", outputs)
	}
	return b.linear(x, w, bias)
}

func (b *builder) linear(x tensor, w weight, bias tensor) tensor {
	c := b.aten("linear.default").in("input", x).in("weight", w.values).in("bias", bias)
	return c.gives(x.dtype, x.with(-1, fixed(w.outputs))...)
}

// values returns a weight's matrix, for a use other than its projection.
func (b *builder) values(w weight) tensor { return w.values }

// projectByExpert multiplies sorted rows by their experts' matrices. ends says where each expert's rows end.
func (b *builder) projectByExpert(name string, rows, ends tensor, outputs int64) tensor {
	var matrices tensor
	if b.experts.clamped {
		matrices = b.parameter(name, b.experts.count, rows.width(), outputs)
	} else {
		matrices = b.transpose(b.parameter(name, b.experts.count, outputs, rows.width()), 1, 2)
	}
	c := b.aten("_grouped_mm.default").in("self", rows).in("mat2", matrices).in("offs", ends)
	return c.gives(rows.dtype, rows.with(-1, fixed(outputs))...)
}
