package agent

import (
	"fmt"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/units"
)

// A footprint is bytes of memory, by device.
type footprint map[*gpu.Manager]int64

func (f footprint) add(m *gpu.Manager, size int64) {
	unit := m.Device().Info().Granularity
	f[m] += (size + unit - 1) / unit * unit
}

// addHolding counts a holding's graph regions, and its variable regions unless they are counted.
func (a *agent) addHolding(f footprint, h *holding, counted map[*memory]bool) {
	for _, view := range h.views {
		device := a.devices[int(view.Rank)]
		f.add(device, a.graphBytes(view))
		if !counted[h.memory] {
			f.add(device, view.VariableRegionBytes)
		}
	}
	counted[h.memory] = true
}

// fitsBeside reports whether what h still needs on the devices is free now. It
// fails if that would not be so even once the other holdings are gone. It asks
// the devices, and allocates nothing, so it takes no memory from under a worker.
func (a *agent) fitsBeside(h *holding) (bool, error) {
	need, others := footprint{}, footprint{}
	a.awaitFreed(func() {
		counted := map[*memory]bool{h.memory: h.memory.ranks != nil && !h.memory.parked}
		a.addHolding(need, h, counted)
		for _, other := range a.holdings() {
			if other != h && other.resident {
				a.addHolding(others, other, counted)
			}
		}
	})
	fits := true
	for _, view := range h.views {
		device := a.devices[int(view.Rank)]
		if need[device] == 0 {
			continue
		}
		free, err := device.Available()
		if err != nil {
			return false, fmt.Errorf("rank %d on %s: %w", view.Rank, deviceName(device), err)
		}
		if need[device] > free+others[device] {
			return false, a.tooLarge(int(view.Rank), need[device], free+others[device], others[device] > 0)
		}
		fits = fits && need[device] <= free
	}
	return fits, nil
}

func (a *agent) tooLarge(rank int, need, room int64, replaces bool) error {
	err := fmt.Errorf("rank %d on %s: %w: the ranks there need %s, and there is room for %s",
		rank, deviceName(a.devices[rank]), gpu.ErrOutOfMemory, units.Bytes(need), units.Bytes(room))
	if a.MemoryLimit > 0 {
		err = fmt.Errorf("%w under the limit of %s", err, units.Bytes(a.MemoryLimit))
	}
	if replaces {
		return fmt.Errorf("it would not fit even in place of the old version: %w", err)
	}
	return err
}

// attachedVersions lists the versions that have workers.
func (a *agent) attachedVersions() (versions []int64) {
	a.inspect(func() {
		for _, h := range a.holdings() {
			if h.workers > 0 {
				versions = append(versions, h.Version)
			}
		}
	})
	return versions
}

func waitingForWorkers(versions []int64) string {
	return fmt.Sprintf("old and new do not fit together; waiting for the workers to detach from version %v", versions)
}
