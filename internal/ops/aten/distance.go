package aten

import (
	"slices"

	"github.com/distattr/distattrd/internal/ops"
)

// defineDistances adds the distances between vectors, and the losses that are made of distances and margins.
func defineDistances(t table) {
	t.define("cosine_similarity", func(c *ops.Call) {
		dims := bindTogether(c)
		c.Give(0, outType(c), ops.Drop(dims, c.Axis(c.AttrInt("dim", 1), max(len(dims), 1)))...)
	})
	t.define("pairwise_distance", func(c *ops.Call) {
		dims := bindTogether(c)
		giveBatch(c, dims[:max(len(dims)-1, 0)])
	})
	t.define("cdist", func(c *ops.Call) {
		out := bindBatch(c, 2, 2)
		for k := range 2 {
			dims := inputDims(c, k)
			rows := c.NewDim(c.Shape(k)[len(dims)-2])
			c.Bind(k, ops.Replace(dims, len(dims)-2, rows)...)
			out = append(out, rows)
		}
		c.Give(0, outType(c), out...)
	})
	t.define("pdist", whole)
	t.define("hinge_embedding_loss kl_div margin_ranking_loss poisson_nll_loss soft_margin_loss", pointwiseLoss)
	t.define("cosine_embedding_loss", sampleLoss(1, 1, 0))
	t.define("triplet_margin_loss", sampleLoss(1, 1, 1))
	t.define("multilabel_margin_loss", sampleLoss(1, 1))
	t.define("multi_margin_loss", ops.Slots("self target", sampleLoss(1, 0)))
}

// sampleLoss returns the builder of a loss that has a term for each sample. cores is as for bindBatch.
func sampleLoss(cores ...int) ops.Builder {
	return func(c *ops.Call) {
		if c.Rank(0) <= 1 && !slices.ContainsFunc(c.Present(), func(k int) bool { return c.Rank(k) > 1 }) {
			whole(c) // there is one sample
			return
		}
		samples := bindBatch(c, cores...)
		c.KeepNonEmpty(samples...)
		giveLoss(c, samples, true)
	}
}
