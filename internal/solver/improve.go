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
	guides [][]int
	// rootPrices are those of the last guide. Every search starts from them.
	rootPrices []price
	// region is how many nodes the next search frees.
	region int
}

func (s *search) newImprover() *improver {
	return &improver{search: s, edgesOf: s.edgesByNode(s.root), random: rand.New(rand.NewPCG(1, 2)), region: 24}
}

// run takes a bound and the best choices known without the limit, or nil, and returns a bound. It
// alternates searches near the best choices with the full search, which alone can prove a result.
func (im *improver) run(bound int64, unlimited []int) int64 {
	start := im.steps
	if unlimited != nil {
		im.guides = append(im.guides, unlimited)
		im.prices = im.guessPrices(unlimited)
		if im.best == nil {
			im.repair(im.root, unlimited)
		}
	}
	if im.prices != nil {
		im.within(im.left()/4*3, func() { bound = im.findGuides(bound) })
	}
	open := func() bool { return !im.closed(bound) && !im.spent() }
	for share := max(im.steps-start, 8*im.root.size()); open(); share *= 2 {
		im.within(min(share, im.left())/2, func() { im.mix(im.guides, nil, bound) })
		im.within(2*share, func() { im.wander(bound, share/32) })
		if open() {
			im.prices = im.rootPrices
			im.within(share, func() { bound = im.explore(im.root, bound) })
		}
	}
	return min(bound, im.cost)
}

// mix searches the choices that take each node's option from the best or a guide, or any for the free nodes.
func (im *improver) mix(guides [][]int, free []int, bound int64) {
	guides = im.withBest(guides)
	if len(guides) == 0 {
		return
	}
	defer im.release(im.mark())
	live := im.union(im.root, guides)
	for _, node := range free {
		live[node] = im.upTo(len(im.root.costs[node]))
	}
	im.prices = im.rootPrices
	im.explore(im.restrict(im.root, live), bound)
}

func (im *improver) withBest(guides [][]int) [][]int {
	if im.best == nil {
		return guides
	}
	return append(slices.Clip(guides), im.best)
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
