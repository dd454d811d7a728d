package plan

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// Tensor describes one tensor, found by any of its names. Under a name that an
// exporter gave it, it has the stored dim order, as an edit by that name does.
func (p *Plan) Tensor(name string) (*TensorInfo, error) {
	f := p.frozen
	v, err := f.Lookup(nil, name)
	if err != nil {
		return nil, err
	}
	info, order := p.tensorInfo(v), f.OriginalDims(v)
	if len(order) == 0 || !f.Renamed(v) || name != f.Var(v).Name {
		info.Attr = flat.AttrToOriginal(p.tensorAttr(v), order).Proto(nil)
		return info, nil
	}
	info.Aliases = append([]string{info.Name}, info.Aliases...)
	info.Name = name
	info.Shape = slices.Clone(f.PlaceOf(v).Shape)
	info.Sharding = f.PlaceOf(v).Text
	info.Stored = nil
	info.Attr = p.tensorAttr(v).Proto(nil)
	return info, nil
}

// Layout returns how a tensor is spread, in its original dim order.
func (p *Plan) Layout(name string) (*distattr.Layout, error) {
	v, err := p.frozen.Lookup(nil, name)
	if err != nil {
		return nil, err
	}
	return p.frozen.OriginalLayout(v)
}

// Tensors describes the inputs and the persistent tensors, without their Attr.
func (p *Plan) Tensors() []*TensorInfo {
	var vars []int32
	for i, v := range p.graph.flat.Vars {
		if v.Role == program.Input && !v.Opaque {
			vars = append(vars, int32(i))
		}
	}
	return p.tensorInfos(append(vars, p.frozen.Persistent()...))
}

// Activations is Tensors for all the others, in the program's order.
func (p *Plan) Activations() []*TensorInfo {
	var vars []int32
	for i, v := range p.graph.flat.Vars {
		if v.Role == program.Activation && !v.Opaque && !p.frozen.KeepsGradient(int32(i)) {
			vars = append(vars, int32(i))
		}
	}
	return p.tensorInfos(vars)
}

func (p *Plan) tensorInfos(vars []int32) []*TensorInfo {
	infos := make([]*TensorInfo, len(vars))
	for i, v := range vars {
		infos[i] = p.tensorInfo(v)
	}
	return infos
}

func (p *Plan) tensorInfo(v int32) *TensorInfo {
	f := p.frozen
	at := f.PlaceOf(v)
	return &TensorInfo{
		Name:       f.Name(v),
		Dtype:      string(at.DType),
		Shape:      f.OriginalShape(v),
		Role:       f.Role(v),
		Mesh:       f.MeshText(at.Mesh),
		Sharding:   f.ShardingText(v),
		ShardBytes: at.Bytes,
		Origin:     f.OriginText(v),
		Aliases:    f.Aliases(v),
		Stored:     p.stored(v, nil),
	}
}

// stored describes v as the graph has it, or is nil if that is no different.
func (p *Plan) stored(v int32, localShape []int64) *distattrv1.Stored {
	f := p.frozen
	name, order := f.Var(v).Name, f.OriginalDims(v)
	if name == f.Name(v) && len(order) == 0 {
		return nil
	}
	return &distattrv1.Stored{
		Name:         name,
		OriginalDims: frozen.DimsMessage(order),
		LocalShape:   localShape,
		Sharding:     f.PlaceOf(v).Text,
	}
}
