package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
)

// maxStages bounds a pipeline's length.
const maxStages = 1024

// A stageSet lists stages in ascending order. It is immutable.
type stageSet []int

func (s stageSet) with(t stageSet) stageSet {
	if len(s) == 0 {
		return t
	}
	if s.has(t) {
		return s
	}
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(s, t))))
}

func (s stageSet) has(t stageSet) bool {
	return !slices.ContainsFunc(t, func(stage int) bool {
		_, found := slices.BinarySearch(s, stage)
		return !found
	})
}

// A staging says where a pipeline puts each op and variable. Most are on one
// stage. Weights and inputs are on each stage that uses them, and so are the
// floating ops, which depend only on weights and constants.
type staging struct {
	*draft
	ops, vars []stageSet
	floating  []bool
	// weights lists, for a persistent tensor or what floating ops make of some, the parameters behind it.
	weights [][]int32
	unions  map[string]int32
}

// staged reports whether a pipeline chooses v's stages. Beside a graph, a
// declared tensor is on the whole mesh instead, where the pipeline's axis may cut it.
func (d *draft) staged(v int32) bool {
	return d.cfg.stageAxis >= 0 && (d.extra(v) == nil || len(d.graph.flat.Ops) == 0)
}

func (d *draft) addStageMeshes() error {
	if d.foreign {
		return errors.New("the program places tensors or ops on meshes of its own, so it cannot be staged again")
	}
	if d.cfg.stages() > maxStages {
		return fmt.Errorf("it has %d stages; the limit is %d", d.cfg.stages(), maxStages)
	}
	for stage := range d.cfg.stages() {
		m, err := d.stageMesh(stage)
		if err != nil {
			return err
		}
		d.stageMeshes = append(d.stageMeshes, d.addMesh(m))
	}
	return nil
}

// stageMesh returns the ranks of some stages.
func (d *draft) stageMesh(stages ...int) (mesh.Mesh, error) {
	// Their ids may come to one run for each place on the axes before the pipeline's.
	runs := len(stages)
	for axis := range d.cfg.stageAxis {
		runs *= d.cfg.mesh.Axis(axis).Size
	}
	d.work.Hold(budget.Ranks, 100*runs)
	return d.cfg.mesh.Sub(d.cfg.Pipeline.Axis, stages...)
}

// mesh returns the index of the mesh of some stages. None means the first.
func (s *staging) mesh(set stageSet) int32 {
	if len(set) <= 1 {
		return s.stageMeshes[append(slices.Clip(set), 0)[0]]
	}
	s.work.Spend(budget.Program, 100*len(set))
	key := fmt.Sprint(set)
	if _, ok := s.unions[key]; !ok {
		m, _ := s.stageMesh(set...) // the axis and the stages exist
		s.unions[key] = s.addMesh(m)
	}
	return s.unions[key]
}

// holds reports whether v is on every stage of op i.
func (s *staging) holds(v, i int32) bool { return s.vars[v].has(s.ops[i]) }

func (d *draft) assignStages() error {
	g := d.graph.flat
	s := &staging{draft: d, ops: make([]stageSet, len(g.Ops)), vars: make([]stageSet, len(d.kinds)), unions: map[string]int32{}}
	d.stages = s
	if len(g.Ops) == 0 {
		return s.placeLayers()
	}
	s.findFloating()
	anchors := s.anchors()
	firsts, err := s.firsts(anchors)
	if err != nil {
		return err
	}
	singles := make([]stageSet, d.cfg.stages())
	for stage := range singles {
		singles[stage] = stageSet{stage}
	}
	stageAt := func(index int32) stageSet {
		return singles[sort.Search(len(firsts), func(k int) bool { return anchors[firsts[k]].cut > index })]
	}
	s.placeOps(stageAt)
	return cmp.Or(s.checkMutations(), s.checkReturns())
}

