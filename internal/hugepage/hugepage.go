// Package hugepage gives a region in host memory huge pages just before it is
// written, so that what is never written still costs nothing.
package hugepage

import (
	"sync"
	"sync/atomic"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/host"
)

// Huge pages are requested for a large range at a time, since each request waits on every core.
const pageSize, stretchSize = 2 << 20, 16 << 20

// Pages remembers which parts of a region have been prepared. It is safe for
// concurrent use, and the nil value does nothing.
type Pages struct {
	memory    []byte
	stretches []sync.Once
	// refused says that the kernel has no huge pages to give.
	refused atomic.Bool
}

// Of returns the pages of a region, or nil if it is not in host memory.
func Of(m *gpu.Manager, r *gpu.Region) (*Pages, error) {
	if !m.Device().Info().Host {
		return nil, nil
	}
	size := r.Size() / pageSize * pageSize
	if size == 0 {
		return nil, nil
	}
	memory, err := host.Bytes(m.Device(), r.Addr(), size)
	if err != nil {
		return nil, err
	}
	return &Pages{memory: memory, stretches: make([]sync.Once, (size+stretchSize-1)/stretchSize)}, nil
}

// Prepare asks for huge pages under a range of offsets. Contents stay as they are.
func (p *Pages) Prepare(start, stop int64) {
	if p == nil {
		return
	}
	for i := start / stretchSize; i*stretchSize < stop && i < int64(len(p.stretches)); i++ {
		p.stretches[i].Do(func() {
			end := min((i+1)*stretchSize, int64(len(p.memory)))
			if !p.refused.Load() && !collapse(p.memory[i*stretchSize:end]) {
				p.refused.Store(true)
			}
		})
	}
}
