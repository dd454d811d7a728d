package distattr

import (
	"slices"

	"github.com/distattr/distattrd/mesh"
)

// xla reads an HloSharding. It has no axis names, so the axes are recovered
// from the order in which mesh positions fill the grid of tiles.
func (s *scanner) xla() Sharding {
	out := s.whole()
	s.expect("{")
	switch {
	case s.mesh.IsZero():
		s.fail("an XLA sharding needs a mesh")
	case s.acceptWord("replicated"):
	case s.acceptWord("unreduced"):
		for a, axis := range s.mesh.Axes() {
			if axis.Size > 1 {
				out.Partial = append(out.Partial, Partial{Part: Part{Axis: a}})
			}
		}
	case s.keyword("devices"):
		s.xlaTiles(&out)
	case s.sees("maximal"), s.sees("manual"):
		s.fail("maximal and manual shardings do not spread a tensor over the mesh; " +
			"for one device, use a mesh of that process alone")
	default:
		s.unexpected("devices=, replicated or unreduced")
	}
	s.expect("}")
	return out
}

func (s *scanner) xlaTiles(out *Sharding) {
	grid := s.xlaGrid()
	tileParts := s.xlaDevices()
	var last []string
	if s.acceptWord("last_tile_dim_replicate") {
		last = []string{"replicated"}
	} else if s.keyword("last_tile_dims") {
		s.expect("{")
		s.list("}", func() { last = append(last, s.word("replicated or unreduced")) })
	}
	if len(grid) != s.rank+len(last) {
		s.fail("it tiles %d dims, but the tensor has %d", len(grid)-len(last), s.rank)
	}
	stride := s.mesh.Size()
	for g := 0; g < len(grid) && s.err == nil; g++ {
		stride /= grid[g]
		switch {
		case g < s.rank:
			out.Dims[g] = flatDim(tileParts(stride, grid[g]))
		case last[g-s.rank] == "unreduced":
			for _, p := range tileParts(stride, grid[g]) {
				out.Partial = append(out.Partial, Partial{Part: p})
			}
		case last[g-s.rank] != "replicated":
			s.fail("last_tile_dims takes replicated and unreduced, not %q", last[g-s.rank])
		}
	}
}

// xlaGrid reads sizes whose product must be the mesh's size.
func (s *scanner) xlaGrid() []int {
	var grid []int
	size := 1
	s.expect("[")
	s.list("]", func() {
		n := int(min(s.number("a number of tiles", 1), mesh.MaxSize+1))
		grid, size = append(grid, n), min(size*n, mesh.MaxSize+1)
	})
	if size != s.mesh.Size() || len(grid) > 2*MaxDims {
		s.fail("its grid %v does not have the %d devices of mesh %s", grid, s.mesh.Size(), s.mesh.AxesText())
	}
	return grid
}

// xlaDevices reads the order of the devices. The function that it returns gives
// the parts that spell a dim of the tile grid, from that dim's stride and size.
func (s *scanner) xlaDevices() func(stride, size int) []Part {
	if s.accept("<=") {
		digits := s.xlaIota()
		return func(stride, size int) []Part { return s.iotaParts(digits, stride, size) }
	}
	var positions []int
	for more := true; more; more = s.accept(",") {
		positions = append(positions, int(s.number("a device", 0)))
	}
	if !isPermutation(positions, s.mesh.Size()) {
		s.fail("it must list each of the devices 0..%d once", s.mesh.Size()-1)
	}
	return func(stride, size int) []Part { return s.xlaParts(positions, stride, size) }
}

// An iotaDigit is one dim of XLA's iota device order: it has size entries, and consecutive ones are
// step positions apart in the mesh.
type iotaDigit struct{ size, step int }

