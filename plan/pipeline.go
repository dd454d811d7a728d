package plan

import (
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/suggest"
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
	return !slices.ContainsFunc(t, func(stage int) bool { return !slices.Contains(s, stage) })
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
		m, err := d.cfg.mesh.Sub(d.cfg.Pipeline.Axis, stage)
		if err != nil {
			return err
		}
		d.stageMeshes = append(d.stageMeshes, int32(d.meshes.Index(m)))
	}
	return nil
}

// mesh returns the index of the mesh of some stages. None means the first.
func (s *staging) mesh(set stageSet) int32 {
	if len(set) <= 1 {
		return s.stageMeshes[append(slices.Clip(set), 0)[0]]
	}
	key := fmt.Sprint(set)
	if _, ok := s.unions[key]; !ok {
		m, _ := s.cfg.mesh.Sub(s.cfg.Pipeline.Axis, set...) // the axis and the stages exist
		s.unions[key] = int32(s.meshes.Index(m))
	}
	return s.unions[key]
}

// holds reports whether v is on every stage of op i.
func (s *staging) holds(v, i int32) bool { return s.vars[v].has(s.ops[i]) }

// An anchor is a forward op that uses parameters, or with no ops, a tensor.
type anchor struct {
	index   int32
	weights []int32
	bytes   int64
	// cut is the best index to start a stage at, after the anchor before, and crossing what it sends.
	cut      int32
	crossing int64
}

func (d *draft) assignStages() error {
	g := d.graph.flat
	s := &staging{draft: d, ops: make([]stageSet, len(g.Ops)), vars: make([]stageSet, len(d.kinds)), unions: map[string]int32{}}
	d.stages = s
	s.findFloating()
	anchors := s.anchors()
	if len(anchors) < d.cfg.stages() {
		return fmt.Errorf("%d stages need as many uses of parameters, but there are %d", d.cfg.stages(), len(anchors))
	}
	firsts, err := s.named(anchors)
	if err != nil {
		return err
	}
	if firsts == nil {
		firsts = balance(anchors, d.cfg.stages())
	}
	singles := make([]stageSet, d.cfg.stages())
	for stage := range singles {
		singles[stage] = stageSet{stage}
	}
	stageAt := func(index int32) stageSet {
		return singles[sort.Search(len(firsts), func(k int) bool { return anchors[firsts[k]].cut > index })]
	}
	if len(g.Ops) == 0 {
		for _, a := range anchors {
			s.vars[a.weights[0]] = stageAt(a.index)
		}
		return nil
	}
	s.placeOps(stageAt)
	return nil
}

