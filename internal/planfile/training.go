package planfile

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/program"
)

// An Optimizer says what training keeps for each parameter.
type Optimizer struct {
	// Moments names its state tensors.
	Moments []string
	// Shard names the axes that cut them further than the parameter.
	Shard []string
	// CutsGradients says that those axes cut the gradients too, as at ZeRO's stage 2.
	CutsGradients bool
}

// Precision holds the dtypes in which parameters are used, and their gradients summed. "" is the program's own.
type Precision struct{ Compute, Reduce program.DType }

var optimizerMoments = map[string][]string{
	"adam":  {"exp_avg", "exp_avg_sq"},
	"adamw": {"exp_avg", "exp_avg_sq"},
	"sgd":   {"momentum"},
}

func (f *File) readOptimizer() error {
	o := f.spec.Optimizer
	if o == nil {
		return nil
	}
	f.Optimizer = &Optimizer{
		Moments:       optimizerMoments[strings.ToLower(o.Kind)],
		Shard:         o.Shard,
		CutsGradients: o.GetStage() == 2,
	}
	err := f.checkAxes(o.Shard)
	switch {
	case f.Optimizer.Moments == nil:
		err = fmt.Errorf("no kind %q; use adam, adamw or sgd (with momentum)", o.Kind)
	case o.Stage == nil:
	case *o.Stage != 1 && *o.Stage != 2:
		err = fmt.Errorf("stage is %d; it must be 1 or 2. For stage 3, cut the parameters and use fsdp", *o.Stage)
	case len(o.Shard) == 0:
		err = errors.New("stage needs shard, the axes over which the state is cut")
	}
	return f.At("optimizer", Whole, err)
}

func (f *File) readMicrobatches() error {
	ofPipeline := f.spec.Pipeline.GetMicrobatches()
	f.Microbatches = int(cmp.Or(f.spec.GetMicrobatches(), ofPipeline, 1))
	var err error
	switch own := f.spec.Microbatches; {
	case own == nil:
	case *own < 1:
		err = fmt.Errorf("it is %d; it must be at least 1", *own)
	case ofPipeline != 0 && ofPipeline != *own:
		err = fmt.Errorf("it is %d, but the pipeline has %d; give only one of them", *own, ofPipeline)
	}
	return f.At("microbatches", Whole, err)
}

func (f *File) readPrecision() error {
	compute, errCompute := parsePrecision("compute", f.spec.Precision.GetCompute())
	reduce, errReduce := parsePrecision("reduce", f.spec.Precision.GetReduce())
	f.Precision = Precision{compute, reduce}
	return f.At("precision", Whole, cmp.Or(errCompute, errReduce))
}

func parsePrecision(key, text string) (program.DType, error) {
	allowed := []program.DType{"", program.BFloat16, program.Float16, program.Float32, program.Float64}
	if !slices.Contains(allowed, program.DType(text)) {
		return "", fmt.Errorf("%s is %q; use bfloat16, float16, float32 or float64", key, text)
	}
	return program.DType(text), nil
}

// CheckCompute refuses a dtype to compute in that the plan would not apply.
func (f *File) CheckCompute(completing bool) error {
	compute := f.Precision.Compute
	if compute == "" {
		return nil
	}
	if !completing {
		err := errors.New("compute changes the program's types, so it cannot be stored as stated")
		return f.At("precision", Whole, err)
	}
	for _, v := range f.Tensors {
		if (v.Role == "" || v.Role == program.Parameter) && v.DType.IsFloat() && v.DType != compute {
			return f.At("precision", Whole, fmt.Errorf("compute does not convert the declared tensor %q; "+
				"declare it as %s, or as state or a buffer", v.Name, compute))
		}
	}
	return nil
}
