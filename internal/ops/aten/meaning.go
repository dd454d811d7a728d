package aten

import (
	"math"
	"strings"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/rule"
)

// meaning says what an op computes, if some region is found by that.
func meaning(op *flat.Op) rule.Meaning {
	name, _, _ := strings.Cut(strings.TrimPrefix(op.Type, "aten."), ".")
	switch op.Type {
	case groupedFallback:
		name = "_grouped_mm"
	case quantizedGrouped:
		return rule.Meaning{Does: rule.MultipliesGroups}
	case attentionKernel:
		return rule.Meaning{Does: rule.Attends}
	case softmaxKernel:
		return rule.Meaning{Does: rule.Normalizes}
	}
	// A missing argument has its default, and one that is no whole number matches nothing.
	number := func(name string, otherwise int64) int64 {
		switch value := op.Attrs[name].(type) {
		case nil:
			return otherwise
		case int64:
			return value
		}
		return math.MinInt64
	}
	if verb := verbOf(strings.TrimSuffix(name, "_"), op, number); verb.Does != 0 {
		return verb
	}
	if strings.Contains(name, "scaled_dot_product_") && strings.HasSuffix(name, "_backward") {
		return rule.Meaning{Does: rule.AttendsBackward}
	}
	if strings.Contains(name, "scaled_dot_product_") {
		return rule.Meaning{Does: rule.Attends}
	}
	return rule.Meaning{}
}

func verbOf(name string, op *flat.Op, number func(name string, otherwise int64) int64) rule.Meaning {
	var m rule.Meaning
	holds := true
	switch name {
	case "sort", "argsort":
		m.Does = rule.Sorts
		holds = op.Attrs["descending"] != true
	case "floor_divide", "div":
		m = rule.Meaning{Does: rule.FloorDivides, Number: number("other", 0)}
		holds = m.Number > 0 && (name == "floor_divide" || op.Attrs["rounding_mode"] != nil)
	case "clamp", "clamp_max", "clip":
		m = rule.Meaning{Does: rule.Caps, Number: number("max", -1)}
		holds = len(op.In) == 1 && number("min", 0) == 0
	case "add":
		m.Does = rule.AddsZero
		holds = len(op.In) == 1 && number("other", 1) == 0
	case "histc":
		m.Does = rule.Counts
		bins, top := number("bins", 100), number("max", 0)
		holds = number("min", 0) == 0 && top > 0 && (top == bins || top == bins-1)
	case "cumsum":
		m.Does = rule.Accumulates
	case "arange":
		m = rule.Meaning{Does: rule.Enumerates, Attr: "end"}
		holds = len(op.In) == 0 && number("start", 0) == 0 && number("step", 1) == 1
	case "index_put", "index_copy", "scatter":
		m.Does = rule.Overwrites
		holds = op.Attrs["accumulate"] != true && op.Attrs["reduce"] == nil
	case "_grouped_mm":
		m.Does = rule.MultipliesGroups
		holds = len(op.In) == 3 && op.Inputs[2].Name == "offs"
	case "bmm", "matmul":
		m.Does = rule.Multiplies
	case "softmax", "_softmax", "_safe_softmax":
		m.Does = rule.Normalizes
	}
	if !holds {
		return rule.Meaning{}
	}
	return m
}
