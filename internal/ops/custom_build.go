package ops

import (
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/rule"
)

// A fitting is a Custom being matched with one op's shapes.
type fitting struct {
	*Call
	custom *Custom
	// sizes and dims hold each named factor's, once they are known.
	sizes map[string]int64
	dims  map[string]Dim
	// batch holds the dims that the ellipsis stands for.
	batch []Dim
}

// Build is the rule's [Builder].
func (r *Custom) Build(c *Call) {
	chargeRule(c.work, r.text)
	inputs := c.Present()
	if len(inputs) != len(r.in) || len(c.Outputs) != len(r.out) {
		c.Fail("rule %q has %d inputs and %d outputs, but the op has %d and %d",
			r.text, len(r.in), len(r.out), len(inputs), len(c.Outputs))
	}
	f := &fitting{Call: c, custom: r, sizes: map[string]int64{}, dims: map[string]Dim{}}
	// shapes has an entry for each input and then for each output, which is nil if its shape is not declared.
	shapes := make([][][]int64, len(r.in)+len(r.out))
	for i, k := range inputs {
		shapes[i] = f.align(r.in[i], c.Shape(k))
	}
	for k, declared := range c.Declared {
		if declared != nil && declared.Known() {
			shapes[len(inputs)+k] = f.align(r.out[k], declared.Shape)
		}
	}
	f.solveSizes(slices.Concat(r.in, r.out), shapes)
	for i, k := range inputs {
		c.Bind(k, f.termDims(r.in[i], shapes[i], true)...)
	}
	for k, t := range r.out {
		if c.Declared[k] == nil {
			continue
		}
		dtype := c.Declared[k].DType
		if dtype == "" && len(inputs) > 0 {
			dtype = c.DType(inputs[0])
		}
		c.Give(k, dtype, f.termDims(t, shapes[len(inputs)+k], false)...)
	}
	f.applyMarks()
	c.CountContraction(inputs...)
	for _, group := range r.linear {
		c.LinearIn(gatherAt(inputs, group)...)
	}
}

// align returns the sizes that each of t's dims stands for in a shape: one, or any number for the ellipsis.
func (f *fitting) align(t term, shape []int64) [][]int64 {
	extra := len(shape) - len(t)
	dots := slices.IndexFunc(t, func(d []string) bool { return slices.Contains(d, ellipsis) })
	if extra != 0 && (dots < 0 || extra < -1) {
		f.Fail("rule %q gives an operand %d dims, but it has shape %v; separate the names of dims by spaces",
			f.custom.text, len(t), shape)
	}
	sizes := make([][]int64, len(t))
	for i := range t {
		n := 1
		if i == dots {
			n += extra
		}
		sizes[i] = shape[:n]
		shape = shape[n:]
	}
	return sizes
}

// solveSizes finds the size of every factor that the shapes determine, and makes the ellipsis's dims.
func (f *fitting) solveSizes(terms []term, shapes [][][]int64) {
	maps.Copy(f.sizes, f.custom.sizes)
	var batches [][]int64
	for round, progress := 0, true; progress; round++ {
		progress = false
		for i, t := range terms {
			for j, sizes := range shapes[i] {
				isBatch := slices.Contains(t[j], ellipsis)
				if isBatch && round == 0 {
					batches = append(batches, sizes)
				}
				if !isBatch && !slices.Contains(t[j], wholeDim) {
					progress = f.solveDim(t[j], sizes[0]) || progress
				}
			}
		}
	}
	f.batch = f.NewDims(f.BroadcastShapes(batches...))
}

// solveDim sets the size of a dim's only factor that has none yet, and reports whether there was just one.
func (f *fitting) solveDim(names []string, dimSize int64) bool {
	rest := dimSize
	var free []string
	for _, name := range names {
		size, known := f.sizes[name]
		// A size of 1 that another operand gave may have been broadcast.
		if known && (size != 1 || !f.custom.broadcasts || dimSize == 1) {
			rest /= max(size, 1)
		} else {
			free = append(free, name)
		}
	}
	if len(free) != 1 {
		return false
	}
	f.sizes[free[0]] = rest
	return true
}

// termDims returns an operand's dims. sizes is what align gave for it, or nil.
func (f *fitting) termDims(t term, sizes [][]int64, input bool) []Dim {
	var dims []Dim
	for i, names := range t {
		switch {
		case slices.Contains(names, ellipsis) && input:
			for j, size := range sizes[i] {
				d := f.batch[len(f.batch)-len(sizes[i])+j]
				if size == 1 {
					d = nil
				}
				dims = append(dims, d)
			}
		case slices.Contains(names, ellipsis):
			dims = append(dims, f.batch...)
		case slices.Contains(names, wholeDim) && sizes != nil:
			dims = append(dims, f.WholeDim(sizes[i][0]))
		case input && f.custom.broadcasts && sizes[i][0] == 1:
			dims = append(dims, nil)
		default:
			dims = append(dims, f.namedDim(names))
		}
	}
	return dims
}

// namedDim returns the dim of the named factors, each of which is made when it is first used.
func (f *fitting) namedDim(names []string) Dim {
	var d Dim
	for _, name := range names {
		size, known := f.sizes[name]
		if !known {
			f.Fail("rule %q leaves the size of %s open; declare the output's shape, or add a clause such as NAME=4",
				f.custom.text, name)
		}
		if f.dims[name] == nil {
			f.dims[name] = f.NewDim(size)
		}
		d = append(d, f.dims[name]...)
	}
	return d
}

// applyMarks carries out the clauses that name factors.
func (f *fitting) applyMarks() {
	for name, marks := range f.custom.marks {
		dims := []Dim{f.dims[name]}
		if name == ellipsis {
			dims = f.batch
		}
		for _, mark := range marks {
			switch mark {
			case "whole":
				f.KeepWhole(dims...)
			case "even":
				f.eachFactor(dims, func(factor *rule.Factor) { factor.Even = true })
			default:
				f.ReduceOver(reduceWords[mark], dims...)
			}
		}
	}
}
