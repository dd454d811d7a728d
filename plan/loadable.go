package plan

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/sources"
)

// loadingFindings is the part of the strict check that looks at the weights
// alone: what an agent would refuse to load, and cuts that part a quantised weight.
func (d *draft) loadingFindings() []string {
	worthChecking := func(v int32) bool {
		pl := d.placeOf(v)
		return quant.MayBeScale(d.name(v)) || pl.dtype.Bits()%8 != 0 || len(pl.sharding.Partial) > 0
	}
	if len(d.cfg.Sources) == 0 && !slices.ContainsFunc(d.persistent(), worthChecking) {
		return nil
	}
	defer d.work.Scratch()()
	m, err := d.newModel(d.work)
	if err != nil {
		return nil // checkSources reports it, with its line.
	}
	var found findings
	partedBytes := map[int32]bool{}
	misfits := m.QuantisedMisfits(d.work)
	for i := range m.Tensors {
		if err := cmp.Or(m.checkLoadable(d.work, i, partedBytes), misfits[i]); err != nil {
			d.work.Spend(budget.Names, 50*len(err.Error()))
			found.add(layerNumber.ReplaceAllString(err.Error(), ""), m.Tensors[i].Name(), err.Error())
		}
	}
	cuts := newCutChecker(d.work, m, func(v int32) bool { return d.stated[v] != nil })
	for _, w := range m.Weights {
		if fault, key := cuts.check(w); fault != nil {
			found.add(key, m.Tensors[w.Codes()].Name(), fault.Text)
		}
	}
	return found.texts()
}

// layerNumber matches the number of a layer within a name.
var layerNumber = regexp.MustCompile(`\.\d+\.`)

// findings keeps the first of those that are alike, as the layers of a model are.
type findings struct {
	keys   []string
	first  map[string]string
	counts map[string]int
}

func (f *findings) add(key, tensor, text string) {
	if f.first == nil {
		f.first, f.counts = map[string]string{}, map[string]int{}
	}
	if f.counts[key] == 0 {
		f.keys = append(f.keys, key)
		f.first[key] = fmt.Sprintf("tensor %q: %s", tensor, text)
	}
	f.counts[key]++
}

func (f *findings) texts() (texts []string) {
	for _, key := range f.keys {
		text := f.first[key]
		if more := f.counts[key] - 1; more > 0 {
			text += fmt.Sprintf(" (%d more tensors are alike)", more)
		}
		texts = append(texts, text)
	}
	return texts
}

// checkLoadable says why no checkpoint could fill the parameter i, or returns nil.
// partedBytes remembers, by place, whether a cut goes through a byte.
func (m *model) checkLoadable(work *budget.Meter, i int, partedBytes map[int32]bool) error {
	t := &m.Tensors[i]
	if names, _ := m.Reads(i); t.Kind != sources.Parameter || len(names) == 0 {
		return nil
	}
	if m.isPartial(i) {
		return errors.New("it is a partial parameter, which no checkpoint can fill")
	}
	if err := m.Misfit(i); err != nil {
		return err
	}
	// Checkpoints hold no other types that are narrower than a byte.
	if !t.DType.IsFloat() || t.DType.Bits() >= 8 || len(t.Shape) == 0 {
		return nil
	}
	last, order := len(t.Shape)-1, m.plan.originalDims(m.vars[i])
	if len(order) > 0 && order[last] != last {
		return fmt.Errorf("the program moves its last dim, along which %s is packed into bytes", t.DType)
	}
	unit := int64(2)
	if t.DType.Bits() == 6 {
		unit = 4
	}
	if t.Shape[last]%unit != 0 {
		return fmt.Errorf("its rows of %d elements of %s end inside a byte", t.Shape[last], t.DType)
	}
	place := m.plan.frozen.VarPlaces[m.vars[i]]
	if _, known := partedBytes[place]; !known {
		partedBytes[place] = cutsUnits(work, m.place(i).layout, last, unit)
	}
	if partedBytes[place] {
		return fmt.Errorf("a shard of %s must be cut between whole bytes; give the cuts of its last dim unit=%d", t.DType, unit)
	}
	return nil
}

// cutsUnits reports whether some shard is known to start or stop within a unit of a dim.
func cutsUnits(work *budget.Meter, l *distattr.Layout, dim int, unit int64) bool {
	if !listable(l) {
		return false
	}
	defer work.Scratch()()
	return slices.ContainsFunc(metered.Shards(work, l), func(shard distattr.Shard) bool {
		return slices.ContainsFunc(shard.Dims[dim], func(r distattr.Range) bool { return r.Start%unit != 0 || r.Stop%unit != 0 })
	})
}

// listable reports whether all of a layout's shards have few enough ranges to be listed.
func listable(l *distattr.Layout) bool { return l.RangeBound() <= maxRanges/int64(l.Mesh().Size()) }
