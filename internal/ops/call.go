package ops

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// A call is one op as its builder sees it. The builder makes factors, binds the
// inputs' dims to them, and gives the outputs theirs, which also sets their
// shapes. An input that it does not mention must be replicated.
type call struct {
	*rule.Rule
	work  *budget.Meter
	op    *flat.Op
	opset int
	// in, out and declared are nil for omitted operands.
	in, out, declared []*value
	// Under slots, outer is the call with the op's own order of operands, and order holds each input's place in it.
	outer *call
	order []int
	// looseShapes says that the outputs' declared shapes are not to be trusted.
	looseShapes bool
}

// A dim is the factors of one dim, major first.
type dim = []int

// fail ends the builder: the op contradicts itself.
func (c *call) fail(format string, args ...any) { panic(failure{fmt.Errorf(format, args...)}) }

// unknown ends the builder: the op may be right, but it gets no rule.
func (c *call) unknown(reason string) { panic(failure{unknown(reason)}) }

func (c *call) has(k int) bool { return k >= 0 && k < len(c.in) && c.in[k] != nil }

// present lists the inputs that are not omitted.
func (c *call) present() []int {
	c.work.Spend(budget.Program, 10*len(c.in))
	var inputs []int
	for k := range c.in {
		if c.has(k) {
			inputs = append(inputs, k)
		}
	}
	return inputs
}

// shape returns a copy of input k's shape, which must be known.
func (c *call) shape(k int) []int64 {
	if !c.has(k) {
		c.unknown("its operands are not those of its type")
	}
	if !c.in[k].Known() {
		c.unknown("the shape of an input is not known")
	}
	c.work.Spend(budget.Program, 50+5*len(c.in[k].Shape))
	return slices.Clone(c.in[k].Shape)
}

func (c *call) rank(k int) int { return len(c.shape(k)) }

func (c *call) dtype(k int) program.DType { return c.in[k].DType }

// declaredShape returns output k's shape, for an op whose inputs do not tell it.
func (c *call) declaredShape(k int) []int64 {
	if !c.declared[k].Known() {
		c.unknown("the shape of its output depends on values that are not known")
	}
	return slices.Clone(c.declared[k].Shape)
}

// static reports whether input k's elements are known.
func (c *call) static(k int) bool { return c.has(k) && c.in[k].nums != nil }

// values returns input k's elements as integers, which must be known.
func (c *call) values(k int) []int64 {
	if !c.static(k) {
		c.unknown("an operand that steers it is not a constant")
	}
	c.work.Hold(budget.Program, 32*len(c.in[k].nums))
	ints := make([]int64, len(c.in[k].nums))
	for i, n := range c.in[k].nums {
		ints[i] = n.i
	}
	return ints
}

// sizes marks input k as one that is made local, and returns its elements.
func (c *call) sizes(k int) []int64 {
	c.In[k].Use = rule.Size
	return c.values(k)
}

// attrInt returns an integer or boolean attribute.
func (c *call) attrInt(name string, otherwise int64) int64 {
	switch v := c.op.Attrs[name].(type) {
	case nil:
		return otherwise
	case bool:
		return boolean(v).i
	case int64:
		return v
	}
	c.unknown(fmt.Sprintf("its attribute %q is no integer", name))
	return 0
}

func (c *call) flag(name string) bool { return c.attrInt(name, 0) != 0 }

// attrInts returns a copy of a list attribute, or nil.
func (c *call) attrInts(name string) []int64 {
	switch v := c.op.Attrs[name].(type) {
	case nil:
		return nil
	case []int64:
		return slices.Clone(v)
	}
	return []int64{c.attrInt(name, 0)}
}

func (c *call) attrText(name, otherwise string) string {
	if s, ok := c.op.Attrs[name].(string); ok {
		return s
	}
	return otherwise
}

// axis resolves a dim number that may count from the end.
func (c *call) axis(a int64, rank int) int {
	if a < -int64(rank) || a >= int64(rank) {
		c.fail("axis %d is outside a tensor of %d dims", a, rank)
	}
	return int(a+int64(rank)) % rank
}

// chargeAxes pays for looking each axis up in the list, or inserting a dim at it.
func (c *call) chargeAxes(list []int64) { c.work.Spend(budget.Program, 12*len(list)*len(list)) }

func (c *call) axes(list []int64, rank int) []int {
	c.chargeAxes(list)
	axes := make([]int, len(list))
	for i, a := range list {
		axes[i] = c.axis(a, rank)
	}
	return axes
}

// span returns from, from+1, ... up to but not including to.
func span(from, to int) []int {
	var list []int
	for i := from; i < to; i++ {
		list = append(list, i)
	}
	return list
}

// factor makes a factor that can be cut, and returns it as a dim.
func (c *call) factor(size int64) dim {
	if size < 0 || size > distattr.MaxElements {
		c.fail("its operands and attributes give a dim the size %d", size)
	}
	c.work.Hold(budget.Program, 200)
	c.Factors = append(c.Factors, rule.Factor{Size: size, Group: len(c.Factors), Whole: size <= 1})
	return dim{len(c.Factors) - 1}
}

// whole makes a factor that cannot.
func (c *call) whole(size int64) dim {
	d := c.factor(size)
	c.keepWhole(d)
	return d
}

