package flat

import "github.com/distattr/distattrd/distattr"

// An exporter may store a weight transposed. Users go on seeing its original dim
// order, and a variable's OriginalDims relates the two: stored dim i is original
// dim order[i]. An empty order means that they are the same.

// ToStored reorders per-dim values from the original order.
func ToStored[T any](original []T, order []int) []T {
	if len(order) == 0 || len(original) == 0 {
		return original
	}
	stored := make([]T, len(order))
	for i, dim := range order {
		stored[i] = original[dim]
	}
	return stored
}

// ToOriginal is the inverse of ToStored.
func ToOriginal[T any](stored []T, order []int) []T { return ToStored(stored, inverse(order)) }

func inverse(order []int) []int {
	if len(order) == 0 {
		return nil
	}
	out := make([]int, len(order))
	for i, dim := range order {
		out[dim] = i
	}
	return out
}

// AttrToStored applies ToStored to every per-dim field of attr, which may be nil.
func AttrToStored(attr *distattr.TensorAttr, order []int) *distattr.TensorAttr {
	if len(order) == 0 || attr == nil {
		return attr
	}
	out := attr.Clone()
	out.Sharding.Dims = ToStored(out.Sharding.Dims, order)
	out.DynamicDims = ToStored(out.DynamicDims, order)
	if out.BatchDim != 0 || out.Annotated&distattr.FieldBatchDim != 0 {
		out.BatchDim = inverse(order)[(out.BatchDim+len(order))%len(order)]
	}
	return out
}

// AttrToOriginal is the inverse of AttrToStored.
func AttrToOriginal(attr *distattr.TensorAttr, order []int) *distattr.TensorAttr {
	return AttrToStored(attr, inverse(order))
}
