package memory

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/mesh"
)

// A rankSet is the ranks that belong to the same meshes.
type rankSet struct {
	meshes []int32
	// Where the set is a whole mesh, whole is that mesh; otherwise ids lists it.
	whole mesh.Mesh
	ids   []int
}

func (s rankSet) size() int { return s.whole.Size() + len(s.ids) }

func (s rankSet) text() string {
	if s.ids != nil {
		return mesh.FormatIDs(s.ids)
	}
	return s.whole.IDsText()
}

func (s rankSet) id(i int) int {
	if s.ids != nil {
		return s.ids[i]
	}
	return s.whole.ID(i)
}

// rankSets goes through the ranks one by one only if the program brought meshes of its own.
func (l *planner) rankSets() (sets []rankSet) {
	table := &l.Program.Table
	if !l.Stated.OwnMeshes {
		wholes := l.Stated.StageMeshes
		if wholes == nil {
			wholes = []int32{0}
		}
		for _, m := range wholes {
			l.work.Spend(budget.Ranks, table.MeshesOfSteps())
			sets = append(sets, rankSet{meshes: table.MeshesOf(table.Meshes[m].ID(0)), whole: table.Meshes[m]})
		}
		return sets
	}
	index := map[string]int{}
	for _, id := range table.Ranks(l.work) {
		l.work.Spend(budget.Ranks, table.MeshesOfSteps())
		meshes := table.MeshesOf(id)
		key := string(meshes)
		if _, ok := index[key]; !ok {
			l.work.Hold(budget.Ranks, 1000+16*len(meshes))
			index[key] = len(sets)
			sets = append(sets, rankSet{meshes: meshes})
		}
		sets[index[key]].ids = append(sets[index[key]].ids, id)
	}
	return sets
}
