package glob

import (
	"fmt"
	"testing"
)

func TestCapture(t *testing.T) {
	for _, c := range [][3]string{
		{"*.{q,k}_proj.weight", "a.b.k_proj.weight", "[a.b] true"}, {"*.{q,k}_proj.weight", "a.v_proj.weight", "[] false"},
		{"l.{8..11}.*", "l.10.w", "[w] true"}, {"l.{8..11}.*", "l.1.w", "[] false"}, {"a*a", "a", "[] false"},
		{"{a,b{c,}}*.*", "bx.y.z", "[x y.z] true"}, {"w[0]?", "w[0]?", "[] true"},
		{"a_{3..127..7}", "a_122", "[] true"}, {"a_{3..127..7}", "a_127", "[] false"}, {"a_{1,4..8..2}", "a_8", "[] true"},
		{"{1..5..0}", "1..5..0", "[] true"}, {"{1..5..}", "1", "[] false"},
	} {
		p, err := Compile(nil, c[0])
		if got := fmt.Sprintln(p.Capture(nil, c[1])); err != nil || got != c[2]+"\n" {
			t.Errorf("%s on %s: got %s%v", c[0], c[1], got, err)
		}
	}
	for _, text := range []string{"", "{a", "a}", "{0..99}{0..99}"} {
		if _, err := Compile(nil, text); err == nil {
			t.Errorf("%q is accepted", text)
		}
	}
}
