package search

import (
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/mesh"
)

// This file says how many devices would do, once nothing has fitted.

const (
	// profilesForEach is the effort for one number of devices.
	profilesForEach = 12
	// Twice the devices must bring the least peak down to this share, or more will not help either.
	stillShrinks = 0.9
)

const untried = "more devices could not be tried"

// fewestDevices returns the fewest on which it finds a plan that fits, or 0. From the nearest miss it goes
// by doubles of a node, or of a device within one, and then tries the quarters between the last two counts.
func (s *searcher) fewestDevices(miss *trial) (int, error) {
	in := s.Input
	in.Spec, in.Devices, in.Progress = proto.CloneOf(in.Spec), int(miss.Summary.Ranks), nil
	in.Spec.Mesh, in.Spec.ProcessIds = "", ""
	free, err := readJob(s.ctx, in)
	if err != nil {
		return 0, s.warnUnlessStopping(untried, err)
	}
	// A mesh that is stated may be the only one of its size that is too small.
	tooFew, node := in.Devices-1, free.probe.File.Cluster.GPUsPerNode
	if s.mesh.IsZero() {
		tooFew, free.profiles = in.Devices, s.profiles
	}
	least := free.fewestStages()
	double := func(devices int) int {
		if devices < node && node%least == 0 {
			return min(2*devices, node)
		}
		return 2 * devices
	}
	devices, before := least, 0.0
	for devices <= tooFew {
		devices = double(devices)
	}
	for ; devices <= mesh.MaxSize; devices = double(devices) {
		fits, peak, err := s.suffice(free, devices)
		if err != nil || !fits && (peak == 0 || before > 0 && peak > stillShrinks*before) {
			return 0, err
		}
		if fits {
			return s.fewerThan(free, devices, tooFew)
		}
		tooFew, before = devices, peak
	}
	return 0, nil
}

// fewestStages returns the least number that can share the parts of a stated split, or 1 if there is none.
func (j *job) fewestStages() int {
	for stages := 2; stages <= j.splits+1; stages++ {
		if len(j.chunkCounts(stages)) > 0 {
			return stages
		}
	}
	return 1
}

// fewerThan tries the whole nodes at five, six and seven eighths of a count that suffices, if they are more than some.
func (s *searcher) fewerThan(j *job, enough, tooFew int) (int, error) {
	node := j.probe.File.Cluster.GPUsPerNode
	for eighths := 5; eighths < 8; eighths++ {
		devices := enough * eighths / 8
		if devices <= tooFew || devices%j.fewestStages() != 0 || devices > node && devices%node != 0 {
			continue
		}
		if fits, _, err := s.suffice(j, devices); fits || err != nil {
			return devices, err
		}
	}
	return enough, nil
}

// suffice reports whether a plan on so many devices fits. If not, it gives the least estimate of a peak, or 0.
func (s *searcher) suffice(j *job, devices int) (fits bool, peak float64, err error) {
	const planned, nearly = 2, 1.1
	own := newSearcher(s.ctx, j)
	v, err := own.survey(devices, profilesForEach)
	if err != nil {
		return false, 0, s.warnUnlessStopping(untried, err)
	}
	peak = v.sketches[0].peak
	if peak >= nearly*float64(j.probe.File.Memory) {
		return false, peak, nil
	}
	err = v.planBest(planned)
	if err == nil && !own.best.fits() {
		err = own.chooseMesh(devices) // a close call gets the whole search
	}
	return own.best.fits(), peak, err
}
