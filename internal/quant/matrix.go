package quant

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/cast"
	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/program"
)

var le = binary.LittleEndian

// A matrix is a stored tensor seen as rows of numbers, which may be packed.
type matrix struct {
	safetensors.Tensor
	rowBytes int64
	// bits is the width of a number. Narrow ones fill bytes from the lowest bit up.
	bits int64
	// down says that an int32 holds numbers of one column, and not of one row.
	down bool
	// shuffled says that each word holds its even columns, and then its odd ones, as in AWQ.
	shuffled bool
	// table gives the number for each code of up to 8 bits. convert makes float32s of wider ones.
	table   []float32
	convert cast.Func
}

// A window is some numbers of one row of a matrix, and the bytes that they came from.
type window struct {
	values []float32
	data   []byte
}

// plain returns a tensor whose elements are numbers.
func plain(t safetensors.Tensor, columns int64) (*matrix, error) {
	m := &matrix{Tensor: t, bits: int64(t.DType.Bits()), rowBytes: t.DType.Bytes(columns)}
	if t.DType == program.Int8 {
		m.table = tableOf(8, func(code int) float32 { return float32(int8(code)) })
		return m, nil
	}
	var err error
	m.convert, err = cast.New(program.Float32, t.DType)
	if err != nil {
		return nil, fmt.Errorf("%q is %s, which is no known type of number for it", t.Name, t.DType)
	}
	if m.bits == 8 {
		m.table = tableOf(8, func(code int) float32 {
			var value [4]byte
			m.convert(value[:], []byte{byte(code)}, 1)
			return math.Float32frombits(le.Uint32(value[:]))
		})
	}
	return m, nil
}

// packed returns a tensor of codes, which stand for themselves plus an offset.
func packed(t safetensors.Tensor, bits int64, offset int) *matrix {
	table := tableOf(bits, func(code int) float32 { return float32(code + offset) })
	return &matrix{Tensor: t, bits: bits, rowBytes: t.DType.Bytes(t.Shape[len(t.Shape)-1]), table: table}
}

func tableOf(bits int64, value func(code int) float32) []float32 {
	table := make([]float32, 1<<bits)
	for code := range table {
		table[code] = value(code)
	}
	return table
}

var (
	float4s = tableOf(4, func(code int) float32 {
		return []float32{0, 0.5, 1, 1.5, 2, 3, 4, 6}[code&7] * []float32{1, -1}[code>>3]
	})
	// exponents are the scales of the MX formats: powers of two.
	exponents = tableOf(8, func(code int) float32 {
		if code == 255 {
			return float32(math.NaN())
		}
		return float32(math.Ldexp(1, code-127))
	})
)

// load puts count numbers of a row, from column start on, in w.values.
func (m *matrix) load(w *window, read ReadFunc, row, start, count int64) error {
	w.values = slices.Grow(w.values[:0], int(count))[:count]
	if m.down {
		return m.loadDown(w, read, row, start)
	}
	first, stop := start, start+count
	if m.shuffled {
		first, stop = start&^7, (stop+7)&^7
	}
	from := first * m.bits / 8
	size := ceilDiv(stop*m.bits, 8) - from
	// One spare byte lets a code be read as two, and the rest takes converted floats.
	w.data = slices.Grow(w.data[:0], int(size+1+4*count))[:size+1+4*count]
	if err := read(m.Tensor, w.data[:size], row*m.rowBytes+from); err != nil {
		return err
	}
	switch {
	case m.table == nil:
		floats := w.data[size+1:]
		m.convert(floats, w.data, int(m.bits/8))
		for i := range w.values {
			w.values[i] = math.Float32frombits(le.Uint32(floats[4*i:]))
		}
	case m.bits == 8:
		table, values := (*[256]float32)(m.table), w.values
		for i, code := range w.data[:len(values)] {
			values[i] = table[code]
		}
	default:
		m.unpack(w.values, w.data, start, 8*from)
	}
	return nil
}

// unpack reads the codes of a row from column start on. data begins at bit skipped of that row.
func (m *matrix) unpack(values []float32, data []byte, start, skipped int64) {
	places := [8]int64{0, 1, 2, 3, 4, 5, 6, 7}
	if m.shuffled {
		places = [8]int64{0, 4, 1, 5, 2, 6, 3, 7}
	}
	table, bits, mask := m.table, m.bits, uint16(len(m.table)-1)
	for i := range values {
		column := start + int64(i)
		bit := (column&^7+places[column&7])*bits - skipped
		values[i] = table[le.Uint16(data[bit>>3:])>>(bit&7)&mask]
	}
}

// loadDown is load for numbers that are packed along columns. One of 3 bits may span two words.
func (m *matrix) loadDown(w *window, read ReadFunc, row, start int64) error {
	size, shift := 4*len(w.values), row*m.bits%32
	w.data = slices.Grow(w.data[:0], 2*size)[:2*size]
	low, high := w.data[:size], w.data[size:]
	at := row*m.bits/32*m.rowBytes + 4*start
	if err := read(m.Tensor, low, at); err != nil {
		return err
	}
	if shift+m.bits > 32 {
		if err := read(m.Tensor, high, at+m.rowBytes); err != nil {
			return err
		}
	}
	mask := uint64(len(m.table) - 1)
	for i := range w.values {
		words := uint64(le.Uint32(low[4*i:])) | uint64(le.Uint32(high[4*i:]))<<32
		w.values[i] = m.table[words>>shift&mask]
	}
	return nil
}
