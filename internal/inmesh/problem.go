package inmesh

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/modules"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/solver"
)

// This file turns a space into nodes and edges. Each class of ops is a node. So is each class of tensors
// that has a layout of its own: one that several ops read is resharded once for all of them.
// Any other tensor is only an edge from its writer to its reader.

// A Problem is a space with its prices.
type Problem struct {
	*Space
	settings
	// takesFloors prices each move that has no route at the least that it could take.
	takesFloors bool
	// onFloor, unless nil, is told of each such move.
	onFloor func(from, to *form)
	nodes   []*node
	edges   []*edge
	loads   []solver.Load
	// opNodes holds each op's node, and tensors each variable's class.
	opNodes []*node
	tensors []*tensor
	// tables holds the edges' costs under the last goal's weights. Edges that differ only in their nodes share one.
	tables       map[edge][]int64
	tableWeights Time
}

// A node has a time for each of its options.
type node struct {
	index int
	times []Time
	// state and kept are as in a Cost.
	state, kept []int64
	// start is the option that propagation took.
	start int
}

// Problem prices a space under a file's settings for FSDP, the optimiser, microbatches and recomputation.
func (s *Space) Problem(file *planfile.File) (*Problem, error) { return s.problem(file, false) }

func (s *Space) problem(file *planfile.File, takesFloors bool) (*Problem, error) {
	p := &Problem{Space: s, settings: s.settingsOf(file), takesFloors: takesFloors}
	s.work.Spend(budget.Propagation, 400*s.Graph.Operands)
	s.work.Hold(budget.Propagation, 50*s.Graph.Operands)
	for _, pattern := range file.Recompute {
		calls, err := modules.Find(s.work, s.Graph, pattern)
		if err != nil {
			return nil, err
		}
		for _, call := range calls {
			for i := call.Start; i < call.End && s.derives; i++ {
				p.section[i] = call.Start + 1
			}
		}
	}
	p.addOps()
	if s.derives || len(s.Flow.Gradients) > 0 {
		for k := range p.nodes[0].times {
			p.nodes[0].times[k].add(Time{GPU: 1, Links: 1, Host: 1}, file.Framework.StepTime) // nothing runs beside it
		}
	}
	p.addTensors()
	p.addEdges()
	p.addLoads()
	return p, nil
}

func (p *Problem) addNode(options, start int) *node {
	p.work.Hold(budget.Propagation, 150+40*options)
	n := &node{index: len(p.nodes), times: make([]Time, options), start: start}
	n.state, n.kept = make([]int64, options), make([]int64, options)
	p.nodes = append(p.nodes, n)
	return n
}

func (p *Problem) addOps() {
	p.opNodes = make([]*node, len(p.Graph.Ops))
	members := make([][]int32, len(p.Graph.Ops))
	for i, class := range p.classOf {
		members[class] = append(members[class], int32(i))
	}
	for class, ops := range members {
		if len(ops) == 0 {
			continue
		}
		own := p.siteOf[class]
		isStart := func(o option) bool { return slices.Equal(o.Operands, p.startWays[class].Operands) }
		n := p.addNode(len(own.options), slices.IndexFunc(own.options, isStart))
		for _, i := range ops {
			p.opNodes[i] = n
		}
		p.priceOps(n, ops)
	}
}
