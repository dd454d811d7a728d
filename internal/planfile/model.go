package planfile

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// The values of the keys under model.
const (
	TaskForward = "forward"
	TaskTrain   = "train"
	TaskDecode  = "decode"

	AttentionFused   = "fused"
	AttentionUnfused = "unfused"

	LossFloat32 = "float32"
	LossFused   = "fused"
)

// A Model says which graph to build from a Hugging Face config. Its defaults are filled in.
type Model struct {
	// Task also says, of any graph, whether it is one token's step.
	Task, Attention, Loss string
	// Quantised says that the config's quantisation applies, if it has any.
	Quantised bool
}

func (r *specReader) model(n *yaml.Node) {
	m := &distattrv1.Model{}
	r.spec.Model = m
	if n.Kind == yaml.ScalarNode {
		m.Task = n.Value
		return
	}
	r.fields(n, "model", readers{
		"task":      func(n *yaml.Node) { m.Task = r.text(n) },
		"attention": func(n *yaml.Node) { m.Attention = r.text(n) },
		"loss":      func(n *yaml.Node) { m.Loss = r.text(n) },
		"quantised": func(n *yaml.Node) { m.Quantised = new(r.boolean(n)) },
	})
}

// ReadModel returns all that a config's graph depends on: the model, and the dtype to compute in or "".
// spec may be nil.
func ReadModel(spec *distattrv1.Spec) (Model, program.DType, error) {
	f := &File{spec: cmp.Or(spec, &distattrv1.Spec{})}
	err := cmp.Or(f.readModel(), f.readPrecision())
	return f.Model, f.Precision.Compute, err
}

func (f *File) readModel() error {
	stated, task := f.spec.Model, TaskForward
	if f.spec.Optimizer != nil {
		task = TaskTrain
	}
	m := Model{
		Task:      cmp.Or(stated.GetTask(), task),
		Attention: cmp.Or(stated.GetAttention(), AttentionFused),
		Loss:      cmp.Or(stated.GetLoss(), LossFloat32),
	}
	m.Quantised = m.Task != TaskTrain
	if stated != nil && stated.Quantised != nil {
		m.Quantised = *stated.Quantised
	}
	f.Model = m
	err := cmp.Or(
		checkChoice("task", m.Task, TaskForward, TaskTrain, TaskDecode),
		checkChoice("attention", m.Attention, AttentionFused, AttentionUnfused),
		checkChoice("loss", m.Loss, LossFloat32, LossFused),
	)
	if m.Task == TaskDecode && f.spec.Optimizer != nil {
		err = errors.New("decoding trains nothing; remove the task or the optimizer")
	}
	return f.At("model", Whole, err)
}

func checkChoice(key, value string, choices ...string) error {
	if slices.Contains(choices, value) {
		return nil
	}
	last := len(choices) - 1
	return fmt.Errorf("no %s %.100q%s; use %s or %s",
		key, value, suggest.Hint(value, choices), strings.Join(choices[:last], ", "), choices[last])
}

// CheckBuild compares the file with how its program was built, which is nil for any but a config's.
// It refuses a file that asks for another graph, and returns warnings.
func (f *File) CheckBuild(built *program.Build) ([]string, error) {
	if built == nil {
		return f.idleModelKeys(), nil
	}
	const again = "; build it again from the config, with this plan file"
	stated := f.spec.Model
	for _, key := range []struct{ name, stated, built string }{
		{"task", stated.GetTask(), built.Task},
		{"attention", stated.GetAttention(), built.Attention},
		{"loss", stated.GetLoss(), built.Loss},
	} {
		if key.stated != "" && key.stated != key.built {
			err := fmt.Errorf("%s is %s, but the graph was built with %.100q%s", key.name, key.stated, key.built, again)
			return nil, f.At("model", Whole, err)
		}
	}
	if stated != nil && stated.Quantised != nil && *stated.Quantised != built.Quantised {
		err := errors.New("the graph was built with quantised: " + strconv.FormatBool(built.Quantised) + again)
		return nil, f.At("model", Whole, err)
	}
	if built.Task == TaskDecode && f.spec.Optimizer != nil {
		return nil, f.At("optimizer", Whole, errors.New("the graph was built for decoding, which trains nothing"+again))
	}
	if built.Task == TaskDecode && f.Model.Task != TaskDecode {
		return nil, f.At("model", Whole, errors.New("the graph was built for decoding; add model: {task: decode}"))
	}
	if built.Compute != "" && built.Compute != f.Precision.Compute {
		err := fmt.Errorf("the graph was built with compute: %.100s%s", built.Compute, again)
		return nil, f.At("precision", Whole, err)
	}
	warnings := slices.Clone(built.Notes)
	switch {
	case built.Task == TaskForward && f.Model.Task == TaskTrain:
		warnings = append(warnings, "model: the graph was built for the forward pass, and has no loss"+again)
	case built.Task == TaskTrain && f.spec.Optimizer == nil:
		warnings = append(warnings, "model: the graph was built for training, but without an optimizer only "+
			"the forward pass and the loss are planned; add a line such as optimizer: adamw")
	case built.Task != TaskTrain && stated.GetLoss() != "":
		warnings = append(warnings, "model.loss has no effect: only the task train has a loss")
	}
	return warnings, nil
}

// idleModelKeys warns of the keys that only a config heeds.
func (f *File) idleModelKeys() (warnings []string) {
	stated := f.spec.Model
	if stated == nil {
		return nil
	}
	for _, key := range []struct {
		name  string
		given bool
	}{
		{"task", stated.Task != "" && stated.Task != TaskDecode},
		{"attention", stated.Attention != ""},
		{"loss", stated.Loss != ""},
		{"quantised", stated.Quantised != nil},
	} {
		if key.given {
			warnings = append(warnings, "model."+key.name+" has no effect: the graph does not come from a config.json")
		}
	}
	return warnings
}
