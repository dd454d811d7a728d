// Package attention finds attention in a graph by what its ops compute: in one fused op, or written out as a
// product, a softmax of that, and a product with the softmax.
package attention

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/rule"
)

// A Region is one attention, or the fused gradient of one. Queries, keys and values end in [heads, sequence, width].
type Region struct {
	// Open is the op that takes the queries as its input Queries, and the keys as its next. Close gives the result.
	Open, Close int32
	Queries     int
	// Backward says that the op gives the gradients of the queries, keys and values instead.
	Backward bool
	// SelfAttends says that there are as many keys as queries.
	SelfAttends bool
}

// A Result holds a graph's attention.
type Result struct {
	// Regions has each under its first op and its last.
	Regions map[int32]*Region
	// Unstored marks what an export spells out although PyTorch ran a fused kernel, and Fused counts those kernels.
	Unstored map[int32]bool
	Fused    int
}

// maxOps bounds the ops that one attention is written in.
const maxOps = 128

// Run finds the regions.
func Run(work *budget.Meter, g *flat.Graph, typed *infer.Result) *Result {
	result := &Result{Regions: map[int32]*Region{}, Unstored: map[int32]bool{}}
	f := &finder{Result: result, work: work, graph: g, typed: typed}
	work.Spend(budget.Program, 5*len(g.Ops))
	for i := range int32(len(g.Ops)) {
		switch typed.Rules[i].Meaning.Does {
		case rule.Attends:
			f.add(Region{Open: i, Close: i})
		case rule.AttendsBackward:
			f.add(Region{Open: i, Close: i, Queries: 1, Backward: true})
			f.findFused(i)
		case rule.Normalizes:
			f.addWrittenOut(i)
		}
	}
	return result
}

type finder struct {
	*Result
	work  *budget.Meter
	graph *flat.Graph
	typed *infer.Result
}

func (f *finder) shape(v int32) []int64 { return f.typed.Type(v).Shape }

func (f *finder) add(r Region) {
	first, last := &f.graph.Ops[r.Open], &f.graph.Ops[r.Close]
	if len(first.In) < r.Queries+2 || slices.Contains(first.In[:r.Queries+2], -1) || last.Out[0] < 0 && !r.Backward {
		return
	}
	queries, keys := f.shape(first.In[r.Queries]), f.shape(first.In[r.Queries+1])
	if len(queries) < 3 || len(keys) < 2 {
		return
	}
	length := queries[len(queries)-2]
	r.SelfAttends = keys[len(keys)-2] == length
	if !r.Backward {
		if result := f.shape(last.Out[0]); len(result) < 3 || result[len(result)-2] != length {
			return
		}
	}
	f.work.Hold(budget.Program, 100)
	f.Regions[r.Open], f.Regions[r.Close] = &r, &r
}

// addWrittenOut adds the attention around a softmax, if the scores come from one product and go into another.
func (f *finder) addWrittenOut(softmax int32) {
	op := &f.graph.Ops[softmax]
	scores := digit.Product(f.shape(op.In[0]))
	// A column may be added for the softmax and dropped again, as a sink is.
	isScores := func(v int32) bool { return v >= 0 && 2*digit.Product(f.shape(v)) > scores }
	first := f.nearestProduct(softmax, func(i int32) (earlier []int32) {
		for _, v := range f.graph.Ops[i].In {
			if isScores(v) && f.graph.Vars[v].Writer >= 0 {
				earlier = append(earlier, f.graph.Vars[v].Writer)
			}
		}
		return earlier
	})
	if first < 0 {
		return
	}
	last := f.nearestProduct(softmax, func(i int32) (later []int32) {
		for _, v := range f.graph.Ops[i].Out {
			if isScores(v) {
				later = append(later, f.graph.Readers(v)...)
			}
		}
		return later
	})
	if last > first {
		f.add(Region{Open: first, Close: last})
	}
}

// nearestProduct returns the first product that some steps from an op lead to, or -1.
func (f *finder) nearestProduct(start int32, next func(op int32) []int32) int32 {
	for queue, visited := next(start), 0; len(queue) > 0 && visited < maxOps; visited++ {
		i := queue[0]
		f.work.Spend(budget.Program, 200+20*len(queue))
		r := f.typed.Rules[i]
		if r.Meaning.Does == rule.Multiplies {
			return i
		}
		queue = queue[1:]
		if !slices.ContainsFunc(r.Factors, func(f rule.Factor) bool { return f.Reduces }) {
			queue = append(queue, next(i)...)
		}
	}
	return -1
}
