package pipeline

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// assignOps stages a program that has ops. Heeding an update keeps its tensor from being made where it is used, and
// so may forbid every split. It is done only if the update would otherwise miss a holder of the tensor.
func (s *stager) assignOps() error {
	err := s.stageOps()
	if len(s.Writes.Updated) == 0 || err == nil && s.updatesReach() {
		return err
	}
	s.heedsUpdates = true
	s.Stages = &Stages{Ops: make([]Set, len(s.Ops)), Vars: make([]Set, len(s.Vars))}
	return s.stageOps()
}

func (s *stager) stageOps() error {
	s.findWeightOnlyOps()
	uses := s.parameterUses()
	firsts, err := s.split(uses)
	if err != nil {
		return err
	}
	for _, first := range firsts {
		s.ChunkStarts = append(s.ChunkStarts, uses[first].start)
	}
	// Ops are first placed by chunk, since the order of the chunks is that in which values and gradients flow.
	singles := make([]Set, s.parts)
	for chunk := range singles {
		singles[chunk] = Set{chunk}
	}
	homes := s.placeOps(func(op int32) Set { return singles[sharded.ChunkAt(s.ChunkStarts, op)] })
	s.sinkViews()
	s.placeShared(homes)
	if err := cmp.Or(s.checkMutations(), s.checkReturns(), s.checkWritesAcrossChunks()); err != nil {
		return err
	}
	s.dealChunks()
	return nil
}

// dealChunks replaces each chunk by its stage.
func (s *stager) dealChunks() {
	if s.parts == s.count {
		return
	}
	for _, sets := range [][]Set{s.Ops, s.Vars} {
		for i, chunks := range sets {
			s.work.Spend(budget.Program, 100+50*len(chunks))
			stages := convert.Each(chunks, func(chunk int) int { return chunk % s.count })
			slices.Sort(stages)
			sets[i] = slices.Compact(stages)
		}
	}
}

// eachInput visits the variables whose elements op i or its bodies use.
func (s *stager) eachInput(i int32, visit func(v int32)) {
	g := s.graph
	for j := i; j < g.Ops[i].End; j++ {
		for k, v := range g.Ops[j].In {
			if v >= 0 && (s.Rules[j].In[k].Use != rule.Any || len(g.Ops[j].Bodies) > 0) {
				// Visitors go through the parameters behind v, and through lists of stages.
				s.work.Spend(budget.Program, 20+(30+s.parts)*len(s.parameters[v])+5*len(s.Ops[i])+20*len(s.Vars[v]))
				visit(v)
			}
		}
		s.eachReturned(j, visit)
	}
}

// eachReturned visits the variables from around op i that its bodies return as they are.
func (s *stager) eachReturned(i int32, visit func(v int32)) {
	for _, body := range s.graph.Ops[i].Bodies {
		for _, v := range body.Out {
			if v < body.Vars {
				visit(v)
			}
		}
	}
}

// written lists the variables that op i gives a value, its bodies' arguments included.
func (s *stager) written(i int32) []int32 {
	op := &s.graph.Ops[i]
	vars := slices.Clone(op.Out)
	for _, body := range op.Bodies {
		vars = append(vars, body.In...)
	}
	return slices.DeleteFunc(vars, func(v int32) bool { return v < 0 })
}

func (s *stager) findWeightOnlyOps() {
	g := s.graph
	s.WeightOnly = make([]bool, len(g.Ops))
	s.parameters = make([][]int32, len(g.Vars))
	// constant marks the variables that have the same value in every microbatch.
	constant := make([]bool, len(g.Vars))
	for v, source := range g.Vars {
		constant[v] = source.Role.Persistent() && source.Writes == 0
		if source.Role == program.Parameter {
			s.parameters[v] = []int32{int32(v)}
		}
	}
	for i := int32(0); int(i) < len(g.Ops); i = g.Ops[i].End {
		weightOnly := s.repeatable(i) && !s.needsOneCopy(g.Ops[i].Out[0])
		var parameters []int32
		s.eachInput(i, func(v int32) {
			weightOnly = weightOnly && constant[v]
			parameters = append(parameters, s.parameters[v]...)
		})
		if !weightOnly {
			continue
		}
		s.WeightOnly[i] = true
		s.work.Hold(budget.Program, 4*cap(parameters))
		slices.Sort(parameters)
		parameters = slices.Compact(parameters)
		for _, v := range g.Ops[i].Out {
			if v >= 0 {
				constant[v] = true
				s.parameters[v] = parameters
			}
		}
	}
}

