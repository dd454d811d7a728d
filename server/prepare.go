package server

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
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
		p, err := decodeProgram(work, msg, packed)
		if err != nil {
			return nil, err
		}
		metered.Program(work, p)
		return p, nil
	})
}

func decodeProgram(work *budget.Meter, msg *pb.Program, packed []byte) (*program.Program, error) {
	if msg != nil {
		metered.Block(work, msg.Vars, msg.Ops)
		return program.FromProto(msg)
	}
	p := &program.Program{}
	if packed == nil {
		return p, nil
	}
	// Two packed bytes can decode to an attribute, and ten to an op, so charge for that worst case.
	work.Hold(budget.Program, 128*len(packed))
	defer work.Release(budget.Program, 128*len(packed))
	return p, p.UnmarshalBinary(packed)
}

// prepareFile readies the program in a model file, which for a config depends on the plan file.
func (s *service) prepareFile(ctx context.Context, data []byte, spec *plan.Spec) (*plan.Graph, error) {
	return prepareWith(ctx, func(*budget.Meter) (*program.Program, error) {
		p, err := format.ReadFor(ctx, data, spec)
		if err != nil {
			return nil, fmt.Errorf("model_file: %w", err)
		}
		return p, nil
	})
}

// prepareWith readies the program that read returns and has paid for.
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
		g, err := plan.Prepare(p)
		return g, refused(err)
	})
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

// parsePlanFile pays for keeping the result too.
func parsePlanFile(ctx context.Context, text string) (*plan.Spec, error) {
	return onCore(ctx, func() (_ *plan.Spec, err error) {
		work := budget.Open(ctx)
		defer work.Close(&err)
		spec, err := plan.ParseSpecContext(ctx, []byte(text))
		size := proto.Size(spec)
		work.Hold(budget.Request, 2000+8*size)
		// Check the parsed result for long texts too, since parsing joins some values from many short ones.
		if size > metered.LongText {
			metered.LongTexts(work, spec.ProtoReflect())
		}
		return spec, err
	})
}
