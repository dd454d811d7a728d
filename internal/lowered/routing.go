package lowered

import "github.com/distattr/distattrd/internal/digit"

// This file has what routed experts add to a program when the experts are cut. A row
// is one token on its way to one expert. It is away while it is on that expert's rank.

// A Routing is one region's plan of which rows go where.
type Routing struct {
	// Value is the result of the Count: where the rows of each of the rank's experts
	// end. Its place says who holds which.
	Value int32
	// Sorted says that the Count is given where each expert's rows end, and not each row's expert.
	Sorted bool
	// Over holds the digits along which the experts are cut.
	Over digit.Set
	// Rows is the place of some tensor that has the rows, in the dim RowsDim.
	Rows    int32
	RowsDim int
}

// An Away says of a value that it has, along a dim, the rows which a routing has brought to the rank.
// Its place gives their number as it would be at home.
type Away struct {
	*Routing
	Dim int
}

// A Direction says what an Exchange does.
type Direction uint8

// The directions.
const (
	// Count tells each rank how many rows it will get.
	Count Direction = iota
	// Dispatch sends rows to their experts, and Combine brings them home. Each is the other's backward pass.
	Dispatch
	Combine
)

// An Exchange is a move whose sizes depend on the data. Unless it counts, its second input is the routing's value.
type Exchange struct {
	Away
	Direction Direction
}

// Reverse returns the direction in which a gradient goes.
func (d Direction) Reverse() Direction { return Dispatch + Combine - d }

// MovesRows reports whether a transfer sends rows between home and away, or moves some that are away.
func (p *Program) MovesRows(in *Instruction) bool {
	return in.Move.Exchange != nil || p.Away[in.In[0]].Routing != nil || p.Away[in.Out[0]].Routing != nil
}
