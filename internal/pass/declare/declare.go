// Package declare adds a plan file's own tensors to those of the program.
package declare

import (
	"cmp"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/program"
)

// A Result is all the tensors that a plan file can speak of, with their types.
type Result struct {
	*flat.Roster
	typeOfVar func(v int32) flat.Type
	declared  []*program.Var
}

// TypeOf returns tensor v's type.
func (r *Result) TypeOf(v int32) flat.Type {
	if i := int(v) - len(r.Flat.Vars); i >= 0 {
		return flat.Type{DType: r.declared[i].DType, Shape: r.declared[i].Shape}
	}
	return r.typeOfVar(v)
}

// Run lists the tensors. typeOf gives the types of the graph's variables.
func Run(work *budget.Meter, g *flat.Graph, typeOf func(v int32) flat.Type, file *planfile.File) (*Result, error) {
	// With no model, the declared tensors are the model. Beside one, they are its caches.
	usualRole := program.State
	if len(g.Vars) == 0 {
		usualRole = program.Parameter
	}
	roster := flat.NewRoster(g, nil, file.Optimizer != nil)
	for i, v := range file.Tensors {
		extra := flat.Extra{Name: v.Name, Role: cmp.Or(v.Role, usualRole).String()}
		if _, err := roster.Add(work, extra); err != nil {
			return nil, file.At("tensors", i, err)
		}
	}
	return &Result{roster, typeOf, file.Tensors}, nil
}
