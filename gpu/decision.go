package gpu

import "fmt"

// A Rule is a reason for or against compacting before a batch of allocations.
// Rules 1 to 7 are tried in order and the first that applies decides; 8 and 9
// can then overrule a decision to compact. Only large requests are weighed.
type Rule int

const (
	// RuleDisabled: Compact is off.
	RuleDisabled Rule = iota + 1
	// RuleBelowReserved: peak reserved bytes are below ReservedThreshold.
	RuleBelowReserved
	// RuleBelowAllocated: allocated bytes are below AllocatedThreshold.
	RuleBelowAllocated
	// RuleOneBlock: the batch is smaller than the largest free block.
	RuleOneBlock
	// RuleFragmented: a batch of n is larger than the n largest free blocks, so compact.
	RuleFragmented
	// RuleDryRun: DryRun is on, so compact if placing the batch would grow the pool.
	RuleDryRun
	// RuleMayFit: DryRun is off, and the batch may fit.
	RuleMayFit
	// RuleCannotHelp: the pool would grow no less after compacting.
	RuleCannotHelp
	// RuleRoomToGrow: PreferGrowth is on, and the ledger and the device have room.
	RuleRoomToGrow
)

func (r Rule) String() string {
	names := [...]string{
		"compaction is disabled", "below the reserved threshold", "below the allocated threshold",
		"one free block holds the batch", "the largest free blocks cannot hold the batch", "dry run",
		"the batch may fit", "compaction cannot help", "there is room to grow",
	}
	if r < 1 || int(r) > len(names) {
		return fmt.Sprintf("rule %d", int(r))
	}
	return fmt.Sprintf("rule %d (%s)", int(r), names[r-1])
}

// A Decision says whether to compact, and which rule decided.
type Decision struct {
	Compact bool
	Rule    Rule
}

// Check returns what [Pool.AllocBatch] would decide now, and changes nothing.
func (p *Pool) Check(sizes []int64) (Decision, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	d, _, err := p.decide(sizes)
	return d, err
}

// decide also returns the moves, if it decides to compact.
func (p *Pool) decide(sizes []int64) (Decision, []move, error) {
	if p.err != nil {
		return Decision{}, nil, p.err
	}
	var requests []int64
	var total int64
	entries := len(sizes)
	for _, size := range sizes {
		switch {
		case size > maxSize-total:
			return Decision{}, nil, invalid("the sizes of the batch add up to more than %d bytes", int64(maxSize))
		case size > p.opts.SmallSize:
			requests, total = append(requests, roundUp(size, blockAlignment)), total+size
		case size > 0:
			entries--
		}
	}
	no := func(r Rule) (Decision, []move, error) { return Decision{Rule: r}, nil, nil }
	switch {
	case !p.opts.Compact:
		return no(RuleDisabled)
	case p.stats.PeakReserved < p.opts.ReservedThreshold:
		return no(RuleBelowReserved)
	case p.stats.Allocated < p.opts.AllocatedThreshold:
		return no(RuleBelowAllocated)
	}

	a := &p.large
	var most, sum int64
	for _, n := range a.free.largest(entries) {
		most, sum = max(most, n.size), sum+n.size
	}
	rule := RuleFragmented
	switch {
	case total < most:
		return no(RuleOneBlock)
	case total > sum:
	case p.opts.DryRun:
		rule = RuleDryRun
	default:
		return no(RuleMayFit)
	}

	var free []extent
	for n := a.first; n != nil; n = n.next {
		if n.state == stateFree {
			free = append(free, extent{n.at, n.size})
		}
	}
	growth := a.simulate(free, requests, p.m.info.Granularity)
	if growth == 0 {
		return no(RuleDryRun)
	}
	moves, compacted := a.plan()
	switch {
	case a.simulate(compacted, requests, p.m.info.Granularity) >= growth:
		return no(RuleCannotHelp)
	case p.opts.PreferGrowth && growth <= p.m.room():
		return no(RuleRoomToGrow)
	}
	return Decision{Compact: true, Rule: rule}, moves, nil
}

// simulate places requests in free, which is in address order and is used up, by
// the pool's own rules. It returns how much the pool would grow at its top.
func (a *arena) simulate(free []extent, requests []int64, granularity int64) (growth int64) {
	top := a.at
	if len(a.pages) > 0 {
		top = Ptr(a.pages[len(a.pages)-1].End())
	}
	if n := len(free); n == 0 || free[n-1].at.Add(free[n-1].size) != top {
		free = append(free, extent{at: top})
	}
	for _, size := range requests {
		var best *extent
		for i := range free {
			if e := &free[i]; e.size >= size && (best == nil || e.size < best.size) {
				best = e
			}
		}
		if best == nil {
			best = &free[len(free)-1]
			more := roundUp(size-best.size, granularity)
			best.size, growth = best.size+more, growth+more
		}
		if splits(best.size, size) {
			best.size -= size
		} else {
			best.size = 0
		}
	}
	return growth
}
