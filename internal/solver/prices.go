package solver

import (
	"cmp"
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

// openMarket tries prices until the bound stops rising, and offers the samples that fit.
func (s *search) openMarket(n *network, bound int64, trials int) *market {
	m := &market{search: s, net: n, bound: bound, height: math.Inf(-1)}
	for _, p := range s.prices {
		m.inherit(p)
	}
	trial := slices.Clone(m.center)
	for range trials {
		if !m.try(trial) || s.closed(m.bound) || s.spent() {
			break
		}
		var promise float64
		trial, promise = m.propose()
		if promise-m.height <= m.precision() && m.mixtureFits() {
			break
		}
	}
	return m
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
	found := sample{choices: choices, cost: m.net.cost(choices), excess: m.excess(m.net.memory, choices)}
	m.samples = append(m.samples, found)
	if fits(found.excess) {
		m.offer(m.net, choices)
	}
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
	m.within(60*priced.size(), func() {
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
	return priced, int64(min(math.Ceil(sum*(1+roundingMargin)), float64(Forbidden)))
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

// propose returns the prices to try next, and the bound that the samples predict there.
// It first gives a price to the instants that the mixture overfills.
func (m *market) propose() (prices []price, promise float64) {
	for added := 0; ; added++ {
		prices, promise = m.predict()
		instant, over := m.fullest(true)
		if over <= 0 || added == 8 || len(m.center) == mostPrices {
			return prices, promise
		}
		m.center = append(m.center, price{instant: instant, reach: m.firstReach(instant, over)})
	}
}

// firstReach guesses the size of a new price from the others, or else from the cost of a byte of the instant.
func (m *market) firstReach(instant int, over float64) float64 {
	var most float64
	for _, p := range m.center {
		most = max(most, p.value/2)
	}
	if most > 0 {
		return most
	}
	return max(m.height, 1) / (over + float64(m.net.room[instant])) / 4
}

// fullest returns the instant at which the mixture has the most excess, and that excess.
func (m *market) fullest(unpriced bool) (instant int, over float64) {
	mixed := make([]float64, len(m.net.room))
	for _, s := range m.samples {
		if s.weight > 0 {
			m.spend(2 * len(mixed))
			for t, excess := range s.excess {
				mixed[t] += times(s.weight, float64(excess))
			}
		}
	}
	if unpriced {
		for _, p := range m.center {
			mixed[p.instant] = 0
		}
	}
	over = slices.Max(mixed)
	return slices.Index(mixed, over), over
}

func (m *market) mixtureFits() bool {
	instant, over := m.fullest(false)
	return over <= 1e-6*float64(m.net.room[instant]+1)
}

// predict maximises the least priced cost of any sample over the prices within
// reach, and weighs the samples. The program's variables are each price's place
// in its range, from 0 to 1, and then the rise above the value at the lowest prices.
func (m *market) predict() (prices []price, promise float64) {
	prices = slices.Clone(m.center)
	widths := make([]float64, len(prices))
	for i, p := range m.center {
		prices[i].value = max(p.value-p.reach, 0)
		widths[i] = p.value + p.reach - prices[i].value
	}
	lowest, scale := math.Inf(1), 1.0
	for _, s := range m.samples {
		lowest = min(lowest, s.at(prices))
		for i, p := range prices {
			scale = max(scale, math.Abs(widths[i]*float64(s.excess[p.instant])))
		}
	}
	rise, limit := len(prices), len(prices)+1
	t := make(tableau, len(m.samples)+len(prices)+1)
	cells := make([]float64, len(t)*(limit+1))
	for i := range t {
		t[i] = cells[i*(limit+1):][:limit+1]
	}
	for j, s := range m.samples {
		for i, p := range prices {
			t[j][i] = -widths[i] * float64(s.excess[p.instant]) / scale
		}
		t[j][rise] = 1
		t[j][limit] = (s.at(prices) - lowest) / scale
	}
	for i := range prices {
		t[len(m.samples)+i][i] = 1
		t[len(m.samples)+i][limit] = 1
	}
	t[len(t)-1][rise] = -1
	x, weights, steps := t.maximize()
	m.spend(steps + 8*len(cells) + 8*itemSteps)
	for i := range prices {
		prices[i].value += times(min(x[i], 1), widths[i])
	}
	for j := range m.samples {
		m.samples[j].weight = weights[j]
	}
	return prices, lowest + times(x[rise], scale)
}

// relaxByPrices bounds a network with loads. It gives only the bound if that ends the search.
func (s *search) relaxByPrices(n *network, bound int64) relaxation {
	const trials = 12
	m := s.openMarket(n, bound, trials)
	if s.closed(m.bound) || s.spent() {
		return relaxation{bound: m.bound}
	}
	s.prices = m.rootPrices()
	r := relaxation{bound: m.bound, net: n, live: m.survivors()}
	m.chooseBranch(&r)
	return r
}

// survivors selects the options that could beat the best even when they pay for their bytes.
func (m *market) survivors() selection {
	const passes = 3
	priced, refund := m.priced(m.center)
	if m.cost+refund > Forbidden {
		return m.everyOption(m.net)
	}
	messages := m.newMessages(priced)
	for range passes {
		messages.pass(m.cost + refund)
	}
	return messages.survivors()
}

// chooseBranch takes the node on whose charge the mixture's samples differ most,
// and parts its light options from its heavy ones.
func (m *market) chooseBranch(r *relaxation) {
	charges := m.charges(m.center)
	var widest, threshold float64
	for node, own := range charges {
		if own == nil || len(r.live[node]) < 2 {
			continue
		}
		m.spend(4 * len(m.samples))
		var mean, spread float64
		for _, s := range m.samples {
			mean += times(s.weight, float64(own[s.choices[node]]))
		}
		for _, s := range m.samples {
			spread += times(s.weight, math.Abs(float64(own[s.choices[node]])-mean))
		}
		if spread > widest {
			r.node = node
			widest = spread
			threshold = mean
		}
	}
	if widest < 0.5 {
		m.branchOnLargest(r)
		return
	}
	own := charges[r.node]
	r.order = m.sortedBy(r.live[r.node], own)
	for r.few < len(r.order) && float64(own[r.order[r.few]]) < threshold {
		r.few++
	}
	r.few = max(min(r.few, len(r.order)-1), 1)
}

// branchOnLargest halves the options of the load whose size is least settled.
// If every load is settled it leaves no branch, and restricting the network drops them.
func (m *market) branchOnLargest(r *relaxation) {
	var widest int64
	for _, l := range m.net.loads {
		if len(r.live[l.Node]) < 2 {
			continue
		}
		bytes := m.gather(l.Bytes, r.live[l.Node])
		if spread := slices.Max(bytes) - slices.Min(bytes); spread > widest {
			widest = spread
			r.node = l.Node
			r.order = m.sortedBy(r.live[l.Node], l.Bytes)
			r.few = len(r.order) / 2
		}
	}
}

func (e *effort) sortedBy(options []int, keys []int64) []int {
	sorted := e.indices.clone(options)
	slices.SortStableFunc(sorted, func(a, b int) int { return cmp.Compare(keys[a], keys[b]) })
	return sorted
}
