package aten

import (
	"slices"

	"github.com/distattr/distattrd/internal/ops"
)

// defineLinalg adds the factorisations, and the other functions of a batch of matrices.
func defineLinalg(t table) {
	t.define(`cholesky cholesky_inverse geqrf linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det linalg_eig
		linalg_eigh linalg_eigvals linalg_eigvalsh linalg_inv linalg_inv_ex linalg_ldl_factor linalg_ldl_factor_ex
		linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_matrix_power linalg_qr linalg_slogdet linalg_svd
		linalg_svdvals logdet _lu_with_info matrix_exp pinverse qr svd`, batched(2))
	t.define("linalg_matrix_rank linalg_pinv", batched(2, 0, 0)) // a tolerance may be given for each matrix
	t.define("linalg_householder_product lu_unpack", batched(2, 1))
	t.define("linalg_tensorinv linalg_tensorsolve", whole)
	t.define("linalg_vander", func(c *ops.Call) {
		if c.Op.Attrs["N"] == nil { // it has as many columns as rows
			batched(1)(c)
			return
		}
		giveBatch(c, c.BindNew(0))
	})
	t.define("cholesky_solve triangular_solve", solver(0, 2, 2))
	t.define("lu_solve", solver(0, 2, 2, 1))
	t.define("linalg_solve_triangular", solver(1, 2, 2))
	t.define("linalg_lu_solve linalg_ldl_solve ormqr", solver(2, 2, 1, 2))
	t.define("linalg_solve linalg_solve_ex", solve)
}

// solver returns the builder of an op that applies a matrix or its inverse to each column
// of input b, or from the right to each row. cores is as for bindBatch.
func solver(b int, cores ...int) ops.Builder {
	return func(c *ops.Call) {
		batch := bindBatch(c, cores...)
		giveBatch(c, batch)
		dims := inputDims(c, b)
		free := len(dims) - 1
		if c.AttrInt("left", 1) == 0 {
			free--
		}
		dims[free] = c.NewDim(c.Shape(b)[free])
		c.Bind(b, dims...)
		c.Give(0, outType(c), slices.Concat(batch, dims[len(dims)-2:])...)
	}
}

// solve takes B as a batch of vectors if it has one dim, or the shape of A without the last.
func solve(c *ops.Call) {
	a, b := c.Shape(0), c.Shape(1)
	if len(b) == 1 || slices.Equal(b, a[:len(a)-1]) {
		batched(2, 1)(c)
		return
	}
	if len(b) == len(a)-1 { // the shapes of some shards would pass for vectors
		whole(c)
		return
	}
	solver(1, 2, 2)(c)
}
