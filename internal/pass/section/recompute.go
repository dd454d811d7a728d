package section

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/lowered"
)

// addRecomputed appends the code of a module that runs again. What it gets from other
// ranks' meshes is received before it and kept, since those would not know when to send it again.
func (d *divider) addRecomputed(s lowered.Section, module string, code []lowered.Instruction) error {
	var received, own []lowered.Instruction
	written := map[int32]bool{}
	for _, in := range code {
		if !d.changesMesh(&in) {
			own = append(own, keepingGathered(in))
			for _, value := range in.Out {
				written[value] = true
			}
			continue
		}
		if written[in.In[0]] || d.Program.Flat.Ops[in.Op].Owner >= 0 {
			return fmt.Errorf("module %q sends %q between meshes, so it cannot run again",
				module, d.Program.Name(in.Move.Var))
		}
		in.Tick = s.Tick
		received = append(received, in)
	}
	if len(received) > 0 {
		d.append(s, received)
	}
	s.Module, s.Inputs = module, d.inputsOf(own)
	s.Copied = slices.DeleteFunc(slices.Clone(s.Inputs), func(value int32) bool {
		v := d.Program.Values[value].Var
		o, isWritten := d.Typed.Overwritten[v]
		return (!isWritten || o.Last < own[0].Op) && !d.isWrittenInEachCall(v)
	})
	d.append(s, own)
	return d.checkCopies(s, own)
}

func (d *divider) changesMesh(in *lowered.Instruction) bool {
	if in.Kind != lowered.Transfer {
		return false
	}
	route := &d.Program.Routes[in.Move.Route]
	return d.Program.Places[route.From].Mesh != d.Program.Places[route.To].Mesh
}

// keepingGathered returns an instruction that gathers no weight again. Running the module again has just done so.
func keepingGathered(in lowered.Instruction) lowered.Instruction {
	if in.Move != nil && in.Move.Regather {
		in.Move = new(*in.Move)
		in.Move.Regather = false
	}
	if in.Derivative != nil && len(in.Derivative.Regathers) > 0 {
		in.Derivative = &lowered.Derivative{Inputs: in.Derivative.Inputs, Keeps: in.Derivative.Keeps}
	}
	return in
}

// inputsOf returns the values that some code reads before it writes them.
func (d *divider) inputsOf(code []lowered.Instruction) (inputs []int32) {
	known := map[int32]bool{-1: true}
	for _, in := range code {
		for _, value := range in.In {
			if !known[value] {
				known[value] = true
				inputs = append(inputs, value)
			}
		}
		for _, value := range in.Out {
			known[value] = true
		}
		for _, body := range d.Program.Flat.Ops[in.Op].Bodies {
			for _, v := range body.In {
				known[v] = true
			}
		}
	}
	return inputs
}

// isWrittenInEachCall reports whether v is a persistent tensor that the program writes into, under any of
// its names. The next call may do so before this one's backward pass.
func (d *divider) isWrittenInEachCall(v int32) bool {
	g := d.Program.Flat
	if root, shares := d.Typed.Roots[v]; shares && !g.Vars[v].Role.Persistent() {
		v = root
	}
	for !g.Vars[v].Role.Persistent() {
		d.work.Spend(budget.Program, 50)
		i := g.Vars[v].Writer
		_, inPlace := d.Typed.InPlace[i]
		if i < 0 || !inPlace && !d.Typed.Rules[i].SharesMemory() || !g.Vars[g.Ops[i].In[0]].SettledBefore(i) {
			return false
		}
		v = g.Ops[i].In[0]
	}
	_, isWritten := d.Typed.Overwritten[v]
	return isWritten
}

// checkCopies refuses a write into memory that a section is given under two names, whose copies would be apart.
func (d *divider) checkCopies(s lowered.Section, code []lowered.Instruction) error {
	for _, in := range code {
		if in.Kind != lowered.Run {
			continue
		}
		for _, write := range append(slices.Clip(d.Typed.Updated[in.Op]), d.Typed.InPlace[in.Op]) {
			if given := d.copiedAmong(s, write.Aliases); len(given) > 1 {
				return fmt.Errorf("module %q is given %q and %q, which share memory, and writes into that; "+
					"it cannot run again", s.Module, d.Program.Name(given[0]), d.Program.Name(given[1]))
			}
		}
	}
	return nil
}

// copiedAmong returns those of some variables that a section copies, or nil if there is only one variable.
func (d *divider) copiedAmong(s lowered.Section, vars []int32) []int32 {
	if len(vars) < 2 {
		return nil
	}
	d.work.Spend(budget.Program, 5*len(vars)*len(s.Copied))
	return slices.DeleteFunc(slices.Clone(s.Copied), func(value int32) bool { return !slices.Contains(vars, value) })
}
