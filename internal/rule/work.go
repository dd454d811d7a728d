package rule

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/distattr"
)

// This file has what a rule says of its op's arithmetic. Only matrix products count. Any
// other op is bound by the bytes of its operands.

// A Product is a matrix product inside an op, at the shapes of the whole operands.
type Product struct {
	// FLOPs counts a multiply-add as 2.
	FLOPs float64
	// Inputs lists those whose gradient takes another such product.
	Inputs []int
}

// An Attention says that an op's products are those of a fused attention, which never writes its scores out.
type Attention struct {
	// Queries is the dim of the queries' positions, and Keys the number of keys.
	Queries []int
	Keys    int64
	// Causal says that a query sees no later key. The last query is at the last key.
	Causal bool
	// Window, unless 0, is the most keys that a query sees. The products count no more than that.
	Window int64
	// Backward says that the op gives the gradients.
	Backward bool
}

// FLOPs returns those of all the op's products.
func (r *Rule) FLOPs() (flops float64) {
	for _, p := range r.Products {
		flops += p.FLOPs
	}
	return flops
}

// GradientFLOPs returns those of the op's backward pass, given the inputs that get a gradient.
func (r *Rule) GradientFLOPs(inputs []int) (flops float64) {
	for _, p := range r.Products {
		for _, k := range p.Inputs {
			if slices.Contains(inputs, k) {
				flops += p.FLOPs
			}
		}
	}
	return flops
}

// Queries returns the number of an attention's.
func (r *Rule) Queries() int64 {
	queries := int64(1)
	for _, factor := range r.Attention.Queries {
		queries *= r.Factors[factor].Size
	}
	return queries
}

// SeenShare returns the mean number of keys that some of a causal attention's queries see,
// over the most that any could.
func (r *Rule) SeenShare(held []distattr.Range) float64 {
	a, queries := r.Attention, r.Queries()
	most, earlier := float64(a.Keys), float64(max(a.Keys-queries, 0))
	if a.Window > 0 {
		most = float64(a.Window)
	}
	// upTo adds up min(p, most) for the positions p from 1 to n.
	upTo := func(n float64) float64 {
		rising := min(n, most)
		return rising*(rising+1)/2 + (n-rising)*most
	}
	var seen, rows float64
	for _, run := range held {
		seen += upTo(earlier+float64(run.Stop)) - upTo(earlier+float64(run.Start))
		rows += float64(run.Len())
	}
	if seen == 0 {
		return 0
	}
	return seen / (rows * most)
}

// KeysInReach returns the share of an attention's keys that are in the window of some query.
func (r *Rule) KeysInReach() float64 {
	return min(float64(r.Attention.Window+r.Queries()-1)/float64(r.Attention.Keys), 1)
}

// ShareWithRows returns the share of a grouped product's groups that get a row, if each row picks one at random.
func ShareWithRows(groups, rows int64) float64 {
	return 1 - math.Pow(1-1/float64(groups), float64(rows))
}
