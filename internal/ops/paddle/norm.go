package paddle

import (
	"slices"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

func defineNorms(t table) {
	t.define("batch_norm", "X Scale Bias Mean Variance -> Y MeanOut VarianceOut SavedMean SavedVariance ReserveSpace",
		"batch_norm batch_norm_", "0 3 4 1 2 -> 0 1 2 3 4 5", anyLayout(batchNorm, 0))
	t.define("layer_norm", "X Scale Bias -> Y Mean Variance", "layer_norm", "0 1 2 -> 0 1 2", func(c *ops.Call) {
		var statistics []int64
		if c.Declared[1] != nil {
			statistics = c.Declared[1].Shape
		}
		_, rows := layerNorm(c, statistics)
		c.Give(1, program.Float32, rows...)
		c.Give(2, program.Float32, rows...)
	})
	t.defineDesc("data_norm", "X BatchSize BatchSum BatchSquareSum -> Y Means Scales", func(c *ops.Call) {
		feature := c.BatchNorm(false, 1, 2, 3)[1]
		c.KeepWhole(feature) // groups of features may be normalised together
		c.GivePassive(1, c.DType(0), feature)
		c.GivePassive(2, c.DType(0), feature)
	})
}

// training reports whether a batch norm computes its statistics from the batch.
func training(c *ops.Call) bool { return !anyFlag(c, "is_test", "use_global_stats") }

func batchNorm(c *ops.Call) {
	channel := c.BatchNorm(training(c), 1, 2, 3, 4)[1]
	for k := 1; k <= 4; k++ {
		c.GivePassive(k, c.DType(3), channel)
	}
	c.GivePassive(5, program.Uint8, c.WholeDim(0)) // a library's workspace
}

// layerNorm normalises X, and returns its dims and those of the statistics. Older
// versions flatten these into one dim, which the given shape of the statistics shows.
func layerNorm(c *ops.Call, statistics []int64) (dims, rows []ops.Dim) {
	axis := c.AttrDim("begin_norm_axis", 1)
	dims = c.Normalize(axis)
	rows = dims[:axis]
	if len(statistics) <= 1 {
		rows = []ops.Dim{slices.Concat(rows...)}
	}
	return dims, rows
}
