// Package checked enforces the rules of gpu.Device in front of a back end.
//
// A wrong address would crash a host device and poison a CUDA context, and a
// stale handle is undefined behaviour in the driver. With the books kept here,
// both back ends refuse the same mistakes in the same words, and see only
// valid calls on open objects.
package checked

import (
	"fmt"
	"os"
	"sync"
	"unsafe"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/internal/ranges"
)

// A Backend is a device that trusts its arguments. Its streams are
// [gpu.RowStream]s, and get only rows with gaps between them.
type Backend interface {
	gpu.Device
	// Available returns the bytes that no process has allocated.
	Available() (int64, error)
	// Lend gives reader access to a mapping, or reports false if it cannot have any.
	Lend(at gpu.Ptr, size int64, reader Backend) (bool, error)
}

// A Device is a back end with its arguments checked.
type Device struct {
	raw  Backend
	info gpu.Info

	// mu is read-locked during a copy, so that its memory stays mapped.
	mu       sync.RWMutex
	closed   bool
	reserved ranges.Set[struct{}]
	mapped   ranges.Set[gpu.Handle]
	// The handles given out are our own and never reused, unlike a back end's.
	handles map[gpu.Handle]*allocation
	last    gpu.Handle
	streams map[*stream]struct{}
	events  sync.Map // the open ones, as keys
	// readers has the devices that a mapping is lent to, by its address.
	readers  map[gpu.Ptr]map[*Device]bool
	borrowed borrowings
}

type allocation struct {
	raw      gpu.Handle
	size     int64
	mappings int
}

// pinned has the buffers of all devices, since any device may copy from them.
// It is locked after a Device's mu.
var pinned struct {
	sync.RWMutex
	ranges.Set[buffer]
}

type buffer struct {
	owner *Device
	bytes []byte
}

// Wrap takes over raw.
func Wrap(raw Backend) *Device {
	return &Device{
		raw: raw, info: raw.Info(), handles: map[gpu.Handle]*allocation{},
		streams: map[*stream]struct{}{}, readers: map[gpu.Ptr]map[*Device]bool{},
	}
}

func (d *Device) invalid(format string, args ...any) error {
	return fmt.Errorf("device %d: %w: %s", d.info.Ordinal, gpu.ErrInvalid, fmt.Sprintf(format, args...))
}

func (d *Device) open() error {
	if d.closed {
		return d.invalid("the device is closed")
	}
	return nil
}

const maxSize = 1 << 56

func (d *Device) granular(size int64) error {
	if size <= 0 || size > maxSize || size%d.info.Granularity != 0 {
		return d.invalid("size %d: want a positive multiple of %d, at most %d",
			size, d.info.Granularity, int64(maxSize))
	}
	return d.open()
}

func (d *Device) allocation(h gpu.Handle) (*allocation, error) {
	if a := d.handles[h]; a != nil {
		return a, nil
	}
	return nil, d.invalid("handle %d is unknown or was released", h)
}

func (d *Device) adopt(raw gpu.Handle, size int64, err error) (gpu.Handle, error) {
	if err != nil {
		return 0, err
	}
	d.last++
	d.handles[d.last] = &allocation{raw: raw, size: size}
	return d.last, nil
}

func (d *Device) Info() gpu.Info { return d.info }

// Available returns the bytes that no process has allocated.
func (d *Device) Available() (int64, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if err := d.open(); err != nil {
		return 0, err
	}
	return d.raw.Available()
}

func (d *Device) Reserve(size int64) (gpu.Ptr, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.granular(size); err != nil {
		return 0, err
	}
	at, err := d.raw.Reserve(size)
	if err != nil {
		return 0, err
	}
	d.reserved.Add(uint64(at), size, struct{}{})
	return at, nil
}

func (d *Device) Unreserve(at gpu.Ptr, size int64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, ok := d.reserved.Exactly(uint64(at), size); !ok {
		return d.invalid("%d bytes at %#x are not a whole reservation", size, at)
	}
	if m := d.mapped.Overlapping(uint64(at), size); len(m) > 0 {
		return d.invalid("the reservation at %#x still has a mapping at %#x", at, m[0].At)
	}
	if err := d.raw.Unreserve(at, size); err != nil {
		return err
	}
	d.reserved.Remove(uint64(at))
	return nil
}

func (d *Device) Create(size int64) (gpu.Handle, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.granular(size); err != nil {
		return 0, err
	}
	raw, err := d.raw.Create(size)
	return d.adopt(raw, size, err)
}

func (d *Device) Release(h gpu.Handle) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	a, err := d.allocation(h)
	if err != nil {
		return err
	}
	if a.mappings > 0 {
		return d.invalid("handle %d is still mapped", h)
	}
	if err := d.raw.Release(a.raw); err != nil {
		return err
	}
	delete(d.handles, h)
	return nil
}

