package inventory

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/quant"
)

// A CutChecker checks the cuts of quantised weights, once for all that are sharded alike.
type CutChecker struct {
	inv    *Inventory
	work   *budget.Meter
	stated func(v int32) bool
	// sound holds the keys of weights that have no fault.
	sound map[string]bool
}

// NewCutChecker takes a test of whether someone chose a tensor's sharding.
func (inv *Inventory) NewCutChecker(work *budget.Meter, stated func(v int32) bool) *CutChecker {
	return &CutChecker{inv, work, stated, map[string]bool{}}
}

// Check returns a weight's fault or nil, and a key that is equal for weights that are sharded alike.
func (c *CutChecker) Check(w *quant.Weight) (*quant.Fault, string) {
	c.work.Spend(budget.Program, 3000*len(w.Members))
	key := c.key(w)
	if c.sound[key] {
		return nil, key
	}
	var placed []quant.Placed
	for _, member := range w.Members {
		v := c.inv.Vars[member.Tensor]
		l, err := c.inv.Layout(member.Tensor)
		if err != nil || !Listable(l) || member.Role.Essential() && c.inv.reshardedForUse(v) {
			return nil, key
		}
		placed = append(placed, quant.Placed{Name: c.inv.Placed.Name(v), Layout: l, Stated: c.stated(v)})
	}
	fault := w.CheckCuts(c.work, placed)
	c.sound[key] = fault == nil
	return fault, key
}

func (c *CutChecker) key(w *quant.Weight) string {
	key := fmt.Append(nil, w.Layout, w.ActOrder, w.Guessed)
	for _, member := range w.Members {
		key = c.inv.AppendLayoutKey(key, member.Tensor)
		key = fmt.Append(key, member.Role, member.Links, c.stated(c.inv.Vars[member.Tensor]))
	}
	return string(key)
}

// reshardedForUse reports whether v may be stored in another sharding than it
// is used in. An op that reads it gets it as its rule requires, and FSDP gathers it.
func (inv *Inventory) reshardedForUse(v int32) bool {
	t := inv.Placed
	if t.Extra(v) == nil && len(t.Flat.Readers(v)) > 0 {
		return true
	}
	p := t.PlaceOf(v)
	for _, dim := range p.Sharding.Dims {
		for _, part := range dim.Parts() {
			if slices.Contains(inv.fsdp, t.Meshes[p.Mesh].Axis(part.Axis).Name) {
				return true
			}
		}
	}
	return false
}
