package ops

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/rule"
)

// This file has the methods that say how much arithmetic an op does.

// CountProduct notes a product of inputs 0 and 1 that has one multiply-add for each index of the dims together.
func (c *Call) CountProduct(dims ...Dim) { c.countProduct([]int{0, 1}, c.volume(dims...)) }

// CountProductOf is CountProduct for any inputs, and for sizes that are no dims of the rule.
func (c *Call) CountProductOf(inputs []int, sizes ...int64) {
	n := 1.0
	for _, size := range sizes {
		n = min(n*float64(size), maxVolume)
	}
	c.countProduct(inputs, n)
}

func (c *Call) countProduct(inputs []int, multiplyAdds float64) {
	p := rule.Product{FLOPs: 2 * multiplyAdds}
	for _, k := range inputs {
		if c.Has(k) {
			p.Inputs = append(p.Inputs, c.inputIndex(k))
		}
	}
	c.Products = append(c.Products, p)
}

// maxVolume keeps any sum of FLOPs finite.
const maxVolume = 1e60

// volume returns the number of indexes that some dims have together.
func (c *Call) volume(dims ...Dim) float64 {
	n := 1.0
	c.eachFactor(dims, func(f *rule.Factor) { n = min(n*float64(f.Size), maxVolume) })
	return n
}

// Scores are the dims of a fused attention whose first inputs are the queries, keys and values.
type Scores struct {
	// Heads holds the batch's dims and the queries' heads.
	Heads                         []Dim
	Queries, KeyWidth, ValueWidth Dim
	Keys                          int64
	// Causal and Window are as in rule.Attention. A window that is not positive is none.
	Causal bool
	Window int64
}

// CountAttention notes the two products of a fused attention.
func (c *Call) CountAttention(s Scores) {
	c.Attention = &rule.Attention{Queries: s.Queries, Keys: s.Keys, Causal: s.Causal}
	seen := s.Keys
	if s.Window > 0 && s.Window < s.Keys {
		c.Attention.Window = s.Window
		seen = s.Window
	}
	scores := c.volume(s.Heads...) * c.volume(s.Queries) * float64(seen)
	c.countProduct([]int{0, 1}, scores*c.volume(s.KeyWidth))
	c.countProduct([]int{0, 2}, scores*c.volume(s.ValueWidth))
}

// CountGradients turns the products so far into those of a gradient op, which does each so many times.
func (c *Call) CountGradients(times int) {
	for i, p := range c.Products {
		c.Products[i] = rule.Product{FLOPs: float64(times) * p.FLOPs}
	}
	if c.Attention != nil {
		c.Attention.Backward = true
	}
}

// CountContraction notes the products of an op that multiplies its bound inputs from left to right.
// A step counts if its two sides share a factor that is summed.
func (c *Call) CountContraction(inputs ...int) {
	factors := make([][]int, len(inputs))
	lastUse := map[int]int{}
	for i, k := range inputs {
		for _, d := range c.In[k].Dims {
			factors[i] = append(factors[i], d.Factors...)
		}
		for _, f := range factors[i] {
			lastUse[f] = i
		}
	}
	var left []int
	for i, right := range factors {
		c.work.Spend(budget.Program, 20*len(c.Factors)*len(right))
		isSummed := func(f int) bool { return c.Factors[f].Reduces && slices.Contains(left, f) }
		multiplies := slices.ContainsFunc(right, isSummed)
		left = slices.Compact(slices.Sorted(slices.Values(slices.Concat(left, right))))
		if multiplies {
			c.countProduct(inputs[i-1:i+1], c.volume(left))
		}
		left = slices.DeleteFunc(left, func(f int) bool { return c.Factors[f].Reduces && lastUse[f] == i })
	}
}
