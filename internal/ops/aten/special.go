package aten

import (
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

// defineSpecial adds the element-wise ops beyond a network's usual ones: special functions and complex numbers.
func defineSpecial(t table) {
	t.define(`angle complex float_power gcd heaviside i0 igamma igammac isclose isreal lcm ldexp logaddexp2 mvlgamma
		nextafter polygamma sinc special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
		special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v
		special_chebyshev_polynomial_w special_entr special_erfcx special_hermite_polynomial_h
		special_hermite_polynomial_he special_i0e special_i1 special_i1e special_laguerre_polynomial_l
		special_legendre_polynomial_p special_log_ndtr special_modified_bessel_i0 special_modified_bessel_i1
		special_modified_bessel_k0 special_modified_bessel_k1 special_ndtr special_ndtri special_polygamma
		special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t
		special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v
		special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0 special_xlog1py special_zeta`, pointwise)
	t.define("deg2rad rad2deg conj_physical", func(c *ops.Call) {
		pointwise(c)
		c.LinearInDividend()
	})
	t.define("frexp", func(c *ops.Call) { giveBatch(c, c.BindNew(0)) })
	t.define("prelu", func(c *ops.Call) {
		dims := c.Along()
		if c.Rank(1) == 1 && c.Shape(1)[0] > 1 {
			c.Bind(1, dims[1])
		}
	})
	t.define("special_softmax special_log_softmax", func(c *ops.Call) { along(c, c.AttrDim("dim", -1)) })
	t.define("positive", (*ops.Call).Identity)
	// These copy only a tensor that is marked as conjugated or negated, which an export does not show.
	t.define("resolve_conj resolve_neg", func(c *ops.Call) { c.GiveMoved(rule.Copies, c.BindNew(0)) })
	t.define("real imag", func(c *ops.Call) {
		c.Give(0, outType(c), c.BindNew(0)...)
		c.View = rule.Strided
	})
}

// otherNames pairs the second names that PyTorch has for ops with their first. Both take the same arguments.
var otherNames = map[string]string{
	"absolute": "abs", "arccos": "acos", "arccosh": "acosh", "arcsin": "asin", "arcsinh": "asinh", "arctan": "atan",
	"arctan2": "atan2", "arctanh": "atanh", "concatenate": "cat", "det": "linalg_det", "divide": "div", "fix": "trunc",
	"ger": "outer", "greater": "gt", "greater_equal": "ge", "inverse": "linalg_inv", "less": "lt", "less_equal": "le",
	"linalg_matmul": "matmul", "linalg_matrix_exp": "matrix_exp", "matrix_power": "linalg_matrix_power",
	"moveaxis": "movedim", "multiply": "mul", "negative": "neg", "not_equal": "ne", "row_stack": "vstack",
	"orgqr": "linalg_householder_product", "slogdet": "linalg_slogdet", "special_digamma": "digamma",
	"special_erf": "erf", "special_erfc": "erfc", "special_erfinv": "erfinv", "special_exp2": "exp2",
	"special_expit": "sigmoid", "special_expm1": "expm1", "special_gammainc": "igamma", "special_gammaincc": "igammac",
	"special_gammaln": "lgamma", "special_i0": "i0", "special_log1p": "log1p", "special_logit": "logit",
	"special_logsumexp": "logsumexp", "special_multigammaln": "mvlgamma", "special_psi": "digamma",
	"special_round": "round", "special_sinc": "sinc", "special_xlogy": "xlogy", "subtract": "sub",
	"swapdims": "transpose", "adjoint": "mH",
}
