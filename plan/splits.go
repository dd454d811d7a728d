package plan

import (
	"fmt"
	"slices"
	"sort"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/suggest"
)

// An anchor is a forward op that uses parameters, or with no ops, some tensors.
type anchor struct {
	index   int32
	weights []int32
	bytes   int64
	// cut is the best index to start a stage at, after the anchor before, and crossing what it sends.
	cut      int32
	crossing int64
}

func (s *staging) anchors() []anchor {
	g := s.graph.flat
	var anchors []anchor
	// change holds how the bytes that cross change at each op.
	change, made, last := make([]int64, len(g.Ops)+1), slices.Repeat([]int32{-1}, len(g.Vars)), make([]int32, len(g.Vars))
	for i := int32(0); int(i) < len(g.Ops); i = g.Ops[i].End {
		if !s.isForward(i) {
			continue
		}
		a := anchor{index: i}
		s.eachInput(i, func(v int32) { last[v], a.weights = i, append(a.weights, s.weights[v]...) })
		for _, w := range a.weights {
			a.bytes += s.placeOf(w).bytes
		}
		s.work.Hold(budget.Program, 4*cap(a.weights))
		if len(a.weights) > 0 {
			anchors = append(anchors, a)
		}
		for _, v := range g.Ops[i].Out {
			if v >= 0 && made[v] < 0 && !g.Vars[v].Role.Persistent() {
				made[v] = i
			}
		}
	}
	for v, i := range made {
		if i >= 0 && last[v] > i {
			change[i+1] += s.placeOf(int32(v)).bytes
			change[last[v]+1] -= s.placeOf(int32(v)).bytes
		}
	}
	var crossing int64
	for i, next := int32(0), 0; next < len(anchors); i++ {
		a := &anchors[next]
		if crossing += change[i]; g.Ops[i].Owner < 0 && (a.cut == 0 || crossing <= a.crossing) {
			a.cut, a.crossing = i, crossing
		}
		if i == a.index {
			next++
		}
	}
	return anchors
}

// firsts returns the first anchor of each stage after the first.
func (s *staging) firsts(anchors []anchor) ([]int, error) {
	if len(anchors) < s.cfg.stages() {
		return nil, fmt.Errorf("%d stages need as many uses of parameters, but there are %d", s.cfg.stages(), len(anchors))
	}
	if len(s.cfg.Pipeline.SplitBefore) == 0 {
		return balance(s.work, anchors, s.cfg.stages()), nil
	}
	return s.named(anchors)
}

// named returns the first anchor of each stage after the first, as split_before says.
func (s *staging) named(anchors []anchor) (firsts []int, err error) {
	next := 1
	for _, text := range s.cfg.Pipeline.SplitBefore {
		pattern, err := glob.Compile(s.work, text)
		if err != nil {
			return nil, err
		}
		matches := func(a anchor) bool {
			if ops := s.graph.flat.Ops; len(ops) > 0 && pattern.Match(s.work, ops[a.index].Scope, ops[a.index].Name) {
				return true
			}
			return slices.ContainsFunc(a.weights, func(v int32) bool {
				return pattern.Match(s.work, s.variable(v).Name) || pattern.Match(s.work, originalNames(s.variable(v))...)
			})
		}
		found := slices.IndexFunc(anchors[next:], matches)
		if found < 0 && slices.ContainsFunc(anchors, matches) {
			return nil, fmt.Errorf("split_before %q would leave a stage empty; list the splits in the order of execution", text)
		}
		if found < 0 {
			return nil, fmt.Errorf("split_before %q matches no parameter, nor an op that uses one%s", text, suggest.HintWithin(s.work, pattern.Fragment(), s.allNames()))
		}
		firsts, next = append(firsts, next+found), next+found+1
	}
	return firsts, nil
}

// balance is named for a plan file that leaves the splits open. Of those that
// keep the heaviest stage within 5% of the least possible, it takes the one
// whose largest crossing is smallest.
func balance(work *budget.Meter, anchors []anchor, stages int) []int {
	var total int64
	var crossings []int64
	for _, a := range anchors {
		total, crossings = total+a.bytes, append(crossings, a.crossing)
	}
	slices.Sort(crossings)
	// split fills each stage up to most bytes, cutting only where at most limit bytes cross.
	split := func(most, limit int64) (firsts []int, ok bool) {
		work.Spend(budget.Program, 20*len(anchors)+50*stages)
		var allowed []int
		before := make([]int64, len(anchors)+1)
		for i, a := range anchors {
			if before[i+1] = before[i] + a.bytes; i > 0 && a.crossing <= limit {
				allowed = append(allowed, i)
			}
		}
		start := 0
		for left := stages - 1; left > 0; left-- {
			k := min(sort.Search(len(allowed), func(k int) bool { return before[allowed[k]]-before[start] > most }), len(allowed)-left+1) - 1
			if k < 0 {
				return nil, false
			}
			start, firsts, allowed = allowed[k], append(firsts, allowed[k]), allowed[k+1:]
		}
		return firsts, total-before[start] <= most
	}
	lightest := func(limit int64) int64 {
		return int64(sort.Search(int(total), func(most int) bool { _, ok := split(int64(most), limit); return ok }))
	}
	best := lightest(slices.Max(crossings))
	limit := crossings[sort.Search(len(crossings)-1, func(k int) bool { _, ok := split(best+best/20, crossings[k]); return ok })]
	firsts, _ := split(lightest(limit), limit)
	return firsts
}
