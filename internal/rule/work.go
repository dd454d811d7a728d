package rule

import (
	"slices"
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