func (c *call) factors(shape []int64) []dim {
	dims := make([]dim, len(shape))
	for i, size := range shape {
		dims[i] = c.factor(size)
	}
	return dims
}

func (c *call) wholes(shape []int64) []dim {
	dims := c.factors(shape)
	c.keepWhole(dims...)
	return dims
}

func (c *call) each(dims []dim, change func(*rule.Factor)) {
	for _, f := range slices.Concat(dims...) {
		change(&c.Factors[f])
	}
}

func (c *call) keepWhole(dims ...dim) { c.each(dims, func(f *rule.Factor) { f.Whole = true }) }

func (c *call) keepNonEmpty(dims ...dim) { c.each(dims, func(f *rule.Factor) { f.NonEmpty = true }) }

// reduceOver says that cutting the dims leaves partial the outputs that lack them.
func (c *call) reduceOver(op distattr.Reduce, dims ...dim) {
	c.each(dims, func(f *rule.Factor) {
		f.Reduces, f.Op = true, op
		// A mean of means needs equal shares, and an extreme needs an element.
		f.Even, f.NonEmpty = f.Even || op == distattr.Avg, f.NonEmpty || op == distattr.Max || op == distattr.Min
	})
}

func (c *call) size(d dim) int64 {
	n := int64(1)
	for _, f := range d {
		if size := c.Factors[f].Size; size > 0 && n > distattr.MaxElements/size {
			c.fail("a dim overflows the limit of 2^55 elements")
		}
		n *= c.Factors[f].Size
	}
	return n
}

func ruleDims(dims []dim) []rule.Dim {
	out := make([]rule.Dim, len(dims))
	for i, d := range dims {
		out[i].Factors = d
	}
	return out
}

// bind gives input k its dims, whose sizes must be its own.
func (c *call) bind(k int, dims ...dim) {
	shape := c.shape(k)
	if !slices.EqualFunc(dims, shape, func(d dim, size int64) bool { return c.size(d) == size }) {
		c.fail("input %q has shape %v, but its other operands call for %v", c.op.InputNames()[c.inputIndex(k)], shape, c.shapeOf(dims))
	}
	c.work.Hold(budget.Program, 32*len(dims))
	c.In[k].Dims = ruleDims(dims)
}

func (c *call) shapeOf(dims []dim) []int64 {
	shape := make([]int64, len(dims))
	for i, d := range dims {
		shape[i] = c.size(d)
	}
	return shape
}

// bindBroadcast is bind for an input that may lack leading dims and have 1 for
// any size. An omitted input is passed over.
func (c *call) bindBroadcast(k int, dims ...dim) {
	if !c.has(k) {
		return
	}
	shape := c.shape(k)
	dims = slices.Clone(dims[max(len(dims)-len(shape), 0):])
	for i := range dims {
		if shape[i] == 1 {
			dims[i] = nil
		}
	}
	c.bind(k, dims...)
}

// fresh binds input k to new factors, one per dim.
func (c *call) fresh(k int) []dim {
	dims := c.factors(c.shape(k))
	c.bind(k, dims...)
	return dims
}

// give sets output k's type and dims, unless it is omitted.
func (c *call) give(k int, dtype program.DType, dims ...dim) {
	if k >= 0 && k < len(c.out) && c.declared[k] != nil {
		c.work.Hold(budget.Program, 40*len(dims))
		c.Out[k].Dims, c.out[k] = ruleDims(dims), &value{Type: Type{DType: dtype, Shape: c.shapeOf(dims)}}
	}
}

// givePassive is give for an output that does not depend on the factors that it lacks.
func (c *call) givePassive(k int, dtype program.DType, dims ...dim) {
	if c.give(k, dtype, dims...); k >= 0 && k < len(c.out) {
		c.Out[k].Passive = true
	}
}

// linear says that the op is linear in the given inputs together.
func (c *call) linear(inputs ...int) {
	c.work.Hold(budget.Program, 32+8*len(inputs))
	c.Linear = append(c.Linear, slices.DeleteFunc(slices.Clone(inputs), func(k int) bool { return !c.has(k) }))
}

// stretches makes a factor for each size, as parts of one dim laid end to end.
func (c *call) stretches(sizes []int64) (whole rule.Dim, parts []dim) {
	whole.Concat = true
	for _, size := range sizes {
		d := c.factor(size)
		whole.Factors, parts = append(whole.Factors, d[0]), append(parts, d)
		c.Factors[d[0]].Group = whole.Factors[0]
	}
	return whole, parts
}

func with(dims []dim, i int, d dim) []dim {
	dims = slices.Clone(dims)
	dims[i] = d
	return dims
}

func pick(dims []dim, axes []int) []dim {
	picked := make([]dim, len(axes))
	for i, a := range axes {
		picked[i] = dims[a]
	}
	return picked
}

// drop returns dims without those at axes, or with keep, with size 1 there.
func drop(dims []dim, axes []int, keep bool) []dim {
	var out []dim
	for i, d := range dims {
		if !slices.Contains(axes, i) {
			out = append(out, d)
		} else if keep {
			out = append(out, nil)
		}
	}
	return out
}
