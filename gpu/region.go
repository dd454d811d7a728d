package gpu

import (
	"errors"
	"sync"
)

// regionPageSize keeps the driver calls few, and the descriptors of a region of
// up to 253 GiB within one Unix socket message.
const regionPageSize = 1 << 30

// A Region is contiguous device memory that never moves. Its physical
// allocations are its own, so sharing it exposes nothing else.
type Region struct {
	m    *Manager
	at   Ptr
	size int64

	mu       sync.Mutex
	reserved int64 // bytes of address space still held
	pages    []*page
	closed   bool
	holds    int // open shares and pins, which put off freeing
}

// NewRegion allocates size zeroed bytes, one physical allocation for each GiB.
// The ledger counts the size rounded up to the device's granularity. An empty
// region has no memory and the address 0.
func (m *Manager) NewRegion(size int64) (*Region, error) {
	if err := checkSize("region", size, 0); err != nil {
		return nil, err
	}
	rounded := roundUp(size, m.info.Granularity)
	charge, err := m.charge(rounded)
	if err != nil {
		return nil, err
	}
	defer charge.Release() // whatever the pages did not take
	return m.newRegion(size, rounded, func(r *Region) (err error) {
		r.pages, err = m.back(r.at, rounded, regionPageSize, charge)
		if err != nil {
			return err
		}
		// Zero the padding too, since an importer can read it.
		for _, p := range r.pages {
			if err := m.stream.Zero(p.at, p.size); err != nil {
				return err
			}
		}
		return m.stream.Synchronize()
	})
}

// Import maps the pieces of a [Share] end to end. The manager's device must be
// the one they came from: match GPUs by UUID. The files stay the caller's, and
// may be closed at once. The memory is counted in its owner's ledger, not here.
func (m *Manager) Import(pieces []Piece) (*Region, error) {
	var size int64
	for i, p := range pieces {
		if p.Size <= 0 || p.Size%m.info.Granularity != 0 || p.Size > maxSize-size {
			return nil, invalid("piece %d has %d bytes: want a positive multiple of %d, and at most %d in all",
				i, p.Size, m.info.Granularity, int64(maxSize))
		}
		size += p.Size
	}
	return m.newRegion(size, size, func(r *Region) error {
		at := r.at
		for _, piece := range pieces {
			h, err := m.dev.Import(piece.File, piece.Size)
			if err != nil {
				return err
			}
			p := &page{at: at, size: piece.Size, handle: h, held: true}
			r.pages = append(r.pages, p)
			if err := m.dev.Map(at, p.size, h); err != nil {
				return err
			}
			p.mapped = true
			at = at.Add(p.size)
		}
		return nil
	})
}

// newRegion reserves addresses and has fill add the pages. What cannot be
// undone after a failure stays with the manager, to be freed by its Close.
func (m *Manager) newRegion(size, reserve int64, fill func(*Region) error) (*Region, error) {
	r := &Region{m: m, size: size}
	r.mu.Lock()
	defer r.mu.Unlock()
	err := m.own(r)
	if err != nil {
		return nil, err
	}
	if reserve > 0 {
		r.at, err = m.dev.Reserve(reserve)
		if err == nil {
			r.reserved = reserve
			err = fill(r)
		}
	}
	if err != nil {
		return nil, errors.Join(err, r.free())
	}
	return r, nil
}

// Addr is the address of the first byte.
func (r *Region) Addr() Ptr { return r.at }

// Size is the size that was asked for or, for an import, that of its pieces.
func (r *Region) Size() int64 { return r.size }

var errRegionClosed = invalid("the region is closed")

// Export offers the region to another process. Writes to it should have finished.
func (r *Region) Export() (*Share, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil, errRegionClosed
	}
	s, err := r.m.export(r.pages)
	if err != nil {
		return nil, err
	}
	r.holds++
	s.Size = r.size
	s.release = func() error { return r.settle(1) }
	s.retry = func() error { return r.settle(0) }
	return s, nil
}

// Close frees the region, at once or when its last share or scope ends. Closing
// again does nothing.
func (r *Region) Close() error {
	r.mu.Lock()
	r.closed = true
	r.mu.Unlock()
	return r.settle(0)
}

// settle drops holds, and frees a closed region that has none left.
func (r *Region) settle(holds int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.holds -= holds
	if !r.closed || r.holds > 0 {
		return nil
	}
	return r.free()
}

func (r *Region) destroy() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.free()
}

func (r *Region) free() (err error) {
	r.closed = true
	r.pages, err = freePages(r.m.dev, r.pages)
	if err != nil {
		return err
	}
	if r.reserved > 0 {
		if err := r.m.dev.Unreserve(r.at, r.reserved); err != nil {
			return err
		}
		r.reserved = 0
	}
	r.m.disown(r)
	return nil
}

// Slice returns a part of the region to back a scope, such as a bucket that a
// plan has laid out in the graph region.
func (r *Region) Slice(offset, size int64) (Backing, error) {
	if offset < 0 || size < 0 || offset > r.size || size > r.size-offset {
		return nil, invalid("%d bytes at offset %d lie outside a region of %d", size, offset, r.size)
	}
	return slice{r, offset, size}, nil
}

type slice struct {
	r            *Region
	offset, size int64
}

func (s slice) Size() int64 { return s.size }

func (s slice) hold() (Ptr, func() error, error) {
	s.r.mu.Lock()
	defer s.r.mu.Unlock()
	if s.r.closed {
		return 0, nil, errRegionClosed
	}
	s.r.holds++
	return s.r.at.Add(s.offset), func() error { return s.r.settle(1) }, nil
}
