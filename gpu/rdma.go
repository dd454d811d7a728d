package gpu

import (
	"fmt"
	"sync"

	"github.com/distattr/distattrd/gpu/internal/ranges"
)

// An rdmaPool divides one region among the RDMA variables of all jobs. It never
// grows or moves, since the region is registered with a network adapter once.
type rdmaPool struct {
	mu     sync.Mutex
	region *Region
	taken  ranges.Set[struct{}]
}

// ReserveRDMA sets memory aside for [RDMA] variables, once. It returns the range
// to register with the network adapter, which lasts until the manager is closed.
func (m *Manager) ReserveRDMA(size int64) (Ptr, error) {
	if !m.info.RDMA {
		return 0, fmt.Errorf("%w: %s does not support GPUDirect RDMA", ErrUnavailable, m.info.Name)
	}
	if err := checkSize("RDMA memory", size, 1); err != nil {
		return 0, err
	}
	p := &m.rdma
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.region != nil {
		return 0, invalid("%d bytes of RDMA memory are already reserved", p.region.Size())
	}
	r, err := m.NewRegion(size)
	if err != nil {
		return 0, err
	}
	p.region = r
	return r.Addr(), nil
}

// alloc takes the smallest gap that fits. It leaves the rest of the gap free
// even when the request is over half of it: nothing is gained by wasting it.
func (p *rdmaPool) alloc(size int64) (Ptr, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.region == nil {
		return 0, invalid("there is no RDMA memory: call ReserveRDMA first")
	}
	size = roundUp(size, variableAlignment)
	var best, used int64
	var at uint64
	next := uint64(p.region.Addr())
	consider := func(end uint64) {
		if gap := int64(end - next); gap >= size && (best == 0 || gap < best) {
			best, at = gap, next
		}
	}
	for _, r := range p.taken {
		consider(r.At)
		next, used = r.End(), used+r.Size
	}
	consider(uint64(p.region.Addr().Add(p.region.Size())))
	if best == 0 {
		return 0, &LimitError{What: "RDMA memory", Limit: p.region.Size(), Used: used, Request: size}
	}
	p.taken.Add(at, size, struct{}{})
	return Ptr(at), nil
}

func (p *rdmaPool) free(at Ptr) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.taken.Remove(uint64(at))
}
