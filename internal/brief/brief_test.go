package brief_test

import (
	"testing"

	"github.com/distattr/distattrd/internal/brief"
)

func TestIDsAreNotCutInTwo(t *testing.T) {
	for _, c := range []struct {
		list string
		most int
		want string
	}{
		{"53,55,57", 8, "53,55,57"},
		{"53,55,57", 7, "53,55,…"},
		{"53,55,57", 5, "53,…"},
		{"0-3,128-255", 9, "0-3,…"},
		{"tp=2@100,200", 7, "tp=2@…"},
	} {
		if got := brief.IDs(c.list, c.most); got != c.want {
			t.Errorf("%q in %d bytes is %q, want %q", c.list, c.most, got, c.want)
		}
	}
}
