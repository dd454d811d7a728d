package gputest_test

import (
	"testing"

	"github.com/distattr/distattrd/gpu/gputest"
)

func TestConformance(t *testing.T) { gputest.EachBackend(t, 1<<30, gputest.TestDevice) }

func TestStandInsAreSeparate(t *testing.T) {
	a, b := gputest.NewStandIn(t, gputest.Options{}), gputest.NewStandIn(t, gputest.Options{Memory: 1 << 30})
	a.Open(t, 0)
	if a.CallsTo("cuInit") != 1 || b.Calls() != 0 {
		t.Errorf("%d calls to the first's cuInit and %d to the second, want 1 and 0", a.CallsTo("cuInit"), b.Calls())
	}
	if got := b.Open(t, 0).Info().Memory; got != 1<<30 {
		t.Errorf("the second has %d bytes", got)
	}
}
