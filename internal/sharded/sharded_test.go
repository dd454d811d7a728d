package sharded_test

import (
	"fmt"
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/plantest"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
)

func TestWithoutOptimizerKeepsDeclaredTensors(t *testing.T) {
	g := plantest.Finished(t, plantest.MLP(), `{mesh: tp=2, optimizer: sgd, tensors: {cache: "buffer f32[4]"}}`).Graph
	bare := g.WithoutOptimizer()
	_, hasCache := bare.Find("cache")
	_, hasGradient := bare.Find("up.grad")
	// The program has six variables, and each of its two weights gets a gradient and a momentum.
	if got, want := fmt.Sprint(g.Count(), bare.Count(), len(bare.VarPlaces), hasCache, hasGradient), "11 7 7 true false"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestAddingToACloneLeavesTheOriginal(t *testing.T) {
	original := plantest.Finished(t, plantest.MLP(), "mesh: tp=2").Tensors
	for i, name := range []string{"first", "second"} {
		clone := original.Clone()
		table := clone.Extend(nil, cost.Model{})
		id, err := table.Place(flat.Type{DType: program.Int8, Shape: []int64{int64(i + 1)}}, 0, distattr.Replicated(1))
		if err != nil {
			t.Fatal(err)
		}
		clone.Table = table.Table
		v, err := clone.Add(nil, flat.Extra{Name: name, Role: program.State.String()}, id)
		if _, leaked := original.Find(name); err != nil || leaked || v != 6 || clone.PlaceOf(v).Bytes != int64(i+1) {
			t.Errorf("%s is tensor %d, with the error %v; in the original: %v", name, v, err, leaked)
		}
		if _, err := clone.Add(nil, flat.Extra{Name: "up"}, id); err == nil || len(clone.VarPlaces) != 7 {
			t.Errorf("a taken name gives the error %v, and leaves %d places", err, len(clone.VarPlaces))
		}
	}
}

func TestASharedShardingMayServeSeveralTypes(t *testing.T) {
	table := sharded.Table{Meshes: distattr.Meshes{mesh.MustParse("tp=2")}}.Extend(nil, cost.Model{})
	s := distattr.Replicated(1)
	for _, typ := range []flat.Type{
		{DType: program.Int8, Shape: []int64{4}},
		{DType: program.Int32, Shape: []int64{4}},
		{DType: program.Int32, Shape: []int64{5}},
	} {
		id, err := table.PlaceShared(typ, 0, &s)
		if err != nil || table.Places[id].Bytes != typ.DType.Bytes(typ.Shape[0]) {
			t.Errorf("%v has the place %v, with the error %v", typ, table.Places[id], err)
		}
	}
}
