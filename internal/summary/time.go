package summary

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/pass/simulate"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// FLOPs returns those of one microbatch of the unsharded program, with its backward pass if it has one.
func FLOPs(p *lowered.Program, typed *infer.Result) (flops float64) {
	for i := range p.Code {
		in := &p.Code[i]
		if in.Kind != lowered.Run {
			continue
		}
		runs := float64(p.Flat.Runs(in.Op))
		flops += runs * typed.Rules[in.Op].FLOPs()
		if in.Derivative != nil {
			flops += runs * typed.Rules[in.Op].GradientFLOPs(in.Derivative.Inputs)
		}
	}
	return flops
}

// newPrediction needs the rest of the summary.
func newPrediction(in Input, s *distattrv1.Summary) *distattrv1.Prediction {
	busy, seconds, file := in.Step.Busy, in.Step.Seconds, in.File
	p := &distattrv1.Prediction{
		Gpu:                  file.Cluster.GPU,
		Framework:            file.Framework.Name,
		ComputeSeconds:       busy.Compute(),
		CommunicationSeconds: busy.Communication,
		IdleSeconds:          max(seconds-busy.Compute()-busy.Communication, 0),
		ProductSeconds:       busy.Product,
		AttentionSeconds:     busy.Attention,
		HostSeconds:          busy.Host,
		Tokens:               tokens(&in.Program.Tensors) * float64(file.Microbatches),
		MeanError:            cost.MeanError,
		WorstError:           cost.WorstError,
	}
	if gpuSeconds := seconds * float64(s.Ranks); gpuSeconds > 0 {
		p.TokensPerGpuSecond = p.Tokens / gpuSeconds
		p.Utilisation = s.Flops / (gpuSeconds * file.Cluster.FLOPs)
	}
	if file.Decodes() {
		p.TokenSeconds = seconds
	}
	return p
}

// tokens returns the elements of the first input that is a matrix of token ids, or 0.
// A mask is no such matrix, since it also covers the tokens in a cache.
func tokens(t *sharded.Tensors) float64 {
	for v, source := range t.Flat.Vars {
		p := t.PlaceOf(int32(v))
		isIDs := slices.Contains([]program.DType{program.Int32, program.Int64}, p.DType) &&
			!strings.Contains(strings.ToLower(t.Name(int32(v))), "mask")
		if source.Role == program.Input && isIDs && p.Known() && len(p.Shape) == 2 {
			return float64(digit.Product(p.Shape))
		}
	}
	return 0
}

// Timeline returns a step that was simulated in detail, as the API reports it.
func Timeline(work *budget.Meter, g *sharded.Graph, file *planfile.File, step *simulate.Result) *distattrv1.Timeline {
	t := &distattrv1.Timeline{Seconds: step.ShownSeconds, Microbatches: int32(step.Microbatches)}
	for s, stage := range step.Stages {
		ranks := file.Mesh
		if file.Pipeline != nil {
			ranks, _ = file.StageMesh(work, s) // the stage exists
		}
		own := &distattrv1.StageTimeline{Ranks: ranks.IDsText()}
		for i := range stage.Passes {
			own.Passes = append(own.Passes, passMessage(work, g, &stage.Passes[i]))
		}
		work.Hold(budget.Ranks, 100*len(stage.Runs))
		for _, run := range stage.Runs {
			message := &distattrv1.PassRun{Pass: int32(run.Pass), Microbatch: int32(run.Microbatch), Start: run.Start}
			own.Runs = append(own.Runs, message)
		}
		t.Stages = append(t.Stages, own)
	}
	return t
}

var kernelKinds = map[simulate.Kind]string{
	simulate.Product: "product", simulate.Attention: "attention", simulate.Memory: "memory",
}

func passMessage(work *budget.Meter, g *sharded.Graph, p *simulate.Pass) *distattrv1.Pass {
	message := &distattrv1.Pass{
		Kind: p.Phase.String(), Chunk: int32(p.Chunk), Seconds: p.Total(),
		ComputeSeconds: p.Compute(), CommunicationSeconds: p.Communication, HostSeconds: p.Host,
	}
	for _, e := range p.Events {
		event := &distattrv1.PassEvent{
			Name: eventName(g, p.Phase, e.Source), Kind: "collective",
			Start: e.Start, Seconds: e.Seconds, Lane: int32(e.Lane), OpIndex: e.Op,
		}
		if e.Var >= 0 {
			event.Tensor = g.Name(e.Var)
		}
		if e.Step == nil {
			event.Kind = kernelKinds[e.Kind]
		}
		work.Hold(budget.Names, 200+4*len(event.Name))
		message.Events = append(message.Events, event)
	}
	return message
}

func eventName(g *sharded.Graph, phase simulate.Phase, s simulate.Source) (name string) {
	switch {
	case s.Step != nil && len(s.Step.Axes) > 0:
		name = fmt.Sprintf("%s over %s: %s", s.Step.Kind, strings.Join(s.Step.Axes, ","), g.Name(s.Var))
	case s.Step != nil:
		name = fmt.Sprintf("%s: %s", s.Step.Kind, g.Name(s.Var))
	case s.Var >= 0 && phase == simulate.Optimizer:
		name = "update " + g.Name(s.Var)
	case s.Var >= 0:
		name = "add up the gradient of " + g.Name(s.Var)
	default:
		name = g.Flat.Title(s.Op)
	}
	if s.Again {
		name += " (again)"
	}
	if s.Folded > 1 {
		name += fmt.Sprintf(" (%d times)", s.Folded)
	}
	return name
}
