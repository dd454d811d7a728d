package rule

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
)

// This file lists what ops exchange when a dim that they reduce is cut. docs/lowering.md has the formulas.

// Stats describes the reductions inside an op. Each has some rows, and in each
// row an element for every index of the dims that are not reduced.
type Stats struct {
	Kind       string
	Reductions []Statistic
	// AllDims says that the op reduces all its other dims too. Such statistics follow any others that the op has.
	AllDims bool
	// Wide asks for float64, whatever the input's type. Otherwise it is float32, unless the input has more.
	Wide bool
}

// A Statistic is one reduction.
type Statistic struct {
	Name string
	Rows int64
	Op   distattr.Reduce
	// Gathered says that the ranks' rows are laid end to end, and not combined by Op.
	Gathered bool
	// Differentiated says that ranks use it on different data, so that its gradient has to be summed.
	Differentiated bool
}

var largestScore = Statistic{Name: "the largest score", Rows: 1, Op: distattr.Max}

// The kinds of statistics. Those that are wide take a variance as the difference of two rows.
var (
	MeanLoss = &Stats{
		Kind:       "mean_loss",
		Reductions: []Statistic{{Name: "the sum of the losses, and of the labels' weights", Rows: 2}},
		AllDims:    true,
	}
	BatchNorm = &Stats{
		Kind:       "batch_norm",
		Reductions: []Statistic{{Name: "the sum of the elements, and of their squares", Rows: 2, Differentiated: true}},
		Wide:       true,
	}
	BatchNormGradient = &Stats{
		Kind:       "batch_norm_gradient",
		Reductions: []Statistic{{Name: "the sum of the gradient, and of that times the normalised input", Rows: 2}},
	}
	// Softmax is that of an op which gives a softmax together with its loss.
	Softmax = &Stats{
		Kind:       "softmax",
		Reductions: []Statistic{largestScore, {Name: "the sum of the exponentials, and the label's score", Rows: 2}},
	}
	// Exponentials is that of a softmax or its logarithm, and LogSumExp that of the reduction alone.
	Exponentials = &Stats{
		Kind:       "exponentials",
		Reductions: []Statistic{largestScore, {Name: "the sum of the exponentials", Rows: 1, Differentiated: true}},
	}
	LogSumExp = &Stats{
		Kind:       "exponentials",
		Reductions: []Statistic{largestScore, {Name: "the sum of the exponentials", Rows: 1}},
	}
	SoftmaxGradient = &Stats{
		Kind:       "softmax_gradient",
		Reductions: []Statistic{{Name: "the sum of the gradient", Rows: 1}},
	}
	CrossEntropy = &Stats{Kind: "cross_entropy", Reductions: Softmax.Reductions}

	SmoothedCrossEntropy = &Stats{
		Kind: "cross_entropy",
		Reductions: []Statistic{
			largestScore, {Name: "the sum of the exponentials, the label's score, and the sum of the scores", Rows: 3},
		},
	}
	LabelScore = &Stats{Kind: "label_score", Reductions: []Statistic{{Name: "the label's score", Rows: 1}}}
	// Moments is that of a layer norm, and Variance that of the reduction alone.
	Moments  = &Stats{Kind: "moments", Reductions: BatchNorm.Reductions, Wide: true}
	Variance = &Stats{
		Kind:       "moments",
		Reductions: []Statistic{{Name: "the sum of the elements, and of their squares", Rows: 2}},
		Wide:       true,
	}
	MeanSquare = &Stats{
		Kind:       "mean_square",
		Reductions: []Statistic{{Name: "the sum of the squares", Rows: 1, Differentiated: true}},
	}
	VectorNorm = &Stats{Kind: "vector_norm", Reductions: []Statistic{{Name: "the sum of the powers", Rows: 1}}}

	LayerNormGradient = &Stats{Kind: "layer_norm_gradient", Reductions: BatchNormGradient.Reductions}
)

// TopK returns the statistics of an op that picks the k best elements along a dim. They are wide, to hold indexes.
func TopK(k int64) *Stats {
	best := Statistic{Name: "each rank's best elements, and their indexes", Rows: 2 * k, Gathered: true}
	return &Stats{Kind: "top_k", Reductions: []Statistic{best}, Wide: true}
}

// ElementBytes returns the width of a statistic, for an input whose elements have so many bits.
func (s *Stats) ElementBytes(inputBits int) int64 {
	if s.Wide || inputBits > 32 {
		return 8
	}
	return 4
}

// An Exchange is some statistics, with the input that they reduce and its dims that are reduced.
type Exchange struct {
	*Stats
	Input int
	Dims  []int
}

// Exchanges lists the op's statistics, in the order in which it takes them.
func (r *Rule) Exchanges() (all []Exchange) {
	for _, factor := range r.Factors {
		listed := func(x Exchange) bool { return x.Stats == factor.Stats }
		if factor.Stats == nil || slices.ContainsFunc(all, listed) {
			continue
		}
		at := 0
		if factor.Stats.AllDims {
			at = len(all)
		}
		all = slices.Insert(all, at, r.exchangeOf(factor.Stats))
	}
	return all
}

func (r *Rule) exchangeOf(stats *Stats) Exchange {
	x := Exchange{Stats: stats}
	for k := 0; k < len(r.In) && len(x.Dims) == 0; k++ {
		x.Input = k
		for d, dim := range r.In[k].Dims {
			if slices.ContainsFunc(dim.Factors, func(f int) bool { return r.Factors[f].Stats == stats }) {
				x.Dims = append(x.Dims, d)
			}
		}
	}
	return x
}
