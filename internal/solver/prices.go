package solver

import (
	"math"
	"slices"
)

const (
	// mostPrices bounds the instants that have a price at once.
	mostPrices = 96
	// roundingMargin is far above the relative error of the sums of prices. Charges
	// are lowered and refunds raised by it, which keeps the bound sound.
	roundingMargin = 1e-11
)

// A price is what a byte costs at an instant.
type price struct {
	instant int
	value   float64
	// reach is how far the next trial may move the value.
	reach float64
}

// A sample is the best choices that were found at some prices.
type sample struct {
	choices []int
	cost    int64
	excess  []int64
	// weight is the sample's share of the cheapest mixture of samples that fits.
	weight float64
}

// at returns the sample's cost with its excess paid for.
func (s sample) at(prices []price) float64 {
	value := float64(s.cost)
	for _, p := range prices {
		value += times(p.value, float64(s.excess[p.instant]))
	}
	return value
}

// A market bounds a network by Lagrangian relaxation: it drops the limit, charges
// for the bytes held at a few instants, and refunds the price of their room.
// Choices that fit pay no more than the refund, so the least priced cost is a bound.
// The samples so far predict that bound at any prices, and the next trial is at
// the best prediction within reach of the best prices yet.
type market struct {
	*search
	net     *network
	samples []sample
	// center has the prices of the best trial, and height its priced cost.
	center []price
	height float64
	bound  int64
}

func (s *search) newMarket(n *network, bound int64) *market {
	m := &market{search: s, net: n, bound: bound}
	m.moveTo(s.prices)
	return m
}

// settle tries prices until the bound stops rising, and offers the samples that fit.
func (m *market) settle(trials int) {
	trial := slices.Clone(m.center)
	for range trials {
		if !m.try(trial) || m.closed(m.bound) || m.spent() {
			return
		}
		var promise float64
		trial, promise = m.propose()
		if promise-m.height <= m.precision() && m.mixtureFits() {
			return
		}
	}
}

// moveTo centres the market on prices that are given by the root's instants.
func (m *market) moveTo(prices []price) {
	m.center = nil
	for _, p := range prices {
		m.inherit(p)
	}
}

// inherit moves a price of the root's to the network's nearest instant.
func (m *market) inherit(p price) {
	instants := m.net.instants
	t, _ := slices.BinarySearch(instants, p.instant)
	if t == len(instants) || t > 0 && p.instant-instants[t-1] < instants[t]-p.instant {
		t--
	}
	i := m.indexOf(t)
	if i == gone {
		i = len(m.center)
		m.center = append(m.center, price{instant: t})
	}
	m.center[i].value += p.value
	m.center[i].reach = m.center[i].value / 2
}

// rootPrices returns the prices that are not zero, by the root's instants.
func (m *market) rootPrices() []price {
	var prices []price
	for _, p := range m.center {
		if p.value > 0 {
			prices = append(prices, price{instant: m.net.instants[p.instant], value: p.value})
		}
	}
	return prices
}

func (m *market) indexOf(instant int) int {
	return slices.IndexFunc(m.center, func(p price) bool { return p.instant == instant })
}

// precision is the rise in the bound that is not worth another trial.
func (m *market) precision() float64 {
	height := max(m.height, 0)
	open := min(float64(m.cost)-height, height/20)
	return max(open/16, height*min(m.gap, 1)/8, 0.5)
}

// try solves the network at some prices, and reports whether it found choices.
func (m *market) try(prices []price) bool {
	choices := m.indices.take(len(m.net.costs))
	if !m.solveAt(prices, choices) {
		return false
	}
	found := m.record(choices)
	m.height = math.Inf(1)
	for _, s := range m.samples {
		m.height = min(m.height, s.at(m.center))
	}
	height := found.at(prices)
	if height < m.height {
		return true
	}
	m.height = height
	for i, p := range prices {
		if math.Abs(p.value-m.center[i].value) >= 0.99*p.reach {
			p.reach *= 3
		}
		m.center[i] = p
	}
	return true
}

// record adds a sample, and offers it if it fits.
func (m *market) record(choices []int) sample {
	m.spend(rowSteps * m.net.items())
	found := sample{choices: choices, cost: m.net.cost(choices), excess: m.excess(m.net.memory, choices)}
	m.samples = append(m.samples, found)
	if fits(found.excess) {
		m.offer(m.net, choices)
	}
	return found
}

func (m *market) solveAt(prices []price, choices []int) bool {
	defer m.release(m.mark())
	priced, refund := m.priced(prices)
	if refund == Forbidden {
		return false
	}
	inner := &search{effort: m.effort, root: priced, cost: add(m.cost, refund), tolerance: int64(m.precision() / 2)}
	for _, s := range m.samples {
		if s.at(prices) <= float64(inner.cost-refund) {
			inner.offer(priced, s.choices)
		}
	}
	// A trial that is cut short gives a weak bound and a misleading sample, so few and long are best.
	steps := max(min(60*priced.size(), m.left()/2), m.left()/4)
	m.within(steps, func() {
		bound := inner.explore(priced, 0)
		m.bound = max(m.bound, min(bound, inner.cost)-refund)
	})
	copy(choices, inner.best)
	return inner.best != nil
}

// priced returns the network with its loads turned into costs, and the price of the room.
func (m *market) priced(prices []price) (_ *network, refund int64) {
	n := m.net
	priced := &network{base: n.base, costs: m.rows.clone(n.costs), edges: n.edges}
	for node, charges := range m.charges(prices) {
		if charges != nil {
			addInto(charges, n.costs[node])
			priced.costs[node] = charges
		}
	}
	var sum float64
	for _, p := range prices {
		sum += times(p.value, float64(n.room[p.instant]))
	}
	sum = math.Ceil(sum * (1 + roundingMargin))
	if sum < float64(Forbidden) {
		return priced, int64(sum)
	}
	return priced, Forbidden
}

// charges returns what each option pays for its bytes, with nil for a node that pays nothing.
func (m *market) charges(prices []price) [][]int64 {
	charges := m.rows.zeros(len(m.net.costs))
	for _, l := range m.net.loads {
		m.spend(rowSteps + len(prices))
		var rate float64
		for _, p := range prices {
			if l.Start <= p.instant && p.instant < l.End {
				rate += p.value
			}
		}
		if rate == 0 {
			continue
		}
		m.spend(2 * len(l.Bytes))
		rate *= 1 - roundingMargin
		if charges[l.Node] == nil {
			charges[l.Node] = m.numbers.zeros(len(l.Bytes))
		}
		own := charges[l.Node]
		for option, bytes := range l.Bytes {
			charge := rate * float64(bytes)
			if charge > float64(Forbidden) {
				charge = float64(Forbidden)
			}
			own[option] = add(own[option], int64(charge))
		}
	}
	return charges
}
