// Package quant understands quantised checkpoints: which tensors make up one
// weight, which cuts keep them together, and what values they stand for.
//
// It trusts the tensors that are present. Their names give the layout, and their
// shapes give the sizes of its blocks and groups.
package quant

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/program"
)

// A Tensor is one tensor of a model.
type Tensor struct {
	Name  string
	DType program.DType
	Shape []int64
	// ScaleBlock and ActOrder are as in program.Var.
	ScaleBlock []int64
	ActOrder   bool
}

// A Layout is a way to store a weight of N outputs and K inputs.
type Layout string

// The layouts, with the shape of the codes. p values share one word.
const (
	// Bytes is [N, K]: fp8, fbgemm_fp8, and the 8-bit formats of compressed-tensors and ModelOpt.
	Bytes Layout = "8-bit"
	// Packed is [N, K/p]: the pack-quantized format of compressed-tensors.
	Packed Layout = "pack-quantized"
	// GPTQ is [K/p, N], and AWQ is [K, N/8].
	GPTQ Layout = "GPTQ"
	AWQ  Layout = "AWQ"
	// Float4 is [N, K/2]: NVFP4, and the MXFP4 of compressed-tensors.
	Float4 Layout = "4-bit float"
	// Blocks is [E, N, K/32, 16]: the MXFP4 of gpt-oss.
	Blocks Layout = "MXFP4"
	// Flat is [NK/2, 1]: the 4-bit format of bitsandbytes, which cannot be cut.
	Flat Layout = "bitsandbytes 4-bit"
	// Other has scales beside its codes, by a convention that is not known in full.
	Other Layout = "other"
)

// A Role is what a tensor is to its weight. A table of bitsandbytes has its suffix for a role.
type Role string

// The roles.
const (
	Codes Role = "codes"
	Scale Role = "scale"
	Zero  Role = "zero points"
	// Groups says which group each input is in.
	Groups Role = "group index"
	// A Multiplier or Divisor applies to every scale.
	Multiplier Role = "global scale"
	Divisor    Role = "global divisor"
	// Shape holds N and K.
	Shape Role = "shape"
	// InputScale quantises what the weight is multiplied by.
	InputScale Role = "input scale"
)

// Essential reports whether the codes mean nothing without a tensor of this role.
func (r Role) Essential() bool { return r != Shape && r != InputScale }

// A Link ties a dim of a tensor to dim Dim of the codes: each block of Codes indexes of the codes
// corresponds to Own indexes of the tensor. With one scale for every 128 columns, Codes is 128 and
// Own is 1. The last block may be short.
type Link struct {
	Dim        int
	Codes, Own int64
}

// Values of Link.Dim for a dim that runs along none of the codes'.
const (
	// Everywhere is a dim whose every index goes with all the codes.
	Everywhere = -1
	// Unknown is a dim that the shapes do not explain, such as one with a scale for each fused part.
	Unknown = -2
)

// A Member is one tensor of a weight, by its index, with a link for each of its dims.
type Member struct {
	Tensor int
	Role   Role
	Links  []Link
}

// A Weight is codes, and the tensors that say what they mean.
type Weight struct {
	// Name is what the weight is called when it is not quantised.
	Name   string
	Layout Layout
	// Members starts with the codes, whose links say which indexes must stay on one rank, and then the scale.
	Members []Member
	// ActOrder says that any input may be in any group.
	ActOrder bool
	// Guessed says that the shapes allow another size of block than the links have.
	Guessed bool
}

// Codes returns the index of the tensor that holds the codes.
func (w *Weight) Codes() int { return w.Members[0].Tensor }

// Member returns the member with a role, or nil.
func (w *Weight) Member(role Role) *Member {
	if i := slices.IndexFunc(w.Members, func(m Member) bool { return m.Role == role }); i >= 0 {
		return &w.Members[i]
	}
	return nil
}

// MayBeScale reports whether a name could be a scale's. A model with no such name has no quantised weights.
func MayBeScale(name string) bool {
	return strings.Contains(name, "scale") || strings.HasSuffix(name, ".absmax") || strings.HasSuffix(name, "SCB")
}

// Find returns the quantised weights among the tensors.
func Find(tensors []Tensor) []*Weight {
	if !slices.ContainsFunc(tensors, func(t Tensor) bool { return MayBeScale(t.Name) }) {
		return nil
	}
	f := finder{tensors: tensors, named: make(map[string]int, len(tensors))}
	for i, t := range tensors {
		f.named[t.Name] = i
	}
	var weights []*Weight
	for i := range tensors {
		if w := f.weight(i); w != nil {
			link(w, tensors)
			weights = append(weights, w)
		}
	}
	return weights
}
