package checked

import (
	"sync"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/internal/ranges"
)

// borrowings are the mappings of other devices that a device may copy from.
//
// Their lock is taken after one Device's mu, the reader's or the owner's, and
// nothing is locked after it. Two devices can therefore lend to each other at
// once. It is read-locked during a copy, so that the source stays mapped.
type borrowings struct {
	sync.RWMutex
	ranges.Set[struct{}]
	ended bool // the reader is closing
}

// Lend lets reader's streams copy from one whole mapping until it is unmapped.
// It reports false if the back end cannot allow that.
func (d *Device) Lend(at gpu.Ptr, size int64, reader gpu.Device) (bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, ok := d.mapped.Exactly(uint64(at), size); !ok {
		return false, d.invalid("%d bytes at %#x are not one whole mapping", size, at)
	}
	peer, ok := reader.(*Device)
	if !ok || peer == d {
		return ok, nil
	}
	if d.readers[at][peer] {
		return true, nil
	}
	lent, err := peer.borrow(d, at, size)
	if err != nil || !lent {
		return false, err
	}
	if d.readers[at] == nil {
		d.readers[at] = map[*Device]bool{}
	}
	d.readers[at][peer] = true
	return true, nil
}

func (d *Device) borrow(owner *Device, at gpu.Ptr, size int64) (bool, error) {
	d.borrowed.Lock()
	defer d.borrowed.Unlock()
	if d.borrowed.ended {
		return false, d.invalid("the device is closed")
	}
	lent, err := owner.raw.Lend(at, size, d.raw)
	if err != nil || !lent {
		return false, err
	}
	d.borrowed.Add(uint64(at), size, struct{}{})
	return true, nil
}

// recall revokes every other device's access to the mapping that starts at the given address.
func (d *Device) recall(at gpu.Ptr) error {
	for reader := range d.readers[at] {
		if err := reader.giveBack(at); err != nil {
			return err
		}
		delete(d.readers[at], reader)
	}
	delete(d.readers, at)
	return nil
}

// giveBack waits for d's queued work, which may read the mapping at at, and
// refuses later copies from it.
func (d *Device) giveBack(at gpu.Ptr) error {
	d.borrowed.Lock()
	defer d.borrowed.Unlock()
	if d.borrowed.ended {
		return nil
	}
	if err := d.raw.Synchronize(); err != nil {
		return err
	}
	d.borrowed.Remove(uint64(at))
	return nil
}

// endBorrowing gives everything back, since owners cannot wait for a closed device.
func (d *Device) endBorrowing() error {
	d.borrowed.Lock()
	defer d.borrowed.Unlock()
	if len(d.borrowed.Set) > 0 {
		if err := d.raw.Synchronize(); err != nil {
			return err
		}
	}
	d.borrowed.Set = nil
	d.borrowed.ended = true
	return nil
}

// reading runs op if the size > 0 bytes at at are d's own or lent to it. The
// caller holds d.mu.
func (d *Device) reading(at gpu.Ptr, size int64, op func() error) error {
	if d.mapped.Covers(uint64(at), size) {
		return op()
	}
	d.borrowed.RLock()
	defer d.borrowed.RUnlock()
	if !d.borrowed.Covers(uint64(at), size) {
		return d.invalid("%d bytes at %#x are not mapped on this device, or opened to it", size, at)
	}
	return op()
}
