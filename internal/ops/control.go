package ops

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/rule"
)

// A control describes an op type that has bodies. It infers them, sets the
// op's outputs, and ties together the variables that stand for one value.
type control func(*body) error

var controls = map[string]control{}

func init() { controls["If"], controls["Loop"] = onnxIf, onnxLoop }

// A body is an op with bodies as its control sees it. Its inputs must be
// replicated unless they are passed on.
type body struct {
	*inferrer
	*flat.Op
	index int32
	rule  *rule.Rule
}

func (n *inferrer) controlOp(i int32) error {
	op := &n.graph.Ops[i]
	// A loop around the op may go through it many times.
	n.work.Spend(budget.Program, len(op.Type)+20*(len(op.Inputs)+len(op.Outputs)))
	for _, block := range op.Bodies {
		n.work.Spend(budget.Program, 100+100*(len(block.In)+len(block.Out)))
	}
	b := &body{n, op, i, n.number(n.newCall(op).Rule)}
	n.Rules[i] = b.rule
	if describe := controls[op.Type]; describe != nil {
		return describe(b)
	}
	return b.opaque()
}

// opaque treats the op as unknown: all that enters or leaves it is replicated.
func (b *body) opaque() error {
	b.rule.Missing = true
	b.Loops = append(b.Loops, b.index)
	for _, block := range b.Bodies {
		b.keepWhole(slices.Concat(block.In, block.Out)...)
		if err := b.block(block); err != nil {
			return err
		}
	}
	return nil
}

func (b *body) keepWhole(vars ...int32) {
	for _, v := range vars {
		if v >= 0 {
			b.Whole = append(b.Whole, v)
		}
	}
}

// tie says that the variables are one value. If their types differ it keeps
// them all whole instead, and reports false.
func (b *body) tie(vars ...int32) bool {
	vars = slices.DeleteFunc(slices.Clone(vars), func(v int32) bool { return v < 0 })
	first := b.value(vars[0]).plain
	if !first.Known() || slices.ContainsFunc(vars, func(v int32) bool { return b.value(v).plain != first }) {
		b.keepWhole(vars...)
		return false
	}
	for _, v := range vars[1:] {
		b.Ties = append(b.Ties, [2]int32{vars[0], v})
	}
	return true
}

// yield says that output k is handed over by a body, with the given type unless that is nil.
func (b *body) yield(k int, val *value) {
	if b.rule.Out[k].Use = rule.Any; b.Out[k] >= 0 && val != nil && val.Known() {
		b.values[b.Out[k]] = val
	}
}

// branches describes an op whose outputs are the results of one of its bodies.
// taken is the body that runs, or -1 if that is not known.
func (b *body) branches(taken int) error {
	for _, block := range b.Bodies {
		if len(block.Out) != len(b.Out) {
			return b.opaque()
		}
	}
	for _, block := range b.Bodies {
		if err := b.block(block); err != nil {
			return err
		}
	}
	for k, out := range b.Out {
		var results []int32
		for _, block := range b.Bodies {
			results = append(results, block.Out[k])
		}
		val := b.value(results[0]).plain
		if taken >= 0 {
			val = b.value(results[taken])
		} else if slices.ContainsFunc(results, func(v int32) bool { return b.value(v).plain != val }) {
			val = nil
		}
		b.yield(k, val)
		b.tie(append(results, out)...)
	}
	return nil
}

func onnxIf(b *body) error {
	if len(b.In) != 1 || b.In[0] < 0 {
		return b.opaque()
	}
	taken := -1
	if nums := b.value(b.In[0]).nums; len(nums) == 1 {
		taken = slices.IndexFunc(b.Bodies, func(block flat.Block) bool { return (block.Name == "then_branch") == (nums[0].f != 0) })
	}
	return b.branches(taken)
}

// loop describes a body whose args are the op's inputs from first on, and then
// its own results. The last results are the op's first outputs.
func (b *body) loop(block flat.Block, first int, args, results []int32) error {
	b.Loops = append(b.Loops, b.index)
	if err := b.rounds(block, b.In[first:], args, results); err != nil {
		return err
	}
	for k, result := range results {
		b.yield(k, b.value(args[k]).plain)
		if b.value(b.In[first+k]).plain != b.value(result).plain {
			b.keepWhole(args[k], result, b.Out[k])
		} else if b.tie(b.In[first+k], args[k], result, b.Out[k]) {
			b.rule.In[first+k].Use = rule.Any
		}
	}
	return nil
}

// rounds infers a loop's body. Where a result's shape is not its input's, all args are left to their declarations.
func (b *body) rounds(block flat.Block, inputs, args, results []int32) error {
	for i, v := range args {
		b.values[v] = b.value(inputs[i]).plain
	}
	ties, whole := len(b.Ties), len(b.Whole)
	if err := b.block(block); err != nil {
		return err
	}
	if slices.EqualFunc(args, results, func(arg, result int32) bool { return b.value(arg) == b.value(result).plain }) {
		return nil
	}
	b.Ties, b.Whole = b.Ties[:ties], b.Whole[:whole]
	for _, op := range b.graph.Ops[block.Start:block.End] {
		for _, v := range op.Out {
			if v >= block.Vars {
				b.values[v] = nil
			}
		}
	}
	for _, v := range args {
		b.values[v] = nil
	}
	return b.block(block)
}

// onnxLoop has the inputs (count, condition, carried...). Its body maps
// (iteration, condition, carried...) to (condition, carried..., scanned...).
func onnxLoop(b *body) error {
	block, carried := b.Bodies[0], len(b.In)-2
	if len(b.Bodies) != 1 || carried < 0 || len(block.In) != len(b.In) || len(block.Out) != len(b.Out)+1 ||
		len(b.Out) < carried || slices.Contains(b.In[2:], -1) {
		return b.opaque()
	}
	for i, t := range []Type{{DType: "int64"}, {DType: "bool"}} {
		if !b.value(block.In[i]).Known() {
			b.values[block.In[i]] = b.intern(&value{Type: t})
		}
	}
	b.keepWhole(block.In[0], block.In[1], block.Out[0])
	for k := carried; k < len(b.Out); k++ {
		b.yield(k, nil)
		b.keepWhole(block.Out[k+1], b.Out[k])
	}
	return b.loop(block, 2, block.In[2:], block.Out[1:carried+1])
}
