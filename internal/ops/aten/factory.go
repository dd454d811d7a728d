package aten

import (
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// defineFactories adds the ops that read no tensor's elements.
func defineFactories(t table) {
	t.define(`full zeros ones empty empty_permuted empty_strided scalar_tensor
		new_full new_zeros new_ones new_empty new_empty_strided`, fill)
	t.define("rand randn randint", ops.Random(fill))
	t.define("full_like zeros_like ones_like empty_like zero", fillLike)
	t.define("rand_like randn_like", ops.Random(fillLike))
	t.define("linspace eye", func(c *ops.Call) { c.Constant(outType(c), c.DeclaredShape(0), nil) })
	t.define("arange", arange)
	t.define("_assert_tensor_metadata _assert_scalar sym_constrain_range sym_constrain_range_for_size",
		(*ops.Call).IgnoreInputs)
	t.define("sym_size sym_numel sym_stride", func(c *ops.Call) {
		c.IgnoreInputs()
		c.Impl = rule.GlobalShape
	})
}

func fill(c *ops.Call) {
	c.IgnoreInputs()
	c.Give(0, outType(c), c.NewDims(c.DeclaredShape(0))...)
	localShape(c, "size")
}

func fillLike(c *ops.Call) {
	c.Give(0, outType(c), c.BindNew(0)...)
	c.In[0].Use = rule.Shaped
}

// arange lets a rank count through its own part of a range of whole numbers. One of fractions could round otherwise.
func arange(c *ops.Call) {
	isOther := func(name string) bool {
		_, whole := c.Op.Attrs[name].(int64)
		return !whole && c.Op.Attrs[name] != nil
	}
	if outType(c) != program.Int64 || len(c.Inputs) > 0 || isOther("start") || isOther("step") {
		c.Constant(outType(c), c.DeclaredShape(0), nil)
		return
	}
	dim := c.NewDim(c.DeclaredShape(0)[0])
	c.Give(0, outType(c), dim)
	start, step := ops.Fixed(c.AttrInt("start", 0)), c.AttrInt("step", 1)
	length := c.LocalSize(dim)
	length.Times = step
	c.RunAs("aten.arange.start_step")
	c.SetSumAttr("start", start, c.LocalStart(dim, step))
	c.SetSumAttr("end", start, c.LocalStart(dim, step), length)
}
