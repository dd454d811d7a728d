package weights

import (
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/sources"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// scaledFor returns, by name, the quantised weights that must be dequantised on loading. A model
// asks for that by reading a weight with cast: true into a float of 16 bits or more, and reading
// none of its scales. If the model is trained, the weights that it keeps quantised are dequantised
// too, to give the float32 master copies that the checkpoint lacks.
func (c *Checkpoint) scaledFor(model *sources.Model, trained bool) (map[string]*quant.Values, error) {
	if len(c.quantised.Weights) == 0 {
		return nil, nil
	}
	// asFloat and asOther say whether a name is read in that way, or in any other.
	asFloat, asOther := map[string]bool{}, map[string]bool{}
	for i, t := range model.Tensors {
		names, cast := model.Reads(i)
		for _, name := range names {
			if cast && t.DType.IsFloat() && t.DType.Bits() >= 16 {
				asFloat[name] = true
			} else {
				asOther[name] = true
			}
		}
	}
	scaled := map[string]*quant.Values{}
	for _, w := range c.quantised.Weights {
		codes, scale := c.listed[w.Codes()].Name, c.listed[w.Member(quant.Scale).Tensor].Name
		if trained && asOther[codes] {
			c.addMaster(scaled, w)
		}
		_, taken := c.tensors[w.Name]
		if !asFloat[w.Name] || asOther[codes] || asFloat[scale] || asOther[scale] || taken && w.Name != codes {
			continue
		}
		if len(c.saved.GetSources()) > 0 && w.Layout != quant.Bytes {
			return nil, fmt.Errorf("%q is packed, and was saved from a plan with sources, "+
				"so it can be loaded only as it is", codes)
		}
		values, err := c.quantised.Values(w, c.read)
		if err != nil {
			return nil, err
		}
		scaled[w.Name] = values
	}
	return scaled, nil
}

// addMaster adds a weight's values under the name of its master. If they cannot be
// worked out it adds nothing, and a plan that needs the master is refused later.
func (c *Checkpoint) addMaster(scaled map[string]*quant.Values, w *quant.Weight) {
	name := c.listed[w.Codes()].Name + ".master"
	if _, stored := c.tensors[name]; stored || w.Layout != quant.Bytes || c.saved != nil {
		return
	}
	if values, err := c.quantised.Values(w, c.read); err == nil {
		scaled[name] = values
	}
}

// addSingleScales gives a checkpoint's program the value of each scale or zero point
// that has one element. Parts whose values are equal can then be joined under one.
func (c *Checkpoint) addSingleScales(prog *program.Program) error {
	for _, w := range c.quantised.Weights {
		for _, member := range w.Members[1:] {
			t := c.listed[member.Tensor]
			if digit.Product(t.Shape) != 1 {
				continue
			}
			value := make([]byte, t.Size)
			if err := c.read(t, value, 0); err != nil {
				return err
			}
			prog.Vars[member.Tensor].Value = value
		}
	}
	return nil
}

// addScaled declares the values of weights in a checkpoint's program, in place of any codes of that name.
func addScaled(prog *program.Program, scaled map[string]*quant.Values) {
	prog.Vars = slices.DeleteFunc(prog.Vars, func(v *program.Var) bool { return scaled[v.Name] != nil })
	for _, name := range slices.Sorted(maps.Keys(scaled)) {
		v := prog.AddVar(name, program.Parameter, program.Float32, slices.Clone(scaled[name].Shape)...)
		if scaled[name].Transposed {
			swapLast(v.Shape)
		}
	}
}

// asStored restates transfers from a transposed weight in the order of its codes' dims.
func asStored(list *plan.TensorTransfers) *plan.TensorTransfers {
	list = proto.CloneOf(list)
	last := int32(len(list.Transfers[0].FromOffset) - 1)
	for i, dim := range list.SourceDims {
		if dim >= last-1 {
			list.SourceDims[i] = 2*last - 1 - dim
		}
	}
	for _, tr := range list.Transfers {
		swapLast(tr.FromOffset)
		swapLast(tr.FromShape)
	}
	return list
}

func swapLast(list []int64) { slices.Reverse(list[len(list)-2:]) }
