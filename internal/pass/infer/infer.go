// Package infer is a shim.
package infer

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
)

type Result struct{ *ops.Result }

func (r *Result) Type(v int32) flat.Type { return r.Types[r.TypeOf[v]] }

func Run(work *budget.Meter, g *flat.Graph, declared []flat.Type, custom map[string]*ops.Custom) (*Result, error) {
	r, err := ops.Infer(work.Context(), g, declared, custom)
	return &Result{r}, err
}
