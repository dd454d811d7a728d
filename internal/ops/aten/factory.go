package aten

import (
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

// defineFactories adds the ops that read no tensor's elements.
func defineFactories(t table) {
	t.define(`full zeros ones empty empty_permuted empty_strided scalar_tensor
		new_full new_zeros new_ones new_empty new_empty_strided`, fill)
	t.define("rand randn randint", ops.Random(fill))
	t.define("full_like zeros_like ones_like empty_like zero", fillLike)
	t.define("rand_like randn_like", ops.Random(fillLike))
	t.define("arange linspace eye", func(c *ops.Call) { c.Constant(outType(c), c.DeclaredShape(0), nil) })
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
