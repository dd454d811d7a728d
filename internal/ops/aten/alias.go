package aten

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
)

// viewOps can return their input's memory. Most say so in their schemas, and the rest are made of such ops.
var viewOps = strings.Fields(`_conj _neg_view _reshape_alias _unsafe_view adjoint alias align_to as_strided
	atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to cartesian_prod chunk conj conj_physical
	contiguous cpu cuda detach diagonal dsplit expand expand_as flatten hsplit imag linalg_diagonal mH mT matrix_H
	meshgrid moveaxis movedim narrow numpy_T permute pin_memory positive ravel real reshape reshape_as resolve_conj
	resolve_neg select slice split split_with_sizes squeeze sum_to_size swapaxes swapdims t tensor_split transpose
	unbind unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze view view_as view_as_complex
	view_as_real vsplit`)

// mayAlias reports whether an op can return its input, or a view of it.
func mayAlias(op *flat.Op) bool {
	name, isATen := strings.CutPrefix(op.Type, "aten.")
	name, _, _ = strings.Cut(name, ".")
	switch {
	case !isATen:
		return false
	case name == "einsum":
		return len(op.In) == 1
	case slices.Contains([]string{"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}, name):
		return op.Attrs["train"] == false || op.Attrs["p"] == 0.0
	}
	return slices.Contains(viewOps, name)
}

// outOverloads write into arguments, although their names do not end in "out".
var outOverloads = strings.Fields("values values_stable dim_values dim_max dim_min grad_input output")

// hasOut reports whether an op writes its results into its last arguments, as "aten.mul.out" does.
func hasOut(opType string) bool {
	parts := strings.Split(opType, ".")
	if len(parts) != 3 || parts[0] != "aten" {
		return false
	}
	return strings.HasSuffix("_"+parts[2], "_out") || slices.Contains(outOverloads, parts[2])
}

// updates returns the arguments out of an op, or what one in place that gives nothing may write into.
// That is the first list of a _foreach op, and any input of another, such as a fused optimiser's step.
func updates(op *flat.Op) (inputs []int) {
	switch {
	case hasOut(op.Type):
		inputs = ops.Operands(op.Inputs, "out*")
		if len(inputs) == 0 {
			inputs = ops.Span(max(len(op.In)-len(op.Out), 0), len(op.In))
		}
	case !inPlace(op.Type) || len(op.In) == 0 || len(op.Out) > 0 && op.Out[0] >= 0:
	case strings.HasPrefix(op.Type, "aten._foreach_"):
		inputs = ops.Span(0, len(op.Inputs[0].Vars))
	default:
		inputs = ops.Span(0, len(op.In))
	}
	return slices.DeleteFunc(inputs, func(k int) bool { return k < 0 || op.In[k] < 0 })
}
