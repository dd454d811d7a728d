package strict

import (
	"fmt"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// cutBatchesOfOne warns of inputs that are stated to be cut along a dim of size 1, as happens to a model that was
// exported on one sample.
func cutBatchesOfOne(work *budget.Meter, t *sharded.Tensors) []string {
	found := alike{first: map[string]string{}, counts: map[string]int{}}
	dims := map[int32]int{} // by place
	for v := range int32(len(t.Flat.Vars)) {
		if t.Flat.Vars[v].Role != program.Input || t.Origins[v] == sharded.ByNobody {
			continue
		}
		id := t.VarPlaces[v]
		if _, known := dims[id]; !known {
			dims[id] = cutDimOfOne(work, t.PlaceOf(v))
		}
		if dims[id] >= 0 {
			found.add("", t.Name(v), fmt.Sprintf("dim %d has size 1, so its cut leaves some ranks nothing to do; "+
				"if that is the batch, export the model with a larger or a symbolic one", dims[id]))
		}
	}
	return found.texts()
}

// cutDimOfOne returns a dim of size 1 that some rank lacks, or -1.
func cutDimOfOne(work *budget.Meter, p *sharded.Place) int {
	for dim, size := range p.Shape {
		if size != 1 || p.Layout == nil || len(p.Sharding.Dims[dim].Cuts) == 0 {
			continue
		}
		if smallest, _ := metered.Bounds(work, p.Layout); smallest[dim] == 0 {
			return dim
		}
	}
	return -1
}
