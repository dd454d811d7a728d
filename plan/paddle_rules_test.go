package plan_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

type paddleOperand struct {
	Shape   []int64
	Mapping []int `json:"dims_mapping"`
}

// A paddleCase is one of the cases that Paddle tests its own rules with.
type paddleCase struct {
	ID, Op, Direction string
	Mesh              []int
	Attrs             map[string]any
	Inputs, Outputs   []paddleOperand
	Expect            struct {
		Inputs, Outputs, Partial [][]int
		Error                    string
	}
}

// paddleOps gives each rule's op type, input slots and output slots.
var paddleOps = map[string]string{
	"add":                        "elementwise_add,X Y,Out",
	"concat":                     "concat,X,Out",
	"conv2d":                     "conv2d,Input Filter,Output",
	"cross_entropy_with_softmax": "softmax_with_cross_entropy,Logits Label,Softmax Loss",
	"flatten":                    "flatten_contiguous_range,X,Out",
	"greater_than":               "greater_than,X Y,Out",
	"layer_norm":                 "layer_norm,X Scale Bias,Y Mean Variance",
	"less_than":                  "less_than,X Y,Out",
	"lookup_table_v2":            "lookup_table_v2,Ids W,Out",
	"matmul":                     "matmul_v2,X Y,Out",
	"max":                        "reduce_max,X,Out",
	"relu":                       "relu,X,Out",
	"reshape":                    "reshape2,X,Out",
	"slice":                      "slice,Input,Out",
	"softmax":                    "softmax,X,Out",
	"split":                      "split,X,Out",
	"split_with_num":             "split,X,Out",
	"transpose":                  "transpose2,X,Out",
}

func attrValue(v any) any {
	switch v := v.(type) {
	case float64:
		return int64(v)
	case []any:
		var list []int64
		for _, item := range v {
			list = append(list, int64(item.(float64)))
		}
		return list
	}
	return v
}

// mendShapes gives every dim a size, and makes the second input suit the first.
// Paddle's rules look only at ranks, so its cases do not always.
func (c *paddleCase) mendShapes() {
	x, y := c.Inputs[0].Shape, c.Inputs[len(c.Inputs)-1].Shape
	contracted := func(shape []int64, rows bool) int {
		if rows && len(shape) > 1 {
			return len(shape) - 2
		}
		return len(shape) - 1
	}
	for i, size := range x {
		if size == -1 {
			x[i] = 24
		}
	}
	switch c.Op {
	case "matmul":
		y[contracted(y, c.Attrs["trans_y"] != true)] = x[contracted(x, c.Attrs["trans_x"] == true)]
	case "layer_norm":
		size := must(distattr.Elements(x[attrValue(c.Attrs["begin_norm_axis"]).(int64):]))
		c.Inputs[1].Shape[0], y[0] = size, size
	case "cross_entropy_with_softmax":
		copy(y, x)
		if c.Attrs["soft_label"] != true {
			y[(int(c.Attrs["axis"].(float64))+len(y))%len(y)] = 1
		}
	}
}

func (c *paddleCase) program(m mesh.Mesh) *program.Program {
	p := &program.Program{}
	parts := strings.Split(paddleOps[c.Op], ",")
	op := p.AddOp(parts[0])
	for name, value := range c.Attrs {
		op.Set(name, attrValue(value))
	}
	add := func(name string, o paddleOperand, stated bool) string {
		v := p.AddVar(name, program.Activation, program.Float32, o.Shape...)
		if stated {
			v.DistAttr = &distattr.TensorAttr{Mesh: m, Sharding: distattr.FromDimsMapping(o.Mapping...)}
		}
		return name
	}
	in, out := strings.Fields(parts[1]), strings.Fields(parts[2])
	for k, o := range c.Inputs {
		op.In(in[min(k, len(in)-1)], add(fmt.Sprint("in", k), o, c.Direction == "forward"))
	}
	for k := range max(len(out), len(c.Expect.Outputs), len(c.Outputs)) {
		var o paddleOperand
		if k < len(c.Outputs) {
			o = c.Outputs[k]
		} else if k < len(c.Expect.Outputs) {
			o.Mapping = c.Expect.Outputs[k]
		}
		o.Shape = slices.Repeat([]int64{-1}, len(o.Mapping))
		op.Out(out[min(k, len(out)-1)], add(fmt.Sprint("out", k), o, k < len(c.Outputs)))
	}
	return p
}

