package optest

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

var shortDTypes = strings.NewReplacer("bfloat", "bf", "float", "f", "uint", "u", "int", "i")

// describe plans a program, and returns the plan or the error as a case records it.
func describe(ctx context.Context, source *program.Program, planFile string) string {
	spec, err := plan.ParseSpec([]byte(planFile))
	if err != nil {
		return "error: " + err.Error()
	}
	p, err := plan.New(ctx, source, spec)
	if err != nil {
		return "error: " + err.Error()
	}
	lines := describeOps(&p.Program().Block, "")
	previous := ""
	for _, c := range p.Collectives() {
		if c.Tensor != previous {
			lines = append(lines, c.Tensor+":")
		}
		previous = c.Tensor
		lines[len(lines)-1] += fmt.Sprintf(" %s(%s)", c.Step.Kind, strings.Join(c.Step.Axes, " "))
	}
	for _, warning := range p.Warnings() {
		lines = append(lines, "warning: "+warning)
	}
	return strings.Join(lines, "\n")
}

// describeOps returns a line for each op of a completed block, with the ops of bodies indented.
func describeOps(b *program.Block, indent string) []string {
	var lines []string
	for _, op := range b.Ops {
		var inputs, outputs []string
		for k, name := range op.InputNames() {
			inputs = append(inputs, shardingText(op.DistAttr.InputAt(k, name)))
		}
		for k, name := range op.OutputNames() {
			text := name + typeText(b.Var(name)) + " " + shardingText(op.DistAttr.OutputAt(k, name))
			outputs = append(outputs, strings.TrimSpace(text))
		}
		line := strings.Join(inputs, ", ") + " -> " + strings.Join(outputs, ", ")
		if op.DistAttr.ImplType != distattr.Default {
			line += "; " + op.DistAttr.ImplType
		}
		lines = append(lines, indent+strings.TrimSpace(line))
		for _, body := range op.Blocks {
			lines = append(lines, describeOps(body, indent+"  ")...)
		}
	}
	return lines
}

func shardingText(attr *distattr.TensorAttr) string {
	if attr == nil {
		return "-"
	}
	return attr.Sharding.Text(attr.Mesh)
}

// typeText returns a type such as " f32[4,8]", or "" for an omitted operand or one of an outer block.
func typeText(v *program.Var) string {
	if v == nil {
		return ""
	}
	var sizes []string
	for _, size := range v.Shape {
		sizes = append(sizes, strconv.FormatInt(size, 10))
	}
	if v.Unranked {
		sizes = []string{"*"}
	}
	return fmt.Sprintf(" %s[%s]", shortDTypes.Replace(string(v.DType)), strings.Join(sizes, ","))
}
