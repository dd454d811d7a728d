package plan_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// opsOfType lists a rank's ops of one type, outside bodies.
func opsOfType(own *plan.RankProgram, opType string) (all []*distattrv1.LocalOp) {
	for _, in := range own.Instructions {
		if in.GetOp().GetOp().GetType() == opType {
			all = append(all, in.GetOp())
		}
	}
	return all
}

func intsAttr(op *distattrv1.LocalOp, name string) []int64 {
	return op.Op.Attrs[name].GetInts().GetValues()
}

// constantIn returns the sizes that an op's slot holds, or nil.
func constantIn(own *plan.RankProgram, op *distattrv1.LocalOp, slot string) []int64 {
	for _, s := range op.Op.Inputs {
		for _, v := range own.Values {
			if s.Name == slot && slices.Contains(s.Vars, v.Name) {
				return v.Constant.GetValues()
			}
		}
	}
	return nil
}

// Each of 4 ranks has 2 of 8 images. Their 320 columns become 40 positions, with 8 heads of 15 for each of q, k and v.
func TestTheReshapesOfAPaddleRecogniserAreLocal(t *testing.T) {
	lower := func(file string) *plan.RankProgram {
		model := must(format.ReadFile(corpus.Path(t, "paddle", file)))
		p := complete(t, model, "{mesh: dp=4, shapes: {x: [8, 3, 48, 320]}, shard: {x: [dp, _, _, _]}}")
		return lowerAll(t, p, plan.LowerOptions{})[3]
	}
	const want = "[[2 40 3 8 15] [2 40 120] [2 40 3 8 15] [2 40 120] [2 1 40 120]]"
	var shapes [][]int64
	for _, op := range opsOfType(lower("ppocrv4_rec.pdmodel"), "reshape2") {
		shapes = append(shapes, intsAttr(op, "shape"))
		// A list of sizes in a slot would overrule the attribute.
		expect(t, len(op.Op.Inputs), 1)
	}
	expect(t, shapes, want)

	shapes = nil
	own := lower("ppocrv5_rec.json")
	for _, op := range opsOfType(own, "pd_op.reshape") {
		// The others turn a bias into [1, channels, 1, 1].
		if shape := constantIn(own, op, "1"); shape[0] != 1 {
			shapes = append(shapes, shape)
		}
	}
	expect(t, shapes, want)
}

// paddleOp returns a program of one op, whose slot reads the float32 input x and which writes the outputs.
func paddleOp(opType, slot string, shape []int64, outputSlot string, outputs ...string) (*program.Program, *program.Op) {
	g := newGraph().input("x", shape...)
	for _, name := range outputs {
		g.Vars = append(g.Vars, &program.Var{Name: name, Unranked: true})
	}
	return g.Program, g.AddOp(opType).In(slot, "x").Out(outputSlot, outputs...)
}

func TestLocalArgumentsOfPaddleOps(t *testing.T) {
	lower := func(p *program.Program, shard string) (ops []*distattrv1.LocalOp) {
		planned := complete(t, p, fmt.Sprintf("{mesh: tp=2, shard: {%s}}", shard))
		expect(t, communication(planned), "")
		for _, own := range lowerAll(t, planned, plan.LowerOptions{}) {
			ops = append(ops, opsOfType(own, p.Ops[0].Type)...)
		}
		return ops
	}

	// A rank has half of each piece.
	p, op := paddleOp("split", "X", []int64{4, 12}, "Out", "a", "b")
	op.Set("axis", int64(1)).Set("sections", []int64{8, 4})
	expect(t, intsAttr(lower(p, `x: "[_, 8@tp + 4@tp]"`)[1], "sections"), "[4 2]")

	// The second piece follows the rank's half of the first.
	p, op = paddleOp("slice", "Input", []int64{4, 12}, "Out", "y")
	op.Set("axes", []int64{1}).Set("starts", []int64{8}).Set("ends", []int64{12})
	local := lower(p, `x: "[_, 8@tp + 4@tp]"`)[1]
	expect(t, intsAttr(local, "starts"), "[4]", intsAttr(local, "ends"), "[6]")

	// Five rows are cut into three and two.
	p, op = paddleOp("reshape2", "X", []int64{5, 6}, "Out", "y")
	op.Set("shape", []int64{0, -1, 2})
	both := lower(p, "x: [tp, _]")
	expect(t, intsAttr(both[0], "shape"), "[3 3 2]", intsAttr(both[1], "shape"), "[2 3 2]")

	// A rank has two of the four groups.
	p, op = paddleOp("conv2d", "Input", []int64{1, 8, 4, 4}, "Output", "y")
	p.AddVar("w", program.Parameter, program.Float32, 8, 2, 1, 1)
	op.In("Filter", "w").Set("groups", int64(4))
	expect(t, lower(p, "x: [_, tp, _, _]")[0].Op.Attrs["groups"].GetInt(), 2)

	// Row 7 of 10 is the third of those that rank 1 has.
	p, op = paddleOp("lookup_table_v2", "W", []int64{10, 4}, "Out", "y")
	p.AddVar("ids", program.Input, program.Int64, 3)
	op.In("Ids", "ids").Set("padding_idx", int64(7))
	both = lower(p, `x: [tp, _], y: "[_, _] partial(tp)"`)
	held := both[1].Lookups[0].Held[0]
	expect(t, both[0].Op.Attrs["padding_idx"].GetInt(), -1, both[1].Op.Attrs["padding_idx"].GetInt(), 2, held.Start, 5, held.Stop, 10)
}
