package quant

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/digit"
)

// link works out from their shapes which dim of the codes each dim of a weight's other members corresponds to.
func link(w *Weight, tensors []Tensor) {
	codes := &tensors[w.Codes()]
	for i := range w.Members {
		m := &w.Members[i]
		shape := tensors[m.Tensor].Shape
		switch {
		case m.Role == Codes:
			m.Links = indivisibleUnits(w, tensors)
		case w.Layout == Flat || m.Role == Shape:
			m.Links = slices.Repeat([]Link{{Dim: Everywhere}}, len(shape))
		case m.Role == Groups:
			m.Links = linkGroups(w, codes.Shape, shape)
		case w.Layout == GPTQ && len(shape) == len(codes.Shape):
			m.Links = linkGrid(w, codes, shape)
			preferUsualGroup(w, tensors, m)
		default:
			m.Links = linkGrid(w, codes, shape)
		}
	}
}

// inputDim returns the dim of the codes along which a group index runs.
func (w *Weight) inputDim() int {
	rank := len(w.Members[0].Links)
	if w.Layout == GPTQ || w.Layout == AWQ {
		return rank - 2
	}
	return rank - 1
}

// indivisibleUnits returns, for each dim of the codes, how many consecutive indexes must stay on one rank.
func indivisibleUnits(w *Weight, tensors []Tensor) []Link {
	codes := &tensors[w.Codes()]
	last := len(codes.Shape) - 1
	sizes := slices.Repeat([]int64{1}, last+1)
	switch w.Layout {
	case Flat:
		copy(sizes, codes.Shape)
	case Blocks:
		sizes[last] = 16
		// Rows of gate and up alternate.
		if strings.Contains(codes.Name, "gate_up") {
			sizes[last-2] = 2
		}
	case GPTQ:
		// 32 values of 3 bits fill 3 words.
		if gptqBits(w, tensors) == 3 {
			sizes[last-1] = 3
		}
	}
	links := make([]Link, len(sizes))
	for dim, size := range sizes {
		links[dim] = Link{dim, max(size, 1), max(size, 1)}
	}
	return links
}

// gptqBits returns the width of a code, which shows in how the zero points are packed, or 0.
func gptqBits(w *Weight, tensors []Tensor) int64 {
	zero, codes := w.Member(Zero), tensors[w.Codes()].Shape
	if zero == nil || len(tensors[zero.Tensor].Shape) != len(codes) {
		return 0
	}
	words, outputs := tensors[zero.Tensor].Shape[len(codes)-1], codes[len(codes)-1]
	for _, bits := range []int64{2, 3, 4, 8} {
		if words*32 == outputs*bits {
			return bits
		}
	}
	return 0
}

// linkGroups links a tensor that has an element for each input.
func linkGroups(w *Weight, codes, shape []int64) []Link {
	links := leading(codes, shape)
	if last := len(shape) - 1; last >= 0 && len(shape) == len(codes)-1 {
		dim := w.inputDim()
		links[last] = proportional(dim, codes[dim], shape[last])
		// The last word may not be full.
		if perWord := powerOfTwo(shape[last], codes[dim]); w.Layout == Packed && perWord > 0 {
			links[last] = Link{dim, 1, perWord}
		}
	}
	return links
}

// leading links the dims that a tensor shares with the codes from the start, as stacked experts do.
func leading(codes, shape []int64) []Link {
	links := make([]Link, len(shape))
	shared := true
	for dim, size := range shape {
		shared = shared && dim < len(codes)-1 && size == codes[dim]
		switch {
		case size == 1:
			links[dim].Dim = Everywhere
		case shared:
			links[dim] = Link{dim, 1, 1}
		default:
			links[dim].Dim = Unknown
		}
	}
	return links
}

