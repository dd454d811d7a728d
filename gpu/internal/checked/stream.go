package checked

import (
	"sync"

	"github.com/distattr/distattrd/gpu"
)

// A stream is open while its device lists it.
type stream struct {
	d   *Device
	raw gpu.RowStream
}

// An event has a lock of its own, taken after the device's, so that recording and
// closing events never waits for a goroutine that is blocked on another one.
type event struct {
	d      *Device
	raw    gpu.Event
	mu     sync.RWMutex
	closed bool
}

func (d *Device) NewStream() (gpu.Stream, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.open(); err != nil {
		return nil, err
	}
	raw, err := d.raw.NewStream()
	if err != nil {
		return nil, err
	}
	s := &stream{d, raw.(gpu.RowStream)}
	d.streams[s] = struct{}{}
	return s, nil
}

func (s *stream) open() error {
	if _, ok := s.d.streams[s]; !ok {
		return s.d.invalid("the stream is closed")
	}
	return nil
}

// on runs op if the stream is open and the size > 0 bytes at at are mapped.
func (s *stream) on(at gpu.Ptr, size int64, op func() error) error {
	s.d.mu.RLock()
	defer s.d.mu.RUnlock()
	if err := s.open(); err != nil || size == 0 {
		return err
	}
	if err := s.d.covers(at, size); err != nil {
		return err
	}
	return op()
}

// between runs a copy between the device and host, which must be pinned: the
// copy may outlive the call, and Go memory may not be used that long.
func (s *stream) between(at gpu.Ptr, size int64, host []byte, op func() error) error {
	return s.on(at, size, func() error {
		pinned.RLock()
		defer pinned.RUnlock()
		if r, ok := pinned.Holding(address(host), int64(len(host))); !ok || r.Value.owner.info.Host != s.d.info.Host {
			return s.d.invalid("the %d host bytes of a copy do not lie in a pinned buffer", len(host))
		}
		return op()
	})
}

func (s *stream) CopyToDevice(dst gpu.Ptr, src []byte) error {
	return s.between(dst, int64(len(src)), src, func() error { return s.raw.CopyToDevice(dst, src) })
}

func (s *stream) CopyToHost(dst []byte, src gpu.Ptr) error {
	return s.between(src, int64(len(dst)), dst, func() error { return s.raw.CopyToHost(dst, src) })
}

// within runs a copy into the device from itself or a peer.
func (s *stream) within(dst gpu.Ptr, dstSize int64, src gpu.Ptr, srcSize int64, op func() error) error {
	return s.on(dst, dstSize, func() error {
		if dst < src.Add(srcSize) && src < dst.Add(dstSize) {
			return s.d.invalid("a copy of %d bytes from %#x to %#x overlaps itself", srcSize, src, dst)
		}
		return s.d.reading(src, srcSize, op)
	})
}

func (s *stream) Copy(dst, src gpu.Ptr, size int64) error {
	return s.within(dst, size, src, size, func() error { return s.raw.Copy(dst, src, size) })
}

func (s *stream) Zero(dst gpu.Ptr, size int64) error {
	return s.on(dst, size, func() error { return s.raw.Zero(dst, size) })
}

func (s *stream) Record() (gpu.Event, error) {
	s.d.mu.RLock()
	defer s.d.mu.RUnlock()
	if err := s.open(); err != nil {
		return nil, err
	}
	raw, err := s.raw.Record()
	if err != nil {
		return nil, err
	}
	e := &event{d: s.d, raw: raw}
	s.d.events.Store(e, nil)
	return e, nil
}

func (s *stream) After(after gpu.Event) error {
	s.d.mu.RLock()
	defer s.d.mu.RUnlock()
	if err := s.open(); err != nil {
		return err
	}
	e, ok := after.(*event)
	if !ok || e.d != s.d {
		return s.d.invalid("the event is not from this device")
	}
	return e.use(func() error { return s.raw.After(e.raw) })
}

func (s *stream) Synchronize() error {
	s.d.mu.RLock()
	defer s.d.mu.RUnlock()
	if err := s.open(); err != nil {
		return err
	}
	return s.raw.Synchronize()
}

func (s *stream) Close() error {
	s.d.mu.Lock()
	defer s.d.mu.Unlock()
	return s.close()
}

func (s *stream) close() error {
	if _, open := s.d.streams[s]; !open {
		return nil
	}
	err := s.raw.Close()
	if err == nil {
		delete(s.d.streams, s)
	}
	return err
}

// use runs op if the event is open, and keeps it so meanwhile.
func (e *event) use(op func() error) error {
	e.mu.RLock()
	defer e.mu.RUnlock()
	if e.closed {
		return e.d.invalid("the event is closed")
	}
	return op()
}

func (e *event) Done() (done bool, err error) {
	err = e.use(func() (err error) {
		done, err = e.raw.Done()
		return err
	})
	return done, err
}

func (e *event) Wait() error { return e.use(e.raw.Wait) }

func (e *event) Close() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return nil
	}
	if err := e.raw.Close(); err != nil {
		return err
	}
	e.closed = true
	e.d.events.Delete(e)
	return nil
}
