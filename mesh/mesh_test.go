package mesh_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/mesh"
)

func Example() {
	m := mesh.MustParse("pp=2,dp=2,tp=2@8-15")
	coords, _ := m.Coords(13)
	group, _ := m.Group(13, "dp")
	stage, _ := m.Sub("pp", 1)
	fmt.Println(coords, group, stage)
	// Output: [1 0 1] [13 15] pp=1,dp=2,tp=2@12-15
}

func TestSpellings(t *testing.T) {
	for text, want := range map[string]string{
		" dp = 2, tp = 4 ":                  "dp=2,tp=4",
		"{dp: 2, tp: 4}":                    "dp=2,tp=4",
		"x=4@0-3":                           "x=4",
		"x=4@3,1,8-9":                       "x=4@3,1,8-9",
		`sdy.mesh @mesh = <["a"=2, "b"=1]>`: "a=2,b=1",
		`sdy.mesh @mesh = <["a"=2], device_ids=[1, 0]>`: "a=2@1,0",
	} {
		m, err := mesh.Parse(text)
		if err != nil || m.String() != want {
			t.Errorf("%s: got %s, %v; want %s", text, m, err, want)
		}
		if back, err := mesh.FromProto(m.Proto()); err != nil || !back.Equal(m) {
			t.Errorf("%s: protobuf gives %s, %v", text, back, err)
		}
	}
}

func TestRefusals(t *testing.T) {
	for text, want := range map[string]string{
		"":                         "is not NAME=SIZE",
		"dp":                       `"dp" is not NAME=SIZE`,
		"dp=0":                     "must be at least 1",
		"dp=2,dp=2":                "named twice",
		"auto=2":                   "cannot name an axis",
		"3=2":                      "cannot name an axis",
		"a=4096,b=4096":            "past the limit",
		"a=99999999999999999999":   "is not NAME=SIZE",
		"a=2@1,1":                  "ids must be distinct",
		"a=2@1-3":                  "has 2 processes, but 3",
		"a=2@3-1":                  "rising range",
		"a=2@-1,0":                 "neither an id",
		"a=2@0-2000000000":         "past the limit",
		"a=2@2147483647,999999999": "",
	} {
		if _, err := mesh.Parse(text); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

// Sub-meshes of a default mesh keep no list of ids, so hold them against ones that do.
func TestSubMeshes(t *testing.T) {
	for _, text := range []string{"a=3,b=1,c=4,d=2@5-28", "a=2,c=4@9,3,0,7,1,12,2,4"} {
		m := mesh.MustParse(text)
		for a, axis := range m.Axes() {
			for _, coords := range [][]int{{axis.Size - 1}, {0, axis.Size - 1}} {
				coords = slices.Compact(coords)
				want := slices.DeleteFunc(m.ProcessIDs(), func(id int) bool {
					at, _ := m.Coords(id)
					return !slices.Contains(coords, at[a])
				})
				sub, err := m.Sub(axis.Name, coords...)
				if err != nil || !slices.Equal(sub.ProcessIDs(), want) || !sub.Equal(mesh.MustParse(sub.String())) {
					t.Fatalf("%s at %s=%v: got %s, %v; want %v", m, axis.Name, coords, sub, err, want)
				}
				for id := -1; id < 32; id++ {
					if position, ok := sub.Position(id); ok != slices.Contains(want, id) || ok && want[position] != id {
						t.Errorf("%s: position of %d is %d, %t", sub, id, position, ok)
					}
				}
			}
		}
	}
}

func TestEqualityCountsNamesAndOrder(t *testing.T) {
	m := mesh.MustParse("x=2")
	if m.Equal(mesh.MustParse("y=2")) || m.Equal(mesh.MustParse("x=2@1,0")) || m.Equal(mesh.Mesh{}) || !m.Equal(mesh.MustParse("x=2@0,1")) {
		t.Error("meshes compare wrongly")
	}
}
