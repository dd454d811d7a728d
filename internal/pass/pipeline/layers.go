package pipeline

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/layers"
)

// assignLayers stages a program that has tensors and no ops, by whole layers.
// Only split_before, or having fewer layers than stages, parts one.
func (s *stager) assignLayers() error {
	vars := s.Tensors.Persistent()
	ordered := s.orderedLayers(vars)
	byTensor := len(s.File.Pipeline.SplitBefore) > 0 || len(ordered) < s.parts
	var uses []use
	for _, layer := range ordered {
		for k, i := range layer.Tensors {
			if k == 0 || byTensor {
				uses = append(uses, use{})
			}
			u := &uses[len(uses)-1]
			u.parameters = append(u.parameters, vars[i])
			u.load += s.Tensors.PlaceOf(vars[i]).Bytes
		}
	}
	firsts, err := s.split(uses)
	if err != nil {
		return err
	}
	stage := Set{0}
	for i, u := range uses {
		if len(firsts) > 0 && firsts[0] == i {
			stage = Set{(stage[0] + 1) % s.count}
			firsts = firsts[1:]
		}
		for _, v := range u.parameters {
			s.Vars[v] = stage
		}
	}
	for _, layer := range ordered {
		first, last := vars[layer.Tensors[0]], vars[layer.Tensors[len(layer.Tensors)-1]]
		if !s.Vars[first].includes(s.Vars[last]) {
			s.warn("the pipeline parts the layer %q: %q is on stage %d, and %q on stage %d",
				layer.Name, s.Tensors.Name(first), s.Vars[first][0], s.Tensors.Name(last), s.Vars[last][0])
		}
	}
	return nil
}

// orderedLayers returns the layers of some tensors. A plan file's own are in
// the order written. Those of a model file are ordered by what their names say.
func (s *stager) orderedLayers(vars []int32) []layers.Layer {
	names := make([]string, len(vars))
	for i, v := range vars {
		names[i] = s.Tensors.Name(v)
		s.work.Spend(budget.Names, 1000+200*len(names[i]))
	}
	found := layers.Of(names)
	if len(s.graph.Persistent) == 0 || s.count == 1 {
		return found
	}
	if guessed := layers.Sort(found); len(guessed) > 0 {
		s.warn("the model has no ops, and the names of %d layer(s), such as %q, do not show when they run; "+
			"check their stages", len(guessed), guessed[0])
	}
	if layers.LacksHead(found) {
		s.warn("the model has no ops and no output layer; " +
			"if its head is tied to the embedding, only the first stage holds that")
	}
	return found
}
