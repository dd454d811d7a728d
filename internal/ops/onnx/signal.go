package onnx

import (
	"slices"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

func defineSignals(t ops.Table) {
	t.Define("BlackmanWindow HammingWindow HannWindow", func(c *ops.Call) {
		shape := sizesOr(c, func() []int64 { return c.Ints(0) }, 0)
		c.Constant(attrDType(c, "output_datatype", program.Float32), shape, nil)
	})
	t.Define("MelWeightMatrix", func(c *ops.Call) {
		shape := sizesOr(c, func() []int64 { return []int64{c.Ints(1)[0]/2 + 1, c.Ints(0)[0]} }, 0, 1)
		c.Constant(attrDType(c, "output_datatype", program.Float32), shape, nil)
	})
	t.Define("DFT", fourier)
	t.Define("STFT", shortTimeFourier)
	t.Define("ReverseSequence", func(c *ops.Call) {
		dims := c.Along(c.AttrDim("time_axis", 0))
		c.Bind(1, dims[c.AttrDim("batch_axis", 1)])
	})
	t.Define("TensorScatter", func(c *ops.Call) {
		axis := attrAxis(c, -2)
		dims := c.Along(axis)
		c.Bind(1, ops.Replace(dims, axis, c.WholeDim(c.Shape(1)[axis]))...)
		c.BindBroadcast(2, dims[0])
	})
	t.Define("Det", func(c *ops.Call) { c.Reduce(c.DType(0), ops.NoPartial, ops.Span(c.Rank(0)-2, c.Rank(0)), false) })
	t.Define("Multinomial", ops.Random(func(c *ops.Call) {
		c.Constant(attrDType(c, "dtype", program.Int32), []int64{c.Shape(0)[0], c.AttrInt("sample_size", 1)}, nil)
	}))
	t.Define("BitCast", func(c *ops.Call) { c.Pointwise(attrDType(c, "to", ""), 0) })
	t.Define("StringConcat", pointwise("", nil))
	t.Define("RegexFullMatch", pointwise(program.Bool, nil))
	t.Define("TfIdfVectorizer", func(c *ops.Call) {
		dims := c.BindNew(0)
		dims[len(dims)-1] = c.WholeDim(slices.Max(append(c.AttrInts("ngram_indexes"), 0)) + 1)
		c.Give(0, program.Float32, dims...)
	})
}

// sizesOr returns the first output's shape: what compute gives if the inputs are constants or omitted, or else the
// declared one.
func sizesOr(c *ops.Call, compute func() []int64, inputs ...int) []int64 {
	if slices.ContainsFunc(inputs, func(k int) bool { return c.Has(k) && !c.IsConstant(k) }) {
		return c.DeclaredShape(0)
	}
	return compute()
}

// fourier has the inputs (signal, length, axis). The last dim holds the real part, and any imaginary one.
func fourier(c *ops.Call) {
	axes, fallback := inputOrAttr(c, 2, "axis"), int64(1)
	if since(c, 20) {
		fallback = -2
	}
	axis, last := c.Axis(ops.ItemOr(axes, 0, fallback), c.Rank(0)), c.Rank(0)-1
	shape := sizesOr(c, func() []int64 {
		shape := c.Shape(0)
		shape[last] = 2
		if c.Flag("onesided") && c.Flag("inverse") {
			shape[axis], shape[last] = 2*(shape[axis]-1), 1
		}
		if c.Has(1) {
			shape[axis] = c.Ints(1)[0]
		}
		if c.Flag("onesided") && !c.Flag("inverse") {
			shape[axis] = shape[axis]/2 + 1
		}
		return shape
	}, 1)
	c.Resize(shape, func(a int) bool { return a == axis || a == last })
}

// shortTimeFourier has the inputs (signal, step, window, frame length).
func shortTimeFourier(c *ops.Call) {
	shape := sizesOr(c, func() []int64 {
		signal := c.Shape(0)
		frame := signal[1]
		if c.Has(3) {
			frame = c.Ints(3)[0]
		} else if c.Has(2) {
			frame = c.Shape(2)[0]
		}
		bins := frame
		if c.AttrInt("onesided", 1) != 0 {
			bins = frame/2 + 1
		}
		return []int64{signal[0], (signal[1]-frame)/c.Ints(1)[0] + 1, bins, 2}
	}, 1, 3)
	c.Give(0, c.DType(0), append(c.BindNew(0)[:1:1], c.WholeDims(shape[1:])...)...)
}
