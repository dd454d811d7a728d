package aten

import "github.com/distattr/distattrd/internal/ops"

// defineRandom adds the ops that draw numbers, besides plain dropout and factories.
func defineRandom(t table) {
	t.define("cauchy exponential geometric log_normal uniform randint_like", ops.Random(fillLike))
	t.define("normal", ops.Random(func(c *ops.Call) {
		if len(c.Inputs) == 0 {
			fill(c)
			return
		}
		pointwise(c)
	}))
	t.define("alpha_dropout rrelu", func(c *ops.Call) {
		pointwise(c)
		c.Random = c.Flag("train") || c.Flag("training")
	})
	// One draw serves all of a sample's channel, and ranks that shared that would each make their own.
	t.define("feature_dropout feature_alpha_dropout", func(c *ops.Call) {
		c.Random = c.Flag("train")
		if c.Random {
			c.Along(ops.Span(2, c.Rank(0))...)
			return
		}
		c.Along()
	})
	t.define("multinomial", ops.Random(batched(1)))
}
