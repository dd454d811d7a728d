package cuda

import (
	"unsafe"

	"github.com/distattr/distattrd/gpu"
)

const (
	memoryHost   = 1
	memoryDevice = 2
)

// These mirror CUDA_MEMCPY2D, which starts with the same fields for each side.
type (
	copy2D struct {
		src, dst      side
		width, height int64
	}
	side struct {
		_, _       uint64 // x and y offsets
		memoryType int32
		host       uintptr // pinned by the driver, so never Go memory
		device     gpu.Ptr
		_          uintptr // an array
		pitch      int64
	}
)

func onDevice(at gpu.Ptr, pitch int64) side {
	return side{memoryType: memoryDevice, device: at, pitch: pitch}
}

func onHost(b []byte, pitch int64) side {
	return side{memoryType: memoryHost, host: uintptr(unsafe.Pointer(&b[0])), pitch: pitch}
}

func (s *stream) CopyRows(dst, src gpu.Ptr, r gpu.Rows) error {
	return s.rows(onDevice(dst, r.DstPitch), onDevice(src, r.SrcPitch), r, func(to, from int64) error {
		return s.Copy(dst.Add(to), src.Add(from), r.Width)
	})
}

func (s *stream) RowsToDevice(dst gpu.Ptr, src []byte, r gpu.Rows) error {
	return s.rows(onDevice(dst, r.DstPitch), onHost(src, r.SrcPitch), r, func(to, from int64) error {
		return s.CopyToDevice(dst.Add(to), src[from:][:r.Width])
	})
}

func (s *stream) RowsToHost(dst []byte, src gpu.Ptr, r gpu.Rows) error {
	return s.rows(onHost(dst, r.DstPitch), onDevice(src, r.SrcPitch), r, func(to, from int64) error {
		return s.CopyToHost(dst[to:][:r.Width], src.Add(from))
	})
}

// rows queues one 2D copy. The driver takes no pitch above the device's limit,
// and may refuse one that it did not choose itself; copyRow is then called with
// the offsets of each row.
func (s *stream) rows(dst, src side, r gpu.Rows, copyRow func(to, from int64) error) error {
	if max(r.DstPitch, r.SrcPitch) <= s.maxPitch {
		c := copy2D{src: src, dst: dst, width: r.Width, height: r.Height}
		err := s.driver.call(s.context, "cuMemcpy2DAsync_v2", uintptr(unsafe.Pointer(&c)), s.handle)
		if !hasCode(err, codeInvalidValue) {
			return err
		}
	}
	for row := range r.Height {
		if err := copyRow(row*r.DstPitch, row*r.SrcPitch); err != nil {
			return err
		}
	}
	return nil
}
