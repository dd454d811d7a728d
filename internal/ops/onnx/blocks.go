package onnx

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

// defineBlockQuantized adds onnxruntime's ops on weights that have a scale for each block of elements.
func defineBlockQuantized(t ops.Table) {
	t.Define(contrib("MatMulNBits"), matmulNBits)
	t.Define(contrib("MatMulBnb4"), func(c *ops.Call) { // its blocks run on from one row into the next
		if c.AttrInt("transB", 1) == 0 {
			c.NoRule("its matrix is not transposed")
		}
		dims := c.BindNew(0)
		c.Give(0, c.DType(0), ops.Replace(dims, len(dims)-1, c.WholeDim(c.AttrInt("N", 0)))...)
		c.CountProductOf([]int{0}, slices.Concat(c.Shape(0), []int64{c.AttrInt("N", 0)})...)
	})
	t.Define(contrib("GatherBlockQuantized"), gatherBlocks)
}

// matmulNBits has the inputs (A, B as [N, blocks, bytes], scales, zero points, each row's block, bias).
// K is cut between runs of blocks whose zero points fill whole bytes.
func matmulNBits(c *ops.Call) {
	k, size, bits := c.AttrInt("K", 0), c.AttrInt("block_size", 0), c.AttrInt("bits", 4)
	blocks := (k + size - 1) / size
	packsZeros := c.Has(3) && c.DType(3) == program.Uint8
	perRun := int64(1)
	if packsZeros {
		perRun = 8 / bits
	}
	if k%(perRun*size) != 0 || 8%bits != 0 || c.Has(4) {
		perRun = blocks
	}
	columns, runs, run := c.NewDim(c.AttrInt("N", 0)), c.NewDim(blocks/perRun), c.WholeDim(perRun)
	summed := slices.Concat(runs, c.UnitDim("block", k/c.Size(runs)))
	c.KeepNonEmpty(columns, runs)
	c.ReduceOver(distattr.Sum, runs)
	rows := c.NewDims(c.Shape(0)[:c.Rank(0)-1])
	c.Bind(0, append(slices.Clone(rows), summed)...)
	bindFlattened(c, 1, columns, slices.Concat(runs, run), c.WholeDim(size*bits/8))
	bindFlattened(c, 2, columns, slices.Concat(runs, run))
	if packsZeros {
		run = c.WholeDim((perRun*bits + 7) / 8)
	}
	bindFlattened(c, 3, columns, slices.Concat(runs, run))
	addBias(c, 5, columns)
	c.CountProduct(slices.Concat(rows, []ops.Dim{summed, columns})...)
	c.Give(0, c.DType(0), append(rows, columns)...)
	c.SetScalarAttr("K", c.LocalSize(summed))
	c.SetScalarAttr("N", c.LocalSize(columns))
}

// bindFlattened binds an input that may be omitted, or have its last dims flattened into one.
func bindFlattened(c *ops.Call, k int, dims ...ops.Dim) {
	if c.Has(k) {
		last := c.Rank(k) - 1
		c.Bind(k, append(slices.Clone(dims[:last]), slices.Concat(dims[last:]...))...)
	}
}

// gatherBlocks has the inputs (table, indices, scales, zero points). Bytes hold several elements along the last dim.
func gatherBlocks(c *ops.Call) {
	axis, quantized := c.AttrDim("gather_axis", 0), c.AttrDim("quantize_axis", 1)
	table, indices := c.BindNew(0), c.BindNew(1)
	c.KeepWhole(table[quantized])
	for _, k := range []int{2, 3} {
		if c.Has(k) {
			c.Bind(k, ops.Replace(table, quantized, c.WholeDim(c.Shape(k)[quantized]))...)
		}
	}
	if axis != quantized {
		c.LookUp(table[axis])
		c.IndexedBy(table[axis], 1)
		c.Linear = nil
	}
	out := slices.Concat(table[:axis], indices, table[axis+1:])
	if last := len(out) - 1; c.DType(0) == program.Uint8 {
		out[last] = slices.Concat(out[last], c.WholeDim(8/c.AttrInt("bits", 4)))
	}
	c.Give(0, c.DType(2), out...)
}
