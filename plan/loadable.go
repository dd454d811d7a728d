package plan

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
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
	m, err := d.newModel()
	if err != nil {
		return nil // checkSources reports it, with its line.
	}
	var found findings
	for i := range m.Tensors {
		if err := m.checkLoadable(i); err != nil {
			found.add(err.Error(), m.Tensors[i].Name(), err.Error())
		}
	}
	cuts := newCutChecker(m, func(v int32) bool { return d.stated[v] != nil })
	for _, w := range m.Weights {
		if fault, key := cuts.check(w); fault != nil {
			found.add(key, m.Tensors[w.Codes()].Name(), fault.Text)
		}
	}
	return found.texts()
}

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
func (m *model) checkLoadable(i int) error {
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
	if l := m.place(i).layout; listable(l) {
		for _, shard := range l.Shards() {
			if slices.ContainsFunc(shard.Dims[last], func(r distattr.Range) bool { return r.Start%unit != 0 || r.Stop%unit != 0 }) {
				return fmt.Errorf("a shard of %s must be cut between whole bytes; give the cuts of its last dim unit=%d", t.DType, unit)
			}
		}
	}
	return nil
}

// listable reports whether all of a layout's shards have few enough ranges to be listed.
func listable(l *distattr.Layout) bool { return l.RangeBound() <= maxRanges/int64(l.Mesh().Size()) }

// A cutChecker checks the cuts of a model's quantised weights, once for each that are alike.
type cutChecker struct {
	*model
	stated func(v int32) bool
	// sound holds the keys of weights that have no fault.
	sound map[string]bool
}

func newCutChecker(m *model, stated func(v int32) bool) *cutChecker {
	return &cutChecker{m, stated, map[string]bool{}}
}

// check returns a weight's fault or nil, and a key that is equal for weights that lie alike.
func (c *cutChecker) check(w *quant.Weight) (*quant.Fault, string) {
	key := fmt.Append(nil, w.Layout, w.ActOrder, w.Guessed)
	for _, member := range w.Members {
		key = fmt.Append(c.layoutKey(key, member.Tensor), member.Role, member.Links, c.stated(c.vars[member.Tensor]))
	}
	if c.sound[string(key)] {
		return nil, string(key)
	}
	var placed []quant.Placed
	for _, member := range w.Members {
		v := c.vars[member.Tensor]
		l, err := c.plan.originalLayout(v)
		if err != nil || !listable(l) || member.Role.Essential() && c.plan.movedBeforeUse(v) {
			return nil, string(key)
		}
		placed = append(placed, quant.Placed{Name: c.plan.name(v), Layout: l, Stated: c.stated(v)})
	}
	fault := w.CheckCuts(placed)
	c.sound[string(key)] = fault == nil
	return fault, string(key)
}

// movedBeforeUse reports whether v need not lie as it is used: an op reads it,
// and is given it as its rule requires, or fsdp gathers it.
func (p *Plan) movedBeforeUse(v int32) bool {
	if p.extra(v) == nil {
		p.readersOnce.Do(p.findReaders)
		if len(p.readers[v]) > 0 {
			return true
		}
	}
	pl := p.placeOf(v)
	for _, dim := range pl.sharding.Dims {
		for _, part := range dim.Parts() {
			if slices.Contains(p.Spec().Fsdp, p.meshes[pl.mesh].Axis(part.Axis).Name) {
				return true
			}
		}
	}
	return false
}

// partedWeights returns, by tensor, why a rank could not use its shard of a quantised weight of the target.
func partedWeights(to *model, matcher *sources.Matcher) map[int]error {
	cuts := newCutChecker(to, func(int32) bool { return true })
	parted := map[int]error{}
	for _, w := range to.Weights {
		asFilled := *w
		asFilled.ActOrder = w.ActOrder || matcher.ActOrder(w)
		fault, _ := cuts.check(&asFilled)
		if fault == nil || !fault.Lacks {
			continue
		}
		parted[w.Codes()] = errors.New(fault.Text)
		for _, member := range w.Members[1:] {
			parted[member.Tensor] = fmt.Errorf("it is the %s of %q: %s", member.Role, to.Tensors[w.Codes()].Name(), fault.Text)
		}
	}
	return parted
}
