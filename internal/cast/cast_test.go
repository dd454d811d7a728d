package cast

import (
	"bytes"
	"math"
	"testing"

	"github.com/distattr/distattrd/program"
)

// Every finite code must survive a round trip, and a value between two codes
// must go to the nearer, or to the even one.
func TestRoundsToNearestEven(t *testing.T) {
	for dtype, largest := range map[program.DType]float32{
		program.Float16: 65504, program.BFloat16: 0x1.fep127, program.Float8E4M3FN: 448,
		program.Float8E5M2: 57344, program.Float8E4M3FNUZ: 240, program.Float8E5M2FNUZ: 57344,
	} {
		c := floats[dtype]
		decode := func(code int) float32 { return c.decode(le.AppendUint16(nil, uint16(code))) }
		encode := func(f float32) int {
			b := make([]byte, 2)
			c.encode(b, f)
			return int(le.Uint16(b))
		}
		code := 0
		for ; decode(code) < largest; code++ {
			low, high := decode(code), decode(code+1)
			middle := low + (high-low)/2
			got := [...]int{encode(low), encode(math.Nextafter32(middle, low)), encode(middle), encode(math.Nextafter32(middle, high))}
			if got != [...]int{code, code, code + code%2, code + 1} || decode(encode(-high)) != -high {
				t.Fatalf("%s: between %g and %g, code %#x, got %#x", dtype, low, high, code, got)
			}
		}
		nan, over := decode(encode(float32(math.NaN()))), float64(decode(encode(math.MaxFloat32)))
		if decode(code) != largest || !math.IsNaN(float64(nan)) || !math.IsInf(over, 1) && !math.IsNaN(over) {
			t.Errorf("%s: the largest is %g, NaN becomes %g and an overflow %g", dtype, decode(code), nan, over)
		}
	}
}

func TestIntegers(t *testing.T) {
	for _, c := range []struct {
		to, from  program.DType
		src, want []byte
	}{
		{program.Int16, program.Int8, []byte{0xfe, 3}, []byte{0xfe, 0xff, 3, 0}},
		{program.Int16, program.Uint8, []byte{0xfe}, []byte{0xfe, 0}},
		{program.Int8, program.Int16, []byte{0xfe, 0xff, 1, 1}, []byte{0xfe, 1}},
	} {
		convert, _ := New(c.to, c.from)
		got := make([]byte, len(c.want))
		if convert(got, c.src, c.from.Bits()/8); !bytes.Equal(got, c.want) {
			t.Errorf("%s %v as %s is %v", c.from, c.src, c.to, got)
		}
	}
	if _, err := New(program.Int8, program.Float32); err == nil {
		t.Error("a float was cast to an integer")
	}
}
