package shard

import (
	"errors"
	"os"
	"syscall"

	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// Linux's whence values for the next byte that has been written, and the next that has not.
const seekData, seekHole = 3, 4

// Zero returns those of the region's shards that hold nothing but zeros. In
// host memory it skips the pages that were never touched, since reading one
// would allocate it.
func (r *Region) Zero(shards []*pb.TensorView) (zero []*pb.TensorView, err error) {
	if len(shards) == 0 {
		return nil, nil
	}
	used := []span{{0, r.Size()}}
	if r.bytes != nil {
		used, err = r.touched()
		if err != nil {
			return nil, err
		}
	}
	lane := NewLane()
	defer func() { err = errors.Join(err, lane.Close()) }()
	for _, t := range shards {
		isZero := true
		for i := 0; i < len(used) && isZero; i++ {
			start, stop := max(t.Offset, used[i].start), min(t.Offset+t.Bytes, used[i].stop)
			isZero, err = lane.Equal(r, nil, start, stop-start)
			if err != nil {
				return nil, err
			}
		}
		if isZero {
			zero = append(zero, t)
		}
	}
	return zero, nil
}

type span struct{ start, stop int64 }

// touched lists the ranges of a host region that have pages.
func (r *Region) touched() (spans []span, err error) {
	share, err := r.Export()
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, share.Close()) }()
	var base int64
	for _, piece := range share.Pieces {
		spans, err = appendData(spans, piece.File, base)
		if err != nil {
			return nil, err
		}
		base += piece.Size
	}
	return spans, nil
}

func appendData(spans []span, f *os.File, base int64) ([]span, error) {
	var stop int64
	for {
		start, err := f.Seek(stop, seekData)
		if errors.Is(err, syscall.ENXIO) {
			return spans, nil
		}
		if err == nil {
			stop, err = f.Seek(start, seekHole)
		}
		if err != nil {
			return nil, err
		}
		spans = append(spans, span{base + start, base + stop})
	}
}
