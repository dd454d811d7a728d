// Package naming is the inverse of the annotate pass: it turns the shardings of
// variables into a few short patterns for a plan file's shard key.
//
// Every pattern is a guess that is then tried against the graph, and is kept
// only if all that it newly matches should have its sharding.
package naming

import (
	"cmp"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
)

// A Statement gives some variables one sharding, in the stored dim order.
type Statement struct {
	Vars     []int32
	Sharding distattr.Sharding
}

// Patterns returns entries for shard that state exactly these variables, with these shardings, when they follow
// the plan file's own entries. Those for inputs come first, then those for weights, then those for activations,
// and last any for names that need a star in place of a brace, or that several variables share.
//
// taken, which may be nil, marks the variables that are stated already. A pattern may match those, unless it is the
// program that states them. A statement about one is left out, as is a second statement about any variable.
// rank gives a variable's number of dims, or -1. declared names the plan file's tensors that the graph lacks,
// which no pattern will match.
//
// unnamed lists, in ascending order, the variables that no pattern can single out. It leaves out
// the activations of a config's graph for training, which are named by their modules or not at all.
func Patterns(
	work *budget.Meter, g *flat.Graph, m mesh.Mesh, statements []Statement, taken []bool, rank func(v int32) int,
	declared ...string,
) (patterns []planfile.Pattern, unnamed []int32) {
	work.Spend(budget.Patterns, 10*len(g.Vars))
	n := &namer{
		work: work, g: g, rank: rank, declared: declared,
		stated: make([]bool, len(g.Vars)),
		wishes: make([]*wish, len(g.Vars)),
	}
	copy(n.stated, taken)
	var plainNames []string
	var codes []int32
	for _, w := range g.PackedWeights(work) {
		plainNames, codes = append(plainNames, w.Name), append(codes, w.Codes)
	}
	n.plainNames = glob.NewIndex(plainNames)
	n.codes = codes
	for _, s := range statements {
		n.addWishes(m, s)
	}
	for _, group := range n.groups() {
		if group.kind == activation {
			n.nameByModules(group)
			group.vars = slices.DeleteFunc(group.vars, func(v int32) bool { return hasPrivateName(g, v) })
		}
		n.nameByNames(group)
		unnamed = append(unnamed, n.unstated(group.vars)...)
	}
	slices.Sort(unnamed)
	// A name that two variables share singles out the one, once the other has been stated by another name.
	for before := -1; before != len(unnamed); {
		before = len(unnamed)
		for _, v := range unnamed {
			n.nameAlone(v)
		}
		unnamed = n.unstated(unnamed)
	}
	return n.entries, unnamed
}

// A wish is the sharding that a variable should get.
type wish struct {
	// stored and original are its text in the two dim orders.
	stored, original string
	rank             int
}

// A kind orders the entries.
type kind int

const (
	input kind = iota
	weight
	activation
)

func kindOf(v flat.Var) kind {
	switch v.Role {
	case program.Input:
		return input
	case program.Activation:
		return activation
	}
	return weight
}

// A group is the variables of one kind that one text gives their shardings.
type group struct {
	kind kind
	text string
	rank int
	vars []int32
}

type namer struct {
	work     *budget.Meter
	g        *flat.Graph
	rank     func(v int32) int
	declared []string
	// plainNames finds the names of unquantised weights. A pattern that matches name i also states codes[i].
	plainNames *glob.Index
	codes      []int32
	// modules is nil until an activation needs it.
	modules *moduleIndex

	// stated and wishes have an entry for each variable. The wish is nil for one that must stay unstated.
	stated  []bool
	wishes  []*wish
	entries []planfile.Pattern
}

func (n *namer) addWishes(m mesh.Mesh, s Statement) {
	metered.Sharding(n.work, s.Sharding)
	n.work.Spend(budget.Patterns, 500*len(s.Vars))
	text := s.Sharding.Text(m)
	usual := &wish{stored: text, original: text, rank: len(s.Sharding.Dims)}
	for _, v := range s.Vars {
		if n.stated[v] || n.wishes[v] != nil {
			continue
		}
		n.wishes[v] = usual
		if order := n.g.Vars[v].OriginalDims; len(order) > 0 && len(order) == usual.rank {
			original := s.Sharding
			original.Dims = flat.ToOriginal(original.Dims, order)
			n.wishes[v] = &wish{stored: text, original: original.Text(m), rank: usual.rank}
		}
	}
}

