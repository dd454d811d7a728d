package weights

// A box is size elements that start at from in the source, and at to in the shard.
type box struct{ from, to, size []int64 }

func newBox(rank int) box {
	numbers := make([]int64, 3*rank)
	return box{numbers[:rank:rank], numbers[rank : 2*rank : 2*rank], numbers[2*rank:]}
}

// absorb grows b to take in another box of the source, if their union is a box.
func (b box) absorb(other box) bool {
	along := -1
	for dim := range b.from {
		if b.from[dim] != other.from[dim] || b.size[dim] != other.size[dim] {
			if along >= 0 || other.from[dim] < b.from[dim] || other.from[dim] > b.from[dim]+b.size[dim] {
				return false
			}
			along = dim
		}
	}
	if along >= 0 {
		b.size[along] = max(b.size[along], other.from[along]+other.size[along]-b.from[along])
	}
	return true
}

// denseStrides returns the strides of a dense array whose dims are stored in the given order, or
// row-major for nil.
func denseStrides(shape []int64, order []int, width int64) []int64 {
	strides := make([]int64, len(shape))
	for i := len(shape) - 1; i >= 0; i-- {
		dim := i
		if order != nil {
			dim = order[i]
		}
		strides[dim], width = width, width*shape[dim]
	}
	return strides
}

func dot(a, b []int64) (sum int64) {
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}

// eachRow visits the offsets, in two arrays, of every index of a box along the given dims.
func eachRow(dims []int, size, stridesA, stridesB []int64, a, b int64, visit func(a, b int64) error) error {
	if len(dims) == 0 {
		return visit(a, b)
	}
	for i, dim := int64(0), dims[0]; i < size[dim]; i++ {
		if err := eachRow(dims[1:], size, stridesA, stridesB, a+i*stridesA[dim], b+i*stridesB[dim], visit); err != nil {
			return err
		}
	}
	return nil
}

// contiguous takes off the innermost of dims for as long as a box is one run along them in both
// arrays. It returns the others, and the run's elements. The elements of a run are widthA and
// widthB apart.
func contiguous(dims []int, size, stridesA, stridesB []int64, widthA, widthB int64) (outer []int, run int64) {
	for run = 1; len(dims) > 0; dims = dims[:len(dims)-1] {
		dim := dims[len(dims)-1]
		if size[dim] > 1 && (stridesA[dim] != run*widthA || stridesB[dim] != run*widthB) {
			break
		}
		run *= size[dim]
	}
	return dims, run
}
