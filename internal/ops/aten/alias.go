package aten

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/flat"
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
