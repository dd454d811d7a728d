package plan_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A drawer makes random programs and plan files, which between them use every key and every pass.
type drawer struct{ *rand.Rand }

func newDrawer(seed int) drawer { return drawer{rand.New(rand.NewPCG(uint64(seed), 13))} }

func (d drawer) oneIn(n int) bool { return d.IntN(n) == 0 }

func (d drawer) pick(options ...string) string { return options[d.IntN(len(options))] }

// drawnAxes are the axes that cut tensors. The mesh has pp as well.
var drawnAxes = mesh.MustParse("X=2,Y=4")

func (d drawer) sharding(shape []int64) string {
	if d.oneIn(3) || len(shape) == 0 {
		return layouttest.Layout(d.Rand, drawnAxes, shape).String()
	}
	dims := slices.Repeat([]string{d.pick("_", "_", "_", "auto")}, len(shape))
	dims[d.IntN(len(dims))] = d.pick("X", "Y", "X*Y", "Y:2")
	return "[" + strings.Join(dims, ", ") + "]"
}

// job returns one of the models, a small random program or no program, with a plan file for it.
func (d drawer) job(t *testing.T, models []*program.Program) (*plan.Graph, *plan.Spec) {
	spec := d.settings()
	var model *program.Program
	switch d.IntN(8) {
	case 0:
		d.declareWeights(spec)
	case 1:
		model = models[d.IntN(len(models))]
	default:
		model = d.program()
		if d.oneIn(6) {
			spec.Tensors = []*plan.DeclaredTensor{{Name: "cache", Type: "bf16[8,12]"}}
		}
		if slices.ContainsFunc(model.Ops, func(op *program.Op) bool { return op.Type == "my.op" }) && d.oneIn(2) {
			spec.Rules = []*plan.OpRule{{OpType: "my.op", Rule: "i j -> i j"}}
		}
	}
	g := must(plan.Prepare(model))
	plain, err := g.Plan(t.Context(), &plan.Spec{Mesh: "X=2,Y=4", Tensors: spec.Tensors, Rules: spec.Rules})
	if err != nil {
		return g, spec // the program contradicts itself, and its refusal is digested
	}
	tensors := slices.Concat(plain.Tensors(), plain.Activations())
	for _, i := range d.Perm(len(tensors))[:min(1+d.IntN(6), len(tensors))] {
		name, shape := tensors[i].Name, tensors[i].Shape
		switch {
		case slices.Contains(shape, -1):
		case d.oneIn(8):
			attr := &distattrv1.TensorAttr{Sharding: d.sharding(shape)}
			spec.Overrides = append(spec.Overrides, &plan.Edit{Tensor: name, TensorAttr: attr})
		default:
			spec.Shard = append(spec.Shard, &plan.ShardPattern{Match: name, Sharding: d.sharding(shape)})
		}
	}
	return g, spec
}

// settings returns a plan file with everything but its shardings.
func (d drawer) settings() *plan.Spec {
	spec := &plan.Spec{
		Mesh:    d.pick("X=2,Y=4,pp=2", "pp=2,X=2,Y=4", "X=2,pp=3,Y=4"),
		Memory:  d.pick("", "16KiB", "1GiB"),
		Reserve: d.pick("", "", "1KiB"),
		Bucket:  d.pick("", "", "512B"),
		Strict:  d.oneIn(10),
	}
	if d.oneIn(3) {
		spec.Pipeline = &plan.Pipeline{Axis: "pp", Microbatches: d.Int32N(4)}
	}
	if d.oneIn(4) {
		spec.Fsdp = []string{"X"}
	}
	if d.oneIn(2) {
		spec.Optimizer = &plan.Optimizer{Kind: d.pick("adam", "sgd"), Shard: strings.Fields(d.pick("", "X", "Y X"))}
	}
	if d.oneIn(3) {
		spec.Bandwidth = []*plan.Bandwidth{{Axis: "X", Rate: "10GB/s"}, {Axis: "Y", Rate: "300GB/s"}}
	}
	if d.oneIn(6) {
		spec.ReuseInputs = new(false)
	}
	return spec
}

// declareWeights gives a plan file some layers of its own, plain and quantised.
func (d drawer) declareWeights(spec *plan.Spec) {
	declare := func(layer int, name, kind string) {
		spec.Tensors = append(spec.Tensors, &plan.DeclaredTensor{Name: fmt.Sprintf("layers.%d.%s", layer, name), Type: kind})
	}
	for layer := range 2 + d.IntN(4) {
		declare(layer, "norm", d.pick("bf16[384]", "buffer f32[12]", "float4_e2m1[8,12]"))
		declare(layer, "weight", "f8_e4m3[384,384]")
		declare(layer, "weight_scale_inv", "f32[3,3]")
	}
	if d.oneIn(3) {
		spec.Sources = []*plan.Source{{Match: d.pick("*.norm", "*.norm", "*.missing"), Rename: "*.ln"}}
	}
	if spec.Pipeline != nil && d.oneIn(3) {
		spec.Pipeline.SplitBefore = []string{d.pick("layers.1.*", "layers.0.weight")}
	}
}

