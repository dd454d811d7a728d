// Package experts finds the routed experts of a graph by what its ops compute, and gives those
// ops rules for running them where the tokens are.
//
// A row is one token on its way to one expert. Exporters write the experts in two ways that no op's own rule can cut:
//
//   - Sorted: the rows are sorted by expert, multiplied group by group, and put back in order. Each rank may as
//     well sort only its own. What lies between is then no shard of the graph's tensors, but nothing else reads it.
//   - Batched: each row looks up its expert's matrix.
//
// In both, all ops of the region have to cut the rows alike. If the experts are cut too, some of the ops run
// away, on the rows that were sent to the rank's experts, and the others at home.
package experts

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/pass/dataflow"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/rule"
)

// A Region is one layer's routed experts.
type Region struct {
	// IDs holds the expert of each row, in any shape. It is written before all the Members.
	IDs int32
	// Key tells the ranks which rows to send where. It is one expert for each row, or, if
	// the region is Sorted, where each expert's rows end.
	Key    int32
	Sorted bool
	// Rows and Experts count those, and PerToken is the number of rows that a token has.
	Rows, Experts, PerToken int64
	// Members is in the order of the ops.
	Members []Member
	// Private lists the variables that are no shards of the graph's, and Tallies those that count the rank's own rows.
	Private, Tallies []int32
}

// A Member is an op of a region, with its rule there.
type Member struct {
	Op   int32
	Rule *rule.Rule
	Away bool
}

// Lead returns the first op that needs the experts' weights.
func (r *Region) Lead() *Member {
	return &r.Members[slices.IndexFunc(r.Members, func(m Member) bool { return m.Rule.Pinned(rule.Experts) >= 0 })]
}

// A Result lists regions that have no op in common.
type Result struct {
	Regions []*Region
	// Warnings says why some grouped products are in no region.
	Warnings []string
}

// Run finds the regions.
func Run(work *budget.Meter, g *flat.Graph, typed *infer.Result, flow *dataflow.Result) *Result {
	f := &finder{
		work: work, graph: g, typed: typed, flow: flow,
		rules: map[ruleKey]*rule.Rule{}, taken: map[int32]bool{},
	}
	result := &Result{}
	work.Spend(budget.Program, 5*len(g.Ops))
	for i, r := range typed.Rules {
		f.nextRuleID = max(f.nextRuleID, r.ID+1)
		if r.Meaning.Does == rule.Sorts || len(r.Lookups) == 1 {
			f.starts = append(f.starts, int32(i))
		}
	}
	for _, i := range f.starts {
		if f.taken[i] {
			continue
		}
		region, err := f.regionAt(i)
		if err != nil && len(result.Warnings) == 0 {
			result.Warnings = append(result.Warnings, "routed experts run on all tokens, since "+err.Error())
		}
		if region == nil {
			continue
		}
		result.Regions = append(result.Regions, region)
		for _, m := range region.Members {
			f.taken[m.Op] = true
		}
	}
	return result
}

// Select returns the regions that pass a test, and a typed graph in which their ops have the regions' rules.
func (r *Result) Select(typed *infer.Result, test func(*Region) bool) (*Result, *infer.Result) {
	chosen := &Result{}
	for _, region := range r.Regions {
		if !test(region) {
			continue
		}
		if len(chosen.Regions) == 0 {
			typed = new(*typed)
			typed.Rules = slices.Clone(typed.Rules)
		}
		chosen.Regions = append(chosen.Regions, region)
		for _, m := range region.Members {
			typed.Rules[m.Op] = m.Rule
		}
	}
	return chosen, typed
}

type finder struct {
	work  *budget.Meter
	graph *flat.Graph
	typed *infer.Result
	flow  *dataflow.Result
	// starts lists the ops at which a region may start, and taken marks those that are in one.
	starts []int32
	taken  map[int32]bool
	// rules holds the members' rules, which layers that are alike share.
	rules      map[ruleKey]*rule.Rule
	nextRuleID int
}

// regionAt returns the region that starts at op i, if one does. An error says why a grouped product has none.
func (f *finder) regionAt(i int32) (*Region, error) {
	if f.typed.Rules[i].Meaning.Does == rule.Sorts {
		return f.sortedRegion(i)
	}
	return f.batchedRegion(i), nil
}

func (f *finder) shape(v int32) []int64 { return f.typed.Type(v).Shape }

// isVector reports whether v has one dim, of a size.
func (f *finder) isVector(v int32, size int64) bool { return slices.Equal(f.shape(v), []int64{size}) }

// hasOneValue reports whether variable v has one value of known shape, which no op overwrites where that can be seen.
func (f *finder) hasOneValue(v int32) bool {
	class := f.flow.Class[v]
	return !f.flow.Rewritten[class] && !f.flow.Replicated[class] && !f.typed.Overwritten[v].Changes()
}

// canJoin reports whether op i can be in a region with another op.
func (f *finder) canJoin(i, other int32) bool {
	op := &f.graph.Ops[i]
	plain := len(op.Bodies) == 0 && !f.typed.Rules[i].Missing && len(f.typed.Rules[i].Updates) == 0
	return plain && !f.taken[i] && f.graph.BlockOf(i) == f.graph.BlockOf(other) &&
		!slices.ContainsFunc(op.Out, func(v int32) bool { return v >= 0 && !f.hasOneValue(v) })
}

// reads reports whether op i reads the elements of its input k.
func (f *finder) reads(i int32, k int) bool {
	op := &f.graph.Ops[i]
	return op.In[k] >= 0 && (f.typed.Rules[i].In[k].Use == rule.Data || len(op.Bodies) > 0)
}
