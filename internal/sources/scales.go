package sources

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/reshard"
)

var errUnrelated = errors.New("the shapes do not show how it follows the codes; give it an entry under sources")

// derive works out where a member of a weight comes from, given where its codes
// do. theirs holds the same member of the source for each part of the codes.
func (m *Matcher) derive(
	w *quant.Weight, member *quant.Member, codes *Assembly, theirs []*quant.Member,
) (*Assembly, error) {
	shape := m.to.Tensors[member.Tensor].Shape
	if first := theirs[0].Tensor; m.isWhole(codes) && slices.Equal(shape, m.from.Tensors[first].Shape) {
		a := m.from.Whole(first)
		a.Mapped = codes.Mapped
		return a, nil
	}
	if w.Layout == quant.Flat {
		return nil, errors.New("a 4-bit weight of bitsandbytes can only be taken whole")
	}
	if a := m.oneForEachPart(member, theirs); a != nil {
		return a, nil
	}
	a := &Assembly{Shape: slices.Clone(shape), Mapped: true}
	for k, part := range codes.Parts {
		source := &m.from.Tensors[part.Tensor]
		from := side{m.from.Tensors[theirs[k].Tensor].Shape, theirs[k].Links}
		window, err := blocksOf(part.Window, side{shape, member.Links}, from)
		if err != nil {
			return nil, fmt.Errorf("from %q: %w", source.Name(), err)
		}
		next := Part{Tensor: theirs[k].Tensor, Window: window}
		if member.Role == quant.Groups && !m.takesAllInputs(next, shape) {
			return nil, fmt.Errorf("from %q: groups are numbered within one tensor, "+
				"so it cannot be joined, split or padded along its inputs", source.Name())
		}
		clash := slices.IndexFunc(a.Parts, func(earlier Part) bool { return sameStart(earlier.Window, window) })
		switch {
		case clash < 0:
			a.Parts = append(a.Parts, next)
		case samePart(a.Parts[clash], next), m.from.sameScalar(a.Parts[clash].Tensor, next.Tensor):
		// Projections that read the same input have the same group index, but that is certain only
		// if their inputs are in group order (no act-order).
		case member.Role == quant.Groups && m.actOrder(w):
			return nil, errUnrelated
		case member.Role != quant.Groups:
			return nil, fmt.Errorf("%q and %q would share an element of it, but each has its own in the source",
				m.from.Tensors[codes.Parts[clash].Tensor].Name(), source.Name())
		}
	}
	return a, nil
}

// isWhole reports whether an assembly is one tensor of the source, unchanged.
func (m *Matcher) isWhole(a *Assembly) bool {
	whole := m.from.Whole(a.Parts[0].Tensor)
	return slices.Equal(a.Shape, whole.Shape) && a.equal(whole)
}

// takesAllInputs reports whether a part of a group index is all of the last dim at both ends.
func (m *Matcher) takesAllInputs(part Part, shape []int64) bool {
	source := m.from.Tensors[part.Tensor].Shape
	if len(shape) == 0 || len(source) == 0 {
		return false
	}
	size := part.Dims[len(shape)-1].Size
	return size == shape[len(shape)-1] && size == source[len(source)-1]
}

func sameStart(a, b reshard.Window) bool {
	return slices.EqualFunc(a.Dims, b.Dims, func(x, y reshard.WindowDim) bool { return x.Start == y.Start })
}

// oneForEachPart returns a member that lists the single scale of each part in turn, as engines keep
// those of a fused weight. It returns nil if the shapes are not those.
func (m *Matcher) oneForEachPart(member *quant.Member, theirs []*quant.Member) *Assembly {
	shape := m.to.Tensors[member.Tensor].Shape
	if !slices.ContainsFunc(member.Links, unrelated) || digit.Product(shape) != int64(len(theirs)) {
		return nil
	}
	a := &Assembly{Shape: slices.Clone(shape), Mapped: true}
	for k, source := range theirs {
		sourceShape := m.from.Tensors[source.Tensor].Shape
		if digit.Product(sourceShape) != 1 {
			return nil
		}
		w := reshard.Window{Dims: make([]reshard.WindowDim, len(shape)), SourceStart: make([]int64, len(sourceShape))}
		rest := int64(k)
		for dim := len(shape) - 1; dim >= 0; dim-- {
			w.Dims[dim] = unitDim(rest % shape[dim])
			rest /= shape[dim]
		}
		a.Parts = append(a.Parts, Part{Tensor: source.Tensor, Window: w})
	}
	return a
}