func (d *Device) Map(at gpu.Ptr, size int64, h gpu.Handle) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	a, err := d.allocation(h)
	if err != nil {
		return err
	}
	if size != a.size {
		return d.invalid("cannot map %d bytes of a handle of %d: a handle is mapped whole", size, a.size)
	}
	if _, ok := d.reserved.Holding(uint64(at), size); !ok || at%gpu.Ptr(d.info.Granularity) != 0 {
		return d.invalid("%d bytes at %#x are not reserved, or not aligned to %d", size, at, d.info.Granularity)
	}
	if m := d.mapped.Overlapping(uint64(at), size); len(m) > 0 {
		return d.invalid("%d bytes at %#x overlap the mapping at %#x", size, at, m[0].At)
	}
	if err := d.raw.Map(at, size, a.raw); err != nil {
		return err
	}
	a.mappings++
	d.mapped.Add(uint64(at), size, h)
	return nil
}

func (d *Device) Unmap(at gpu.Ptr, size int64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	m, ok := d.mapped.Exactly(uint64(at), size)
	if !ok {
		return d.invalid("%d bytes at %#x are not one whole mapping", size, at)
	}
	return d.unmap(m)
}

func (d *Device) unmap(m ranges.Range[gpu.Handle]) error {
	if err := d.recall(gpu.Ptr(m.At)); err != nil {
		return err
	}
	if err := d.raw.Unmap(gpu.Ptr(m.At), m.Size); err != nil {
		return err
	}
	d.handles[m.Value].mappings--
	d.mapped.Remove(m.At)
	return nil
}

func (d *Device) Export(h gpu.Handle) (*os.File, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	a, err := d.allocation(h)
	if err != nil {
		return nil, err
	}
	return d.raw.Export(a.raw)
}

func (d *Device) Import(f *os.File, size int64) (gpu.Handle, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.granular(size); err != nil {
		return 0, err
	}
	if f.Fd() == ^uintptr(0) {
		return 0, d.invalid("the file to import is nil or closed")
	}
	raw, err := d.raw.Import(f, size)
	return d.adopt(raw, size, err)
}

func address(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

func (d *Device) AllocPinned(size int64) ([]byte, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if size <= 0 || size > maxSize {
		return nil, d.invalid("pinned buffer of %d bytes: want 1 to %d", size, int64(maxSize))
	}
	if err := d.open(); err != nil {
		return nil, err
	}
	b, err := d.raw.AllocPinned(size)
	if err != nil {
		return nil, err
	}
	pinned.Lock()
	defer pinned.Unlock()
	pinned.Add(address(b), size, buffer{d, b})
	return b, nil
}

func (d *Device) FreePinned(b []byte) error {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.freePinned(b)
}

func (d *Device) freePinned(b []byte) error {
	pinned.Lock()
	defer pinned.Unlock()
	r, ok := pinned.Exactly(address(b), int64(len(b)))
	if !ok || r.Value.owner != d {
		return d.invalid("%d bytes at %#x are not a whole pinned buffer of this device", len(b), address(b))
	}
	if err := d.raw.FreePinned(r.Value.bytes); err != nil {
		return err
	}
	pinned.Remove(r.At)
	return nil
}

func (d *Device) Synchronize() error {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if err := d.open(); err != nil {
		return err
	}
	return d.raw.Synchronize()
}

// Mapped returns an error unless the size bytes at at are all mapped.
func (d *Device) Mapped(at gpu.Ptr, size int64) error {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.covers(at, size)
}

func (d *Device) covers(at gpu.Ptr, size int64) error {
	if size < 0 || size > 0 && !d.mapped.Covers(uint64(at), size) {
		return d.invalid("%d bytes at %#x are not mapped on this device", size, at)
	}
	return nil
}

// Close stops at the first failure, and goes on from there if called again.
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil
	}
	for e := range d.events.Range {
		if err := e.(*event).Close(); err != nil {
			return err
		}
	}
	for s := range d.streams {
		if err := s.close(); err != nil {
			return err
		}
	}
	if err := d.endBorrowing(); err != nil {
		return err
	}
	for len(d.mapped) > 0 {
		if err := d.unmap(d.mapped[len(d.mapped)-1]); err != nil {
			return err
		}
	}
	for h, a := range d.handles {
		if err := d.raw.Release(a.raw); err != nil {
			return err
		}
		delete(d.handles, h)
	}
	for len(d.reserved) > 0 {
		r := d.reserved[0]
		if err := d.raw.Unreserve(gpu.Ptr(r.At), r.Size); err != nil {
			return err
		}
		d.reserved.Remove(r.At)
	}
	for _, b := range d.buffers() {
		if err := d.freePinned(b); err != nil {
			return err
		}
	}
	err := d.raw.Close()
	d.closed = err == nil
	return err
}

func (d *Device) buffers() (own [][]byte) {
	pinned.RLock()
	defer pinned.RUnlock()
	for _, r := range pinned.Set {
		if r.Value.owner == d {
			own = append(own, r.Value.bytes)
		}
	}
	return own
}