// paddlesCost returns the bytes that Paddle's answer receives, the reduction of a partial output included.
func (c *paddleCase) paddlesCost(t *testing.T, m mesh.Mesh, p *plan.Plan) (total int64) {
	add := func(name string, from, to []int, partial []int) {
		shape := must(p.Tensor(name)).Shape
		if len(from) != len(shape) {
			return
		}
		source := distattr.FromDimsMapping(from...)
		for _, axis := range partial {
			source.Partial = append(source.Partial, distattr.Partial{Part: distattr.Part{Axis: axis}})
		}
		target := must(distattr.NewLayout(m, shape, distattr.FromDimsMapping(to...)))
		total += must(plan.Reshard(t.Context(), must(distattr.NewLayout(m, shape, source)), target, program.Float32, 0)).RecvBytes
	}
	for k, o := range c.Inputs {
		if c.Direction == "forward" {
			add(fmt.Sprint("in", k), o.Mapping, c.Expect.Inputs[k], nil)
		}
	}
	for k, mapping := range c.Expect.Outputs {
		var partial []int
		target := mapping
		if k < len(c.Expect.Partial) {
			partial = c.Expect.Partial[k]
		}
		if k < len(c.Outputs) {
			target = c.Outputs[k].Mapping
		}
		add(fmt.Sprint("out", k), mapping, target, partial)
	}
	return total
}

func (c *paddleCase) compare(t *testing.T) (kind string) {
	var axes []mesh.Axis
	for i, size := range c.Mesh {
		axes = append(axes, mesh.Axis{Name: fmt.Sprint("d", i), Size: size})
	}
	m := must(mesh.New(axes, nil))
	c.mendShapes()
	p, err := plan.New(t.Context(), c.program(m), &plan.Spec{Mesh: m.String()})
	if err != nil && c.Expect.Error != "" {
		return "both refuse"
	}
	if err != nil || p.Summary().OpsWithoutRule > 0 {
		t.Errorf("%s: %v", c.ID, err)
		return "failed"
	}
	// The answer must hold up as a statement of its own.
	completed := p.Program()
	stated := must(must(plan.Prepare(completed)).AsStated(t.Context(), nil))
	if strings.Contains(fmt.Sprint(stated.Warnings()), "agree") {
		t.Errorf("%s: %q", c.ID, stated.Warnings())
	}
	if c.Expect.Error != "" {
		return "Paddle refuses, and we reshard"
	}
	attr := completed.Ops[0].DistAttr
	var got [][]int
	for _, e := range slices.Concat(attr.Inputs(), attr.Outputs()) {
		mapping, _ := e.Attr.Sharding.DimsMapping()
		got = append(got, mapping)
	}
	agrees := func(ours, theirs []int) bool { return slices.Equal(ours, theirs) || len(theirs) == 0 }
	same := slices.EqualFunc(got, slices.Concat(c.Expect.Inputs, c.Expect.Outputs), agrees)
	for k, want := range c.Expect.Partial {
		var partial []int
		for _, p := range attr.Outputs()[k].Attr.Sharding.Partial {
			partial = append(partial, p.Axis)
		}
		same = same && slices.Equal(partial, slices.Sorted(slices.Values(want)))
	}
	ours, theirs := p.Summary().RecvBytes, c.paddlesCost(t, m, p)
	switch {
	case same:
		return "the same"
	case ours > theirs:
		t.Errorf("%s: %d bytes against Paddle's %d for %v, with\n%s", c.ID, ours, theirs, c.Expect, attr)
		return "dearer"
	case ours == theirs:
		return "other, at the same cost: " + c.Op
	}
	return "cheaper: " + c.Op
}

func TestPaddlesOwnRuleCases(t *testing.T) {
	kinds := map[string]int{}
	for _, c := range corpus.Read[paddleCase](t, "paddle", "spmd_cases.jsonl") {
		kinds[c.compare(t)]++
	}
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		t.Log(kinds[kind], kind)
	}
	if kinds["the same"] < 100 {
		t.Error("too few answers are Paddle's")
	}
}
