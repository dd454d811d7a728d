package gputest_test

import (
	"errors"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/gputest"
)

// A test makes the driver run out of memory at its next call.
func Example() {
	_ = func(t *testing.T) {
		driver := gputest.NewStandIn(t, gputest.Options{Devices: 8})
		dev := driver.Open(t, 3)
		driver.Fail(0, 1, 2)
		if _, err := dev.Create(2 << 20); !errors.Is(err, gpu.ErrOutOfMemory) {
			t.Errorf("got %v", err)
		}
	}
}
