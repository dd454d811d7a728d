package weights

import (
	"errors"

	"github.com/distattr/distattrd/plan"
)

// A run is size neighbouring indexes of one dim, from an index of the source to one of the shard.
type run struct{ from, to, size int64 }

// A band is runs of one dim that leave no gap in the shard, once its indexes
// are counted toStep at a time from start. Within a run, the source's indexes
// are fromStep apart. The steps are 1 unless rows are interleaved.
type band struct {
	runs             []run
	start            int64
	fromStep, toStep int64
}

// runsOf returns, for each dim of the source, the runs whose product a rank's transfers are.
func runsOf(list *plan.TensorTransfers) ([][]run, error) {
	first := list.Transfers[0]
	runs := make([][]run, len(first.FromOffset))
	for along, from := range first.FromOffset {
		runs[along] = []run{{from: from, size: 1}}
	}
	boxes := 1
	for dim, along := range list.SourceDims {
		if along < 0 {
			continue
		}
		var found []run
		for _, tr := range list.Transfers {
			if len(found) == 0 || tr.ToOffset[dim] > found[len(found)-1].to {
				found = append(found, run{tr.FromOffset[along], tr.ToOffset[dim], tr.Shape[dim]})
			}
		}
		runs[along] = found
		boxes *= len(found)
	}
	if boxes != len(list.Transfers) {
		return nil, errors.New("internal error: its transfers are not a product of ranges")
	}
	return runs, nil
}

// bandsOf groups the runs of one dim. Single indexes that are evenly spaced
// become one run. They may be spaced in the source only if skipping is set,
// since what lies between them is then read too.
func bandsOf(runs []run, skipping bool) []band {
	var bands []band
	for len(runs) > 0 {
		b := band{start: runs[0].to, fromStep: 1, toStep: 1}
		r, count := runs[0], spaced(runs, skipping)
		if count > 1 {
			b.fromStep, b.toStep = runs[1].from-r.from, runs[1].to-r.to
			r.size = int64(count)
		}
		runs = runs[count:]
		if n := len(bands); n == 0 || !bands[n-1].continuedBy(b) {
			bands = append(bands, b)
		}
		last := &bands[len(bands)-1]
		r.to -= last.start
		last.runs = append(last.runs, r)
	}
	return bands
}

// spaced counts the runs at the start that are single, evenly spaced indexes. It returns at least 1.
func spaced(runs []run, skipping bool) int {
	if len(runs) < 2 || runs[0].size > 1 {
		return 1
	}
	fromStep, toStep := runs[1].from-runs[0].from, runs[1].to-runs[0].to
	if fromStep != 1 && !skipping {
		return 1
	}
	count := 1
	for count < len(runs) && runs[count] == (run{runs[count-1].from + fromStep, runs[count-1].to + toStep, 1}) {
		count++
	}
	return count
}

func (b band) continuedBy(next band) bool {
	last := b.runs[len(b.runs)-1]
	return b.toStep == 1 && next.toStep == 1 && b.fromStep == next.fromStep && b.start+last.to+last.size == next.start
}

// eachChoice visits every way to take one item from each list. It reuses the slice.
func eachChoice[T any](lists [][]T, visit func([]T)) {
	choice, count := make([]T, len(lists)), 1
	for _, list := range lists {
		count *= len(list)
	}
	for i := range count {
		for dim := len(lists) - 1; dim >= 0; dim-- {
			choice[dim] = lists[dim][i%len(lists[dim])]
			i /= len(lists[dim])
		}
		visit(choice)
	}
}
