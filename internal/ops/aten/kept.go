package aten

import (
	"strings"

	"github.com/distattr/distattrd/internal/rule"
)

// defineKept names the ops for which PyTorch's autograd keeps something other than their inputs.
func defineKept(t table) {
	keeping := func(keeps rule.Keeps, names string) {
		for name := range strings.FieldsSeq(names) {
			t.builders.Keeping(keeps, "aten."+name)
		}
	}
	keeping(rule.KeepsOutput, `exp exp2 expm1 reciprocal relu rsqrt sigmoid sqrt tan tanh
		softmax _softmax _safe_softmax log_softmax _log_softmax`)
	keeping(rule.KeepsInputsAndOutput, `scaled_dot_product_attention amax amin logsumexp prod std linalg_vector_norm
		_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
		_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention`)
	keeping(rule.KeepsNothing, `add sub rsub copy fill cumsum flip roll tril triu pad constant_pad_nd broadcast_tensors
		view_as_real view_as_complex upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
		upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d`)
	keeping(rule.KeepsSoftmax, "cross_entropy_loss")
	keeping(rule.KeepsMask, "dropout native_dropout")
}
