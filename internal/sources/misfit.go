package sources

import "fmt"

// Misfit says why no checkpoint could fill tensor i through its entry, or returns nil.
func (m *Model) Misfit(i int) error {
	t, rule := &m.Tensors[i], m.recipes[i].rule
	if t.Kind != Parameter || !t.Loadable() || rule == asItIs || rule.Ignore {
		return nil
	}
	dims, ok := rule.operandDims(len(t.Shape))
	dim, hasDim := rule.dim(len(t.Shape))
	if !ok || rule.Pad && !hasDim {
		return fmt.Errorf("the dim or transpose of its entry %q does not suit its shape %v", rule.Match, t.Shape)
	}
	count := int64(len(m.recipes[i].operands))
	switch rule.join() {
	case stack:
		if count > t.Shape[dim] || count < t.Shape[dim] && !rule.Pad {
			return fmt.Errorf("its entry %q stacks %d tensors along dim %d, but it has shape %v",
				rule.Match, count, dim, t.Shape)
		}
	case interleave:
		if t.Shape[dim]%count != 0 && !rule.Pad {
			return fmt.Errorf("its entry %q interleaves %d tensors along dim %d, but it has shape %v",
				rule.Match, count, dim, t.Shape)
		}
	}
	if last := len(dims) - 1; t.DType.Bits() < 8 && last >= 0 {
		moved := dims[last] < 0 || transposes(rule) && dims[last] != len(rule.Transpose)-1 ||
			rule.join() == interleave && dim == last
		if moved {
			return fmt.Errorf("its entry %q rearranges the last dim, along which %s is packed into bytes",
				rule.Match, t.DType)
		}
	}
	return nil
}

// Reads returns every name that tensor i may be made from, and whether an entry lets it be cast.
func (m *Model) Reads(i int) (names []string, cast bool) {
	root := m.recipes[i]
	if root.rule.Ignore {
		return nil, false
	}
	root.walk(func(n *recipe) bool {
		// A tensor that is renamed does not read its own name.
		if n != root || root.rule.joins() {
			names = append(names, n.names...)
		}
		return true
	})
	return names, root.has(func(r *Rule) bool { return r.Cast })
}

// Copies returns the names under which a checkpoint may hold tensor i, of which
// no entry prefers one. There are several only if it is tied.
func (m *Model) Copies(i int) (copies []string) {
	root := m.recipes[i]
	if root.rule.Ignore || root.rule.joins() {
		return nil
	}
	for _, name := range root.names {
		if root.rule.names == nil || root.rule.Pattern.Match(nil, name) {
			copies = append(copies, root.rule.reads(nil, name)...)
		}
	}
	return copies
}