func unrelated(l quant.Link) bool { return l.Dim == quant.Unknown }

// unitDim returns a window dim of size 1, which corresponds to no dim of the source.
func unitDim(start int64) reshard.WindowDim {
	return reshard.WindowDim{Start: start, Size: 1, Step: 1, Source: -1, SourceStep: 1}
}

// A side is a member of a weight, in the source or in the target.
type side struct {
	shape []int64
	links []quant.Link
}

// along returns the member's dim that runs along a dim of its codes, or -1.
func (s side) along(codesDim int) int {
	return slices.IndexFunc(s.links, func(l quant.Link) bool { return codesDim >= 0 && l.Dim == codesDim })
}

// blocksOf takes the window that maps the source's codes to the target's, and returns the matching
// window for another member of the weight, such as its scales.
func blocksOf(codes reshard.Window, to, from side) (reshard.Window, error) {
	w := reshard.Window{SourceStart: make([]int64, len(from.shape))}
	if slices.ContainsFunc(to.links, unrelated) || slices.ContainsFunc(from.links, unrelated) {
		return w, errUnrelated
	}
	for dim, l := range from.links {
		if l.Dim >= 0 {
			w.SourceStart[dim] = codes.SourceStart[l.Dim] / l.Codes * l.Own
		}
	}
	for dim, l := range to.links {
		if l.Dim < 0 {
			w.Dims = append(w.Dims, unitDim(0))
			continue
		}
		d, err := blocksAlong(codes, l, from)
		if err != nil {
			return w, err
		}
		d.Size = min(d.Size, to.shape[dim]-d.Start)
		if d.Source >= 0 {
			d.Size = min(d.Size, from.shape[d.Source]-w.SourceStart[d.Source])
		}
		w.Dims = append(w.Dims, d)
	}
	// Along a dim for which the target has one element, the codes must all be in one block of the source.
	for dim, d := range codes.Dims {
		if source := from.along(d.Source); source >= 0 && to.along(dim) < 0 {
			l, first := from.links[source], codes.SourceStart[d.Source]
			if l.Own > 1 || first/l.Codes != (first+(d.Size-1)*d.SourceStep)/l.Codes {
				return w, fmt.Errorf("it has one element along dim %d of the codes, where the source has several", dim)
			}
		}
	}
	return w, nil
}

// blocksAlong is blocksOf for the one dim of the target's member that has a link.
func blocksAlong(codes reshard.Window, l quant.Link, from side) (reshard.WindowDim, error) {
	d := codes.Dims[l.Dim]
	out := unitDim(d.Start / l.Codes * l.Own)
	if d.Start%l.Codes != 0 {
		return out, fmt.Errorf("its codes start at %d of dim %d, inside a block of %d", d.Start, l.Dim, l.Codes)
	}
	source := from.along(d.Source)
	if source < 0 {
		if l.Own > 1 || (d.Size-1)*d.Step >= l.Codes {
			return out, fmt.Errorf("it has several elements along dim %d of the codes, where the source has one", l.Dim)
		}
		return out, nil
	}
	theirs, first := from.links[source], codes.SourceStart[d.Source]
	switch {
	case theirs.Codes != l.Codes || theirs.Own != l.Own:
		return out, fmt.Errorf("its shape gives %d element(s) for each %d of dim %d, but the source has %d for each %d",
			l.Own, l.Codes, l.Dim, theirs.Own, theirs.Codes)
	case first%l.Codes != 0:
		return out, fmt.Errorf("its codes are taken from %d of dim %d, inside a block of %d", first, d.Source, l.Codes)
	case (d.Step > 1 || d.SourceStep > 1) && (l.Codes > 1 || l.Own > 1):
		return out, fmt.Errorf("rows of dim %d cannot be interleaved, since they are packed or share it", l.Dim)
	}
	d.Start, d.Size, d.Source = out.Start, (d.Size+l.Codes-1)/l.Codes*l.Own, source
	return d, nil
}
