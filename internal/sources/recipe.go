package sources

import (
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/budget"
)

// A recipe is a tree that says how a tensor is made from named tensors
// elsewhere. The root is the tensor itself, and always has a rule. Any other
// node is a name that its parent reads. It has a rule and operands if an entry
// says how to make that name where it is lacking.
type recipe struct {
	// names has several entries only for a tensor with aliases, and for the operands of such a tensor.
	names    []string
	rule     *Rule
	operands []*recipe
	// parent reads this as its operand number index. tensor is the root's.
	parent        *recipe
	index, tensor int
	// passedOver is an entry that matches the name but cannot make it from others.
	passedOver *Rule
	// optional marks a root that is ignored under some of its names, and read under the others.
	optional bool
}

func (b *rulebook) recipe(tensor int, names []string) *recipe {
	root := &recipe{names: names, rule: asItIs, tensor: tensor}
	rule, name := b.match(nil, names...)
	// A plan may ignore a tied head because the checkpoint lacks it. The tensor must then still be
	// read under its other names, or the embedding would stay empty.
	if rule != nil && rule.Ignore {
		others := slices.DeleteFunc(slices.Clone(names), b.ignores)
		if len(others) > 0 && len(others) < len(names) {
			root = b.recipe(tensor, others)
			root.optional = true
			return root
		}
	}
	if rule != nil {
		root.rule = rule
	}
	if root.rule.names == nil {
		root.operands = []*recipe{{names: names, parent: root, tensor: tensor}}
		return root
	}
	b.expand(root, name, nil)
	if rule.Rename != "" && len(root.operands) == 1 {
		root.operands[0].names = append(root.operands[0].names, b.otherRenames(rule, name, names)...)
	}
	return root
}

// formerRecipe returns the recipe of a matrix whose own name is a guess, and whose transpose has another name for sure.
// It is read under its own name only if an entry asks for that, and none matches the other.
func (b *rulebook) formerRecipe(own *recipe, name string) *recipe {
	root := b.recipe(own.tensor, []string{name})
	rule := root.rule
	if rule == asItIs && own.rule != asItIs || rule.join() == stack {
		return own
	}
	root.names = own.names
	if rule.Ignore {
		return root
	}
	turned := proto.CloneOf(rule.Source)
	turned.Transpose = []int32{1, 0}
	if len(rule.Transpose) > 0 {
		turned.Transpose = slices.Clone(rule.Transpose)
		slices.Reverse(turned.Transpose)
	}
	if slices.Equal(turned.Transpose, []int32{0, 1}) {
		turned.Transpose = nil
	}
	if dim, ok := rule.dim(2); ok {
		turned.Dim = int32(1 - dim)
	}
	root.rule = &Rule{Source: turned, Pattern: rule.Pattern, names: rule.names}
	return root
}

func (b *rulebook) ignores(name string) bool {
	rule, _ := b.match(nil, name)
	return rule != nil && rule.Ignore
}

// otherRenames returns what a tensor's names other than one are renamed from, by
// entries that move elements as first does. A checkpoint may have any one of them.
func (b *rulebook) otherRenames(first *Rule, one string, names []string) (reads []string) {
	for _, name := range names {
		rule, _ := b.match(nil, name)
		if name != one && rule != nil && rule.Rename != "" && slices.Equal(rule.Transpose, first.Transpose) {
			reads = append(reads, rule.reads(b.work, name)...)
		}
	}
	return reads
}

// expand adds the operands of r, whose rule matched name.
func (b *rulebook) expand(r *recipe, name string, busy Rules) {
	b.work.Hold(budget.Names, 16*len(busy))
	busy = append(slices.Clip(busy), r.rule)
	for i, read := range r.rule.reads(b.work, name) {
		b.namesLeft--
		if b.namesLeft < 0 {
			return
		}
		operand := &recipe{names: []string{read}, parent: r, index: i, tensor: r.tensor}
		r.operands = append(r.operands, operand)
		rule, _ := b.match(busy, read)
		if rule == nil || rule.names == nil {
			operand.passedOver = rule
			continue
		}
		operand.rule = rule
		b.expand(operand, read, busy)
	}
}

// walk visits r and, for as long as visit returns true, what it is made of.
func (r *recipe) walk(visit func(*recipe) bool) {
	if visit(r) {
		for _, operand := range r.operands {
			operand.walk(visit)
		}
	}
}

// charge pays for a few passes over r and its names.
func (r *recipe) charge(work *budget.Meter) {
	r.walk(func(n *recipe) bool {
		work.Spend(budget.Names, 50+5*len(n.names[0])+20*len(n.names)*len(n.names))
		return true
	})
}

// has reports whether any rule of the recipe passes a test.
func (r *recipe) has(test func(*Rule) bool) (found bool) {
	r.walk(func(n *recipe) bool {
		found = found || n.rule != nil && test(n.rule)
		return !found
	})
	return found
}

func transposes(r *Rule) bool { return len(r.Transpose) > 0 }

// isOwnName reports whether r is a tensor's own name, and not one that an entry gives.
func (r *recipe) isOwnName() bool { return r.parent != nil && r.parent.rule.names == nil }

// sameSteps reports whether two recipes put the same elements in the same
// places. Casting and padding move none, and are not compared.
func (r *recipe) sameSteps(other *recipe) bool {
	a, b := r.rule, other.rule
	if a == nil || b == nil {
		return a == b
	}
	if a.join() != b.join() || a.joins() && a.Dim != b.Dim || !slices.Equal(a.Transpose, b.Transpose) {
		return false
	}
	return slices.EqualFunc(r.operands, other.operands, func(x, y *recipe) bool {
		shared := slices.ContainsFunc(x.names, func(name string) bool { return slices.Contains(y.names, name) })
		return shared && x.sameSteps(y)
	})
}

// outline describes a recipe without its renames, and without what the names
// of all its parts have in common. Entries for two checkpoints that differ by
// a prefix have the same outline: "concat 0(q,k,v,)".
func (r *recipe) outline() string {
	parts := r.parts()
	var text strings.Builder
	var write func(n *recipe)
	write = func(n *recipe) {
		if n.rule == nil {
			text.WriteString(parts[0] + ",")
			parts = parts[1:]
			return
		}
		if transposes(n.rule) {
			fmt.Fprint(&text, n.rule.Transpose)
		}
		if n.rule.joins() {
			fmt.Fprintf(&text, "%s %d(", n.rule.join(), n.rule.Dim)
			defer text.WriteString(")")
		}
		for _, operand := range n.operands {
			write(operand)
		}
	}
	write(r)
	return text.String()
}

// parts returns the names that a recipe comes down to, in order, without what they have in common.
func (r *recipe) parts() []string {
	var names []string
	r.walk(func(n *recipe) bool {
		if n.rule == nil {
			names = append(names, n.names[0])
		}
		return true
	})
	return differences(names)
}

// differences returns the names without the words that all of them start or end with.
func differences(names []string) []string {
	words := make([][]string, len(names))
	for i, name := range names {
		words[i] = strings.FieldsFunc(name, func(c rune) bool { return c == '.' || c == '_' || c == '/' })
	}
	dropCommonStart := func() {
		for !slices.ContainsFunc(words, func(w []string) bool { return len(w) == 0 || w[0] != words[0][0] }) {
			for i := range words {
				words[i] = words[i][1:]
			}
		}
		for _, w := range words {
			slices.Reverse(w)
		}
	}
	// The second pass sees the names backwards, and turns them round again.
	dropCommonStart()
	dropCommonStart()
	out := make([]string, len(names))
	for i, w := range words {
		out[i] = strings.Join(w, ".")
	}
	return out
}
