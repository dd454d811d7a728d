package onnx

import (
	"math"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

func defineConstants(t ops.Table) {
	t.Define("Constant", constant)
	t.Define("Shape", shapeOp)
	t.Define("Size", func(c *ops.Call) { c.ShapeQuery(program.Int64, nil, digit.Product(c.Shape(0))) })
	t.Define("ConstantOfShape", func(c *ops.Call) {
		fill := &program.Constant{DType: program.Float32, Data: make([]byte, 4)}
		if value, ok := c.Op.Attrs["value"].(*program.Constant); ok {
			fill = value
		}
		c.Give(0, fill.DType, c.NewDims(targetShape(c, 0))...)
		c.SetInput(0, c.LocalShape(0)...)
		if nums := ops.Decode(flat.Type{DType: fill.DType}, fill.Data); nums != nil {
			c.Fold(0, nil, func([]int64) ops.Num { return nums[0] })
		}
	})
	t.Define("Range", rangeOp)
	t.Define("EyeLike", func(c *ops.Call) { c.Constant(attrDType(c, "dtype", c.DType(0)), c.Shape(0), nil) })
	t.Define("RandomNormal RandomUniform", ops.Random(func(c *ops.Call) {
		c.Constant(attrDType(c, "dtype", program.Float32), c.AttrInts("shape"), nil)
	}))
}

// valueAttrs lists the attributes that may hold a Constant's value.
var valueAttrs = []string{
	"value", "sparse_value", "value_int", "value_ints", "value_float", "value_floats", "value_string", "value_strings",
}

func constant(c *ops.Call) {
	for _, name := range valueAttrs {
		switch v := c.Op.Attrs[name].(type) {
		case nil:
			continue
		case *program.Constant:
			c.Constant(v.DType, v.Shape, ops.Decode(flat.Type{DType: v.DType, Shape: v.Shape}, v.Data))
		case int64:
			c.Constant(program.Int64, nil, []ops.Num{ops.FromInt(v)})
		case float64:
			c.Constant(program.Float32, nil, []ops.Num{ops.FromFloat(v)})
		case []int64:
			c.Constant(program.Int64, []int64{int64(len(v))}, nil)
			c.FoldInts(v)
		case []float64:
			c.Constant(program.Float32, []int64{int64(len(v))}, nil)
			c.Fold(0, nil, func(index []int64) ops.Num { return ops.FromFloat(v[index[0]]) })
		case []string:
			c.Constant(program.String, []int64{int64(len(v))}, nil)
		default:
			c.Constant(program.String, nil, nil)
		}
		return
	}
	c.NoRule("it has no value")
}

func shapeOp(c *ops.Call) {
	shape := c.Shape(0)
	bound := func(name string, otherwise int) int {
		i := c.AttrInt(name, int64(otherwise))
		if i < 0 {
			i += int64(len(shape))
		}
		return int(min(max(i, 0), int64(len(shape))))
	}
	start := bound("start", 0)
	sizes := shape[start:max(start, bound("end", len(shape)))]
	c.ShapeQuery(program.Int64, []int64{int64(len(sizes))}, sizes...)
}

func rangeOp(c *ops.Call) {
	if !c.IsConstant(0) || !c.IsConstant(1) || !c.IsConstant(2) {
		c.Constant(c.DType(0), c.DeclaredShape(0), nil)
		return
	}
	start, limit, step := c.Inputs[0].Elements[0], c.Inputs[1].Elements[0], c.Inputs[2].Elements[0]
	count := ops.FromFloat(math.Ceil((limit.Float - start.Float) / step.Float)).Int
	c.Constant(c.DType(0), []int64{max(count, 0)}, nil)
	c.Fold(0, nil, func(index []int64) ops.Num {
		offset := ops.Multiply([]ops.Num{step, ops.FromInt(index[0])})
		return ops.Add([]ops.Num{start, offset})
	})
}
