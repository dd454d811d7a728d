package ops

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/program"
)

// slotIndexes returns the operands in the named slot.
func slotIndexes(slots []program.Slot, name string) []int {
	first := 0
	for _, s := range slots {
		if s.Name == name {
			return span(first, first+len(s.Vars))
		}
		first += len(s.Vars)
	}
	return nil
}

// slot returns the first input in the named slot, or -1.
func (c *call) slot(name string) int { return append(slotIndexes(c.op.Inputs, name), -1)[0] }

func init() {
	define("mul", func(c *call) {
		x, y := c.slot("X"), c.slot("Y")
		dims, rows, inner := c.fresh(x), c.attrInt("x_num_col_dims", 1), c.attrInt("y_num_col_dims", 1)
		summed, columns := slices.Concat(dims[rows:]...), c.factors(c.shape(y)[inner:])
		c.bind(y, append([]dim{summed}, columns...)...)
		c.reduceOver(distattr.Sum, summed)
		c.product(x, y, -1, slices.Concat(dims[:rows], columns))
	})
}
