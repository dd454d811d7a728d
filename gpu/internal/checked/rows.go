package checked

import "github.com/distattr/distattrd/gpu"

// spans returns the bytes from the start of the first row to the end of the
// last, on each side. Both are 0 if there is nothing to copy.
func (d *Device) spans(r gpu.Rows) (dst, src int64, err error) {
	switch {
	case r.Width < 0 || r.Height < 0:
		return 0, 0, d.invalid("%d rows of %d bytes: neither may be negative", r.Height, r.Width)
	case r.Width == 0 || r.Height == 0:
		return 0, 0, nil
	case r.Height == 1:
		return r.Width, r.Width, nil
	case min(r.DstPitch, r.SrcPitch) < r.Width:
		return 0, 0, d.invalid("rows of %d bytes with pitches of %d (destination) and %d (source): "+
			"a pitch is at least the width",
			r.Width, r.DstPitch, r.SrcPitch)
	case max(r.DstPitch, r.SrcPitch) > maxSize/r.Height:
		return 0, 0, d.invalid("%d rows with a pitch of %d span more than %d bytes",
			r.Height, max(r.DstPitch, r.SrcPitch), int64(maxSize))
	}
	return (r.Height-1)*r.DstPitch + r.Width, (r.Height-1)*r.SrcPitch + r.Width, nil
}

// dense reports whether valid rows are one run of bytes on both sides.
func dense(r gpu.Rows) bool {
	return r.Width == 0 || r.Height <= 1 || r.DstPitch == r.Width && r.SrcPitch == r.Width
}

func (s *stream) CopyRows(dst, src gpu.Ptr, r gpu.Rows) error {
	dstSpan, srcSpan, err := s.d.spans(r)
	if err != nil {
		return err
	}
	if dense(r) {
		return s.Copy(dst, src, dstSpan)
	}
	return s.within(dst, dstSpan, src, srcSpan, func() error { return s.raw.CopyRows(dst, src, r) })
}

func (s *stream) RowsToDevice(dst gpu.Ptr, src []byte, r gpu.Rows) error {
	dstSpan, srcSpan, err := s.d.spans(r)
	if err != nil {
		return err
	}
	if srcSpan > int64(len(src)) {
		return s.d.invalid("the rows span %d host bytes, and the source has %d", srcSpan, len(src))
	}
	src = src[:srcSpan]
	if dense(r) {
		return s.CopyToDevice(dst, src)
	}
	return s.between(dst, dstSpan, src, func() error { return s.raw.RowsToDevice(dst, src, r) })
}

func (s *stream) RowsToHost(dst []byte, src gpu.Ptr, r gpu.Rows) error {
	dstSpan, srcSpan, err := s.d.spans(r)
	if err != nil {
		return err
	}
	if dstSpan > int64(len(dst)) {
		return s.d.invalid("the rows span %d host bytes, and the destination has %d", dstSpan, len(dst))
	}
	dst = dst[:dstSpan]
	if dense(r) {
		return s.CopyToHost(dst, src)
	}
	return s.between(src, srcSpan, dst, func() error { return s.raw.RowsToHost(dst, src, r) })
}