// eachInput visits the variables whose elements op i or its bodies use.
func (s *staging) eachInput(i int32, visit func(v int32)) {
	g := s.graph.flat
	for j := i; j < g.Ops[i].End; j++ {
		for k, v := range g.Ops[j].In {
			if v >= 0 && (s.Rules[j].In[k].Use != rule.Any || len(g.Ops[j].Bodies) > 0) {
				// Visitors go through the weights behind v, and through lists of stages.
				s.work.Spend(budget.Program, 20+(30+s.cfg.stages())*len(s.weights[v])+5*len(s.ops[i])+20*len(s.vars[v]))
				visit(v)
			}
		}
		s.eachReturned(j, visit)
	}
}

// eachReturned visits the variables from around op i that its bodies return as they are.
func (s *staging) eachReturned(i int32, visit func(v int32)) {
	for _, b := range s.graph.flat.Ops[i].Bodies {
		for _, v := range b.Out {
			if v < b.Vars {
				visit(v)
			}
		}
	}
}

// checkReturns refuses a body that returns another stage's value. Only an op's operand can be sent.
func (s *staging) checkReturns() (err error) {
	for i := range int32(len(s.ops)) {
		s.eachReturned(i, func(v int32) {
			if err == nil && !s.holds(v, i) {
				err = fmt.Errorf("a body of %s on stage %v returns %q from stage %v; pass it through an Identity in the body, or split elsewhere",
					s.graph.flat.Label(i), s.ops[i], s.name(v), s.vars[v])
			}
		})
	}
	return err
}

func (s *staging) findFloating() {
	g := s.graph.flat
	s.floating, s.weights = make([]bool, len(g.Ops)), make([][]int32, len(g.Vars))
	free := make([]bool, len(g.Vars))
	for v, source := range g.Vars {
		if free[v] = source.Role.Persistent() && source.Writes == 0; source.Role == program.Parameter {
			s.weights[v] = []int32{int32(v)}
		}
	}
	for i := int32(0); int(i) < len(g.Ops); i = g.Ops[i].End {
		op := &g.Ops[i]
		floats := len(op.Bodies) == 0 && !s.Rules[i].Missing && !s.Rules[i].Random && len(op.Out) > 0
		var weights []int32
		s.eachInput(i, func(v int32) { floats, weights = floats && free[v], append(weights, s.weights[v]...) })
		for _, v := range op.Out {
			floats = floats && (v < 0 || g.Vars[v].Writes == 1 && g.Vars[v].Role == program.Activation && !g.Vars[v].Result)
		}
		if s.floating[i] = floats; floats {
			s.work.Hold(budget.Program, 4*cap(weights))
			slices.Sort(weights)
			weights = slices.Compact(weights)
			for _, v := range op.Out {
				if v >= 0 {
					free[v], s.weights[v] = true, weights
				}
			}
		}
	}
}

func (s *staging) isForward(i int32) bool {
	return !s.floating[i] && s.graph.flat.Ops[i].Phase == program.Forward
}

func (s *staging) placeOps(stageAt func(int32) stageSet) {
	g := s.graph.flat
	// home is the stage of a variable's last use in the forward pass, or else where it was made.
	home := make([]stageSet, len(g.Vars))
	scopes := map[string]stageSet{}
	for i := int32(0); int(i) < len(g.Ops); i = g.Ops[i].End {
		if s.floating[i] {
			continue
		}
		stage := stageAt(i)
		if s.isForward(i) {
			scopes[g.Ops[i].Scope] = scopes[g.Ops[i].Scope].with(stage)
			s.eachInput(i, func(v int32) {
				for _, w := range s.weights[v] {
					home[w] = home[w].with(stage)
				}
				if g.Vars[v].Role != program.Parameter && (g.Vars[v].Writer < 0 || !s.floating[g.Vars[v].Writer]) {
					home[v] = stage
				}
			})
		} else if own := scopes[g.Ops[i].Scope]; len(own) == 1 && g.Ops[i].Scope != "" {
			stage = own
		} else if own := s.ofLargestInput(i, home); own != nil && g.Ops[i].Phase == program.Optimizer {
			stage = own
		} else {
			// Gradients flow towards the first stage, so the earliest of its inputs' stages is the op's.
			s.eachInput(i, func(v int32) {
				for _, w := range append(slices.Clip(s.weights[v]), v) {
					if len(home[w]) == 1 && home[w][0] < stage[0] {
						stage = home[w]
					}
				}
			})
		}
		for j := i; j < g.Ops[i].End; j++ {
			s.ops[j] = stage
			for _, v := range s.writes(j) {
				if s.vars[v] == nil {
					s.vars[v], home[v] = stage, stage
				}
			}
		}
	}
	s.sinkViews()
	s.placeShared(home)
}

