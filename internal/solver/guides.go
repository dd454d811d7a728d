package solver

import (
	"math"
	"slices"
)

// guessPrices prices the instant that the choices overfill most, as though cost rose as fast as memory fell.
// It returns nil if they fit.
func (im *improver) guessPrices(choices []int) []price {
	excess := im.excess(im.root.memory, choices)
	if fits(excess) {
		return nil
	}
	over := slices.Max(excess)
	instant := slices.Index(excess, over)
	held := float64(im.root.room[instant] + over)
	cost := float64(im.root.cost(choices) + 1)
	return []price{{instant: instant, value: cost / held * float64(over) / held}}
}

// findGuides prices the whole network, and returns a bound. A trial on the whole is dear, so
// each is at the best prices for the small network of the options that earlier trials chose.
func (im *improver) findGuides(bound int64) int64 {
	const trials = 20
	defer im.release(im.mark())
	n := im.simplify(im.root)
	if n == nil || len(n.loads) == 0 {
		return im.explore(n, bound)
	}
	m := im.newMarket(n, bound)
	var chosen [][]int
	for _, guide := range im.withBest(im.guides) {
		chosen = append(chosen, im.project(n, guide))
		m.record(chosen[len(chosen)-1])
	}
	promise := math.Inf(1)
	for range trials {
		if !m.try(slices.Clone(m.center)) || im.closed(m.bound) {
			break
		}
		last := m.samples[len(m.samples)-1].choices
		chosen = append(chosen, last)
		im.guides = append(im.guides, slices.Clone(im.lift(n, last)))
		im.prices = m.rootPrices()
		if im.best == nil {
			im.repair(n, last)
		}
		if promise-m.height <= m.precision() || im.spent() {
			break
		}
		promise = m.rehearse(chosen)
	}
	im.rootPrices = im.prices
	return m.bound
}

// rehearse moves the prices to the best for the options in some choices, and returns
// the bound there, which more options can only lower. If none of them fit it raises the prices.
func (m *market) rehearse(chosen [][]int) (promise float64) {
	const trials = 40
	n := m.restrict(m.net, m.union(m.net, chosen))
	if n == nil {
		for i, p := range m.center {
			m.center[i].reach = max(p.reach, 2*p.value)
		}
		m.center, _ = m.propose()
		return math.Inf(1)
	}
	if len(n.loads) == 0 {
		m.center = nil
		return math.Inf(1)
	}
	small := m.newMarket(n, 0)
	small.settle(trials)
	m.moveTo(small.rootPrices())
	for _, s := range small.samples {
		if s.weight > 0 {
			m.record(n.lift(s.choices))
		}
	}
	return small.height
}
