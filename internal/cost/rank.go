package cost

import "cmp"

// Less compares costs, ignoring what rounding does to their last digits.
func Less(a, b float64) bool { return a < b*(1-1e-12) }

// A Price is what a reshard costs. Of two that cost alike, the one with fewer calls is the cheaper.
type Price struct {
	Cost  float64
	Calls int
}

// Impossible is the price of a reshard that cannot be planned.
var Impossible = Price{Cost: 1e30}

// Plus returns the price of both.
func (p Price) Plus(q Price) Price { return Price{p.Cost + q.Cost, p.Calls + q.Calls} }

// Less reports whether p is cheaper than q.
func (p Price) Less(q Price) bool {
	return Less(p.Cost, q.Cost) || !Less(q.Cost, p.Cost) && p.Calls < q.Calls
}

// A Score ranks the ways to run one op. Its fields are compared in order.
type Score struct {
	// Broken counts the op's stated operand shardings that do not hold.
	Broken int
	// Weights is the cost of resharding weights, which are best used where they are.
	Weights float64
	// DropsCut says that an input has to give up one of its cuts.
	DropsCut bool
	// Price is that of all the reshards around the op.
	Price Price
	// OutputBytes is a rank's share of the outputs: the less, the more the work is spread.
	OutputBytes int64
}

// Less reports whether s is better than t.
func (s Score) Less(t Score) bool {
	switch {
	case s.Broken != t.Broken:
		return s.Broken < t.Broken
	case s.Weights != t.Weights:
		return s.Weights < t.Weights
	case s.DropsCut != t.DropsCut:
		return t.DropsCut
	case s.Price.Less(t.Price) || t.Price.Less(s.Price):
		return s.Price.Less(t.Price)
	}
	return s.OutputBytes < t.OutputBytes
}

// A Total ranks whole plans. Its fields are compared in order.
type Total struct {
	// OverBytes is by how much the plan does not fit a device.
	OverBytes int64
	// StepSeconds is 0 without a cluster.
	StepSeconds float64
	CommSeconds float64
	RecvBytes   int64
	PeakBytes   int64
}

// Compare returns a negative number if t is better than u, and 0 if neither is.
func (t Total) Compare(u Total) int {
	return cmp.Or(
		cmp.Compare(t.OverBytes, u.OverBytes),
		cmp.Compare(t.StepSeconds, u.StepSeconds),
		cmp.Compare(t.CommSeconds, u.CommSeconds),
		cmp.Compare(t.RecvBytes, u.RecvBytes),
		cmp.Compare(t.PeakBytes, u.PeakBytes),
	)
}
