package sources

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
)

// unknown is a size that has not been worked out.
const unknown = -1

// sizes holds what two plans show of the shapes in their checkpoint. A plan
// gives only the sum of the parts that it concatenates, and only a bound for
// what it pads.
type sizes struct {
	work *budget.Meter
	// named is by a name of the checkpoint, and roots holds each tensor's shape before padding.
	named map[string][]int64
	roots map[*recipe][]int64
	joins map[*recipe]*shapedJoin
	// nodes lists the recipes that have rules, parents first.
	nodes   []*recipe
	changed bool
}

// solveSizes works out the sizes that follow from the tensors' shapes. Only where those are not
// enough does it use what the plans' segments, names and padding imply.
func solveSizes(work *budget.Meter, from, to *Model) *sizes {
	s := &sizes{work: work, named: map[string][]int64{}, roots: map[*recipe][]int64{}, joins: map[*recipe]*shapedJoin{}}
	s.add(from)
	s.add(to)
	// Segment sizes on which both plans agree are trusted before a guess from names (gate and up
	// are equal). Those that only one plan states may just be a way to cut the tensor.
	before, after := s.segments(from), s.segments(to)
	s.assume(confirmed(before, after))
	s.assume(slices.Concat(s.gatedHalves(), before, after))
	s.assume(s.leastPadding(from, to))
	return s
}

func (s *sizes) add(m *Model) {
	for i, root := range m.recipes {
		t := &m.Tensors[i]
		if t.Kind == Optimizer || t.Kind == Gradient || root.rule.Ignore {
			continue
		}
		shape := append([]int64{}, t.Shape...)
		if dim, ok := root.rule.dim(len(shape)); ok && root.rule.Pad {
			shape[dim] = unknown
		}
		s.roots[root] = shape
		root.walk(func(n *recipe) bool {
			if n.rule == nil || m.renamesTensor(n) {
				return false
			}
			s.nodes = append(s.nodes, n)
			return true
		})
	}
	s.propagate()
}

// shape returns the entry of n, which has so many dims, or nil if it was seen with another number.
func (s *sizes) shape(n *recipe, rank int) []int64 {
	var shape []int64
	for i := 0; i < len(n.names) && shape == nil; i++ {
		shape = s.named[n.names[i]]
	}
	s.work.Spend(budget.Names, len(n.names)*(100+len(n.names[0])/4))
	if shape == nil {
		s.work.Hold(budget.Names, 100+8*rank)
		shape = append([]int64{}, slices.Repeat([]int64{unknown}, rank)...)
	}
	for _, name := range n.names {
		if s.named[name] == nil {
			s.named[name] = shape
		}
	}
	if len(shape) != rank {
		return nil
	}
	return shape
}

// along returns the size of n along one of its dims, and those of its
// operands. They are nil if its rule does not fit the shapes.
func (s *sizes) along(n *recipe, dim int) (whole *int64, parts []*int64) {
	j := s.joinOf(n)
	if j == nil || dim < 0 || dim >= len(j.shape) {
		return nil, nil
	}
	s.work.Spend(budget.Names, 100+20*len(j.operands))
	parts = make([]*int64, len(j.operands))
	for i, shape := range j.operands {
		if j.dims[dim] < 0 {
			parts[i] = new(int64(1))
		} else {
			parts[i] = &shape[j.dims[dim]]
		}
	}
	return &j.shape[dim], parts
}

// A shapedJoin holds the entries of a recipe and of its operands, and the
// operands' dim that runs along each of its own.
type shapedJoin struct {
	shape    []int64
	dims     []int
	operands [][]int64
}