// ofLargestInput returns the first stage of the parameter that op i reads, or
// else of its largest input, or nil. A rate that all steps share decides nothing.
func (s *staging) ofLargestInput(i int32, home []stageSet) (stage stageSet) {
	most := int64(-1)
	s.eachInput(i, func(v int32) {
		bytes := s.placeOf(v).bytes
		if s.graph.flat.Vars[v].Role == program.Parameter {
			bytes += maxRegion
		}
		if len(home[v]) > 0 && bytes > most {
			stage, most = home[v][:1:1], bytes
		}
	})
	return stage
}

// checkMutations refuses a write in place that would not reach every stage's copy of a persistent tensor.
func (s *staging) checkMutations() error {
	for i, v := range s.mutations() {
		if !s.ops[i].has(s.vars[v]) {
			return fmt.Errorf("%s writes into %q on stage %v, but that lives on stages %v; split where one stage has all its uses",
				s.graph.flat.Label(i), s.name(v), s.ops[i], s.vars[v])
		}
	}
	return nil
}

// sinkViews moves each view in the backward pass to the stage of its readers,
// if they have one, so that a gradient is sent once and not in several shapes.
func (s *staging) sinkViews() {
	g := s.graph.flat
	readers := make([]stageSet, len(g.Vars))
	for i, op := range slices.Backward(g.Ops) {
		if op.Owner >= 0 || s.floating[i] {
			continue
		}
		if op.Phase == program.Backward && s.Rules[i].View != rule.Copies && len(op.Out) == 1 {
			if v := op.Out[0]; v >= 0 && len(readers[v]) == 1 && g.Vars[v].Writes == 1 {
				s.ops[i], s.vars[v] = readers[v], readers[v]
			}
		}
		s.eachInput(int32(i), func(v int32) { readers[v] = readers[v].with(s.ops[i]) })
	}
}

// writes lists the variables that op i gives a value, its bodies' arguments included.
func (s *staging) writes(i int32) []int32 {
	op := &s.graph.flat.Ops[i]
	vars := slices.Clone(op.Out)
	for _, body := range op.Bodies {
		vars = append(vars, body.In...)
	}
	return slices.DeleteFunc(vars, func(v int32) bool { return v < 0 })
}

// placeShared puts weights, inputs and floating ops wherever they are used.
func (s *staging) placeShared(home []stageSet) {
	g := s.graph.flat
	for index, op := range slices.Backward(g.Ops) {
		i := int32(index)
		if op.Owner >= 0 {
			continue
		}
		if s.floating[i] {
			for _, v := range s.writes(i) {
				s.ops[i] = s.ops[i].with(s.vars[v])
			}
			if len(s.ops[i]) == 0 {
				s.ops[i] = s.besideInputs(i, home)
			}
			for _, v := range s.writes(i) {
				s.vars[v] = s.ops[i]
			}
		}
		s.eachInput(i, func(v int32) {
			if w := g.Vars[v].Writer; w < 0 || s.floating[w] {
				s.vars[v] = s.vars[v].with(s.ops[i])
			}
		})
	}
	for v, source := range g.Vars {
		if p, ok := g.Names[source.GradientOf]; ok && s.vars[p] != nil {
			s.vars[v] = s.vars[p]
		}
	}
}

// besideInputs returns a stage for a floating op whose outputs nothing reads:
// one that has a weight of it anyway, or else the first.
func (s *staging) besideInputs(i int32, home []stageSet) stageSet {
	stage := stageSet{0}
	s.eachInput(i, func(v int32) {
		for _, w := range append([]int32{v}, s.weights[v]...) {
			if len(home[w]) > 0 {
				stage = home[w][:1:1]
			}
		}
	})
	return stage
}
