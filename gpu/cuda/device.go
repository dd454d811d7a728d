package cuda

import (
	"errors"
	"os"
	"runtime"
	"unsafe"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/internal/checked"
)

// A device translates calls that package checked has validated.
type device struct {
	driver     *Driver
	info       gpu.Info
	id         int32
	context    uintptr
	properties properties
	maxPitch   int64
}

func (d *device) Info() gpu.Info { return d.info }

func (d *device) Available() (int64, error) {
	var free, total int64
	err := d.driver.call(d.context, "cuMemGetInfo_v2", uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return free, err
}

func (d *device) Reserve(size int64) (gpu.Ptr, error) {
	var at gpu.Ptr
	err := d.driver.call(d.context, "cuMemAddressReserve",
		uintptr(unsafe.Pointer(&at)), uintptr(size), uintptr(d.info.Granularity), 0, 0)
	return at, err
}

func (d *device) Unreserve(at gpu.Ptr, size int64) error {
	return d.driver.call(d.context, "cuMemAddressFree", uintptr(at), uintptr(size))
}

func (d *device) Create(size int64) (gpu.Handle, error) {
	var h gpu.Handle
	err := d.driver.call(d.context, "cuMemCreate",
		uintptr(unsafe.Pointer(&h)), uintptr(size), uintptr(unsafe.Pointer(&d.properties)), 0)
	return h, err
}

func (d *device) Release(h gpu.Handle) error {
	return d.driver.call(d.context, "cuMemRelease", uintptr(h))
}

func (d *device) Map(at gpu.Ptr, size int64, h gpu.Handle) error {
	if err := d.driver.call(d.context, "cuMemMap", uintptr(at), uintptr(size), 0, uintptr(h), 0); err != nil {
		return err
	}
	if err := d.allow(at, size, d); err != nil {
		return errors.Join(err, d.driver.call(d.context, "cuMemUnmap", uintptr(at), uintptr(size)))
	}
	return nil
}

// allow lets user read and write a mapping. Other devices keep the access they had.
func (d *device) allow(at gpu.Ptr, size int64, user *device) error {
	a := access{user.properties.location, accessReadWrite}
	return d.driver.call(d.context, "cuMemSetAccess", uintptr(at), uintptr(size), uintptr(unsafe.Pointer(&a)), 1)
}

// Lend sets access on the mapping, which cuCtxEnablePeerAccess would not cover.
func (d *device) Lend(at gpu.Ptr, size int64, reader checked.Backend) (bool, error) {
	peer, ok := reader.(*device)
	// Two Drivers are one library if their entry points are the same.
	if !ok || peer.driver.setContext != d.driver.setContext {
		return false, nil
	}
	if peer.id == d.id {
		return true, nil
	}
	var can int32
	err := d.driver.call(0, "cuDeviceCanAccessPeer", uintptr(unsafe.Pointer(&can)), uintptr(peer.id), uintptr(d.id))
	if err != nil || can == 0 {
		return false, err
	}
	err = d.allow(at, size, peer)
	if hasCode(err, codeNoPeerAccess) || hasCode(err, codeTooManyPeers) {
		return false, nil
	}
	return err == nil, err
}

// Unmap synchronises because the driver does not promise to.
func (d *device) Unmap(at gpu.Ptr, size int64) error {
	if err := d.Synchronize(); err != nil {
		return err
	}
	return d.driver.call(d.context, "cuMemUnmap", uintptr(at), uintptr(size))
}

func (d *device) Export(h gpu.Handle) (*os.File, error) {
	var fd int32
	err := d.driver.call(d.context, "cuMemExportToShareableHandle",
		uintptr(unsafe.Pointer(&fd)), uintptr(h), handleFD, 0)
	if err != nil {
		return nil, err
	}
	// A child that inherited the descriptor would keep the memory allocated.
	closeOnExec(fd)
	return os.NewFile(uintptr(fd), "GPU memory"), nil
}

// Import cannot check the size: a wrong one makes Map fail.
func (d *device) Import(f *os.File, _ int64) (gpu.Handle, error) {
	defer runtime.KeepAlive(f)
	var h gpu.Handle
	err := d.driver.call(d.context, "cuMemImportFromShareableHandle", uintptr(unsafe.Pointer(&h)), f.Fd(), handleFD)
	return h, err
}

func (d *device) AllocPinned(size int64) ([]byte, error) {
	var p *byte
	err := d.driver.call(d.context, "cuMemHostAlloc", uintptr(unsafe.Pointer(&p)), uintptr(size), hostPortable)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice(p, size), nil
}

func (d *device) FreePinned(b []byte) error {
	if err := d.Synchronize(); err != nil {
		return err
	}
	return d.driver.call(d.context, "cuMemFreeHost", uintptr(unsafe.Pointer(&b[0])))
}

func (d *device) Synchronize() error { return d.driver.call(d.context, "cuCtxSynchronize") }

func (d *device) Close() error {
	return d.driver.call(0, "cuDevicePrimaryCtxRelease_v2", uintptr(d.id))
}

// An object is a driver stream or event, with the context that owns it.
type object struct {
	driver          *Driver
	context, handle uintptr
}

type (
	stream struct {
		object
		maxPitch int64
	}
	event object
)

func (d *device) NewStream() (gpu.Stream, error) {
	s := &stream{object{driver: d.driver, context: d.context}, d.maxPitch}
	return s, d.driver.call(d.context, "cuStreamCreate", uintptr(unsafe.Pointer(&s.handle)), streamNonBlock)
}

func (s *stream) CopyToDevice(dst gpu.Ptr, src []byte) error {
	return s.driver.call(s.context, "cuMemcpyHtoDAsync_v2",
		uintptr(dst), uintptr(unsafe.Pointer(&src[0])), uintptr(len(src)), s.handle)
}

func (s *stream) CopyToHost(dst []byte, src gpu.Ptr) error {
	return s.driver.call(s.context, "cuMemcpyDtoHAsync_v2",
		uintptr(unsafe.Pointer(&dst[0])), uintptr(src), uintptr(len(dst)), s.handle)
}

func (s *stream) Copy(dst, src gpu.Ptr, size int64) error {
	return s.driver.call(s.context, "cuMemcpyDtoDAsync_v2", uintptr(dst), uintptr(src), uintptr(size), s.handle)
}

func (s *stream) Zero(dst gpu.Ptr, size int64) error {
	return s.driver.call(s.context, "cuMemsetD8Async", uintptr(dst), 0, uintptr(size), s.handle)
}

func (s *stream) Record() (gpu.Event, error) {
	e := &event{driver: s.driver, context: s.context}
	err := s.driver.call(s.context, "cuEventCreate", uintptr(unsafe.Pointer(&e.handle)), eventBlocking|eventNoTiming)
	if err != nil {
		return nil, err
	}
	if err := s.driver.call(s.context, "cuEventRecord", e.handle, s.handle); err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

func (s *stream) After(e gpu.Event) error {
	return s.driver.call(s.context, "cuStreamWaitEvent", s.handle, e.(*event).handle, 0)
}

func (s *stream) Synchronize() error {
	return s.driver.call(s.context, "cuStreamSynchronize", s.handle)
}
func (s *stream) Close() error { return s.driver.call(s.context, "cuStreamDestroy_v2", s.handle) }

func (e *event) Done() (bool, error) {
	err := e.driver.call(e.context, "cuEventQuery", e.handle)
	if hasCode(err, codeNotReady) {
		return false, nil
	}
	return err == nil, err
}

func (e *event) Wait() error  { return e.driver.call(e.context, "cuEventSynchronize", e.handle) }
func (e *event) Close() error { return e.driver.call(e.context, "cuEventDestroy_v2", e.handle) }
