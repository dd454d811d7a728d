package solver

import "slices"

// keepTies takes the result back to start wherever that costs nothing and fits
// no worse. It tries each connected patch of nodes that differ, and then each node alone.
func (s *solver) keepTies(start []int) {
	if s.result.Cost == Forbidden || slices.Equal(s.result.Choices, start) {
		return
	}
	defer s.release(s.mark())
	edgesOf := s.edgesByNode(s.net)
	tied := slices.Clone(s.result.Choices)
	var moves [][]int
	try := func(patch []int) {
		if s.revert(edgesOf, patch, tied, start) {
			moves = append(moves, patch)
		}
	}
	for _, patch := range s.patches(edgesOf, tied, start) {
		try(patch)
	}
	for node := range tied {
		if tied[node] != start[node] {
			try([]int{node})
		}
	}
	if len(moves) == 0 || s.takeIfNoWorse(tied) {
		return
	}
	// Together the moves hold too much. Each test of memory is a pass over the loads, so only some get one.
	const mostTests = 16
	for _, patch := range moves[:min(len(moves), mostTests)] {
		tied = slices.Clone(s.result.Choices)
		for _, node := range patch {
			tied[node] = start[node]
		}
		s.takeIfNoWorse(tied)
	}
}

// patches returns the connected sets of nodes whose choices differ from start.
func (s *solver) patches(edgesOf [][]int, choices, start []int) [][]int {
	var patches [][]int
	seen := make([]bool, len(choices))
	for first := range choices {
		if seen[first] || choices[first] == start[first] {
			continue
		}
		seen[first] = true
		patch := []int{first}
		for i := 0; i < len(patch); i++ {
			for _, edge := range edgesOf[patch[i]] {
				other := s.net.view(s.net.edges[edge], patch[i]).other
				if !seen[other] && choices[other] != start[other] {
					seen[other] = true
					patch = append(patch, other)
				}
			}
		}
		patches = append(patches, patch)
	}
	return patches
}

// revert gives a patch its choices from start if that costs no more, and reports whether it did.
func (s *solver) revert(edgesOf [][]int, patch, choices, start []int) bool {
	// Edges inside the patch are met twice, so all else is counted twice too.
	inside := func(node int) bool { return len(patch) > 1 && choices[node] != start[node] }
	var before, after int64
	for _, node := range patch {
		s.spend(itemSteps * (1 + len(edgesOf[node])))
		before += 2 * s.net.costs[node][choices[node]]
		after = min(after+2*s.net.costs[node][start[node]], 2*Forbidden)
		for _, edge := range edgesOf[node] {
			v := s.net.view(s.net.edges[edge], node)
			weight, other := int64(2), choices[v.other]
			if inside(v.other) {
				weight, other = 1, start[v.other]
			}
			before += weight * v.at(choices[node], choices[v.other])
			after = min(after+weight*v.at(start[node], other), 2*Forbidden)
		}
	}
	if after > before {
		return false
	}
	for _, node := range patch {
		choices[node] = start[node]
	}
	return true
}

func (s *solver) takeIfNoWorse(choices []int) bool {
	found := s.evaluate(choices)
	if found.Cost > s.result.Cost || found.Peak > max(s.result.Peak, s.limit) {
		return false
	}
	s.result = found
	return true
}
