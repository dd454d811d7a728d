package shard

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/host"
	"github.com/distattr/distattrd/internal/hugepage"
)

// A Memory holds one rank's shards: a [Region] or a [File].
type Memory interface {
	Size() int64
	// read and write move the rows that start at an offset, to or from packed
	// bytes in one of a lane's buffers. They may finish only at its next flush.
	read(l *Lane, packed []byte, offset, rows, pitch int64) error
	write(l *Lane, packed []byte, offset, rows, pitch int64) error
}

// A Region is a rank's memory on a device.
type Region struct {
	Manager *gpu.Manager
	*gpu.Region
	// These are set in host memory.
	bytes []byte
	pages *hugepage.Pages
}

// NewRegion wraps a region, which stays the caller's to close.
func NewRegion(m *gpu.Manager, region *gpu.Region) (*Region, error) {
	r := &Region{Manager: m, Region: region}
	if !m.Device().Info().Host || region.Size() == 0 {
		return r, nil
	}
	var noBytes, noPages error
	r.bytes, noBytes = host.Bytes(m.Device(), region.Addr(), region.Size())
	r.pages, noPages = hugepage.Of(m, region)
	return r, errors.Join(noBytes, noPages)
}

// PieceLimit returns the best size of a piece. A GPU wants few, large copies;
// host memory is filled fastest from a buffer that stays in the cache.
func (r *Region) PieceLimit() int64 {
	if r.bytes != nil {
		return 256 << 10
	}
	return MaxPiece
}

func (r *Region) read(l *Lane, packed []byte, offset, rows, pitch int64) error {
	width := int64(len(packed)) / rows
	if r.bytes != nil {
		for i := range rows {
			copy(packed[i*width:(i+1)*width], r.bytes[offset+i*pitch:])
		}
		return nil
	}
	stream, err := l.stream(r.Manager)
	if err != nil {
		return err
	}
	if rows == 1 {
		return stream.CopyToHost(packed, r.Addr().Add(offset))
	}
	strided := gpu.Rows{Width: width, Height: rows, DstPitch: width, SrcPitch: pitch}
	return stream.RowsToHost(packed, r.Addr().Add(offset), strided)
}

func (r *Region) write(l *Lane, packed []byte, offset, rows, pitch int64) error {
	width := int64(len(packed)) / rows
	if r.bytes != nil {
		r.pages.Prepare(offset, offset+(rows-1)*pitch+width)
		for i := range rows {
			copy(r.bytes[offset+i*pitch:], packed[i*width:(i+1)*width])
		}
		return nil
	}
	stream, err := l.stream(r.Manager)
	if err != nil {
		return err
	}
	if rows == 1 {
		return stream.CopyToDevice(r.Addr().Add(offset), packed)
	}
	strided := gpu.Rows{Width: width, Height: rows, DstPitch: pitch, SrcPitch: width}
	return stream.RowsToDevice(r.Addr().Add(offset), packed, strided)
}

// copyDirectly moves a piece with no buffer between, if the two devices allow that.
func (r *Region) copyDirectly(l *Lane, from *Region, p Piece) (done bool, err error) {
	inHost := r.bytes != nil
	if p.convert != nil || inHost != (from.bytes != nil) {
		return false, nil
	}
	if inHost {
		return true, p.planes(func(to, at int64, rows gpu.Rows) error {
			r.pages.Prepare(to, to+(rows.Height-1)*rows.DstPitch+rows.Width)
			for i := range rows.Height {
				copy(r.bytes[to+i*rows.DstPitch:][:rows.Width], from.bytes[at+i*rows.SrcPitch:])
			}
			return nil
		})
	}
	if open, err := from.OpenTo(r.Manager); !open {
		return false, err
	}
	stream, err := l.stream(r.Manager)
	if err != nil {
		return false, err
	}
	return true, p.planes(func(to, at int64, rows gpu.Rows) error {
		if rows.Height == 1 {
			return stream.Copy(r.Addr().Add(to), from.Addr().Add(at), rows.Width)
		}
		return stream.CopyRows(r.Addr().Add(to), from.Addr().Add(at), rows)
	})
}

// planes visits a piece that needs no conversion as rows at both ends.
func (p Piece) planes(visit func(to, from int64, rows gpu.Rows) error) error {
	axes, width := p.axes, p.toWidth
	if n := len(axes); n > 0 && axes[n-1].from == width && axes[n-1].to == width {
		width *= axes[n-1].count
		axes = axes[:n-1]
	}
	var walk func(axes []axis, to, from int64) error
	walk = func(axes []axis, to, from int64) error {
		switch len(axes) {
		case 0:
			return visit(to, from, gpu.Rows{Width: width, Height: 1})
		case 1:
			return visit(to, from, gpu.Rows{
				Width:    width,
				Height:   axes[0].count,
				DstPitch: axes[0].to,
				SrcPitch: axes[0].from,
			})
		}
		for i := range axes[0].count {
			if err := walk(axes[1:], to+i*axes[0].to, from+i*axes[0].from); err != nil {
				return err
			}
		}
		return nil
	}
	return walk(axes, p.to, p.from)
}

// A File is a rank's memory on disk.
type File struct {
	File *os.File
	// Bytes is the size that the file has, or will have.
	Bytes int64
}

// Size returns f.Bytes.
func (f File) Size() int64 { return f.Bytes }

func (f File) read(_ *Lane, packed []byte, offset, rows, pitch int64) error {
	width := int64(len(packed)) / rows
	for i := range rows {
		if _, err := f.File.ReadAt(packed[i*width:(i+1)*width], offset+i*pitch); errors.Is(err, io.EOF) {
			return fmt.Errorf("%s was cut short while it was being read", f.File.Name())
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (f File) write(_ *Lane, packed []byte, offset, rows, pitch int64) error {
	width := int64(len(packed)) / rows
	for i := range rows {
		if _, err := f.File.WriteAt(packed[i*width:(i+1)*width], offset+i*pitch); err != nil {
			return err
		}
	}
	return nil
}
