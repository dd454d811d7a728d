package hf

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/program"
)

// A size is a number, or an expression over batch and seq.
type size struct {
	n          int64
	expression string
}

func fixed(n int64) size { return size{n: n} }

func symbolic(expression string) size { return size{n: -1, expression: expression} }

func (s size) String() string { return cmp.Or(s.expression, strconv.FormatInt(s.n, 10)) }

// A tensor is a variable. The zero tensor is an omitted operand.
type tensor struct {
	name  string
	dtype program.DType
	shape []size
}

// with returns t's shape, with another size in one dim. A negative dim counts from the end.
func (t tensor) with(dim int, s size) []size {
	shape := slices.Clone(t.shape)
	shape[(dim+len(shape))%len(shape)] = s
	return shape
}

// width returns the size of the last dim.
func (t tensor) width() int64 { return t.shape[len(t.shape)-1].n }

// A graph is a block that is being written.
type graph struct {
	work  *budget.Meter
	block program.Block
	// scope is the module whose ops are being written.
	scope string
	// uses counts the results that are named after each op.
	uses map[string]int
	err  error
}

func newGraph(work *budget.Meter) *graph { return &graph{work: work, uses: map[string]int{}} }

func (g *graph) fail(format string, args ...any) { g.err = cmp.Or(g.err, fmt.Errorf(format, args...)) }

// enter moves into a submodule, and returns what leaves it.
func (g *graph) enter(module string) (leave func()) {
	outer := g.scope
	g.scope = g.path(module)
	return func() { g.scope = outer }
}

// path returns the full name of something in the current module.
func (g *graph) path(name string) string {
	if g.scope == "" {
		return name
	}
	return g.scope + "." + name
}

func (g *graph) declare(name string, role program.Role, dtype program.DType, shape ...size) tensor {
	g.work.Hold(budget.Program, 400)
	v := g.block.AddVar(name, role, dtype)
	v.Shape = make([]int64, len(shape))
	for dim, s := range shape {
		v.Shape[dim] = s.n
		if s.expression != "" && v.DimNames == nil {
			v.DimNames = make([]string, len(shape))
		}
		if s.expression != "" {
			v.DimNames[dim] = s.expression
		}
	}
	if role == program.Input {
		g.block.Inputs = append(g.block.Inputs, name)
	}
	return tensor{name, dtype, shape}
}

// stored declares a tensor of the current module, and returns its variable too.
func (g *graph) stored(name string, role program.Role, dtype program.DType, sizes ...int64) (tensor, *program.Var) {
	shape := make([]size, len(sizes))
	for dim, n := range sizes {
		shape[dim] = fixed(n)
	}
	if _, err := distattr.Elements(sizes); err != nil {
		g.fail("tensor %q: %w", g.path(name), err)
	}
	t := g.declare(g.path(name), role, dtype, shape...)
	return t, g.block.Vars[len(g.block.Vars)-1]
}

// A call is an op that is being written.
type call struct {
	*graph
	op *program.Op
}

// aten starts an op of a type such as "add.Tensor".
func (g *graph) aten(opType string) call { return g.start("aten." + opType) }

// kernel starts one of distattr's own ops.
func (g *graph) kernel(name string) call { return g.start("distattr." + name + ".default") }

func (g *graph) start(opType string) call {
	g.work.Hold(budget.Program, 600)
	op := g.block.AddOp(opType)
	op.Scope = g.scope
	return call{g, op}
}

// in adds a slot, unless its one tensor is omitted.
func (c call) in(slot string, tensors ...tensor) call {
	names := make([]string, len(tensors))
	for i, t := range tensors {
		names[i] = t.name
	}
	if names[0] != "" {
		c.op.In(slot, names...)
	}
	return c
}

func (c call) set(name string, value any) call {
	c.op.Set(name, value)
	return c
}

// setNonZero sets an attribute, unless it has its type's zero value.
func (c call) setNonZero(name string, value any) call {
	if value != 0.0 && value != int64(0) && value != false {
		c.op.Set(name, value)
	}
	return c
}

// gives adds a result. It is named as torch.export would name it: "linear", then "linear_1".
func (c call) gives(dtype program.DType, shape ...size) tensor {
	_, name, _ := strings.Cut(c.op.Type, ".")
	name, _, _ = strings.Cut(name, ".")
	c.uses[name]++
	if n := c.uses[name] - 1; n > 0 {
		name += "_" + strconv.Itoa(n)
	}
	if c.op.Outputs == nil {
		c.op.Out("").Name = name
	}
	c.op.Outputs[0].Vars = append(c.op.Outputs[0].Vars, name)
	return c.declare(name, program.Activation, dtype, shape...)
}

// like adds a result of t's type.
func (c call) like(t tensor) tensor { return c.gives(t.dtype, t.shape...) }
