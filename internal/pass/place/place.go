// Package place gives every tensor its place: its type with a sharding on a mesh.
package place

import (
	"fmt"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/pass/annotate"
	"github.com/distattr/distattrd/internal/pass/declare"
	"github.com/distattr/distattrd/internal/pass/spmd"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/sharded"
)

// An Input is the tensors with what is stated about them, and what follows from that.
type Input struct {
	Tensors *declare.Result
	Stated  *annotate.Result
	// Solution is nil for a plan that is as stated.
	Solution *spmd.Result
	File     *planfile.File
}

// Run places the tensors. A stated sharding keeps its spelling, and a tensor
// that has neither that nor a solution is replicated.
func Run(work *budget.Meter, in Input) (sharded.Tensors, error) {
	in.Tensors.Flat.Charge(work)
	p := &placer{
		Input:  in,
		table:  sharded.Table{Meshes: in.Stated.Meshes}.Extend(work, in.File.Prices),
		stated: map[statedKey]int32{},
	}
	places := make([]int32, in.Tensors.Count())
	for v := range in.Tensors.Count() {
		id, err := p.place(v)
		if err != nil {
			return sharded.Tensors{}, fmt.Errorf("tensor %q: %w", in.Tensors.Name(v), err)
		}
		places[v] = id
	}
	return sharded.Tensors{
		Roster:    in.Tensors.Roster,
		Table:     p.table.Table,
		VarPlaces: places,
		Origins:   in.Stated.Origins,
	}, nil
}

type placer struct {
	Input
	table *sharded.Builder
	// stated remembers the places of tensors that share a statement and a solved layout.
	stated map[statedKey]int32
}

type statedKey struct {
	statement *annotate.Tensor
	layout    *spmd.Layout
}

func (p *placer) place(v int32) (int32, error) {
	t, statement := p.Tensors.TypeOf(v), p.Stated.Tensors[v]
	switch {
	case p.Solution != nil && p.Tensors.Extra(v) == nil:
		return p.placeSolved(t, statement, &p.Solution.Layouts[p.Solution.Vars[v]])
	case statement == nil || statement.Mesh < 0:
		return p.table.Place(t, 0, distattr.Replicated(len(t.Shape)))
	case p.Solution == nil:
		return p.table.Place(t, statement.Mesh, statement.Sharding)
	}
	return p.table.Place(t, statement.Mesh, sharded.FillAuto(statement.Sharding, distattr.Sharding{}))
}

func (p *placer) placeSolved(t flat.Type, statement *annotate.Tensor, solved *spmd.Layout) (int32, error) {
	if statement == nil {
		return p.table.PlaceShared(t, solved.Mesh, &solved.Sharding)
	}
	key := statedKey{statement, solved}
	if id, ok := p.stated[key]; ok {
		return id, nil
	}
	id, err := p.table.Place(t, solved.Mesh, sharded.FillAuto(statement.Sharding, solved.Sharding))
	if err == nil {
		p.stated[key] = id
	}
	return id, err
}
