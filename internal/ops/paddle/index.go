package paddle

import (
	"strings"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

func defineIndexing(t table) {
	t.define("gather", "X Index -> Out", "gather", pirBinary, func(c *ops.Call) {
		if c.Rank(1) > 1 {
			c.NoRule("its index is a column")
		}
		c.Take(axisArgument(c, "Axis", "2", "axis"))
	})
	t.define("lookup_table lookup_table_v2", "W Ids -> Out", "embedding", "1 0 -> 0", func(c *ops.Call) {
		weight, out := bindEmbedding(c)
		c.LookUp(weight[0])
		if anyFlag(c, "is_sparse", "sparse") {
			c.KeepWhole(weight[0])
		}
		c.Give(0, c.DType(0), out...)
	})
	t.define("one_hot_v2", descUnary, "one_hot", pirUnary, func(c *ops.Call) {
		dims := c.BindNew(0)
		classes := c.WholeDim(intArray(c, "depth_tensor", "1", "depth")[0])
		c.Give(0, program.Float32, append(dims, classes)...)
	})
}

// bindEmbedding binds the weight (input 0) and the ids, and returns the dims of the weight and of the result.
func bindEmbedding(c *ops.Call) (weight, out []ops.Dim) {
	weight = c.BindNew(0)
	ids := c.BindNew(1)
	c.IndexedBy(weight[0], 1).PaddingAttr = "padding_idx"
	if !strings.Contains(c.Op.Type, "_v2") && !strings.HasPrefix(c.Op.Type, "pd_op.") {
		ids = ids[:len(ids)-1] // the first version's ids end in a dim of 1
	}
	return weight, append(ids, weight[1])
}
