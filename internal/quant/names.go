package quant

import (
	"strings"

	"github.com/distattr/distattrd/program"
)

// A finder gathers the members of weights by their names.
type finder struct {
	tensors []Tensor
	named   map[string]int
}

// add gives w the first of the names that there is, and reports whether there was one.
func (f finder) add(w *Weight, role Role, names ...string) bool {
	for _, name := range names {
		if i, ok := f.named[name]; ok {
			w.Members = append(w.Members, Member{Tensor: i, Role: role})
			return true
		}
	}
	return false
}

// weight returns the weight whose codes are tensor i, without its links, or nil.
func (f finder) weight(i int) *Weight {
	t := &f.tensors[i]
	w := &Weight{Name: t.Name, Layout: Other, Members: []Member{{Tensor: i, Role: Codes}}, ActOrder: t.ActOrder}
	var found bool
	switch {
	// bitsandbytes may give its bytes any dtype.
	case f.add(w, Scale, t.Name+".absmax"):
		f.addTables(w)
		found = true
	case t.DType.Bits() > 8 && (t.DType.IsFloat() || len(t.Shape) < 2):
	case strings.HasSuffix(t.Name, "qweight"):
		found = f.addGPTQ(w, strings.TrimSuffix(t.Name, "qweight"))
	case strings.HasSuffix(t.Name, "_blocks"):
		w.Name = strings.TrimSuffix(t.Name, "_blocks")
		found = f.add(w, Scale, w.Name+"_scales")
		if t.DType == program.Uint8 && len(t.Shape) >= 3 && t.Shape[len(t.Shape)-1] == 16 {
			w.Layout = Blocks
		}
	default:
		found = f.addSuffixed(w, t) || f.addSibling(w)
	}
	if !found {
		return nil
	}
	return w
}

func (f finder) addTables(w *Weight) {
	w.Layout = Flat
	tables := []string{
		"quant_map",
		"nested_absmax",
		"nested_quant_map",
		"quant_state.bitsandbytes__nf4",
		"quant_state.bitsandbytes__fp4",
	}
	for _, suffix := range tables {
		f.add(w, Role(suffix), w.Name+"."+suffix)
	}
}

// addGPTQ adds the tensors that GPTQ and AWQ name alike.
func (f finder) addGPTQ(w *Weight, module string) bool {
	if !f.add(w, Scale, module+"scales") {
		return false
	}
	w.Name = module + "weight"
	f.add(w, Zero, module+"qzeros")
	f.add(w, Groups, module+"g_idx")
	codes, scale := f.tensors[w.Codes()], f.tensors[w.Member(Scale).Tensor].Shape
	last := len(scale) - 1
	switch {
	case codes.DType != program.Int32 || last < 1 || len(codes.Shape) != len(scale):
	case codes.Shape[last] == scale[last]:
		w.Layout = GPTQ
	case codes.Shape[last]*8 == scale[last]:
		w.Layout = AWQ
	}
	return true
}

// addSuffixed adds the tensors that are named after their weight, as "weight_scale" is.
func (f finder) addSuffixed(w *Weight, codes *Tensor) bool {
	name, packed := strings.CutSuffix(codes.Name, "_packed")
	if !f.add(w, Scale, name+"_scale_inv", name+"_scale") {
		return false
	}
	w.Name = name
	f.add(w, Zero, name+"_zero_point")
	f.add(w, Multiplier, name+"_scale_2")
	f.add(w, Divisor, name+"_global_scale")
	f.add(w, Shape, name+"_shape")
	module := strings.TrimSuffix(name, "weight")
	f.add(w, InputScale, module+"input_scale", module+"input_global_scale")
	// compressed-tensors stores a group index only if it is out of order.
	if f.add(w, Groups, name+"_g_idx") {
		w.ActOrder = true
	}
	scale := f.tensors[w.Member(Scale).Tensor]
	switch {
	case codes.DType.IsFloat() && codes.DType.Bits() == 8:
		w.Layout = Bytes
	case codes.DType == program.Int8 && scale.DType.Bits() > 8:
		w.Layout = Bytes
	case codes.DType == program.Uint8 && scale.DType.Bits() == 8:
		w.Layout = Float4
	case codes.DType == program.Int32 && packed:
		w.Layout = Packed
	}
	return true
}

// addSibling adds a scale that is named after the weight's module, as the 8-bit format of bitsandbytes has it.
func (f finder) addSibling(w *Weight) bool {
	module, ok := strings.CutSuffix(w.Name, "weight")
	return ok && f.add(w, Scale, module+"SCB", module+"scale", module+"scales", module+"scale_weight")
}
