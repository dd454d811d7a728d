package hf

import (
	"slices"

	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/program"
)

// This file has the ATen ops that several blocks use.

// apply runs an element-wise op of one input.
func (g *graph) apply(opType string, x tensor) tensor { return g.aten(opType).in("self", x).like(x) }

// combine runs an element-wise op that broadcasts y to x.
func (g *graph) combine(opType string, x, y tensor) tensor {
	return g.aten(opType).in("self", x).in("other", y).like(x)
}

func (g *graph) add(x, y tensor) tensor { return g.combine("add.Tensor", x, y) }

func (g *graph) mul(x, y tensor) tensor { return g.combine("mul.Tensor", x, y) }

func (g *graph) plus(x tensor, number float64) tensor {
	return g.aten("add.Scalar").in("self", x).set("other", number).like(x)
}

func (g *graph) times(x tensor, number float64) tensor {
	if number == 1 {
		return x
	}
	return g.aten("mul.Scalar").in("self", x).set("other", number).like(x)
}

func (g *graph) cast(x tensor, dtype program.DType) tensor {
	if x.dtype == dtype {
		return x
	}
	return g.aten("_to_copy.default").in("self", x).set("dtype", string(dtype)).gives(dtype, x.shape...)
}

// sizesAttr spells sizes as torch.export does.
func sizesAttr(shape []size) any {
	if slices.ContainsFunc(shape, func(s size) bool { return s.expression != "" }) {
		return convert.Each(shape, size.String)
	}
	return convert.Each(shape, func(s size) int64 { return s.n })
}

// view is a reshape that takes no memory.
func (g *graph) view(x tensor, shape ...size) tensor {
	return g.aten("view.default").in("self", x).set("size", sizesAttr(shape)).gives(x.dtype, shape...)
}

func (g *graph) reshape(x tensor, shape ...size) tensor {
	return g.aten("reshape.default").in("self", x).set("shape", sizesAttr(shape)).gives(x.dtype, shape...)
}

func (g *graph) expand(x tensor, shape ...size) tensor {
	return g.aten("expand.default").in("self", x).set("size", sizesAttr(shape)).gives(x.dtype, shape...)
}

func (g *graph) unsqueeze(x tensor, dim int) tensor {
	shape := slices.Insert(slices.Clone(x.shape), dim, fixed(1))
	return g.aten("unsqueeze.default").in("self", x).set("dim", dim).gives(x.dtype, shape...)
}

func (g *graph) transpose(x tensor, a, b int) tensor {
	shape := x.with(a, x.shape[b])
	shape[b] = x.shape[a]
	return g.aten("transpose.int").in("self", x).set("dim0", a).set("dim1", b).gives(x.dtype, shape...)
}

func (g *graph) split(x tensor, dim int, sizes ...int64) []tensor {
	c := g.aten("split_with_sizes.default").in("self", x).set("split_sizes", sizes).set("dim", dim)
	return convert.Each(sizes, func(n int64) tensor { return c.gives(x.dtype, x.with(dim, fixed(n))...) })
}

// join concatenates two tensors along their last dim.
func (g *graph) join(x, y tensor) tensor {
	shape := x.with(-1, fixed(x.width()+y.width()))
	return g.aten("cat.default").in("tensors", x, y).set("dim", -1).gives(x.dtype, shape...)
}

func (g *graph) matmul(x, y tensor) tensor {
	shape := x.with(-1, y.shape[len(y.shape)-1])
	return g.aten("matmul.default").in("self", x).in("other", y).gives(x.dtype, shape...)
}

// rows returns the rows of x at a vector of indexes.
func (g *graph) rows(x, indexes tensor) tensor {
	return g.aten("index.Tensor").in("self", x).in("indices", indexes).gives(x.dtype, x.with(0, indexes.shape[0])...)
}

// sum adds up one dim, which goes.
func (g *graph) sum(x tensor, dim int) tensor {
	shape := slices.Delete(slices.Clone(x.shape), dim, dim+1)
	return g.aten("sum.dim_IntList").in("self", x).set("dim", []int64{int64(dim)}).gives(x.dtype, shape...)
}

func (g *graph) softmax(x tensor) tensor {
	return g.aten("softmax.int").in("self", x).set("dim", -1).like(x)
}

// top returns the k largest of each row, and their indexes.
func (g *graph) top(x tensor, k int64) (values, indexes tensor) {
	c, shape := g.aten("topk.default").in("self", x).set("k", k), x.with(-1, fixed(k))
	values = c.gives(x.dtype, shape...)
	return values, c.gives(program.Int64, shape...)
}
