package solver

import (
	"math/rand/v2"
	"slices"
)

// An improver searches small parts of the root network around the best choices.
type improver struct {
	*search
	edgesOf [][]int
	random  *rand.Rand
	// guides are the root's choices at prices near the best. They are cheap for
	// their memory, though most do not fit.
	guides     [][]int
	rootPrices []price
	// region is how many nodes the next search frees.
	region int
}

// run searches a network with loads, and returns a bound. It alternates the full
// search, which alone can prove a result, with searches near the best choices.
func (s *search) run(bound int64) int64 {
	defer s.release(s.mark())
	im := &improver{search: s, edgesOf: s.edgesByNode(s.root), random: rand.New(rand.NewPCG(1, 2)), region: 24}
	start := s.steps
	s.within(s.left()/2, func() { bound = im.findGuides(bound) })
	for share := s.steps - start + 100*itemSteps; !s.closed(bound) && !s.spent(); share *= 2 {
		s.within(share/2, func() { im.mix(im.guides, nil, bound) })
		if len(s.root.costs) > im.region/2 {
			s.within(2*share, func() { im.wander(bound, share/8) })
		}
		if !s.closed(bound) && !s.spent() {
			s.prices = im.rootPrices
			s.within(share, func() { bound = s.explore(s.root, bound) })
		}
	}
	return min(bound, s.cost)
}

// findGuides prices the whole network, and returns a bound.
func (im *improver) findGuides(bound int64) int64 {
	const trials = 80
	defer im.release(im.mark())
	n := im.simplify(im.root)
	if n == nil || len(n.loads) == 0 {
		return im.explore(n, bound)
	}
	m := im.openMarket(n, bound, trials)
	im.rootPrices = m.rootPrices()
	for _, s := range m.samples {
		if s.weight > 0 {
			im.guides = append(im.guides, slices.Clone(im.lift(n, s.choices)))
		}
	}
	return m.bound
}

// mix searches the choices that take each node's option from the best or a guide, or any for the free nodes.
func (im *improver) mix(guides [][]int, free []int, bound int64) {
	if im.best != nil {
		guides = append(slices.Clip(guides), im.best)
	}
	if len(guides) == 0 {
		return
	}
	defer im.release(im.mark())
	live := im.lists.take(len(im.root.costs))
	for node := range live {
		options := im.indices.take(len(guides))
		for i, guide := range guides {
			options[i] = guide[node]
		}
		slices.Sort(options)
		live[node] = slices.Compact(options)
	}
	for _, node := range free {
		live[node] = im.indices.take(len(im.root.costs[node]))
		for option := range live[node] {
			live[node][option] = option
		}
	}
	im.prices = im.rootPrices
	im.explore(im.restrict(im.root, live), bound)
}

// wander frees one random region after another. Regions grow while their searches finish within so many steps.
func (im *improver) wander(bound, steps int64) {
	for im.best != nil && !im.closed(bound) && !im.spent() {
		im.within(steps, func() {
			im.mix(nil, im.chooseRegion(), bound)
			if im.spent() {
				im.region = max(im.region*3/4, 4)
			} else {
				im.region = min(im.region+im.region/8+1, len(im.root.costs))
			}
		})
	}
}

// chooseRegion grows a few patches at once, so that one can give up the memory that another needs.
func (im *improver) chooseRegion() []int {
	nodes := len(im.root.costs)
	taken := make([]bool, nodes)
	var region, border []int
	for range 1 + im.random.IntN(4) {
		border = append(border, im.random.IntN(nodes))
	}
	for len(region) < im.region && len(border) > 0 {
		i := im.random.IntN(len(border))
		node := border[i]
		border[i] = border[len(border)-1]
		border = border[:len(border)-1]
		if taken[node] {
			continue
		}
		taken[node] = true
		region = append(region, node)
		for _, edge := range im.edgesOf[node] {
			border = append(border, im.root.view(im.root.edges[edge], node).other)
		}
	}
	return region
}