// joinOf returns nil if n's shape is not known yet, or its rule does not fit the shapes.
func (s *sizes) joinOf(n *recipe) *shapedJoin {
	if j := s.joins[n]; j != nil {
		return j
	}
	s.work.Spend(budget.Names, 200)
	shape := s.result(n)
	dims, ok := n.rule.operandDims(len(shape))
	if !ok || len(shape) == 0 {
		return nil
	}
	rank := len(shape)
	if n.rule.join() == stack {
		rank--
	}
	j := &shapedJoin{shape: shape, dims: dims, operands: make([][]int64, len(n.operands))}
	for i, operand := range n.operands {
		j.operands[i] = s.shape(operand, rank)
		if j.operands[i] == nil {
			return nil
		}
	}
	s.work.Hold(budget.Names, 120+8*len(dims)+24*len(j.operands))
	s.joins[n] = j
	return j
}

func (s *sizes) result(n *recipe) []int64 {
	if n.parent == nil {
		return s.roots[n]
	}
	return s.named[n.names[0]]
}

func (s *sizes) learn(size *int64, value int64) {
	if *size == unknown && value >= 0 {
		*size, s.changed = value, true
	}
}

func (s *sizes) propagate() {
	for s.changed = true; s.changed; {
		s.changed = false
		for _, n := range s.nodes {
			for dim := range s.result(n) {
				s.relate(n, dim)
			}
		}
	}
}

// relate learns what it can from n's rule along one dim.
func (s *sizes) relate(n *recipe, dim int) {
	whole, parts := s.along(n, dim)
	if whole == nil {
		return
	}
	joinDim, _ := n.rule.dim(len(s.joins[n].shape))
	joined := n.rule.joins() && dim == joinDim
	if joined && n.rule.join() != interleave {
		sum, open := sumKnown(parts)
		if len(open) == 0 {
			s.learn(whole, sum)
		} else if len(open) == 1 && *whole != unknown {
			s.learn(open[0], *whole-sum)
		}
		return
	}
	times := int64(1)
	if joined {
		times = int64(len(parts))
	}
	for _, part := range parts {
		if *part != unknown {
			s.learn(whole, *part*times)
		} else if *whole != unknown && *whole%times == 0 {
			s.learn(part, *whole/times)
		}
	}
}

func sumKnown(parts []*int64) (sum int64, open []*int64) {
	for _, part := range parts {
		if *part == unknown {
			open = append(open, part)
		} else {
			sum += *part
		}
	}
	return sum, open
}

// A claim gives values to the sizes of some parts.
type claim struct {
	sizes  []*int64
	values []int64
}

// assume takes the claims that contradict neither what is known nor each other.
func (s *sizes) assume(claims []claim) {
	claimed, disputed := map[*int64]int64{}, map[*int64]bool{}
	for _, c := range claims {
		for i, size := range c.sizes {
			earlier, seen := claimed[size]
			if seen && earlier != c.values[i] || *size != unknown && *size != c.values[i] {
				disputed[size] = true
			}
			claimed[size] = c.values[i]
		}
	}
	s.changed = false
	for _, c := range claims {
		if !slices.ContainsFunc(c.sizes, func(size *int64) bool { return disputed[size] }) {
			for i, size := range c.sizes {
				s.learn(size, c.values[i])
			}
		}
	}
	if s.changed {
		s.propagate()
	}
}

// confirmed returns the claims whose every size the others claim too.
func confirmed(claims, others []claim) []claim {
	claimed := map[*int64]int64{}
	for _, c := range others {
		for i, size := range c.sizes {
			claimed[size] = c.values[i]
		}
	}
	return slices.DeleteFunc(slices.Clone(claims), func(c claim) bool {
		return !slices.EqualFunc(c.sizes, c.values, func(size *int64, value int64) bool {
			return claimed[size] == value
		})
	})
}

// concatenated returns the size of n and those of its operands along the dim that its rule
// concatenates. They are nil for any other rule.
func (s *sizes) concatenated(n *recipe) (whole *int64, parts []*int64) {
	dim, ok := n.rule.dim(len(s.result(n)))
	if !ok || n.rule.join() != concat {
		return nil, nil
	}
	return s.along(n, dim)
}

