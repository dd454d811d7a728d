package gpu

import (
	"fmt"
	"strings"
)

// Layout draws the large arena in MiB, as in "F40 U8 H2 U4": free, used, hole. The
// addresses above the last page are left out. It panics if the books disagree.
func (p *Pool) Layout() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	var words []string
	var reserved, allocated int64
	for _, a := range p.arenas() {
		words = words[:0]
		free, holes, next := 0, 0, a.at
		for n := a.first; n != nil; n = n.next {
			backed := a.pages.Covers(uint64(n.at), n.size)
			if n.at != next || n.size <= 0 || backed == n.is(stateHole) ||
				n.state != stateUsed && n.next.is(n.state) || n.next != nil && n.next.prev != n {
				panic(fmt.Sprintf("bad node %+v after %v", n, words))
			}
			next = n.end()
			switch n.state {
			case stateHole:
				if a.holes[holes] != n {
					panic("the list of holes is wrong")
				}
				holes++
			case stateFree:
				free, reserved = free+1, reserved+n.size
			case stateUsed:
				allocated, reserved = allocated+n.size, reserved+n.size
			}
			if n.next != nil || n.state != stateHole {
				words = append(words, fmt.Sprintf("%c%g", "HFU"[n.state], float64(n.size)/(1<<20)))
			}
		}
		if next != a.at.Add(a.size) || holes != len(a.holes) || free != len(a.free.largest(free+1)) {
			panic(fmt.Sprintf("the index or the holes disagree with %v", words))
		}
	}
	if reserved != p.stats.Reserved || allocated != p.stats.Allocated {
		panic(fmt.Sprintf("stats %+v, but %d reserved and %d allocated", p.stats, reserved, allocated))
	}
	return strings.Join(words, " ")
}
