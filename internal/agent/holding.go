package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/plan"
)

// A holding is the memory and plan of one version, for all of the agent's ranks. A rank that the
// version lacks holds nothing.
type holding struct {
	version
	views  []*plan.RankView
	memory *memory
	// graphs has the graph regions, by rank, if the agent allocates those.
	graphs map[int]*gpu.Region
	// meshOf gives each tensor's mesh.
	meshOf map[string]string
	// detail says how it was filled.
	detail string

	// The rest is under the agent's lock. resident says that all its regions are on the devices.
	resident bool
	// workers counts the open attachments.
	workers int
	// previous says that it was the current holding until the present one replaced it.
	previous bool
}

// newHolding touches no device.
func (a *agent) newHolding(v version) (*holding, error) {
	h := &holding{version: v, meshOf: map[string]string{}}
	for _, t := range v.plan.Tensors() {
		h.meshOf[t.Name] = t.Mesh
	}
	for _, rank := range a.Ranks {
		view, err := v.plan.Rank(rank)
		if errors.Is(err, plan.ErrNotFound) {
			continue
		}
		if err != nil {
			return nil, err
		}
		h.views = append(h.views, view)
	}
	return h, nil
}

func (h *holding) view(rank int) *plan.RankView {
	for _, view := range h.views {
		if int(view.Rank) == rank {
			return view
		}
	}
	return nil
}

// graphBytes is the size of the graph region that the agent allocates for a rank.
func (a *agent) graphBytes(view *plan.RankView) int64 {
	if !a.GraphRegion {
		return 0
	}
	return view.GraphRegionBytes
}

func (a *agent) allocateGraphs(h *holding) error {
	h.graphs = map[int]*gpu.Region{}
	for _, view := range h.views {
		rank := int(view.Rank)
		if a.graphBytes(view) == 0 {
			continue
		}
		region, err := a.devices[rank].NewRegion(a.graphBytes(view))
		if err == nil {
			h.graphs[rank] = region
			err = checkExport(region)
		}
		if err != nil {
			a.closeGraphs(h.graphs)
			h.graphs = nil
			return fmt.Errorf("rank %d on %s: %w", rank, deviceName(a.devices[rank]), err)
		}
	}
	return nil
}

func (a *agent) closeGraphs(graphs map[int]*gpu.Region) {
	for _, region := range graphs {
		a.closeTwice(region.Close)
	}
}

// holdings lists the whole versions, the current one first. The caller has the lock.
func (a *agent) holdings() []*holding {
	if a.current == nil {
		return a.retired
	}
	return append([]*holding{a.current}, a.retired...)
}

// replaceCurrent makes next, which may be nil, the current holding. The caller has the lock.
func (a *agent) replaceCurrent(next *holding) {
	a.retired = a.holdings()
	for _, h := range a.retired {
		h.previous = next != nil && h == a.current
	}
	a.current, a.draining = next, false
	a.freeRetired()
}

// freeRetired frees the old versions that no worker has. The caller has the lock.
func (a *agent) freeRetired() {
	before := a.retired
	a.retired = slices.DeleteFunc(slices.Clone(before), func(h *holding) bool { return h.workers == 0 })
	for _, h := range before {
		if h.workers == 0 {
			a.release(h)
		}
	}
}

// release frees a holding that the agent no longer lists. It keeps the variable regions if a listed
// holding shares them. The caller has the lock, which every worker's update needs, so the slow part
// goes on in the background.
func (a *agent) release(h *holding) {
	graphs, jobs := h.graphs, []*gpu.Job(nil)
	h.graphs = nil
	if !slices.ContainsFunc(a.holdings(), func(other *holding) bool { return other.memory == h.memory }) {
		jobs = h.memory.detach()
	}
	a.freeing++
	go func() {
		a.closeGraphs(graphs)
		a.closeJobs(jobs)
		a.update(func() { a.freeing-- })
	}()
}

// awaitFreed returns once all that was released is free. If look is not nil, it runs under the lock at that moment.
func (a *agent) awaitFreed(look func()) {
	// Freeing waits for nothing but the devices, so there is no cause to give up.
	_ = a.await(context.Background(), func() bool {
		if a.freeing == 0 && look != nil {
			look()
		}
		return a.freeing == 0
	})
}

// behind reports whether the job has gone on with other weights than the current ones. The caller has the lock.
func (a *agent) behind() bool {
	agreed := a.job.GetWeights()
	return a.current != nil && agreed != nil && agreed.Id != a.current.memory.weights.GetId()
}

// running returns the current holding if it has the job's weights. The caller has the lock.
func (a *agent) running() *holding {
	if a.behind() {
		return nil
	}
	return a.current
}
