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

// fewestDevices returns the fewest on which it finds a plan that fits, or 0. It doubles
// those of the nearest miss, and then tries the quarters between the last two counts.
func (s *searcher) fewestDevices(miss *trial) (int, error) {
	in := s.Input
	in.Spec, in.Devices, in.Progress = proto.CloneOf(in.Spec), int(miss.Summary.Ranks), nil
	in.Spec.Mesh, in.Spec.ProcessIds = "", ""
	free, err := readJob(s.ctx, in)
	if err != nil {
		return 0, s.ifStopping(err) // what is stated needs its mesh
	}
	devices, before := in.Devices, 0.0
	if s.mesh.IsZero() {
		free.profiles = s.profiles
		devices, before = 2*devices, float64(miss.Summary.PeakBytes)
	}
	for ; devices <= mesh.MaxSize; devices *= 2 {
		fits, peak, err := s.suffice(free, devices)
		if err != nil || !fits && (peak == 0 || before > 0 && peak > stillShrinks*before) {
			return 0, err
		}
		if fits {
			return s.fewerThan(free, devices, in.Devices)
		}
		before = peak
	}
	return 0, nil
}

// fewerThan tries the whole nodes at five, six and seven eighths of a count that suffices, if they are more than some.
func (s *searcher) fewerThan(j *job, enough, tooFew int) (int, error) {
	node := j.probe.File.Cluster.GPUsPerNode
	for eighths := 5; eighths < 8; eighths++ {
		devices := enough * eighths / 8
		if devices <= tooFew || devices > node && devices%node != 0 {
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
		return false, 0, s.ifStopping(err)
	}
	peak = v.sketches[0].peak
	if peak < nearly*float64(j.probe.File.Memory) {
		err = v.planBest(planned)
	}
	return own.best.fits(), peak, err
}
