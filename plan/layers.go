package plan

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/layers"
)

// placeLayers stages a program that has tensors and no ops, by whole layers.
// Only split_before, or having fewer layers than stages, parts one.
func (s *staging) placeLayers() error {
	vars := s.persistent()
	ordered := s.orderedLayers(vars)
	byTensor := len(s.cfg.Pipeline.SplitBefore) > 0 || len(ordered) < s.cfg.stages()
	var anchors []anchor
	for _, l := range ordered {
		for k, i := range l.Tensors {
			if k == 0 || byTensor {
				anchors = append(anchors, anchor{})
			}
			a := &anchors[len(anchors)-1]
			a.weights = append(a.weights, vars[i])
			a.bytes += s.placeOf(vars[i]).bytes
		}
	}
	firsts, err := s.firsts(anchors)
	if err != nil {
		return err
	}
	stage := stageSet{0}
	for i, a := range anchors {
		if stage[0] < len(firsts) && firsts[stage[0]] == i {
			stage = stageSet{stage[0] + 1}
		}
		for _, v := range a.weights {
			s.vars[v] = stage
		}
	}
	for _, l := range ordered {
		first, last := vars[l.Tensors[0]], vars[l.Tensors[len(l.Tensors)-1]]
		if !s.vars[first].has(s.vars[last]) {
			s.warn("the pipeline parts the layer %q: %q is on stage %d, and %q on stage %d",
				l.Name, s.name(first), s.vars[first][0], s.name(last), s.vars[last][0])
		}
	}
	return nil
}

// orderedLayers returns the layers of some tensors. A plan file's own are in
// the order written. Those of a model file are ordered by what their names say.
func (s *staging) orderedLayers(vars []int32) []layers.Layer {
	names := make([]string, len(vars))
	for i, v := range vars {
		names[i] = s.name(v)
		s.work.Spend(budget.Names, 1000+200*len(names[i]))
	}
	found := layers.Of(names)
	if len(s.graph.persistent) == 0 || s.cfg.stages() == 1 {
		return found
	}
	if guessed := layers.Sort(found); len(guessed) > 0 {
		s.warn("the model has no ops, and the names of %d layer(s), such as %q, do not show when they run; check their stages",
			len(guessed), guessed[0])
	}
	if layers.LacksHead(found) {
		s.warn("the model has no ops and no output layer; if its head is tied to the embedding, only the first stage holds that")
	}
	return found
}
