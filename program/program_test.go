package program_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func mul() *program.Program {
	p := &program.Program{Meshes: distattr.Meshes{mesh.MustParse("x=2,y=4"), mesh.MustParse("a=2,b=2")}}
	place := func(v *program.Var, batchDim int, mapping ...int) *distattr.TensorAttr {
		v.DistAttr = &distattr.TensorAttr{Mesh: p.Meshes[0], BatchDim: batchDim, Annotated: distattr.FieldMesh | distattr.FieldSharding}
		v.DistAttr.SetDimsMapping(mapping...)
		return v.DistAttr
	}
	x := place(p.AddVar("X", program.Input, program.Float32, 1000, 784), 0, 0, -1)
	y := place(p.AddVar("Y", program.Parameter, program.Float32, 784, 100), -1, -1, 0)
	out := place(p.AddVar("Out", program.Activation, program.Float32, 1000, 100), 1, 0, 1)
	x.DynamicDims[0] = true

	op := p.AddOp("mul").In("X", "X").In("Y", "Y").Out("Out", "Out")
	attr := p.DefaultAttr(op)
	attr.SetInput("X", x)
	attr.SetInput("Y", y)
	attr.SetOutput("Out", out)
	attr.SetMesh(p.Meshes[1])
	attr.ImplType, attr.ChunkID, attr.IsRecompute = "dist_mul", 1, true
	attr.MarkAnnotated(distattr.FieldMesh | distattr.FieldImplType | distattr.FieldImplIdx)
	op.DistAttr = attr
	return p
}

//nolint:revive // Checked output cannot be wrapped.
func Example() {
	p := &program.Program{}
	place := func(v *program.Var, mapping ...int) *distattr.TensorAttr {
		v.DistAttr = &distattr.TensorAttr{Mesh: mesh.MustParse("x=2,y=4")}
		v.DistAttr.SetDimsMapping(mapping...)
		return v.DistAttr
	}
	attr := distattr.NewOpAttr()
	attr.SetInput("X", place(p.AddVar("X", program.Input, program.Float32, 1000, 784), 0, -1))
	attr.SetInput("Y", place(p.AddVar("Y", program.Parameter, program.Float32, 784, 100), -1, 0))
	attr.SetOutput("Out", place(p.AddVar("Out", program.Activation, program.Float32, 1000, 100), 0, 1))
	attr.SetMesh(mesh.MustParse("a=2,b=2"))
	attr.ImplType, attr.ChunkID, attr.IsRecompute = "dist_mul", 1, true
	attr.MarkAnnotated(distattr.FieldMesh | distattr.FieldImplType)
	p.AddOp("mul").In("X", "X").In("Y", "Y").Out("Out", "Out").DistAttr = attr

	back, err := program.FromProto(p.Proto()) // which verifies it too
	fmt.Println(err, back.Ops[0].DistAttr.Equal(attr))
	fmt.Println(back.Var("Out").DistAttr)
	fmt.Println(attr)
	// Output:
	// <nil> true
	// {process_mesh: x=2,y=4, sharding: [x, y], batch_dim: 0, chunk_id: 0, dynamic_dims: [false,false], annotated: []}
	// {process_mesh: a=2,b=2, impl_type: "dist_mul", impl_idx: 0, chunk_id: 1, is_recompute: true, execution_stream: "default", stream_priority: 0, scheduling_priority: 0, annotated: [impl_type,process_mesh],
	//   input "X": {process_mesh: a=2,b=2, sharding: [a, _], batch_dim: 0, chunk_id: 0, dynamic_dims: [false,false], annotated: [process_mesh]},
	//   input "Y": {process_mesh: a=2,b=2, sharding: [_, a], batch_dim: 0, chunk_id: 0, dynamic_dims: [false,false], annotated: [process_mesh]},
	//   output "Out": {process_mesh: a=2,b=2, sharding: [a, b], batch_dim: 0, chunk_id: 0, dynamic_dims: [false,false], annotated: [process_mesh]}}
}

