package units_test

import (
	"testing"

	"github.com/distattr/distattrd/internal/units"
)

func TestFiguresHaveThreeDigits(t *testing.T) {
	for want, got := range map[string]string{
		"0s":            units.Seconds(0),
		"12ns":          units.Seconds(12e-9),
		"782µs":         units.Seconds(781.7e-6),
		"1ms":           units.Seconds(999.7e-6),
		"2.84s":         units.Seconds(2.8435),
		"100s":          units.Seconds(99.97),
		"1234s":         units.Seconds(1234.4),
		"900000000000s": units.Seconds(9e11),
		"512 FLOP":      units.FLOPs(512),
		"10.1 PFLOP":    units.FLOPs(1.0133e16),
		"0.0000123":     units.Number(1.234e-5),
		"46094":         units.Number(46094.2),
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestARateInBitsIsOneInAnyCase(t *testing.T) {
	for text, want := range map[string]float64{
		"400Gbit/s": 50e9, "400 GBit/s": 50e9, "400GBIT/s": 50e9, "400Gb/s": 50e9, "400Gbps": 50e9, "400GB/s": 400e9,
	} {
		if got, err := units.ParseRate(text); got != want {
			t.Errorf("%s: got %v and %v, want %v", text, got, err, want)
		}
	}
}
