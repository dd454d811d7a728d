package gpu

import (
	"errors"
	"maps"
	"slices"
	"sync"
)

// A Manager allocates on one device, under a ledger.
type Manager struct {
	dev      Device
	info     Info
	ledger   *Ledger
	accounts []Account // where device memory is counted
	stream   Stream    // for zeroing, compaction, Read and Write
	rdma     rdmaPool

	// mu is taken last: nothing else is locked while it is held.
	mu     sync.Mutex
	closed bool
	owned  map[resource]struct{}
	jobs   map[string]*Job
	steps  map[int64]*Step
	fields fieldsInUse
}

// A resource is something that Manager.Close must free if its user has not. destroy frees it even
// if it is still in use, and can be called again after a failure.
type resource interface{ destroy() error }

// NewManager manages dev, which stays the caller's to close. A nil ledger means
// a private one with no limits.
func NewManager(dev Device, ledger *Ledger) (*Manager, error) {
	if dev == nil {
		return nil, invalid("the device is nil")
	}
	info := dev.Info()
	if ledger == nil {
		ledger = NewLedger(info.Ordinal + 1)
	}
	if _, err := ledger.Usage(Account(info.Ordinal)); err != nil {
		return nil, err
	}
	group := DeviceGroup
	if info.Host {
		group = HostGroup
	}
	stream, err := dev.NewStream()
	if err != nil {
		return nil, err
	}
	return &Manager{
		dev: dev, info: info, ledger: ledger, accounts: []Account{Account(info.Ordinal), group}, stream: stream,
		owned: map[resource]struct{}{}, jobs: map[string]*Job{}, steps: map[int64]*Step{},
	}, nil
}

// Device returns the device that m manages.
func (m *Manager) Device() Device { return m.dev }

// Ledger returns the ledger that m counts in.
func (m *Manager) Ledger() *Ledger { return m.ledger }

var errManagerClosed = invalid("the manager is closed")

func (m *Manager) own(r resource) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return errManagerClosed
	}
	m.owned[r] = struct{}{}
	return nil
}

func (m *Manager) disown(r resource) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.owned, r)
}

// Close frees everything that came from m, pinned and shared memory included.
// Processes that have imported memory keep it.
func (m *Manager) Close() error {
	m.mu.Lock()
	m.closed = true
	steps, jobs := slices.Collect(maps.Keys(m.steps)), slices.Collect(maps.Values(m.jobs))
	owned := slices.Collect(maps.Keys(m.owned))
	m.mu.Unlock()

	var errs []error
	for _, id := range steps {
		errs = append(errs, m.EndStep(id))
	}
	for _, j := range jobs {
		errs = append(errs, j.Close())
	}
	for _, r := range owned {
		errs = append(errs, r.destroy())
	}
	return errors.Join(append(errs, m.stream.Close())...)
}

// room is how many more bytes the ledger and the device's size allow. It cannot
// see what other processes hold.
func (m *Manager) room() int64 {
	m.ledger.mu.Lock()
	defer m.ledger.mu.Unlock()
	room := m.info.Memory - m.ledger.accounts[m.accounts[0]-DeviceGroup].Used
	for _, a := range m.accounts {
		if u := m.ledger.accounts[a-DeviceGroup]; u.Limit > 0 {
			room = min(room, u.Limit-u.Used)
		}
	}
	return room
}

// A meter is a Device that knows its free bytes, as those of both back ends do.
type meter interface{ Available() (int64, error) }

// Available returns how many more bytes could be allocated now, without
// allocating any: the least of the ledger's room and what the device says is
// free, rounded down to the granularity. It is an estimate, since other
// processes may take memory at any time.
func (m *Manager) Available() (int64, error) {
	room := m.room()
	if dev, ok := m.dev.(meter); ok {
		free, err := dev.Available()
		if err != nil {
			return 0, err
		}
		room = min(room, free)
	}
	return max(room, 0) / m.info.Granularity * m.info.Granularity, nil
}

// charge counts device memory before the driver is asked for it.
func (m *Manager) charge(size int64) (*Charge, error) {
	if size > m.info.Memory {
		u, _ := m.ledger.Usage(m.accounts[0])
		return nil, &LimitError{What: m.accounts[0].String(), Limit: m.info.Memory, Used: u.Used, Request: size}
	}
	return m.ledger.Reserve(size, m.accounts...)
}

// Pinned is a host buffer for asynchronous copies, counted in [HostGroup].
type Pinned struct {
	m      *Manager
	mu     sync.Mutex
	bytes  []byte
	charge *Charge
}

// NewPinned allocates a buffer with unspecified contents. That is slow on a GPU:
// keep a few, and reuse each once the event after its last copy has happened.
func (m *Manager) NewPinned(size int64) (*Pinned, error) {
	if err := checkSize("pinned buffer", size, 1); err != nil {
		return nil, err
	}
	p := &Pinned{m: m}
	p.mu.Lock()
	defer p.mu.Unlock()
	err := m.own(p)
	if err != nil {
		return nil, err
	}
	p.charge, err = m.ledger.Reserve(size, HostGroup)
	if err == nil {
		p.bytes, err = m.dev.AllocPinned(size)
		if err == nil {
			return p, nil
		}
		p.charge.Release()
	}
	m.disown(p)
	return nil, err
}

// Bytes returns the buffer, which must not be used after Close.
func (p *Pinned) Bytes() []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.bytes
}

// Close waits for the device's queued work and frees the buffer. Closing again
// does nothing.
func (p *Pinned) Close() error { return p.destroy() }

func (p *Pinned) destroy() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.bytes == nil {
		return nil
	}
	if err := p.m.dev.FreePinned(p.bytes); err != nil {
		return err
	}
	p.bytes = nil
	p.charge.Release()
	p.m.disown(p)
	return nil
}

// Write copies ordinary Go memory to the device and waits. It pins a buffer on
// each call; bulk transfers should use a [Stream] and their own.
func (m *Manager) Write(dst Ptr, src []byte) error {
	return m.staged(len(src), func(stage []byte, offset int) error {
		copy(stage, src[offset:])
		if err := m.stream.CopyToDevice(dst.Add(int64(offset)), stage); err != nil {
			return err
		}
		return m.stream.Synchronize()
	})
}

// Read is the reverse of [Manager.Write]. Neither waits for other streams.
func (m *Manager) Read(dst []byte, src Ptr) error {
	return m.staged(len(dst), func(stage []byte, offset int) error {
		if err := m.stream.CopyToHost(stage, src.Add(int64(offset))); err != nil {
			return err
		}
		if err := m.stream.Synchronize(); err != nil {
			return err
		}
		copy(dst[offset:], stage)
		return nil
	})
}

func (m *Manager) staged(size int, move func(stage []byte, offset int) error) error {
	if size == 0 {
		return nil
	}
	p, err := m.NewPinned(int64(min(size, 4<<20)))
	if err != nil {
		return err
	}
	stage := p.Bytes()
	for offset := 0; offset < size && err == nil; offset += len(stage) {
		err = move(stage[:min(len(stage), size-offset)], offset)
	}
	return errors.Join(err, p.Close())
}