// repeatable reports whether several stages could each run op i for themselves:
// it is known to be deterministic, and writes only activations of its own.
func (s *stager) repeatable(i int32) bool {
	op := &s.graph.Ops[i]
	if len(op.Bodies) > 0 || len(op.Out) == 0 || s.Rules[i].Missing || s.Rules[i].Random {
		return false
	}
	return !slices.ContainsFunc(op.Out, func(v int32) bool {
		if v < 0 {
			return false
		}
		source := s.graph.Vars[v]
		return source.Writes != 1 || source.Role != program.Activation || source.Result
	})
}

// isForward reports whether op i is in the forward pass, and belongs to one stage.
func (s *stager) isForward(i int32) bool {
	return !s.WeightOnly[i] && s.graph.Ops[i].Phase == program.Forward
}

// isShared reports whether variable v is on whichever stages use it: no op writes it, or a weight-only one.
func (s *stager) isShared(v int32) bool {
	writer := s.graph.Vars[v].Writer
	return writer < 0 || s.WeightOnly[writer]
}

// placeOps stages all ops but the weight-only ones, and their outputs. It returns
// each variable's home: the stage of its last use in the forward pass, or else the
// one that made it. A parameter's home is every stage whose forward pass uses it.
func (s *stager) placeOps(stageAt func(op int32) Set) (homes []Set) {
	g := s.graph
	homes = make([]Set, len(g.Vars))
	scopes := map[string]Set{} // the stages of each module's forward ops
	for i := int32(0); int(i) < len(g.Ops); i = g.Ops[i].End {
		if s.WeightOnly[i] {
			continue
		}
		stage, scope := stageAt(i), g.Ops[i].Scope
		if s.isForward(i) {
			scopes[scope] = scopes[scope].union(stage)
			s.noteForwardUses(i, stage, homes)
		} else {
			stage = s.stageOfLaterOp(i, stage, scopes[scope], homes)
		}
		for j := i; j < g.Ops[i].End; j++ {
			s.Ops[j] = stage
			for _, v := range s.written(j) {
				if s.Vars[v] == nil {
					s.Vars[v] = stage
					homes[v] = stage
				}
			}
		}
	}
	return homes
}

func (s *stager) noteForwardUses(i int32, stage Set, homes []Set) {
	s.eachInput(i, func(v int32) {
		for _, parameter := range s.parameters[v] {
			homes[parameter] = homes[parameter].union(stage)
		}
		source := s.graph.Vars[v]
		if source.Role != program.Parameter && (source.Writer < 0 || !s.WeightOnly[source.Writer]) {
			homes[v] = stage
		}
	})
}

// stageOfLaterOp returns the stage of an op of the backward pass or of the
// optimiser. It is given the stage that its position suggests, and those of its module.
func (s *stager) stageOfLaterOp(i int32, stage, ofModule Set, homes []Set) Set {
	op := &s.graph.Ops[i]
	if len(ofModule) == 1 && op.Scope != "" {
		return ofModule
	}
	if op.Phase == program.Optimizer {
		if own := s.stageOfLargestInput(i, homes); own != nil {
			return own
		}
	}
	// Gradients flow towards the first stage, so the earliest of its inputs' stages is the op's.
	s.eachInput(i, func(v int32) {
		for _, w := range append(slices.Clip(s.parameters[v]), v) {
			if len(homes[w]) == 1 && homes[w][0] < stage[0] {
				stage = homes[w]
			}
		}
	})
	return stage
}