// eachInput visits the variables whose elements op i or its bodies use.
func (s *staging) eachInput(i int32, visit func(v int32)) {
	g := s.graph.flat
	for j := i; j < g.Ops[i].End; j++ {
		for k, v := range g.Ops[j].In {
			if v >= 0 && (s.Rules[j].In[k].Use != rule.Any || len(g.Ops[j].Bodies) > 0) {
				visit(v)
			}
		}
	}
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

func (s *staging) anchors() []anchor {
	g := s.graph.flat
	var anchors []anchor
	if len(g.Ops) == 0 {
		for i, v := range s.persistent() {
			anchors = append(anchors, anchor{index: int32(i), cut: int32(i), weights: []int32{v}, bytes: s.placeOf(v).bytes})
		}
		return anchors
	}
	// change holds how the bytes that cross change at each op.
	change, made, last := make([]int64, len(g.Ops)+1), slices.Repeat([]int32{-1}, len(g.Vars)), make([]int32, len(g.Vars))
	for i := int32(0); int(i) < len(g.Ops); i = g.Ops[i].End {
		if !s.isForward(i) {
			continue
		}
		a := anchor{index: i}
		s.eachInput(i, func(v int32) { last[v], a.weights = i, append(a.weights, s.weights[v]...) })
		for _, w := range a.weights {
			a.bytes += s.placeOf(w).bytes
		}
		if len(a.weights) > 0 {
			anchors = append(anchors, a)
		}
		for _, v := range g.Ops[i].Out {
			if v >= 0 && made[v] < 0 && !g.Vars[v].Role.Persistent() {
				made[v] = i
			}
		}
	}
	for v, i := range made {
		if i >= 0 && last[v] > i {
			change[i+1] += s.placeOf(int32(v)).bytes
			change[last[v]+1] -= s.placeOf(int32(v)).bytes
		}
	}
	var crossing int64
	for i, next := int32(0), 0; next < len(anchors); i++ {
		a := &anchors[next]
		if crossing += change[i]; g.Ops[i].Owner < 0 && (a.cut == 0 || crossing <= a.crossing) {
			a.cut, a.crossing = i, crossing
		}
		if i == a.index {
			next++
		}
	}
	return anchors
}

// named returns the first anchor of each stage after the first, as split_before says, or nil.
func (s *staging) named(anchors []anchor) (firsts []int, err error) {
	next := 1
	for _, text := range s.cfg.Pipeline.SplitBefore {
		pattern, err := glob.Compile(text)
		if err != nil {
			return nil, err
		}
		matches := func(a anchor) bool {
			if ops := s.graph.flat.Ops; len(ops) > 0 && (pattern.Match(ops[a.index].Scope) || pattern.Match(ops[a.index].Name)) {
				return true
			}
			return slices.ContainsFunc(a.weights, func(v int32) bool {
				return pattern.Match(s.variable(v).Name) || matchesOriginal(pattern, s.variable(v))
			})
		}
		found := slices.IndexFunc(anchors[next:], matches)
		if found < 0 && slices.ContainsFunc(anchors, matches) {
			return nil, fmt.Errorf("split_before %q would leave a stage empty; list the splits in the order of execution", text)
		}
		if found < 0 {
			return nil, fmt.Errorf("split_before %q matches no parameter, nor an op that uses one%s", text, suggest.HintWithin(pattern.Fragment(), s.allNames()))
		}
		firsts, next = append(firsts, next+found), next+found+1
	}
	return firsts, nil
}

// balance is named for a plan file that leaves the splits open. Of those that
// keep the heaviest stage within 5% of the least possible, it takes the one
// whose largest crossing is smallest.
func balance(anchors []anchor, stages int) []int {
	var total int64
	var crossings []int64
	for _, a := range anchors {
		total, crossings = total+a.bytes, append(crossings, a.crossing)
	}
	slices.Sort(crossings)
	// split fills each stage up to most bytes, cutting only where at most limit bytes cross.
	split := func(most, limit int64) (firsts []int, ok bool) {
		var allowed []int
		before := make([]int64, len(anchors)+1)
		for i, a := range anchors {
			if before[i+1] = before[i] + a.bytes; i > 0 && a.crossing <= limit {
				allowed = append(allowed, i)
			}
		}
		start := 0
		for left := stages - 1; left > 0; left-- {
			k := min(sort.Search(len(allowed), func(k int) bool { return before[allowed[k]]-before[start] > most }), len(allowed)-left+1) - 1
			if k < 0 {
				return nil, false
			}
			start, firsts, allowed = allowed[k], append(firsts, allowed[k]), allowed[k+1:]
		}
		return firsts, total-before[start] <= most
	}
	lightest := func(limit int64) int64 {
		return int64(sort.Search(int(total), func(most int) bool { _, ok := split(int64(most), limit); return ok }))
	}
	best := lightest(slices.Max(crossings))
	limit := crossings[sort.Search(len(crossings)-1, func(k int) bool { _, ok := split(best+best/20, crossings[k]); return ok })]
	firsts, _ := split(lightest(limit), limit)
	return firsts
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
	s.placeShared()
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
func (s *staging) placeShared() {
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
