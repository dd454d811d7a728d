package gputest

import (
	"bytes"
	"math"

	"github.com/distattr/distattrd/gpu"
)

func (f *fixture) rowStream() gpu.RowStream {
	f.Helper()
	s, ok := f.stream().(gpu.RowStream)
	if !ok {
		f.Skip("the device's streams do not copy rows")
	}
	return s
}

// withRows returns dst as a copy of rows from src would leave it.
func withRows(dst, src []byte, r gpu.Rows) []byte {
	out := bytes.Clone(dst)
	for row := range r.Height {
		for i := range r.Width {
			out[row*r.DstPitch+i] = src[row*r.SrcPitch+i]
		}
	}
	return out
}

// rows also checks that the bytes between the rows are left alone.
func (f *fixture) rows() {
	const size = 1 << 16
	s := f.rowStream()
	from := f.region(size + 1).Addr().Add(1)
	to := f.region(size + 3).Addr().Add(3)
	source, before := pattern(6, size), pattern(7, size)
	up, down := f.pinned(source), f.pinned(before)
	f.ok(f.m.Write(from, source))
	for _, r := range []gpu.Rows{
		{Width: 282, Height: 40, DstPitch: 282, SrcPitch: 1001},
		{Width: 1, Height: 300, DstPitch: 7, SrcPitch: 1},
		{Width: 100, Height: 9, DstPitch: 512, SrcPitch: 1024},
		{Width: 64, Height: 5, DstPitch: 64, SrcPitch: 64},
		{Width: 33, Height: 1},
		{Width: 0, Height: 4, DstPitch: 8, SrcPitch: 8},
		{Width: 8, Height: 0},
	} {
		want := withRows(before, source, r)
		f.ok(f.m.Write(to, before), s.CopyRows(to, from, r), s.Synchronize())
		f.holds(to, want)
		f.ok(f.m.Write(to, before), s.RowsToDevice(to, up, r), s.Synchronize())
		f.holds(to, want)
		copy(down, before)
		f.ok(s.RowsToHost(down, from, r), s.Synchronize())
		if !bytes.Equal(down, want) {
			f.Fatalf("%+v: the rows that came back are wrong", r)
		}
	}
}

func (f *fixture) rowMistakes() {
	g, s, pinned := f.granule, f.rowStream(), f.pinned(make([]byte, 64))
	at, err := f.dev.Reserve(2 * g)
	f.ok(err)
	h, err := f.dev.Create(g)
	f.ok(err, f.dev.Map(at, g, h))
	two := gpu.Rows{Width: 8, Height: 2, DstPitch: 16, SrcPitch: 32}
	f.refused(map[string]error{
		"negative width":        s.CopyRows(at, at+64, gpu.Rows{Width: -1, Height: 1}),
		"negative height":       s.CopyRows(at, at+64, gpu.Rows{Width: 1, Height: -1}),
		"pitch below the width": s.CopyRows(at, at+64, gpu.Rows{Width: 8, Height: 2, DstPitch: 8, SrcPitch: 7}),
		"overflowing span": s.CopyRows(at, at+64, gpu.Rows{
			Width:    1,
			Height:   3,
			DstPitch: math.MaxInt64,
			SrcPitch: 1,
		}),
		"overlapping rows":       s.CopyRows(at+39, at, two),
		"write past the mapping": s.CopyRows(at.Add(g-23), at, two),
		"read past the mapping":  s.CopyRows(at, at.Add(g-39), two),
		"upload past the end":    s.RowsToDevice(at.Add(g-23), pinned, two),
		"download past the end":  s.RowsToHost(pinned, at.Add(g-39), two),
		"short source":           s.RowsToDevice(at, pinned[:39], two),
		"short destination":      s.RowsToHost(pinned[:23], at, two),
		"rows of Go memory":      s.RowsToDevice(at, make([]byte, 64), two),
	})
	f.ok(s.CopyRows(at.Add(g-24), at, two), s.RowsToHost(pinned[:24], at.Add(g-40), two))
	f.ok(f.dev.Unmap(at, g), f.dev.Release(h), f.dev.Unreserve(at, 2*g))
}
