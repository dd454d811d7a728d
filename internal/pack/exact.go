package pack

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
)

// A solver searches depth first for a packing within a given height.
//
// Any packing can be lowered until each item rests on another or on 0, so it
// is enough to build from the bottom. A node picks one section of one valley
// and branches on which item covers that section at the valley's height, or
// that none does. A valley on which nothing may be put rises to its lower
// neighbour. Sections that often fail are decided first, a failure unwinds all
// decisions made away from its cause, and restarts vary the order of items.
type solver struct {
	p      *problem
	height int64
	steps  *allowance
	rng    *rand.Rand
	alive  [][]int32 // the items of each section

	// The state, changed only through set.
	floor  []int64 // per section: nothing more goes below this
	need   []int64 // per section: bytes still to place
	low    []int64 // per item: the highest floor in its lifetime
	banned []int64 // per item: an offset ruled out for it, or -1
	offset []int64 // per item: -1 until placed
	trail  []change

	witness  []int32   // per section: the item that last showed it to be feasible
	blame    []float64 // per section: recent failures
	priority []float64 // per item, for this restart
	failures int       // left before the next restart
	count    []int32   // scratch
	choices  []int32   // a stack of each open node's candidates
}

type change struct {
	at  *int64
	old int64
}

// A stretch is the sections [start, end).
type stretch struct{ start, end int32 }

func (a stretch) join(b stretch) stretch { return stretch{min(a.start, b.start), max(a.end, b.end)} }
func (a stretch) meets(b stretch) bool   { return a.start < b.end && b.start < a.end }

type outcome int

const (
	solved outcome = iota
	impossible
	interrupted
)

// exact looks for a packing no higher than height, which is at least p.bound.
func (p *problem) exact(height int64, b *allowance) (layout, bool) {
	n, m := len(p.items), len(p.load)
	s := &solver{
		p: p, height: height, steps: b, rng: newRand(),
		alive: make([][]int32, m), floor: make([]int64, m), need: slices.Clone(p.load),
		low: make([]int64, n), banned: slices.Repeat([]int64{-1}, n), offset: slices.Repeat([]int64{-1}, n),
		witness: make([]int32, m), blame: make([]float64, m), priority: make([]float64, n), count: make([]int32, m+1),
	}
	for i, it := range p.items {
		if !b.spend(int(it.end - it.start)) {
			return layout{}, false
		}
		for t := it.start; t < it.end; t++ {
			s.alive[t] = append(s.alive[t], int32(i))
			s.witness[t] = int32(i)
		}
	}
	for round := 1; b.left > 0; round++ {
		s.restart(round)
		switch result, _ := s.descend(); result {
		case solved:
			l := layout{offsets: s.offset}
			for i, it := range p.items {
				l.height = max(l.height, s.offset[i]+it.size)
			}
			return l, true
		case impossible:
			return layout{}, false
		}
	}
	return layout{}, false
}

func (s *solver) restart(round int) {
	s.undo(0)
	s.choices = s.choices[:0]
	s.failures = 100 * luby(round)
	for t := range s.blame {
		s.blame[t] /= 2
	}
	for i, it := range s.p.items {
		length, size := float64(it.end-it.start), float64(it.size)
		s.priority[i] = [...]float64{length, length * size, size}[round%3] * (1 + s.rng.Float64())
	}
}

// luby is the sequence 1 1 2 1 1 2 4 …, counted from 1.
func luby(i int) int {
	for k := 1; ; k *= 2 {
		if i == 2*k-1 {
			return k
		}
		if i < 2*k-1 {
			return luby(i - k + 1)
		}
	}
}

func (s *solver) set(at *int64, v int64) {
	s.trail = append(s.trail, change{at, *at})
	*at = v
}

func (s *solver) undo(mark int) {
	for _, c := range slices.Backward(s.trail[mark:]) {
		*c.at = c.old
	}
	s.steps.spend(2 * (len(s.trail) - mark))
	s.trail = s.trail[:mark]
}

// descend completes the packing. When that is impossible, it also returns
// the sections whose state is enough to make it so.
func (s *solver) descend() (outcome, stretch) {
	if !s.steps.spend(3*len(s.floor)+len(s.offset)) || s.failures < 0 {
		return interrupted, stretch{}
	}
	if t := s.overfull(); t >= 0 {
		s.failures--
		s.blame[t]++
		return impossible, s.explain(t)
	}
	valley, section, found := s.choose()
	if !found {
		return solved, stretch{}
	}
	level, mark := s.floor[valley.start], len(s.trail)
	// The neighbours are part of the cause, since they make this a valley.
	cause := stretch{valley.start - 1, valley.end + 1}
	if section < 0 {
		s.raise(valley, min(s.wall(valley.start-1), s.wall(valley.end)))
		return s.follow(valley, cause, mark)
	}

	base := len(s.choices)
	defer func() { s.choices = s.choices[:base] }()
	candidates := s.candidates(valley, section)
	for k, i := range candidates {
		it := s.p.items[i]
		if slices.ContainsFunc(candidates[:k], func(j int32) bool {
			twin := s.p.items[j]
			return twin.start == it.start && twin.end == it.end && twin.size == it.size
		}) {
			continue
		}
		life := stretch{it.start, it.end}
		s.set(&s.offset[i], level)
		for t := it.start; t < it.end; t++ {
			s.set(&s.need[t], s.need[t]-it.size)
		}
		s.raise(life, level+it.size)
		result, why := s.follow(life, cause, mark)
		if result != impossible || !why.meets(life) {
			return result, why
		}
		cause = why
	}
	if level+s.need[section] == s.height {
		s.blame[section]++
		return impossible, cause
	}
	for _, i := range candidates {
		s.set(&s.banned[i], level)
	}
	return s.follow(valley, cause, mark)
}