// stageOfLargestInput returns the first stage of the parameter that op i reads, or else
// of its largest input, or nil. A learning rate that all updates share thus decides nothing.
func (s *stager) stageOfLargestInput(i int32, homes []Set) (stage Set) {
	most := int64(-1)
	s.eachInput(i, func(v int32) {
		bytes := s.Tensors.PlaceOf(v).Bytes
		if s.graph.Vars[v].Role == program.Parameter {
			bytes += sharded.MaxBytes
		}
		if len(homes[v]) > 0 && bytes > most {
			stage = homes[v][:1:1]
			most = bytes
		}
	})
	return stage
}

// sinkViews moves each view in the backward pass to the stage of its readers,
// if they have one, so that a gradient is sent once and not in several shapes.
func (s *stager) sinkViews() {
	g := s.graph
	readers := make([]Set, len(g.Vars))
	for i, op := range slices.Backward(g.Ops) {
		if op.Owner >= 0 || s.WeightOnly[i] {
			continue
		}
		if op.Phase == program.Backward && s.Rules[i].View != rule.Copies && len(op.Out) == 1 {
			if v := op.Out[0]; v >= 0 && len(readers[v]) == 1 && g.Vars[v].Writes == 1 {
				s.Ops[i] = readers[v]
				s.Vars[v] = readers[v]
			}
		}
		s.eachInput(int32(i), func(v int32) { readers[v] = readers[v].union(s.Ops[i]) })
	}
}

// placeShared puts weights, inputs and weight-only ops wherever they are used, and gradients with their parameters.
func (s *stager) placeShared(homes []Set) {
	g := s.graph
	for index, op := range slices.Backward(g.Ops) {
		i := int32(index)
		if op.Owner >= 0 {
			continue
		}
		if s.WeightOnly[i] {
			s.placeWeightOnly(i, homes)
		}
		s.eachInput(i, func(v int32) {
			if s.isShared(v) {
				s.Vars[v] = s.Vars[v].union(s.Ops[i])
			}
		})
	}
	for v, source := range g.Vars {
		if parameter, ok := g.Names[source.GradientOf]; ok && s.Vars[parameter] != nil {
			s.Vars[v] = s.Vars[parameter]
		}
	}
}

func (s *stager) placeWeightOnly(i int32, homes []Set) {
	outputs := s.written(i)
	for _, v := range outputs {
		s.Ops[i] = s.Ops[i].union(s.Vars[v])
	}
	if len(s.Ops[i]) == 0 {
		s.Ops[i] = s.stageOfUnreadOp(i, homes)
	}
	for _, v := range outputs {
		s.Vars[v] = s.Ops[i]
	}
}

// stageOfUnreadOp returns a stage that has one of op i's weights anyway, or else the first.
func (s *stager) stageOfUnreadOp(i int32, homes []Set) Set {
	stage := Set{0}
	s.eachInput(i, func(v int32) {
		for _, w := range append([]int32{v}, s.parameters[v]...) {
			if len(homes[w]) > 0 {
				stage = homes[w][:1:1]
			}
		}
	})
	return stage
}

// checkMutations refuses a write in place that would not reach every stage's copy of a persistent tensor.
func (s *stager) checkMutations() error {
	for _, m := range s.Mutations {
		if !s.Ops[m.Op].includes(s.Vars[m.Tensor]) {
			return fmt.Errorf("%s writes into %q on stage %v, but that lives on stages %v; "+
				"split where one stage has all its uses",
				s.graph.Label(m.Op), s.graph.Name(m.Tensor), s.Ops[m.Op], s.Vars[m.Tensor])
		}
	}
	return nil
}

// checkReturns refuses a body that returns another stage's value, since only an op's operand can be sent.
func (s *stager) checkReturns() (err error) {
	for i := range int32(len(s.Ops)) {
		s.eachReturned(i, func(v int32) {
			if err == nil && !s.Holds(v, i) {
				err = fmt.Errorf("a body of %s on stage %v returns %q from stage %v; "+
					"pass it through an Identity in the body, or split elsewhere",
					s.graph.Label(i), s.Ops[i], s.graph.Name(v), s.Vars[v])
			}
		})
	}
	return err
}