// xlaIota reads an order such as [2,4]T(1,0) as digits, major first, without
// listing its devices. Digits that continue each other are joined.
func (s *scanner) xlaIota() (digits []iotaDigit) {
	shape := s.xlaGrid()
	var order []int
	if s.accept("T(") {
		s.list(")", func() { order = append(order, int(s.number("a dim", 0))) })
	} else {
		for i := range shape {
			order = append(order, i)
		}
	}
	if !isPermutation(order, len(shape)) {
		s.fail("T%v is no order of %d dims", order, len(shape))
	}
	if s.err != nil {
		return nil
	}
	for _, d := range order {
		next := iotaDigit{size: shape[d], step: 1}
		for _, n := range shape[d+1:] {
			next.step *= n
		}
		last := len(digits) - 1
		if last >= 0 && digits[last].step == next.step*next.size {
			digits[last] = iotaDigit{digits[last].size * next.size, next.step}
		} else if next.size > 1 {
			digits = append(digits, next)
		}
	}
	return digits
}

// iotaParts is xlaParts for an order that is given as digits.
func (s *scanner) iotaParts(digits []iotaDigit, stride, size int) (parts []Part) {
	below := s.mesh.Size()
	for _, d := range digits {
		below /= d.size
		low, high := s.sharedStrides(below, d.size, stride, size)
		// Convert the shared strides from places in the device order to positions in the mesh.
		step, count := d.step*low/below, high/low
		inner := s.mesh.Size()
		for a, axis := range s.mesh.Axes() {
			inner /= axis.Size
			if from, to := s.sharedStrides(inner, axis.Size, step, count); from < to {
				parts = append(parts, s.part(a, inner*axis.Size/to, to/from))
			}
		}
	}
	return parts
}

// sharedStrides returns the strides [low, high) that two digits of one number
// have in common, or 1 and 1. It fails if the edge of one cuts the other unevenly.
func (s *scanner) sharedStrides(strideA, sizeA, strideB, sizeB int) (low, high int) {
	topA, topB := strideA*sizeA, strideB*sizeB
	low, high = max(strideA, strideB), min(topA, topB)
	if low >= high {
		return 1, 1
	}
	if low%strideA != 0 || low%strideB != 0 || high%low != 0 || topA%high != 0 || topB%high != 0 {
		s.failOrder()
		return 1, 1
	}
	return low, high
}

func (s *scanner) failOrder() {
	s.fail("its order of devices does not follow the axes of mesh %s; "+
		"list the mesh's process ids in that order instead", s.mesh.AxesText())
}

func isPermutation(list []int, n int) bool {
	for i, v := range slices.Sorted(slices.Values(list)) {
		if v != i {
			return false
		}
	}
	return len(list) == n
}

// xlaParts finds the axis parts whose coordinates spell the index along one
// dim of the tile grid, then checks them against every device.
func (s *scanner) xlaParts(positions []int, stride, size int) []Part {
	if size == 1 {
		return nil
	}
	var cut Cut
	for done := 1; done < size; {
		p, ok := s.xlaPart(func(i int) int { return positions[i*done*stride] - positions[0] }, size/done)
		if !ok {
			break
		}
		_, n := p.resolve(s.mesh)
		cut.Axes, done = slices.Insert(cut.Axes, 0, p), done*n
	}
	for i, position := range positions {
		coords, _ := s.mesh.Coords(s.mesh.ID(position))
		if index, _ := cut.index(s.mesh, coords); int(index) != i/stride%size {
			s.failOrder()
			break
		}
	}
	return cut.Axes
}

// xlaPart returns the largest part along which the first of n offsets advance.
func (s *scanner) xlaPart(offset func(int) int, n int) (Part, bool) {
	step := offset(1)
	inner := s.mesh.Size()
	for a, axis := range s.mesh.Axes() {
		inner /= axis.Size
		if step < inner || step%inner != 0 || axis.Size%(step/inner) != 0 {
			continue
		}
		above, best := axis.Size/(step/inner), 0
		for size := 2; size <= min(n, above) && offset(size-1) == (size-1)*step; size++ {
			if n%size == 0 && above%size == 0 {
				best = size
			}
		}
		if best > 0 {
			return s.part(a, above/best, best), true
		}
	}
	return Part{}, false
}
