package naming

import (
	"cmp"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/modules"
)

// A module is a path, and the module that holds it, or nil.
type module struct {
	path   string
	parent *module
}

// A port is a module's input or its output.
type port struct {
	module *module
	suffix string
}

// A moduleIndex finds a graph's modules by pattern, and its ports by variable.
type moduleIndex struct {
	// all is in the order of the names in paths.
	all   []*module
	paths *glob.Index
	// passing holds, for each of a port's calls, the variables that pass it.
	passing map[port][][]int32
	ports   map[int32][]port
}

func newModuleIndex(work *budget.Meter, g *flat.Graph) *moduleIndex {
	x := &moduleIndex{passing: map[port][][]int32{}, ports: map[int32][]port{}}
	byPath := map[string]*module{}
	var paths []string
	for _, call := range modules.All(work, g) {
		work.Spend(budget.Patterns, 1000+50*int(call.End-call.Start))
		m := byPath[call.Module]
		if m == nil {
			outer := call.Module[:max(strings.LastIndexByte(call.Module, '.'), 0)]
			m = &module{path: call.Module, parent: byPath[outer]}
			byPath[m.path] = m
			x.all = append(x.all, m)
			paths = append(paths, m.path)
		}
		if isPrivateModule(g, m.path) {
			continue
		}
		x.add(port{m, modules.InputSuffix}, call.Inputs(g))
		x.add(port{m, modules.OutputSuffix}, call.Outputs(work, g))
	}
	x.paths = glob.NewIndex(paths)
	return x
}

func (x *moduleIndex) add(p port, vars []int32) {
	if len(vars) == 0 {
		return
	}
	x.passing[p] = append(x.passing[p], vars)
	for _, v := range vars {
		if known := x.ports[v]; len(known) == 0 || known[len(known)-1] != p {
			x.ports[v] = append(known, p)
		}
	}
}

// outermost returns the modules that a pattern matches, but for those inside another that it does.
func (x *moduleIndex) outermost(work *budget.Meter, pattern glob.Pattern) (found []*module) {
	matched := map[*module]bool{}
	for _, i := range x.paths.Find(work, pattern) {
		m := x.all[i]
		matched[m] = true
		outer := m.parent
		for outer != nil && !matched[outer] {
			outer = outer.parent
		}
		if outer == nil {
			found = append(found, m)
		}
	}
	return found
}

// nameByModules states the activations that are some module's input or output.
func (n *namer) nameByModules(group *group) {
	if n.modules == nil {
		n.modules = newModuleIndex(n.work, n.g)
	}
	chosen := n.choosePorts(group)
	for _, suffix := range []string{modules.InputSuffix, modules.OutputSuffix} {
		var paths []string
		for _, p := range chosen {
			if p.suffix == suffix {
				paths = append(paths, p.module.path)
			}
		}
		try := n.trialOfModules(group, suffix)
		n.add(cover(paths, 1, try), suffix, group.text, try)
	}
}

// choosePorts returns a port for each of a group's variables that one can name. It prefers
// the port that suits the most layers, then that of the outermost module, then an input.
func (n *namer) choosePorts(group *group) (chosen []port) {
	type family struct{ template, suffix string }
	type option struct {
		port
		family family
	}
	layers := map[family]int{}
	options := make([][]option, len(group.vars))
	for i, v := range group.vars {
		for _, p := range n.modules.ports[v] {
			if vars, _ := n.statedAt(p, group); slices.Contains(vars, v) {
				f := family{split(p.module.path).template(), p.suffix}
				layers[f]++
				options[i] = append(options[i], option{p, f})
			}
		}
	}
	better := func(a, b option) int {
		byDepth := strings.Count(a.module.path, ".") - strings.Count(b.module.path, ".")
		return cmp.Or(layers[b.family]-layers[a.family], byDepth, strings.Compare(a.suffix, b.suffix))
	}
	seen := map[port]bool{}
	for _, own := range options {
		if len(own) == 0 {
			continue
		}
		if best := slices.MinFunc(own, better).port; !seen[best] {
			seen[best] = true
			chosen = append(chosen, best)
		}
	}
	return chosen
}

// statedAt returns the unstated variables to which a port would give a group's
// sharding. It returns none and false if one of them should not have it.
func (n *namer) statedAt(p port, group *group) (vars []int32, ok bool) {
	unsuitable := func(v int32) bool { return n.rank(v) >= 0 && n.rank(v) != group.rank }
	for _, all := range n.modules.passing[p] {
		n.work.Spend(budget.Patterns, 200+20*len(all))
		named := slices.DeleteFunc(slices.Clone(all), unsuitable)
		switch {
		case len(named) == 0:
			named = all[:1] // annotate refuses this one, unless it is stated
		case p.suffix == modules.InputSuffix:
			named = named[:1]
		}
		for _, v := range named {
			if n.canPassOver(v) {
				continue
			}
			if w := n.wishes[v]; w == nil || w.stored != group.text || w.original != group.text {
				return nil, false
			}
			vars = append(vars, v)
		}
	}
	return vars, true
}

func (n *namer) trialOfModules(group *group, suffix string) trial {
	return func(match string) (vars []int32) {
		// The ending speaks of modules only if no tensor has such a name.
		whole, err := glob.Compile(n.work, match+suffix)
		if err != nil || n.strays(whole) || len(n.g.Match(n.work, match+suffix, whole)) > 0 {
			return nil
		}
		pattern, err := glob.Compile(n.work, match)
		if err != nil {
			return nil
		}
		for _, m := range n.modules.outermost(n.work, pattern) {
			own, ok := n.statedAt(port{m, suffix}, group)
			if !ok {
				return nil
			}
			vars = append(vars, own...)
		}
		return vars
	}
}
