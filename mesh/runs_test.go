package mesh_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/distattr/distattrd/mesh"
)

func TestListedIDsAgreeWithAPlainList(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	for range 2000 {
		axes := []mesh.Axis{{Name: "a", Size: 1 + r.IntN(3)}, {Name: "b", Size: 1 + r.IntN(4)}, {Name: "c", Size: 1 + r.IntN(3)}}
		var ids []int
		for size := axes[0].Size * axes[1].Size * axes[2].Size; len(ids) < size; {
			ids = append(ids, len(ids)+100*r.IntN(2)*r.IntN(2)*r.IntN(2))
		}
		m, err := mesh.New(axes, ids)
		if err != nil {
			t.Fatal(err)
		}
		coords := r.Perm(axes[1].Size)[:1+r.IntN(axes[1].Size)]
		var want []int
		for a := range axes[0].Size {
			for _, b := range coords {
				want = append(want, ids[(a*axes[1].Size+b)*axes[2].Size:][:axes[2].Size]...)
			}
		}
		sub, err := m.Sub("b", coords...)
		if err != nil || !slices.Equal(sub.ProcessIDs(), want) || sub.IDsText() != mesh.FormatIDs(want) {
			t.Fatalf("%s at b=%v: got %s, %v; want %v", m, coords, sub, err, want)
		}
		for id := -1; id < 140; id++ {
			if position, ok := sub.Position(id); ok != slices.Contains(want, id) || ok && want[position] != id {
				t.Fatalf("%s: process %d is at %d, %t", sub, id, position, ok)
			}
		}
		if again := mesh.MustParse(sub.String()); !again.Equal(sub) || !sub.Equal(again) {
			t.Fatalf("%s differs from itself", sub)
		}
		want[r.IntN(len(want))] = 1000
		if other, _ := mesh.New(sub.Axes(), want); other.Equal(sub) || sub.Equal(other) {
			t.Fatalf("%s equals %s", sub, other)
		}
	}
}

func TestRangesOfIDsAreNotListed(t *testing.T) {
	allocations := testing.AllocsPerRun(1, func() {
		m := mesh.MustParse("x=4194304@2097152-4194303,0-2097151")
		if position, _ := m.Position(5); position != 2097157 || m.IDsText() != "2097152-4194303,0-2097151" {
			t.Errorf("process 5 of %s is at %d", m, position)
		}
	})
	if allocations > 50 {
		t.Errorf("%v allocations", allocations)
	}
}
