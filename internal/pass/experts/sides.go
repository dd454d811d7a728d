package experts

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/rule"
)

// This file decides which members run away. A tensor of rows has to be sent if the ops that write
// and read it are not all on one side, so the fewest bytes are sent by a minimum cut.

// The two nodes that every network has.
const (
	away = iota
	home
)

// chooseSides marks the members that run away: as few as the cheapest way needs.
func (f *finder) chooseSides(region *Region) {
	n := &network{work: f.work, edges: make([][]int, 2)}
	nodes := map[int32]int{} // by op
	lead := region.Lead().Op
	for _, m := range region.Members {
		switch {
		case m.Rule.Pinned(rule.Experts) >= 0:
			nodes[m.Op] = away
		case m.Op > lead && canRunAway(m.Rule):
			nodes[m.Op] = n.addNode()
		}
	}
	nodeOf := func(i int32) int {
		if node, ok := nodes[i]; ok {
			return node
		}
		return home
	}
	for _, v := range f.tensorsOfRows(region) {
		t := f.typed.Type(v)
		in, out := n.addNode(), n.addNode()
		n.addEdge(in, out, float64(t.DType.Bytes(digit.Product(t.Shape))))
		users := []int{nodeOf(f.graph.Vars[v].Writer)}
		for _, i := range f.graph.Readers(v) {
			if k := slices.Index(f.graph.Ops[i].In, v); f.typed.Rules[i].In[k].Use != rule.Any || f.reads(i, k) {
				users = append(users, nodeOf(i))
			}
		}
		if f.graph.IsReturned(v) {
			users = append(users, home)
		}
		for _, user := range users {
			n.addEdge(user, in, math.Inf(1))
			n.addEdge(out, user, math.Inf(1))
		}
	}
	reached := n.saturate()
	for k := range region.Members {
		region.Members[k].Away = reached[nodeOf(region.Members[k].Op)]
	}
}

func (f *finder) tensorsOfRows(region *Region) (vars []int32) {
	for _, m := range region.Members {
		for k := range f.graph.Ops[m.Op].Operands() {
			if m.Rule.PinnedDim(k, rule.Rows) >= 0 {
				vars = append(vars, f.graph.Ops[m.Op].Operand(k))
			}
		}
	}
	slices.Sort(vars)
	return slices.Compact(vars)
}

// canRunAway reports whether a member can take any number of any ranks' rows.
func canRunAway(r *rule.Rule) bool {
	pinned := 0
	for _, factor := range r.Factors {
		if factor.Pin != 0 {
			pinned++
		}
		if factor.Stats != nil {
			return false
		}
	}
	isTally := func(t rule.Tensor) bool { return t.Tally }
	// A rank's program can name only all of the rows, and only once in an attribute.
	needsMore := func(a rule.Argument) bool {
		counts := slices.DeleteFunc(slices.Clone(a.Sizes), func(c rule.Count) bool { return !r.CountsRows(c) })
		isAttr := a.Change == rule.SetAttr || a.Change == rule.SetScalarAttr
		return len(counts) > 1 || len(counts) == 1 && (!isAttr || !r.CountsAllRows(counts[0]))
	}
	return pinned == 1 && r.Meaning.Does != rule.Sorts && r.Meaning.Does != rule.Enumerates &&
		r.Meaning.Does != rule.FloorDivides && !slices.ContainsFunc(r.Out, isTally) &&
		!slices.ContainsFunc(r.Arguments, needsMore)
}

// A network has edges in pairs: edge e^1 is the reverse of e.
type network struct {
	work *budget.Meter
	// edges lists those that leave each node. to and room hold an entry for each edge.
	edges [][]int
	to    []int
	room  []float64
}

func (n *network) addNode() int {
	n.edges = append(n.edges, nil)
	return len(n.edges) - 1
}

func (n *network) addEdge(from, to int, room float64) {
	n.work.Spend(budget.Program, 100)
	n.edges[from] = append(n.edges[from], len(n.to))
	n.edges[to] = append(n.edges[to], len(n.to)+1)
	n.to = append(n.to, to, from)
	n.room = append(n.room, room, 0)
}

// saturate sends the most that can flow from away to home, and marks the nodes that away still reaches.
func (n *network) saturate() (reached []bool) {
	for {
		n.work.Spend(budget.Program, 10*len(n.to))
		reached = make([]bool, len(n.edges))
		by := make([]int, len(n.edges)) // the edge that led to each node
		reached[away] = true
		for queue := []int{away}; len(queue) > 0; queue = queue[1:] {
			for _, e := range n.edges[queue[0]] {
				if next := n.to[e]; !reached[next] && n.room[e] > 0 {
					reached[next], by[next] = true, e
					queue = append(queue, next)
				}
			}
		}
		if !reached[home] {
			return reached
		}
		flow := math.Inf(1)
		for node := home; node != away; node = n.to[by[node]^1] {
			flow = min(flow, n.room[by[node]])
		}
		for node := home; node != away; node = n.to[by[node]^1] {
			n.room[by[node]] -= flow
			n.room[by[node]^1] += flow
		}
	}
}
