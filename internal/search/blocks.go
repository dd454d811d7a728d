package search

import (
	"cmp"
	"slices"
	"sort"
	"strconv"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/layers"
	"github.com/distattr/distattrd/internal/modules"
	"github.com/distattr/distattrd/internal/naming"
	"github.com/distattr/distattrd/program"
)

// This file divides a model into the blocks that a pipeline deals out, and that are recomputed.

// A block is a numbered layer, or all that comes between two runs of those.
type block struct {
	// start is its first op that uses a parameter, and last the one that is first to use its last.
	start, last int32
	parameters  []int32
	// A layer's name is its stack and its number. Any other block has no stack, and is named by its first parameter.
	name, stack string
	number      int
	// isModule says that a layer is one, so that it can be recomputed.
	isModule bool
}

func (b block) module() string { return b.stack + strconv.Itoa(b.number) }

// blocks is in the order of execution.
type blocks []block

func findBlocks(work *budget.Meter, j *job) (found blocks) {
	g := j.Graph
	isOther := func(v int32) bool { return g.Vars[v].Role != program.Parameter || int(g.FirstRead(v)) == len(g.Ops) }
	parameters := slices.DeleteFunc(slices.Clone(g.Persistent), isOther)
	work.Spend(budget.Names, 3000*len(parameters))
	firstUses := firstUses(j)
	slices.SortStableFunc(parameters, func(a, b int32) int { return cmp.Compare(firstUses[a], firstUses[b]) })
	names := make([]string, len(parameters))
	for k, v := range parameters {
		names[k] = g.Name(v)
	}
	all := layers.Of(names)
	for _, layer := range all {
		first := layer.Tensors[0]
		own := block{start: firstUses[parameters[first]], name: names[first]}
		stack := strings.TrimRight(layer.Name, "0123456789")
		if number, err := strconv.Atoi(layer.Name[len(stack):]); err == nil && strings.HasSuffix(stack, ".") {
			own.stack, own.number = stack, number
		}
		for _, k := range layer.Tensors {
			own.parameters, own.last = append(own.parameters, parameters[k]), firstUses[parameters[k]]
		}
		found = append(found, own)
	}
	found = found.joined()
	if layers := found.layers(); len(layers) > 0 && j.mayRecompute() {
		found.markModules(work, j)
	}
	return found
}

// firstUses returns, by variable, the first op that brings it together with an input.
func firstUses(j *job) []int32 {
	g := j.Graph
	uses := slices.Repeat([]int32{int32(len(g.Ops))}, len(g.Vars))
	fromInput := make([]bool, len(g.Vars))
	isFromInput := func(v int32) bool { return v >= 0 && (fromInput[v] || g.Vars[v].Role == program.Input) }
	for _, op := range g.Ops {
		for _, v := range op.Out {
			if v >= 0 {
				fromInput[v] = len(op.Bodies) > 0 || slices.ContainsFunc(op.In, isFromInput)
			}
		}
	}
	for i, op := range slices.Backward(g.Ops) {
		use := int32(i)
		if len(op.Out) == 1 && op.Out[0] >= 0 && !fromInput[op.Out[0]] && int(uses[op.Out[0]]) < len(g.Ops) {
			use = uses[op.Out[0]]
		}
		for _, v := range op.In {
			if v >= 0 {
				uses[v] = min(uses[v], use)
			}
		}
	}
	return uses
}

// joined puts neighbours together that start at one op or, in a model that has layers, are none.
func (b blocks) joined() (joined blocks) {
	hasLayers := len(b.layers()) > 1
	for _, own := range b {
		last := len(joined) - 1
		if last >= 0 && (joined[last].start == own.start || hasLayers && joined[last].stack+own.stack == "") {
			joined[last].parameters = append(joined[last].parameters, own.parameters...)
			continue
		}
		joined = append(joined, own)
	}
	return joined
}

func (b blocks) markModules(work *budget.Meter, j *job) {
	isModule, searched := map[string]bool{}, map[string]bool{"": true}
	for k := range b {
		if stack := b[k].stack; !searched[stack] {
			searched[stack] = true
			calls, _ := modules.Find(work, j.Graph, stack+"*") // an error says that there are none
			for _, call := range calls {
				isModule[call.Module] = true
			}
		}
		b[k].isModule = isModule[b[k].module()]
	}
}

// layers lists the indexes of those that are.
func (b blocks) layers() (indexes []int) {
	for k := range b {
		if b[k].stack != "" {
			indexes = append(indexes, k)
		}
	}
	return indexes
}

// modules lists the indexes of those that can be recomputed.
func (b blocks) modules() []int {
	return slices.DeleteFunc(b.layers(), func(k int) bool { return !b[k].isModule })
}

// at returns the index of the block that an op is in.
func (b blocks) at(op int32) int {
	return max(sort.Search(len(b), func(k int) bool { return b[k].start > op })-1, 0)
}

// patterns names some blocks, which are in order. The layers of one stack share a pattern, with an ending.
func (b blocks) patterns(indexes []int, ending string) (patterns []string) {
	for len(indexes) > 0 {
		first, numbers := b[indexes[0]], []int{}
		for len(indexes) > 0 && first.stack != "" && b[indexes[0]].stack == first.stack {
			numbers, indexes = append(numbers, b[indexes[0]].number), indexes[1:]
		}
		others := slices.ContainsFunc(b, func(other block) bool {
			return other.stack == first.stack && !slices.Contains(numbers, other.number)
		})
		switch {
		case first.stack == "":
			patterns, indexes = append(patterns, first.name), indexes[1:]
		case !others && ending == "":
			patterns = append(patterns, first.stack+"*")
		default:
			patterns = append(patterns, first.stack+naming.InOrder(numbers)+ending)
		}
	}
	return patterns
}
