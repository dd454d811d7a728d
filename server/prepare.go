package server

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

func checkCounts(ops, vars int) error {
	if ops > maxOps {
		return overLimit("ops in a program", maxOps)
	}
	if vars > maxVars {
		return overLimit("variables in a program", maxVars)
	}
	return nil
}

func countProgram(p *program.Program) (ops, vars int) {
	for b := range p.Blocks() {
		ops, vars = ops+len(b.Ops), vars+len(b.Vars)
	}
	return ops, vars
}

// prepare readies a program given as a message, as packed bytes, or not at all.
func (s *service) prepare(ctx context.Context, msg *pb.Program, packed []byte) (*plan.Graph, error) {
	if err := checkCounts(len(msg.GetOps()), len(msg.GetVars())); err != nil {
		return nil, err
	}
	return prepareWith(ctx, func(work *budget.Meter) (*program.Program, error) {
		if msg != nil {
			metered.Block(work, msg.Vars, msg.Ops)
			return program.FromProto(msg)
		}
		p := &program.Program{}
		if packed == nil {
			return p, nil
		}
		// Two bytes make an attribute, and ten an op.
		work.Hold(budget.Program, 128*len(packed))
		defer work.Release(budget.Program, 128*len(packed))
		return p, p.UnmarshalBinary(packed)
	})
}

// prepareFile readies the program in a model file.
func (s *service) prepareFile(ctx context.Context, data []byte) (*plan.Graph, error) {
	return prepareWith(ctx, func(*budget.Meter) (*program.Program, error) {
		p, err := format.ReadContext(ctx, data)
		if err != nil {
			return nil, fmt.Errorf("model_file: %w", err)
		}
		return p, nil
	})
}

func prepareWith(ctx context.Context, read func(*budget.Meter) (*program.Program, error)) (*plan.Graph, error) {
	return onCore(ctx, func() (_ *plan.Graph, err error) {
		work := budget.Open(ctx)
		defer work.Close(&err)
		p, err := read(work)
		if err != nil {
			return nil, refused(err)
		}
		if err := checkCounts(countProgram(p)); err != nil {
			return nil, err
		}
		chargeProgram(work, p)
		g, err := plan.Prepare(p)
		return g, refused(err)
	})
}

// chargeProgram pays for p as it would be written out in full. A packed or
// compressed program may name one long string, value or mesh many times.
func chargeProgram(work *budget.Meter, p *program.Program) {
	var meshes distattr.Meshes
	addMesh := func(m mesh.Mesh) {
		known := len(meshes)
		work.Spend(budget.Ranks, 100*known)
		if meshes.Index(m) == known {
			metered.Mesh(work, m)
		}
	}
	for _, m := range p.Meshes {
		metered.Mesh(work, m)
		meshes = append(meshes, m)
	}
	addTensor := func(a *distattr.TensorAttr) {
		addMesh(a.Mesh)
		metered.Sharding(work, a.Sharding)
		work.Hold(budget.Shardings, 100*metered.Terms(a.Sharding.Dims...))
	}
	for b := range p.Blocks() {
		work.Hold(budget.Program, textBytes(b.Name)+textBytes(b.Inputs...)+textBytes(b.Outputs...))
		for _, v := range b.Vars {
			work.Hold(budget.Program, 400+len(v.Value)+textBytes(v.Name, v.OriginalName, v.GradientOf)+textBytes(v.DimNames...)+textBytes(v.Aliases...))
			work.Spend(budget.Program, 2000)
			if v.DistAttr != nil {
				addTensor(v.DistAttr)
			}
		}
		for _, op := range b.Ops {
			work.Hold(budget.Program, 400+opBytes(op))
			work.Spend(budget.Program, 2000+1000*len(op.Attrs))
			if op.DistAttr == nil {
				continue
			}
			addMesh(op.DistAttr.Mesh())
			for _, e := range append(op.DistAttr.Inputs(), op.DistAttr.Outputs()...) {
				addTensor(e.Attr)
			}
		}
	}
}

func textBytes(texts ...string) (bytes int) {
	for _, text := range texts {
		bytes += 16 + len(text)
	}
	return bytes
}

func opBytes(op *program.Op) int {
	bytes := textBytes(op.Name, op.Type, op.Scope)
	for _, slots := range [][]program.Slot{op.Inputs, op.Outputs} {
		for _, slot := range slots {
			bytes += textBytes(slot.Name) + textBytes(slot.Vars...)
		}
	}
	for name, value := range op.Attrs {
		bytes += textBytes(name) + attrBytes(value)
	}
	return bytes
}

func attrBytes(value any) int {
	switch v := value.(type) {
	case string:
		return len(v)
	case []byte:
		return len(v)
	case []bool:
		return len(v)
	case []int64:
		return 8 * len(v)
	case []float64:
		return 8 * len(v)
	case []string:
		return textBytes(v...)
	case *program.Constant:
		return 8*len(v.Shape) + len(v.Data)
	}
	return 8
}

// inputSize returns about the fewest bytes in which a plan's program and plan file could be sent.
func inputSize(p *plan.Plan) int64 {
	size := proto.Size(p.Spec())
	for b := range p.Graph().Program().Blocks() {
		for _, v := range b.Vars {
			size += 4 + len(v.Name)
		}
		for _, op := range b.Ops {
			size += 4 + len(op.Name) + len(op.Type) + len(op.Scope)
		}
	}
	return int64(size)
}

// parsePlanFile pays for a plan file's text, and for what its aliases add.
func parsePlanFile(ctx context.Context, text string) (*plan.Spec, error) {
	return onCore(ctx, func() (_ *plan.Spec, err error) {
		work := budget.Open(ctx)
		defer work.Close(&err)
		// Every other byte may be a node.
		work.Hold(budget.Request, 128*len(text))
		defer work.Release(budget.Request, 128*len(text))
		work.Spend(budget.Request, 50_000+400*len(text))
		spec, err := plan.ParseSpec([]byte(text))
		work.Hold(budget.Request, 2000+8*proto.Size(spec))
		return spec, err
	})
}
