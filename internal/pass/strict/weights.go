package strict

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/inventory"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/internal/sources"
)

// unloadable reports what an agent would refuse to load, and cuts that part a quantised weight from its scales.
func unloadable(work *budget.Meter, t *sharded.Tensors, file *planfile.File) []string {
	worthChecking := func(v int32) bool {
		p := t.PlaceOf(v)
		return quant.MayBeScale(t.Name(v)) || p.DType.Bits()%8 != 0 || len(p.Sharding.Partial) > 0
	}
	defer work.Scratch()()
	// Package sourcecheck reports what is wrong with the sources, with its line.
	rules, err := file.SourceRules(work)
	if err != nil || len(rules) == 0 && !slices.ContainsFunc(t.Persistent(), worthChecking) {
		return nil
	}
	held, err := inventory.New(work, t, rules, file.FSDP)
	if err != nil {
		return nil
	}
	found := alike{first: map[string]string{}, counts: map[string]int{}}
	loader := loadChecker{work: work, held: held, cutsBytes: map[int32]bool{}}
	misfits := held.QuantisedMisfits(work)
	for i := range held.Tensors {
		if err := cmp.Or(loader.check(i), misfits[i]); err != nil {
			work.Spend(budget.Names, 50*len(err.Error()))
			found.add(layerNumber.ReplaceAllString(err.Error(), ""), held.Tensors[i].Name(), err.Error())
		}
	}
	cuts := held.NewCutChecker(work, func(v int32) bool { return t.Origins[v] != sharded.ByNobody })
	for _, w := range held.Weights {
		if fault, key := cuts.Check(w); fault != nil {
			found.add(key, held.Tensors[w.Codes()].Name(), fault.Text)
		}
	}
	return found.texts()
}

// layerNumber matches the number of a layer within a name.
var layerNumber = regexp.MustCompile(`\.\d+\.`)

// alike keeps the first finding of each key, since a model's layers would all give the same.
type alike struct {
	keys   []string
	first  map[string]string
	counts map[string]int
}

func (a *alike) add(key, tensor, text string) {
	if a.counts[key] == 0 {
		a.keys = append(a.keys, key)
		a.first[key] = fmt.Sprintf("tensor %q: %s", tensor, text)
	}
	a.counts[key]++
}

func (a *alike) texts() (texts []string) {
	for _, key := range a.keys {
		text := a.first[key]
		if more := a.counts[key] - 1; more > 0 {
			text += fmt.Sprintf(" (%d more tensors are alike)", more)
		}
		texts = append(texts, text)
	}
	return texts
}

type loadChecker struct {
	work *budget.Meter
	held *inventory.Inventory
	// cutsBytes remembers, by place, whether a cut goes through a byte.
	cutsBytes map[int32]bool
}

// check says why no checkpoint could fill tensor i of the inventory, or returns nil.
func (c *loadChecker) check(i int) error {
	t := &c.held.Tensors[i]
	if names, _ := c.held.Reads(i); t.Kind != sources.Parameter || len(names) == 0 {
		return nil
	}
	if c.held.IsPartial(i) {
		return errors.New("it is a partial parameter, which no checkpoint can fill")
	}
	if err := c.held.Misfit(i); err != nil {
		return err
	}
	// Checkpoints hold no other types that are narrower than a byte.
	if !t.DType.IsFloat() || t.DType.Bits() >= 8 || len(t.Shape) == 0 {
		return nil
	}
	return c.checkPacked(i)
}

// checkPacked is check for a type of which several elements share a byte.
func (c *loadChecker) checkPacked(i int) error {
	t, v := &c.held.Tensors[i], c.held.Vars[i]
	last, order := len(t.Shape)-1, c.held.Placed.OriginalDims(v)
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
	id := c.held.Placed.VarPlaces[v]
	if _, known := c.cutsBytes[id]; !known {
		c.cutsBytes[id] = cutsWithin(c.work, c.held.Place(i).Layout, last, unit)
	}
	if c.cutsBytes[id] {
		return fmt.Errorf("a shard of %s must be cut between whole bytes; give the cuts of its last dim unit=%d",
			t.DType, unit)
	}
	return nil
}

// cutsWithin reports whether some shard is known to start or stop within a unit of a dim.
func cutsWithin(work *budget.Meter, l *distattr.Layout, dim int, unit int64) bool {
	if !inventory.Listable(l) {
		return false
	}
	defer work.Scratch()()
	unaligned := func(r distattr.Range) bool { return r.Start%unit != 0 || r.Stop%unit != 0 }
	return slices.ContainsFunc(metered.Shards(work, l), func(shard distattr.Shard) bool {
		return slices.ContainsFunc(shard.Dims[dim], unaligned)
	})
}
