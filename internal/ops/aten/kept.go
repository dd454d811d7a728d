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
	keeping(rule.KeepsOutput, `cholesky linalg_cholesky linalg_cholesky_ex linalg_inv linalg_inv_ex
		linalg_tensorinv polar special_log_softmax special_ndtri special_softmax`)
	keeping(rule.KeepsInputsAndOutput, `cdist cholesky_inverse cholesky_solve copysign cumprod dist float_power
		hypot index_reduce linalg_det linalg_householder_product linalg_lu_solve linalg_pinv linalg_slogdet
		linalg_solve linalg_solve_ex linalg_solve_triangular logcumsumexp lu_solve ormqr pdist pinverse
		scatter_reduce segment_reduce sgn special_erfcx special_i0e special_i1 special_i1e special_log_ndtr std_mean
		triangular_solve`)
	keeping(rule.KeepsNothing, `_chunk_cat _upsample_bilinear2d_aa _upsample_nearest_exact1d
		_upsample_nearest_exact2d _upsample_nearest_exact3d block_diag ceil channel_shuffle column_stack diag
		diagflat diff dstack fliplr flipud floor frac hstack normal rot90 round sign split_with_sizes_copy trace
		trunc unbind_copy vstack`)
	keeping(rule.KeepsSoftmax, "cross_entropy_loss")
	keeping(rule.KeepsMask, "dropout native_dropout")
}
