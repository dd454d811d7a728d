package cast

import (
	"bytes"
	"crypto/sha256"
	"fmt"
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

// The digests are of what PyTorch 2.10 makes of every float16 but the NaNs, in the order of their bits.
func TestFloat8IsPyTorchs(t *testing.T) {
	var halves []byte
	for bits := range 1 << 16 {
		if bits&0x7fff <= 0x7c00 {
			halves = le.AppendUint16(halves, uint16(bits))
		}
	}
	var large []byte
	for _, f := range []float32{464, 465, -1e9, float32(math.Inf(1))} {
		large = le.AppendUint32(large, math.Float32bits(f))
	}
	for dtype, want := range map[program.DType]string{
		program.Float8E4M3FN:   "9e94bd438b3c7f38 7e7fff7f",
		program.Float8E5M2:     "5e437e2902466685 5f5ffc7c",
		program.Float8E4M3FNUZ: "d540892be70c697b 80808080",
		program.Float8E5M2FNUZ: "34eb038b68f79e26 63638080",
	} {
		all, past := make([]byte, len(halves)/2), make([]byte, len(large)/4)
		fromHalf, _ := New(dtype, program.Float16)
		fromHalf(all, halves, 2)
		fromSingle, _ := New(dtype, program.Float32)
		fromSingle(past, large, 4)
		digest := sha256.Sum256(all)
		if got := fmt.Sprintf("%x %x", digest[:8], past); got != want {
			t.Errorf("%s: got %s, want %s", dtype, got, want)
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
		convert(got, c.src, c.from.Bits()/8)
		if !bytes.Equal(got, c.want) {
			t.Errorf("%s %v as %s is %v", c.from, c.src, c.to, got)
		}
	}
	if _, err := New(program.Int8, program.Float32); err == nil {
		t.Error("a float was cast to an integer")
	}
}