// everything adds to mul each field that it does not use.
func everything() *program.Program {
	p := mul()
	p.ONNXOpset, p.Inputs, p.Outputs = 20, []string{"X"}, []string{"Out"}
	p.Vars = append(p.Vars,
		&program.Var{Name: "w\x00\n", DType: program.Int4, Shape: []int64{1, 3}, Role: program.Const, Value: []byte{0xff, 0},
			Aliases: []string{"tied"}, OriginalName: "old", OriginalDims: []int{1, 0}},
		&program.Var{Name: "g", Shape: []int64{-1}, DimNames: []string{"batch"}, GradientOf: "Y"},
		&program.Var{Name: "scope", Opaque: true, Unranked: true}, &program.Var{Name: "untyped scalar"},
		&program.Var{Name: "unranked", DType: program.Bool, Unranked: true})
	op := p.AddOp("my.loop").In("in", "Out", "").Out("none").Set("n", 1).Set("f", 0.5).Set("s", "text").Set("b", true).
		Set("ns", []int64{1}).Set("fs", []float64{2}).Set("ss", []string{""}).Set("bs", []bool{false}).Set("raw", []byte{0xff}).
		Set("t", &program.Constant{DType: program.Uint8, Shape: []int64{1}, Data: []byte{7}})
	op.Name, op.Scope, op.Phase = "loop", "model.0", program.Backward
	body := op.AddBlock("body")
	body.AddVar("X", program.Activation, program.Int64)
	body.AddOp("inner").In("", "X", "Y").Out("", "g")
	body.Inputs, body.Outputs = []string{"X"}, []string{"g"}
	return p
}

func TestRoundTrips(t *testing.T) {
	for _, p := range []*program.Program{mul(), everything(), {}} {
		data, err := proto.Marshal(p.Proto())
		msg := &distattrv1.Program{}
		if err != nil || proto.Unmarshal(data, msg) != nil {
			t.Fatal(err)
		}
		back, err := program.FromProto(msg)
		if diff := cmp.Diff(p, back, cmpopts.EquateEmpty()); err != nil || diff != "" {
			t.Errorf("protobuf: %v\n%s", err, diff)
		}
		data, err = p.MarshalBinary()
		if err == nil {
			back = &program.Program{}
			err = back.UnmarshalBinary(data)
		}
		if diff := cmp.Diff(p, back, cmpopts.EquateEmpty()); err != nil || diff != "" {
			t.Errorf("packed: %v\n%s", err, diff)
		}
	}
}

// Stored programs are found by the digest of these bytes.
func TestAProgramPacksAsInTheFirstRelease(t *testing.T) {
	p := &program.Program{ONNXOpset: 20}
	p.AddVar("x", program.Input, program.Float32, 4)
	p.AddOp("Relu").In("", "x")
	data, err := p.MarshalBinary()
	const want = "0a1178666c6f61743332696e70757452656c75120500010705041a1700020000000002080202000202020202040000000000004014"
	if got := fmt.Sprintf("%x", data); err != nil || got != want {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
}

func TestVerifySaysWhy(t *testing.T) {
	for want, change := range map[string]func(*program.Program){
		`op 0 ("mul"): input "x" is not declared in this block or one around it (nearest: "X"`: func(p *program.Program) {
			p.Ops[0].In("Z", "x")
		},
		`variable "X" is declared twice`:           func(p *program.Program) { p.AddVar("X", program.Input, program.Bool) },
		`no role "weight"`:                         func(p *program.Program) { p.Vars[0].Role = "weight" },
		`write dtype "bf16" as`:                    func(p *program.Program) { p.Vars[0].DType = "bf16" },
		"overflows":                                func(p *program.Program) { p.Vars[0].Shape = []int64{1 << 40, 1 << 40} },
		"has size -2":                              func(p *program.Program) { p.Vars[0].Shape = []int64{1, -2} },
		"its value has 1 bytes":                    func(p *program.Program) { p.Vars[0].Value = []byte{1} },
		`variable "X": sharding [x, _] has 2 dims`: func(p *program.Program) { p.Vars[0].Shape = []int64{4} },
		"a float32 is no attribute value":          func(p *program.Program) { p.Ops[0].Set("a", float32(1)) },
		"is not UTF-8":                             func(p *program.Program) { p.Ops[0].Name = "\xff" },
		"nest deeper":                              func(p *program.Program) { p.Ops[0].Blocks = []*program.Block{{Ops: p.Ops}} },
	} {
		p := mul()
		change(p)
		if err := p.Verify(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %.300v, want %q", err, want)
		}
	}
}

func FuzzUnmarshalBinary(f *testing.F) {
	data, _ := everything().MarshalBinary()
	f.Add(data)
	f.Fuzz(func(t *testing.T, data []byte) {
		p := &program.Program{}
		if p.UnmarshalBinary(data) != nil || p.Verify() != nil {
			return
		}
		if _, err := program.FromProto(p.Proto()); err != nil {
			t.Fatal(err)
		}
	})
}
