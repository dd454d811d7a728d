package host

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/internal/checked"
)

// A device's handles are file descriptors. Package checked validates its
// arguments and serialises the calls that change its fields.
type device struct {
	info    gpu.Info
	used    int64
	created map[gpu.Handle]int64 // sizes of the handles that are not imports
}

func open(info gpu.Info) (gpu.Device, error) {
	return checked.Wrap(&device{info: info, created: map[gpu.Handle]int64{}}), nil
}

func failed(call string, err error) error {
	var errno unix.Errno
	if !errors.As(err, &errno) {
		return err
	}
	e := &gpu.DriverError{Call: call, Code: int(errno), Reason: errno.Error()}
	if errno == unix.ENOMEM || errno == unix.ENOSPC {
		e.Class = gpu.ErrOutOfMemory
	}
	return e
}

const inaccessible = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE

func (d *device) Info() gpu.Info { return d.info }

func (d *device) Available() (int64, error) { return d.info.Memory - d.used, nil }

// Lend has nothing to do, since host devices share the process's addresses.
func (d *device) Lend(_ gpu.Ptr, _ int64, reader checked.Backend) (bool, error) {
	return reader.Info().Host, nil
}

func (d *device) Reserve(size int64) (gpu.Ptr, error) {
	// The kernel aligns only to pages: take a granule more and cut both ends off.
	p, err := unix.MmapPtr(-1, 0, nil, uintptr(size+granularity), unix.PROT_NONE, inaccessible)
	if err != nil {
		return 0, failed("mmap", err)
	}
	start := gpu.Ptr(uintptr(p))
	head := int64(-start % granularity)
	at := start.Add(head)
	if head > 0 {
		if err := d.Unreserve(start, head); err != nil {
			return 0, errors.Join(err, d.Unreserve(start, size+granularity))
		}
	}
	if err := d.Unreserve(at.Add(size), granularity-head); err != nil {
		return 0, errors.Join(err, d.Unreserve(at, size+granularity-head))
	}
	return at, nil
}

func (d *device) Unreserve(at gpu.Ptr, size int64) error {
	return failed("munmap", unix.MunmapPtr(pointer(at), uintptr(size)))
}

func (d *device) Create(size int64) (gpu.Handle, error) {
	if size > d.info.Memory-d.used {
		return 0, &gpu.LimitError{
			What:    fmt.Sprintf("host device %d", d.info.Ordinal),
			Limit:   d.info.Memory,
			Used:    d.used,
			Request: size,
		}
	}
	fd, err := unix.MemfdCreate("distattr", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return 0, failed("memfd_create", err)
	}
	if err := unix.Ftruncate(fd, size); err != nil {
		return 0, errors.Join(failed("ftruncate", err), unix.Close(fd))
	}
	// Unsealed, an importer could truncate the file and crash everyone who maps it.
	const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals); err != nil {
		return 0, errors.Join(failed("fcntl", err), unix.Close(fd))
	}
	d.used += size
	d.created[gpu.Handle(fd)] = size
	return gpu.Handle(fd), nil
}

func (d *device) Release(h gpu.Handle) error {
	d.used -= d.created[h]
	delete(d.created, h)
	// Linux frees the descriptor whatever close says, so a retry would be wrong.
	_ = unix.Close(int(h))
	return nil
}

func (d *device) Map(at gpu.Ptr, size int64, h gpu.Handle) error {
	_, err := unix.MmapPtr(int(h), 0, pointer(at), uintptr(size),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
	return failed("mmap", err)
}

// Unmap maps over the range, which keeps it reserved.
func (d *device) Unmap(at gpu.Ptr, size int64) error {
	_, err := unix.MmapPtr(-1, 0, pointer(at), uintptr(size), unix.PROT_NONE, inaccessible|unix.MAP_FIXED)
	return failed("mmap", err)
}

func (d *device) Export(h gpu.Handle) (*os.File, error) {
	fd, err := unix.FcntlInt(uintptr(h), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, failed("fcntl", err)
	}
	return os.NewFile(uintptr(fd), "host device memory"), nil
}

func (d *device) Import(f *os.File, size int64) (gpu.Handle, error) {
	defer runtime.KeepAlive(f)
	if seals, err := unix.FcntlInt(f.Fd(), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return 0, fmt.Errorf("%w: %s was not exported by a host device", gpu.ErrInvalid, f.Name())
	}
	stat, err := f.Stat()
	if err != nil {
		return 0, failed("fstat", err)
	}
	if stat.Size() != size {
		return 0, fmt.Errorf("%w: the memory to import has %d bytes, not %d", gpu.ErrInvalid, stat.Size(), size)
	}
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	return gpu.Handle(fd), failed("fcntl", err)
}

// AllocPinned does not lock the pages, since no hardware reads them.
func (d *device) AllocPinned(size int64) ([]byte, error) {
	b, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	return b, failed("mmap", err)
}

func (d *device) FreePinned(b []byte) error      { return failed("munmap", unix.Munmap(b)) }
func (d *device) NewStream() (gpu.Stream, error) { return stream{}, nil }
func (d *device) Synchronize() error             { return nil }
func (d *device) Close() error                   { return nil }

// A stream does its work at once, so an event has always happened.
type (
	stream struct{}
	event  struct{}
)

func (stream) CopyToDevice(dst gpu.Ptr, src []byte) error {
	copy(view(dst, int64(len(src))), src)
	return nil
}

func (stream) CopyToHost(dst []byte, src gpu.Ptr) error {
	copy(dst, view(src, int64(len(dst))))
	return nil
}

func (stream) Copy(dst, src gpu.Ptr, size int64) error {
	copy(view(dst, size), view(src, size))
	return nil
}

func (s stream) CopyRows(dst, src gpu.Ptr, r gpu.Rows) error {
	return s.RowsToDevice(dst, view(src, (r.Height-1)*r.SrcPitch+r.Width), r)
}

func (stream) RowsToDevice(dst gpu.Ptr, src []byte, r gpu.Rows) error {
	for row := range r.Height {
		copy(view(dst.Add(row*r.DstPitch), r.Width), src[row*r.SrcPitch:])
	}
	return nil
}

func (stream) RowsToHost(dst []byte, src gpu.Ptr, r gpu.Rows) error {
	for row := range r.Height {
		copy(dst[row*r.DstPitch:], view(src.Add(row*r.SrcPitch), r.Width))
	}
	return nil
}

// Zero drops whole pages instead of writing them, so they still cost nothing.
func (stream) Zero(dst gpu.Ptr, size int64) error {
	b, page := view(dst, size), int64(os.Getpagesize())
	head := min(size, int64(-dst%gpu.Ptr(page)))
	tail := head + (size-head)/page*page
	if tail == head || unix.Madvise(b[head:tail], unix.MADV_REMOVE) != nil {
		clear(b[head:tail])
	}
	clear(b[:head])
	clear(b[tail:])
	return nil
}

func (stream) Record() (gpu.Event, error) { return event{}, nil }
func (stream) After(gpu.Event) error      { return nil }
func (stream) Synchronize() error         { return nil }
func (stream) Close() error               { return nil }

func (event) Done() (bool, error) { return true, nil }
func (event) Wait() error         { return nil }
func (event) Close() error        { return nil }