// linkGrid links scales or zero points, which have an element for each block of the codes.
func linkGrid(w *Weight, codes *Tensor, shape []int64) []Link {
	sizes := codes.Shape
	if w.Layout == Blocks {
		sizes = sizes[:len(sizes)-1]
	}
	if len(shape) != len(sizes) || len(shape) < 2 {
		return leading(codes.Shape, shape)
	}
	rows := len(shape) - 2
	links := leading(sizes, shape)
	var blocks [2]int64
	if w.Layout == Bytes || w.Layout == Other {
		var guessed bool
		blocks, guessed = blockOf(sizes[rows:], shape[rows:], codes.ScaleBlock)
		w.Guessed = w.Guessed || guessed
	}
	for i, block := range blocks {
		dim := rows + i
		switch {
		case shape[dim] == 1:
			links[dim] = Link{Dim: Everywhere}
		case block > 0:
			links[dim] = Link{dim, block, 1}
		case w.Layout == Packed && i == 0 && powerOfTwo(sizes[dim], shape[dim]) > 0:
			// Zero points are packed along N, and the last word may not be full.
			links[dim] = Link{dim, powerOfTwo(sizes[dim], shape[dim]), 1}
		case w.Layout == GPTQ || w.Layout == AWQ || shape[dim] > 0 && sizes[dim]%shape[dim] == 0:
			links[dim] = proportional(dim, sizes[dim], shape[dim])
		default:
			links[dim] = Link{Dim: Unknown}
		}
	}
	if groups := &links[rows]; (w.Layout == GPTQ || w.Layout == AWQ) && groups.Own > 1 {
		*groups = shortLastGroup(rows, sizes[rows], shape[rows])
	}
	return links
}

// preferUsualGroup makes GPTQ's group a power of two where another size fits as well:
// 960 inputs in 8 groups are more likely 7 of 128 and one of 64 than 8 of 120.
func preferUsualGroup(w *Weight, tensors []Tensor, m *Member) {
	dim, bits := w.inputDim(), gptqBits(w, tensors)
	if bits == 0 {
		return
	}
	inputs := tensors[w.Codes()].Shape[dim] * 32 / bits
	group := powerOfTwo(inputs, tensors[m.Tensor].Shape[dim])
	usual := Link{dim, group * bits / 32, 1}
	if group == 0 || group*bits%32 != 0 || m.Links[dim] == usual {
		return
	}
	w.Guessed = w.Guessed || m.Links[dim].Dim == dim
	m.Links[dim] = usual
}

// shortLastGroup links groups that do not divide their dim.
func shortLastGroup(dim int, size, count int64) Link {
	if group := powerOfTwo(size, count); group > 0 {
		return Link{dim, group, 1}
	}
	return Link{Dim: Unknown}
}

// proportional links two dims that cover the same elements.
func proportional(dim int, codes, own int64) Link {
	if codes == 0 || own == 0 {
		return Link{Dim: Unknown}
	}
	common := digit.GCD(codes, own)
	return Link{dim, codes / common, own / common}
}

// blockOf returns the block that gives a matrix so many scales, with 0 for a
// size that is not shown. Since the last block may be short, 192 rows with 2
// scales fit blocks of 128 and of 96: the power of two is then a guess, unless
// the columns have the same.
func blockOf(sizes, counts, stated []int64) (block [2]int64, guessed bool) {
	fits := func(i int, size int64) bool { return size > 0 && ceilDiv(sizes[i], size) == counts[i] }
	if len(stated) == 2 && fits(0, stated[0]) && fits(1, stated[1]) {
		return [2]int64(stated), false
	}
	var doubtful [2]bool
	for i := range block {
		block[i] = powerOfTwo(sizes[i], counts[i])
		doubtful[i] = block[i] > 0 && sizes[i]%counts[i] == 0 && sizes[i]/counts[i] != block[i]
	}
	if doubtful[0] != doubtful[1] && block[0] == block[1] {
		return block, false
	}
	return block, doubtful[0] || doubtful[1]
}

// powerOfTwo returns the power of two that cuts size into count blocks, or 0.
// There is at most one, if count is above 1.
func powerOfTwo(size, count int64) int64 {
	for block := int64(1); count > 1 && block <= size; block *= 2 {
		if ceilDiv(size, block) == count {
			return block
		}
	}
	return 0
}

func ceilDiv(a, b int64) int64 { return (a + b - 1) / b }