// follow continues the search after a decision that changed the given sections, and undoes the
// decision if the search fails. If the failure involves those sections, the sections that forced
// the decision are added to its cause.
func (s *solver) follow(changed, cause stretch, mark int) (outcome, stretch) {
	result, why := s.descend()
	if result == impossible {
		s.undo(mark)
		if why.meets(changed) {
			why = why.join(cause)
		}
	}
	return result, why
}

// wall returns the height of section t for the purpose of finding valleys. A section that is
// finished or out of range counts as higher than the limit, since no item can extend into it.
func (s *solver) wall(t int32) int64 {
	if t < 0 || int(t) == len(s.floor) || s.need[t] == 0 {
		return s.height + 1
	}
	return s.floor[t]
}

func (s *solver) raise(r stretch, level int64) {
	for t := r.start; t < r.end; t++ {
		s.set(&s.floor[t], level)
	}
	lift := func(i int32) {
		if s.offset[i] < 0 && s.low[i] < level {
			s.set(&s.low[i], level)
		}
	}
	for _, i := range s.alive[r.start] {
		lift(i)
	}
	for i := s.p.first[r.start+1]; i < s.p.first[r.end]; i++ {
		lift(i)
	}
}

// startsBy reports whether item i is unplaced and may still be placed at or below limit.
func (s *solver) startsBy(i int32, limit int64) bool {
	return s.offset[i] < 0 && (s.low[i] < limit || s.low[i] == limit && s.banned[i] != limit)
}

// overfull returns a section none of whose items can start low enough for the
// rest to fit above it, or -1.
func (s *solver) overfull() int32 {
	for t, need := range s.need {
		limit := s.height - need
		if need == 0 || s.startsBy(s.witness[t], limit) {
			continue
		}
		k := slices.IndexFunc(s.alive[t], func(i int32) bool { return s.startsBy(i, limit) })
		if k < 0 {
			return int32(t)
		}
		s.steps.spend(k)
		s.witness[t] = s.alive[t][k]
	}
	return -1
}

// explain returns sections around the overfull section t that hold, for each
// of its items, a floor too high for it.
func (s *solver) explain(t int32) stretch {
	limit := s.height - s.need[t]
	why := stretch{t, t + 1}
	if s.floor[t] > limit {
		return why
	}
	before, after := t, t
	for before >= 0 && s.floor[before] <= limit {
		before--
	}
	for int(after) < len(s.floor) && s.floor[after] <= limit {
		after++
	}
	for _, i := range s.alive[t] {
		switch it := s.p.items[i]; {
		case s.offset[i] >= 0:
		case it.start <= before:
			why.start = min(why.start, before)
		case it.end > after:
			why.end = max(why.end, after+1)
		default:
			why = why.join(stretch{it.start, it.end})
		}
	}
	return why
}

// choose picks the valley and section to branch on: the one with the fewest options relative to how
// often it has caused failures. The section is -1 if nothing can go on the valley.
func (s *solver) choose() (valley stretch, section int32, found bool) {
	best := math.Inf(1)
	for start, end := int32(0), int32(0); int(start) < len(s.floor); start = end {
		level := s.wall(start)
		for end = start + 1; int(end) < len(s.floor) && s.wall(end) == level; {
			end++
		}
		if s.need[start] == 0 || s.wall(start-1) < level || s.wall(end) < level {
			continue
		}
		clear(s.count[start : end+1])
		empty := true
		for i := s.p.first[start]; i < s.p.first[end]; i++ {
			if it := &s.p.items[i]; it.end <= end && s.startsBy(i, level) {
				s.count[it.start]++
				s.count[it.end]--
				empty = false
			}
		}
		if empty {
			return stretch{start, end}, -1, true
		}
		var covering int32
		for t := start; t < end; t++ {
			covering += s.count[t]
			if covering == 0 {
				continue
			}
			options := float64(covering)
			if level+s.need[t] < s.height {
				options += 2
			}
			if score := (options - 0.9) / (1 + s.blame[t]); score < best {
				best, valley, section, found = score, stretch{start, end}, t, true
			}
		}
	}
	return valley, section, found
}

// candidates pushes on s.choices the items that could cover a section of the
// valley, best first. Those that reach an edge of the valley leave a smoother
// skyline, and are preferred.
func (s *solver) candidates(valley stretch, section int32) []int32 {
	base, level := len(s.choices), s.floor[section]
	for _, i := range s.alive[section] {
		if it := s.p.items[i]; it.start >= valley.start && it.end <= valley.end && s.startsBy(i, level) {
			s.choices = append(s.choices, i)
		}
	}
	merit := func(i int32) float64 {
		it, v := s.p.items[i], s.priority[i]
		if it.start == valley.start {
			v *= 2
		}
		if it.end == valley.end {
			v *= 2
		}
		return v
	}
	list := s.choices[base:]
	s.steps.spend(len(s.alive[section]) + 16*len(list))
	slices.SortFunc(list, func(i, j int32) int { return cmp.Or(cmp.Compare(merit(j), merit(i)), int(i-j)) })
	return list
}
