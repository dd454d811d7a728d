package mesh

import (
	"cmp"
	"fmt"
	"iter"
	"math"
	"slices"
	"sort"
)

// A run is count consecutive ids at consecutive positions.
type run struct{ position, id, count int }

// appendRun adds count ids from id on, and keeps the runs as long as they can be.
func appendRun(runs []run, id, count int) []run {
	if len(runs) == 0 {
		return append(runs, run{0, id, count})
	}
	last := &runs[len(runs)-1]
	if last.id+last.count == id {
		last.count += count
		return runs
	}
	return append(runs, run{last.position + last.count, id, count})
}

func countIDs(runs []run) int {
	if len(runs) == 0 {
		return 0
	}
	last := runs[len(runs)-1]
	return last.position + last.count
}

// An idList holds ids that follow no formula. It keeps them as runs, so that a
// mesh takes memory by the length of its text and not by its size.
type idList struct{ byPosition, byID []run }

// withRuns returns m, which has the ids 0..n-1, with others. No runs leaves it as it is.
func (m Mesh) withRuns(runs []run) (Mesh, error) {
	if len(runs) == 0 {
		return m, nil
	}
	if countIDs(runs) != m.Size() {
		return Mesh{}, fmt.Errorf("mesh %s has %d processes, but %d process ids are given",
			m.AxesText(), m.Size(), countIDs(runs))
	}
	for _, r := range runs {
		for _, id := range []int{r.id, r.id + r.count - 1} {
			if id < 0 || id > math.MaxInt32 {
				return Mesh{}, fmt.Errorf("process id %d is outside 0..%d", id, math.MaxInt32)
			}
		}
	}
	if len(runs) == 1 {
		m.first = runs[0].id
		return m, nil
	}
	byID := slices.Clone(runs)
	slices.SortFunc(byID, func(a, b run) int { return cmp.Or(a.id-b.id, a.position-b.position) })
	for i, r := range byID[1:] {
		if before := byID[i]; r.id < before.id+before.count {
			other := before.position + r.id - before.id
			return Mesh{}, fmt.Errorf("process id %d is at both position %d and position %d; ids must be distinct",
				r.id, min(other, r.position), max(other, r.position))
		}
	}
	m.ids = &idList{runs, byID}
	return m, nil
}

// runAt returns the ids that count up from the one at a position.
func (l *idList) runAt(position int) run {
	i := sort.Search(len(l.byPosition), func(i int) bool { return l.byPosition[i].position > position })
	r := l.byPosition[i-1]
	skipped := position - r.position
	return run{position, r.id + skipped, r.count - skipped}
}

func (l *idList) position(id int) (int, bool) {
	i := sort.Search(len(l.byID), func(i int) bool { return l.byID[i].id > id })
	if i == 0 || id-l.byID[i-1].id >= l.byID[i-1].count {
		return 0, false
	}
	return l.byID[i-1].position + id - l.byID[i-1].id, true
}

// runs yields the ids at the positions [start, stop), in runs that may be shorter than they could be.
func (m Mesh) runs(start, stop int) iter.Seq[run] {
	// Without a list, ids count up within each row of the dense inner axes.
	row := 1
	for a := len(m.axes) - 1; a >= 0 && (m.axes[a].Size == 1 || m.steps[a] == row); a-- {
		row *= m.axes[a].Size
	}
	return func(yield func(run) bool) {
		for position := start; position < stop; {
			var r run
			if m.ids != nil {
				r = m.ids.runAt(position)
			} else {
				r = run{position, m.ID(position), row - position%row}
			}
			r.count = min(r.count, stop-position)
			if !yield(r) {
				return
			}
			position += r.count
		}
	}
}

// appendIDs adds m's ids at the positions [start, stop).
func (m Mesh) appendIDs(runs []run, start, stop int) []run {
	for r := range m.runs(start, stop) {
		runs = appendRun(runs, r.id, r.count)
	}
	return runs
}

// equalsRising reports whether the list has the ids of a mesh of its size that has no list.
// Those only rise, so the ends of a run settle what lies between them.
func (l *idList) equalsRising(m Mesh) bool {
	return !slices.ContainsFunc(l.byPosition, func(r run) bool {
		return m.ID(r.position) != r.id || m.ID(r.position+r.count-1) != r.id+r.count-1
	})
}

func runsOf(ids []int) (runs []run) {
	for _, id := range ids {
		runs = appendRun(runs, id, 1)
	}
	return runs
}

func idsOf(runs []run) []int {
	ids := slices.Grow([]int(nil), countIDs(runs))
	for _, r := range runs {
		for i := range r.count {
			ids = append(ids, r.id+i)
		}
	}
	return ids
}