// program returns a few ONNX ops on square matrices, some with bodies, written in place or on meshes of their own.
func (d drawer) program() *program.Program {
	const size = 8
	g := newGraph().input("x", size, size).input("z", size, size).ints("shape", size, size)
	g.AddVar("c", program.Input, program.Bool)
	g.AddVar("n", program.Input, program.Int64)
	values := []string{"x", "z"}
	recent := func() string { return values[max(len(values)-1-d.IntN(3), 0)] }
	var weights []string
	for i := range 6 + d.IntN(12) {
		out := fmt.Sprint("h", i)
		kind := d.IntN(16)
		switch {
		case kind < 6 || i%4 == 0:
			if len(weights) == 0 || !d.oneIn(5) {
				weights = append(weights, fmt.Sprintf("layers.%d.w", i))
				g.weight(weights[len(weights)-1], size, size)
			}
			g.op(fmt.Sprintf("%s = MatMul %s %s", out, recent(), weights[max(len(weights)-1-d.IntN(2), 0)]))
		case kind < 9:
			g.op(fmt.Sprintf("%s = %s %s %s", out, d.pick("Add", "Mul", "MatMul"), recent(), recent()))
		case kind < 11:
			g.op(fmt.Sprintf("%s = %s %s", out, d.pick("Relu", "Softmax", "Transpose", "Neg"), recent()))
		case kind == 11:
			g.op(fmt.Sprintf("%s = Transpose %s", out, d.pick(weights...)))
		case kind == 12:
			g.AddVar(out, program.Activation, program.Float32, size, size)
			g.op(fmt.Sprintf("%s = %s %s", out, d.pick("my.op", "aten.relu_.default"), d.pick(recent(), recent(), weights[0])))
		case kind == 13:
			g.op(fmt.Sprintf("%s = Reshape %s shape", out, recent()))
			g.op(fmt.Sprintf("%s = Relu %s", out, out))
		case kind == 14:
			d.addBranch(g, out, recent(), recent())
		default:
			d.addLoop(g, out, recent(), recent())
		}
		values = append(values, out)
	}
	if d.oneIn(8) {
		g.on(d.pick(weights...), d.pick("X=2,Y=4@30-37", "Y=2@0-1", "pp=1,X=2,Y=4@8-15"), "[_, Y]")
	}
	return g.Program
}

func (d drawer) addBranch(g graph, out, a, b string) {
	op := addOp(&g.Block, out+" = If c")
	for _, name := range []string{"then_branch", "else_branch"} {
		body := op.AddBlock(name)
		addOp(body, fmt.Sprintf("r = %s %s %s", d.pick("MatMul", "Add"), a, b))
		body.Outputs = []string{"r"}
	}
}

func (d drawer) addLoop(g graph, out, start, other string) {
	body := addOp(&g.Block, fmt.Sprintf("%s = Loop n c %s", out, start)).AddBlock("body")
	for _, name := range []string{"i", "go", "acc"} {
		body.Vars = append(body.Vars, &program.Var{Name: name, Unranked: true})
		body.Inputs = append(body.Inputs, name)
	}
	addOp(body, fmt.Sprintf("next = %s acc %s", d.pick("MatMul", "Add"), other))
	body.Outputs = []string{"go", "next"}
}

// planAgain digests a plan of p's own program, in which one op's first input is given another sharding.
func (d drawer) planAgain(t *testing.T, p *plan.Plan) string {
	model := p.Program()
	spec := &plan.Spec{Mesh: p.Spec().Mesh, Pipeline: p.Spec().Pipeline, Rules: p.Spec().Rules}
	if len(model.Ops) > 0 {
		op := must(p.Op(fmt.Sprint(d.IntN(len(model.Ops)))))
		if inputs := op.Attr.GetInputs(); len(inputs) > 0 {
			if v := model.Var(inputs[0].Name); v != nil && !slices.Contains(v.Shape, -1) {
				inputs[0].Attr = &distattrv1.TensorAttr{Sharding: d.sharding(v.Shape)}
				spec.Overrides = []*plan.Edit{{Op: fmt.Sprint(op.Index), OpAttr: op.Attr}}
			}
		}
	}
	g := must(plan.Prepare(model))
	build := g.Plan
	if d.oneIn(2) {
		spec.Pipeline = nil
		build = g.AsStated
	}
	again, err := build(t.Context(), spec)
	return outcome(t, again, err)
}
