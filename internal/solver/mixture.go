package solver

import (
	"math"
	"slices"
)

// propose returns the prices to try next, and the bound that the samples predict there.
// It first gives a price to the instants that the mixture overfills.
func (m *market) propose() (prices []price, promise float64) {
	for added := 0; ; added++ {
		prices, promise = m.predict()
		instant, over := m.fullest()
		if over <= 0 || m.indexOf(instant) != gone || added == 8 || len(m.center) == mostPrices {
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
func (m *market) fullest() (instant int, over float64) {
	mixed := make([]float64, len(m.net.room))
	for _, s := range m.samples {
		if s.weight > 0 {
			m.spend(2 * len(mixed))
			for t, excess := range s.excess {
				mixed[t] += times(s.weight, float64(excess))
			}
		}
	}
	over = slices.Max(mixed)
	return slices.Index(mixed, over), over
}

func (m *market) mixtureFits() bool {
	instant, over := m.fullest()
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