// groups returns them by kind, and then in the order of their first variables.
func (n *namer) groups() []*group {
	type key struct {
		kind kind
		text string
	}
	var groups []*group
	byKey := map[key]*group{}
	for v, w := range n.wishes {
		if w == nil {
			continue
		}
		k := key{kindOf(n.g.Vars[v]), w.original}
		if byKey[k] == nil {
			byKey[k] = &group{kind: k.kind, text: k.text, rank: w.rank}
			groups = append(groups, byKey[k])
		}
		byKey[k].vars = append(byKey[k].vars, int32(v))
	}
	slices.SortStableFunc(groups, func(a, b *group) int { return cmp.Compare(a.kind, b.kind) })
	return groups
}

func (n *namer) unstated(vars []int32) []int32 {
	return slices.DeleteFunc(slices.Clone(vars), func(v int32) bool { return n.stated[v] })
}

// A trial returns the unstated variables that a pattern would state. It returns
// none if the pattern is invalid, or would give any variable what it should not have.
type trial func(pattern string) []int32

// add makes entries of some patterns that have passed a trial, and joins those that read well together.
func (n *namer) add(patterns []string, suffix, text string, try trial) {
	for _, bundle := range bundles(patterns) {
		if len(bundle) > 1 && n.addEntry(join(bundle), suffix, text, try) {
			// Of two modules, one inside the other, a joined pattern names only the outer.
			bundle = slices.DeleteFunc(bundle, func(pattern string) bool { return len(try(pattern)) == 0 })
		}
		for _, pattern := range bundle {
			n.addEntry(pattern, suffix, text, try)
		}
	}
}

func (n *namer) addEntry(pattern, suffix, text string, try trial) bool {
	vars := try(pattern)
	if len(vars) == 0 {
		return false
	}
	for _, v := range vars {
		n.stated[v] = true
	}
	n.entries = append(n.entries, planfile.Pattern{Match: pattern + suffix, Sharding: text})
	return true
}

func (n *namer) nameByNames(group *group) {
	var names []string
	for _, v := range n.unstated(group.vars) {
		names = append(names, n.g.Name(v))
	}
	try := n.trialOfNames(group.text)
	n.add(cover(names, 2, try), "", group.text, try)
}

// withoutBraces makes a pattern of a name. Braces cannot be escaped, but a star matches them.
var withoutBraces = strings.NewReplacer("{", "*", "}", "*")

// nameAlone tries each of v's names.
func (n *namer) nameAlone(v int32) {
	source, w := n.g.Vars[v], n.wishes[v]
	for _, name := range append(slices.Clone(flat.OriginalNames(source.Var)), source.Name) {
		for _, text := range []string{w.original, w.stored} {
			if !n.stated[v] {
				n.addEntry(withoutBraces.Replace(name), "", text, n.trialOfNames(text))
			}
		}
	}
}

func (n *namer) trialOfNames(text string) trial {
	return func(match string) (vars []int32) {
		pattern, err := glob.Compile(n.work, match)
		if err != nil || n.strays(pattern) {
			return nil
		}
		found := n.g.Match(n.work, match, pattern)
		n.work.Spend(budget.Patterns, 10*len(found))
		for _, v := range found {
			if n.canPassOver(v) {
				continue
			}
			if n.wishes[v] == nil || n.textUnder(pattern, v) != text {
				return nil
			}
			vars = append(vars, v)
		}
		return vars
	}
}

// canPassOver reports whether any pattern may match v. One that the program's own attribute overrules gives a warning.
func (n *namer) canPassOver(v int32) bool { return n.stated[v] && n.g.Vars[v].DistAttr == nil }

// strays reports whether a pattern matches a declared tensor, or reaches unstated codes by their weight's name.
func (n *namer) strays(pattern glob.Pattern) bool {
	if pattern.Match(n.work, n.declared...) {
		return true
	}
	return len(n.codes) > 0 && slices.ContainsFunc(n.plainNames.Find(n.work, pattern), func(i int) bool {
		return !n.stated[n.codes[i]] && !pattern.Match(n.work, n.g.Name(n.codes[i]))
	})
}

// textUnder returns the text that gives v its wish. A pattern that matches only
// the name that an exporter made up speaks of the stored order.
func (n *namer) textUnder(pattern glob.Pattern, v int32) string {
	source, w := n.g.Vars[v], n.wishes[v]
	if w.stored == w.original {
		return w.stored
	}
	renamed := source.OriginalName != source.Name && source.OriginalName == n.g.Name(v)
	if renamed && !pattern.Match(n.work, flat.OriginalNames(source.Var)...) {
		return w.stored
	}
	return w.original
}
