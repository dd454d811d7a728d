// Package inventory describes a plan's persistent tensors to the packages that
// know where their elements come from, and which of them are one quantised weight.
package inventory

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/internal/sources"
	"github.com/distattr/distattrd/program"
)

// maxBlocks bounds the blocks of a cut that are taken for the parts of a joined tensor.
const maxBlocks = 4096

// An Inventory is a plan's persistent tensors of known shape, as package sources sees them.
type Inventory struct {
	*sources.Model
	Placed *sharded.Tensors
	// Vars holds each tensor's number in Placed.
	Vars []int32

	fsdp []string
}

// New takes the plan file's sources, and the names of its FSDP axes.
func New(work *budget.Meter, placed *sharded.Tensors, rules sources.Rules, fsdp []string) (*Inventory, error) {
	inv := &Inventory{Placed: placed, fsdp: fsdp}
	var tensors []sources.Tensor
	for _, v := range placed.Persistent() {
		if placed.PlaceOf(v).Layout == nil {
			continue
		}
		t := describe(placed, v)
		work.Hold(budget.Program, 600+8*len(slices.Concat(t.Segments...)))
		tensors = append(tensors, t)
		inv.Vars = append(inv.Vars, v)
	}
	model, err := sources.NewModel(work, tensors, rules)
	if err != nil {
		return nil, fmt.Errorf("%w: sources: %w", sharded.ErrTooLarge, err)
	}
	inv.Model = model
	return inv, nil
}

// Place returns tensor i's place.
func (inv *Inventory) Place(i int) *sharded.Place { return inv.Placed.PlaceOf(inv.Vars[i]) }

// Layout returns tensor i's layout in its original dim order.
func (inv *Inventory) Layout(i int) (*distattr.Layout, error) {
	return inv.Placed.OriginalLayout(inv.Vars[i])
}

// AppendLayoutKey appends what determines Layout(i).
func (inv *Inventory) AppendLayoutKey(key []byte, i int) []byte {
	v := inv.Vars[i]
	order := inv.Placed.OriginalDims(v)
	key = binary.AppendUvarint(key, uint64(inv.Placed.VarPlaces[v]))
	key = binary.AppendUvarint(key, uint64(len(order)))
	for _, dim := range order {
		key = binary.AppendUvarint(key, uint64(dim))
	}
	return key
}

// IsPartial reports whether ranks hold terms of tensor i that have yet to be reduced.
func (inv *Inventory) IsPartial(i int) bool {
	p := inv.Place(i)
	return len(digit.Grid{Mesh: p.Layout.Mesh()}.Partials(p.Sharding.Partial)) > 0
}

// Listable reports whether all of a layout's shards have few enough ranges to be listed.
func Listable(l *distattr.Layout) bool {
	return l.RangeBound() <= sharded.MaxRanges/int64(l.Mesh().Size())
}

func describe(placed *sharded.Tensors, v int32) sources.Tensor {
	p, source := placed.PlaceOf(v), placed.Var(v)
	t := sources.Tensor{
		Names:      placed.CheckpointNames(v),
		FormerName: placed.FormerName(v),
		Kind:       sources.Buffer,
		DType:      p.DType,
		Shape:      placed.OriginalShape(v),
		ScaleBlock: source.ScaleBlock,
		ActOrder:   source.ActOrder,
	}
	oneElement := !slices.ContainsFunc(t.Shape, func(size int64) bool { return size != 1 })
	if source.Role == program.Parameter && oneElement {
		t.Value = source.Value
	}
	if source.Name != t.Name() {
		t.StoredName = source.Name
	}
	for dim, d := range flat.ToOriginal(p.Sharding.Dims, placed.OriginalDims(v)) {
		if sizes := segmentSizes(d, t.Shape[dim]); sizes != nil {
			if t.Segments == nil {
				t.Segments = make([][]int64, len(t.Shape))
			}
			t.Segments[dim] = sizes
		}
	}
	switch placed.Role(v) {
	case program.Parameter.String():
		t.Kind = sources.Parameter
	case program.Const.String():
		t.Kind = sources.Constant
	case flat.RoleOptimizer:
		t.Kind = sources.Optimizer
		t.Weight, t.Suffix = weightOf(placed.Roster, v)
	case flat.RoleGradient:
		t.Kind = sources.Gradient
		t.Weight, t.Suffix = weightOf(placed.Roster, v)
	}
	return t
}

// weightOf returns the name of the weight that a gradient or optimiser state
// belongs to, element for element, and a suffix that says which of those it is.
func weightOf(r *flat.Roster, v int32) (weight, suffix string) {
	if extra := r.Extra(v); extra != nil {
		return extra.Parameter()
	}
	w, ok := r.Find(r.Var(v).GradientOf)
	if !ok || !slices.Equal(r.OriginalDims(v), r.OriginalDims(w)) {
		return "", ""
	}
	return r.Name(w), "grad"
}

// segmentSizes returns the segments of a dim that are cut one by one, or nil if it is cut as a whole.
func segmentSizes(d distattr.Dim, size int64) (sizes []int64) {
	if len(d.Cuts) > 0 {
		if blocks := d.Cuts[0].Blocks; blocks > 1 && blocks <= maxBlocks && size%blocks == 0 {
			return slices.Repeat([]int64{size / blocks}, int(blocks))
		}
	}
	for _, s := range d.Segments {
		sizes = append(sizes, s.Size)
	}
	return sizes
}
