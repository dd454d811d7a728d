package digit_test

import (
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/mesh"
)

func TestNest(t *testing.T) {
	g := digit.Grid{Mesh: mesh.MustParse("a=2,b=4")}
	dimOf := func(text string, size int64) digit.Dim {
		s, err := distattr.Parse("["+text+"]", g.Mesh, 1)
		if err != nil {
			t.Fatal(err)
		}
		return g.Of(s.Dims[0], size)
	}
	for _, c := range []struct {
		size               int64
		outer, inner, want string
	}{
		{64, "_", "b", "b"},
		{64, "a", "b", "a/b"},
		{64, "b", "a", "b/a"},
		// A batch of 8 and a sequence, flattened: the two cuts are of different digits.
		{64, "a", "b(blocks=8)", "a/b(blocks=4)"},
		{64, "b(blocks=8)", "a", "a/b(blocks=4)"},
		// A batch of 2 is used up by the first cut, so the second goes on into the sequence.
		{64, "a(blocks=2)", "b(blocks=2)", "a(blocks=2)/b(blocks=2)"},
		{10, "a", "b", "a/b"},
		{24, "16@a + 8@a", "b", "16@a/b + 8@a/b"},
		{24, "a", "16@b + 8@b", ""},
	} {
		got, ok := g.Nest(dimOf(c.outer, c.size), dimOf(c.inner, c.size), c.size)
		if ok != (c.want != "") || ok && !g.Equal(got, dimOf(c.want, c.size), c.size) {
			text := distattr.Sharding{Dims: []distattr.Dim{g.Dim(got, c.size)}}.Text(g.Mesh)
			t.Errorf("%s and then %s, of %d: got %s, %v; want %q", c.outer, c.inner, c.size, text, ok, c.want)
		}
	}
}
