// Package place gives every tensor its place: its type with a sharding on a mesh.
package place

import (
	"fmt"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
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
		solved: map[solvedKey]int32{},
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
	// solved remembers the places of tensors that share a layout, and a statement or the lack of one.
	solved map[solvedKey]int32
}

type solvedKey struct {
	statement *annotate.Tensor
	layout    int32
}

func (p *placer) place(v int32) (int32, error) {
	statement := p.Stated.Tensors[v]
	if p.Solution != nil && p.Tensors.Extra(v) == nil {
		return p.placeSolved(v, statement)
	}
	switch t := p.Tensors.TypeOf(v); {
	case statement == nil || statement.Mesh < 0:
		return p.table.Place(t, 0, distattr.Replicated(len(t.Shape)))
	case p.Solution == nil:
		return p.table.Place(t, statement.Mesh, statement.Sharding)
	default:
		return p.table.Place(t, statement.Mesh, sharded.FillAuto(statement.Sharding, distattr.Sharding{}))
	}
}

func (p *placer) placeSolved(v int32, statement *annotate.Tensor) (int32, error) {
	key := solvedKey{statement, p.Solution.Vars[v]}
	if id, ok := p.solved[key]; ok {
		return id, nil
	}
	layout := p.Solution.Layouts[key.layout]
	if statement != nil {
		layout.Sharding = sharded.FillAuto(statement.Sharding, layout.Sharding)
	}
	id, err := p.table.Place(p.Tensors.TypeOf(v), layout.Mesh, layout.Sharding)
	if err == nil {
		p.solved[key] = id
	}
	return id, err
}
