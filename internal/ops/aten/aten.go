// Package aten describes the ops of torch.export: ATen's, and the higher-order ops around nested graphs.
//
// The table lists an op once for all its overloads, and an in-place op has the
// rule of its functional twin. torch.export declares every shape, so builders
// take sizes from the outputs. A rank replaces the arguments that hold sizes by
// those of its own shard.
package aten

import (
	"cmp"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

// Dialect has PyTorch's ops, under types such as "aten.add.Tensor" and "higher_order.cond".
var Dialect = newDialect()

func newDialect() *ops.Dialect {
	t := table{builders: ops.Table{}}
	defineElementwise(t)
	defineFactories(t)
	defineReductions(t)
	defineStatistics(t)
	defineProducts(t)
	defineGroupedProducts(t)
	defineShapes(t)
	defineSlices(t)
	defineIndexing(t)
	defineImages(t)
	defineNorms(t)
	defineAttention(t)
	defineLosses(t)
	defineKernels(t)
	defineQuantized(t)
	composites := table{builders: t.builders, lenient: true}
	defineSpecial(composites)
	defineRandom(composites)
	defineFourier(composites)
	defineLinalg(composites)
	defineContractions(composites)
	defineMeasures(composites)
	defineDistances(composites)
	defineViews(composites)
	defineArrangements(composites)
	defineResampling(composites)
	defineSearches(composites)
	defineForEach(t)
	defineKept(t)
	return &ops.Dialect{
		IsOriginOf:      isExport,
		Builders:        t.builders,
		Resolve:         t.resolve,
		Controls:        controls,
		InPlace:         inPlace,
		Updates:         updates,
		MayAlias:        mayAlias,
		Meaning:         meaning,
		SizeExpressions: true,
	}
}

func isExport(p *program.Program) bool {
	return slices.ContainsFunc(p.Ops, func(op *program.Op) bool { return strings.HasPrefix(op.Type, "aten.") })
}

// A table holds builders under types with no overload, such as "aten.add".
type table struct {
	builders ops.Table
	// lenient says that an op whose operands do not fit its builder has no rule, and is no error.
	lenient bool
}

// define adds the builder under each of the space-separated names, such as "add sub".
func (t table) define(names string, b ops.Builder) {
	if t.lenient {
		b = ops.Lenient(b)
	}
	for name := range strings.FieldsSeq(names) {
		t.builders.Define("aten."+name, b)
	}
}

// resolve finds the builder for a type such as "aten.add_.Tensor".
func (t table) resolve(opType string) ops.Builder {
	parts := strings.Split(opType, ".")
	if len(parts) == 2 && slices.Contains([]string{"_operator", "math", "torch"}, parts[0]) {
		return symbolicArithmetic
	}
	if len(parts) != 3 || parts[0] != "aten" {
		return nil
	}
	if hasOut(opType) {
		return intoOut
	}
	if b := t.named(parts[1]); b != nil || !inPlace(opType) {
		return b
	}
	return t.named(strings.TrimSuffix(parts[1], "_"))
}

// intoOut describes an overload that writes its results into its last arguments. The
// builders know only those that do not.
func intoOut(c *ops.Call) {
	c.Updates = updates(c.Op)
	if len(c.Updates) == 0 {
		c.NoRule("it writes its results into arguments")
	}
	whole(c)
}

// named returns the builder for any of an op's names, or nil.
func (t table) named(name string) ops.Builder {
	return t.builders["aten."+cmp.Or(otherNames[name], name)]
}

// inPlace reports whether an op's name ends in a single underscore, as that of
// "aten.add_.Tensor" does, or is that of an operator such as &=.
func inPlace(opType string) bool {
	if strings.Contains(opType, "__.") {
		return strings.HasPrefix(opType, "aten.__i") && !strings.HasPrefix(opType, "aten.__invert__")
	}
	return strings.HasPrefix(opType, "aten.") && strings.Contains(opType, "_.")
}

// localShape has a rank put the shape of its first output in whichever of the named arguments the op has.
func localShape(c *ops.Call, names ...string) {
	for _, name := range names {
		if c.Op.Attrs[name] != nil {
			c.SetAttr(name, c.LocalShape(0)...)
		}
	}
}

// symbolicArithmetic describes a Python function of symbolic sizes, which has no tensors to shard.
func symbolicArithmetic(c *ops.Call) {
	if len(c.Inputs)+len(c.Outputs) > 0 {
		c.NoRule("")
	}
}

// outType returns the declared dtype of the first output.
func outType(c *ops.Call) program.DType { return c.Declared[0].DType }

// batchedOver describes an op that treats the given axes of input 0 as batch dims, in every operand
// of that rank. All other dims stay whole, and outputs have their declared shapes. It returns input 0's dims.
func batchedOver(c *ops.Call, axes ...int) []ops.Dim {
	dims := c.NewDims(c.Shape(0))
	operandDims := func(shape []int64) []ops.Dim {
		own := c.WholeDims(shape)
		if len(shape) != len(dims) {
			return own
		}
		for _, a := range axes {
			if shape[a] == c.Size(dims[a]) {
				own[a] = dims[a]
			} else {
				c.KeepWhole(dims[a])
			}
		}
		return own
	}
	for _, k := range c.Present() {
		c.Bind(k, operandDims(c.Shape(k))...)
	}
	for k, declared := range c.Declared {
		if declared != nil {
			c.Give(k, declared.DType, operandDims(c.DeclaredShape(k))...)
		}
	}
	return dims
}

// except returns the axes below rank other than the given one.
func except(rank, axis int) []int {
	return slices.DeleteFunc(ops.Span(0, rank), func(a int) bool { return a == axis })
}

// orScalar adapts a builder that works along a dim of input 0, perhaps by the
// indices in input 1. PyTorch takes a scalar for either, as if it had one dim.
func orScalar(b ops.Builder) ops.Builder {
	return func(c *ops.Call) {
		if c.Has(1) && slices.Contains(c.Shape(1), 0) { // it does not check the rank of no indices
			whole(c)
			return
		}
		if c.Rank(0) == 0 || c.Has(1) && c.Rank(1) == 0 {
			batchedOver(c, except(c.Rank(0), c.AttrDim("dim", 0))...)
			return
		}
		b(c)
	}
}
