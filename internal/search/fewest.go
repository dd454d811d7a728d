package search

import (
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/mesh"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file says how many devices would do, once nothing has fitted.

// maxDoublings bounds how far fewestDevices looks.
const maxDoublings = 10

// fewestDevices returns the fewest on which it finds a plan that fits, given some that are too few, or else 0.
// It doubles them, and then tries the quarters between the last two counts.
func (s *searcher) fewestDevices(tooFew int) (int, error) {
	j := *s.job
	j.Progress = nil
	if !j.mesh.IsZero() {
		in := j.Input
		in.Spec, in.Devices, in.Progress = withoutMesh(in.Spec), tooFew, nil
		free, err := readJob(s.ctx, in)
		if err != nil {
			return 0, nil // what is stated needs that mesh
		}
		j = *free
		tooFew = max(tooFew/2, 1)
	} else {
		j.Spec = withoutMesh(j.Spec)
	}
	suffices := func(devices int) (bool, error) {
		own := newSearcher(s.ctx, &j)
		v, err := own.survey(devices, func(best *sketch) bool { return best.over == 0 })
		if err == nil {
			err = v.planBest(2)
		}
		if s.stops(err) {
			return false, err
		}
		return own.best.fits(), nil
	}
	for range maxDoublings {
		if 2*tooFew > mesh.MaxSize {
			break
		}
		found, err := suffices(2 * tooFew)
		if err != nil {
			return 0, err
		}
		if !found {
			tooFew *= 2
			continue
		}
		node := j.probe.File.Cluster.GPUsPerNode
		for quarter := 5; quarter < 8; quarter++ {
			devices := tooFew * quarter / 4
			if devices <= tooFew || devices > node && devices%node != 0 {
				continue
			}
			if found, err := suffices(devices); found || err != nil {
				return devices, err
			}
		}
		return 2 * tooFew, nil
	}
	return 0, nil
}

func withoutMesh(spec *distattrv1.Spec) *distattrv1.Spec {
	spec = proto.CloneOf(spec)
	spec.Mesh, spec.ProcessIds = "", ""
	return spec
}