// gatedHalves claims that the gate and up projections of a gated MLP are of
// one size, since their outputs are multiplied element by element.
func (s *sizes) gatedHalves() (claims []claim) {
	for _, n := range s.nodes {
		whole, parts := s.concatenated(n)
		if len(parts) != 2 || *whole == unknown || *whole%2 != 0 {
			continue
		}
		names := differences([]string{n.operands[0].names[0], n.operands[1].names[0]})
		slices.Sort(names)
		if pair := strings.Join(names, " "); pair == "gate up" || pair == "w1 w3" {
			claims = append(claims, claim{parts, []int64{*whole / 2, *whole / 2}})
		}
	}
	return claims
}

// segments claims that a sharding with one segment for each part cuts the parts one by one.
func (s *sizes) segments(m *Model) (claims []claim) {
	for i, root := range m.recipes {
		segments := m.Tensors[i].Segments
		if s.roots[root] == nil || segments == nil {
			continue
		}
		// The parts may be joined below a rename or a stack, as those of experts are.
		var visit func(n *recipe, dim int, values []int64)
		visit = func(n *recipe, dim int, values []int64) {
			whole, parts := s.along(n, dim)
			if whole == nil || *whole == unknown {
				return
			}
			rank := len(s.result(n))
			if joinDim, _ := n.rule.dim(rank); n.rule.joins() && joinDim == dim {
				if n.rule.join() == concat && len(parts) == len(values) {
					claims = append(claims, claim{parts, values})
				}
				return
			}
			dims, _ := n.rule.operandDims(rank)
			for _, operand := range n.operands {
				if operand.rule != nil && !m.renamesTensor(operand) {
					visit(operand, dims[dim], values)
				}
			}
		}
		for dim, values := range segments {
			if padDim, _ := root.rule.dim(len(segments)); values != nil && (!root.rule.Pad || padDim != dim) {
				visit(root, dim, values)
			}
		}
	}
	return claims
}

// leastPadding guesses the checkpoint's size of a tensor that is padded but never joined: the least
// size that either plan gives it. If the real tensor is shorter still, the rest is padding in both
// plans.
func (s *sizes) leastPadding(models ...*Model) (claims []claim) {
	if !slices.ContainsFunc(s.nodes, func(n *recipe) bool { return n.rule.Pad }) {
		return nil
	}
	joined := map[*int64]bool{}
	for _, n := range s.nodes {
		if n.parent == nil && n.rule.Pad && !n.has((*Rule).joins) {
			continue
		}
		for dim := range s.result(n) {
			_, parts := s.along(n, dim)
			for _, part := range parts {
				joined[part] = true
			}
		}
	}
	least := map[*int64]int64{}
	for _, m := range models {
		for i, root := range m.recipes {
			dim, ok := root.rule.dim(len(s.roots[root]))
			if !ok || !root.rule.Pad {
				continue
			}
			_, parts := s.along(root, dim)
			if len(parts) != 1 || joined[parts[0]] {
				continue
			}
			size := m.Tensors[i].Shape[dim]
			if earlier, seen := least[parts[0]]; !seen || size < earlier {
				least[parts[0]] = size
			}
		}
	}
	for size, value := range least {
		claims = append(claims, claim{[]*int64{size}, []int64{value}})
	}
	return claims
}

// operandRange returns the indexes that an operand occupies along the operands' dim, in a
// concatenation whose size there is total.
func (s *sizes) operandRange(n *recipe, dim int, total int64) (start, size int64, err error) {
	var sum int64
	var all []int64
	for _, operand := range n.parent.operands {
		shape := s.named[operand.names[0]]
		if dim >= len(shape) || shape[dim] == unknown {
			return 0, 0, unsafef("the source joins it into %q, and neither plan shows the size of the part %q; "+
				"give that tensor's sharding one segment for each part, as in [4096@tp + 1024@tp, _]",
				n.parent.names[0], operand.names[0])
		}
		if operand == n {
			start, size = sum, shape[dim]
		}
		sum += shape[dim]
		all = append(all, shape[dim])
	}
	if sum != total {
		return 0, 0, unsafef("the source joins it into %q, which has %d along that dim, "+
			"but the plans give its parts %v",
			n.parent.names[0], total, all)
	}
	return start, size, nil
}
