package cost

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/mesh"
)

// This file works out which links a collective crosses on a cluster, and what it then takes.

// A Pattern is how the ranks of a group exchange their bytes.
type Pattern uint8

// The patterns.
const (
	// Ring is that of an all-gather or a reduce-scatter.
	Ring Pattern = iota
	AllReduce
	AllToAll
	// Pairs has each rank receive from one other.
	Pairs
)

// A Time is what a collective takes. Those that share a call pay its Latency once.
type Time struct{ Seconds, Latency float64 }

// Alone returns the seconds of a collective that is a call of its own, by the faster of two protocols.
func (t Time) Alone() float64 {
	return min(t.Latency+t.Seconds, t.Latency*smallLatency+t.Seconds/smallRate)
}

// InBucket returns the seconds of a collective that shares a call, of which it may be the first.
func (t Time) InBucket(first bool) float64 {
	if first {
		return t.Latency + t.Seconds
	}
	return t.Seconds
}

// sampledNodes is how many of a mesh's first nodes are looked at, besides its last. Later ones repeat them.
const sampledNodes = 16

// Collective returns the time in which each rank of a group receives some bytes. The ranks of a group
// differ along some digits of m. The model must have a cluster.
func (model Model) Collective(work *budget.Meter, p Pattern, m mesh.Mesh, group digit.Set, bytes int64) Time {
	c := model.Cluster
	size := float64(group.Size())
	near := c.fewestInNode(work, m, group)
	// An axis with a stated rate has that, whatever its links. The others have their own links.
	rate := math.Inf(1)
	var others digit.Set
	for _, span := range group {
		if stated := model.stated[m.Axis(span.Axis).Name]; stated > 0 {
			rate = min(rate, stated)
		} else {
			others = append(others, span)
		}
	}
	if len(others) > 0 {
		rate = min(rate, c.rate(p, float64(others.Size()), c.fewestInNode(work, m, others)))
	}
	return Time{Of(bytes, rate), c.latency(p, size, near)}
}

// Send returns the time in which each rank of one mesh receives some bytes from a rank of another.
// The model must have a cluster.
func (model Model) Send(work *budget.Meter, from, to mesh.Mesh, bytes int64) Time {
	c := model.Cluster
	ranks := min(max(from.Size(), to.Size()), sampledNodes*c.GPUsPerNode)
	work.Spend(budget.Ranks, ranks*(50+20*from.NumAxes()))
	near := 2.0
	for i := range ranks {
		if from.ID(i%from.Size())/c.GPUsPerNode != to.ID(i%to.Size())/c.GPUsPerNode {
			near = 1
		}
	}
	rate := c.rate(Pairs, 2, near)
	if model.betweenStages > 0 {
		rate = model.betweenStages
	}
	return Time{Of(bytes, rate), c.latency(Pairs, 2, near)}
}

// fewestInNode returns the fewest ranks that a group has in a node where it has any.
func (c *Cluster) fewestInNode(work *budget.Meter, m mesh.Mesh, group digit.Set) float64 {
	work.Spend(budget.Ranks, (sampledNodes+1)*c.GPUsPerNode*(150+20*m.NumAxes()))
	fewest := int(min(group.Size(), int64(c.GPUsPerNode)))
	members := map[int]int{} // by the position of a group's first rank
	for _, node := range c.sampleNodes(m) {
		clear(members)
		for id := node * c.GPUsPerNode; id < (node+1)*c.GPUsPerNode; id++ {
			if position, ok := m.Position(id); ok {
				members[firstOfGroup(m, group, position)]++
			}
		}
		for _, count := range members {
			fewest = min(fewest, count)
		}
	}
	return float64(fewest)
}

// sampleNodes returns the nodes of a mesh's first ranks, and that of its last.
func (c *Cluster) sampleNodes(m mesh.Mesh) (nodes []int) {
	for position := 0; position < m.Size() && len(nodes) < sampledNodes; position++ {
		if node := m.ID(position) / c.GPUsPerNode; !slices.Contains(nodes, node) {
			nodes = append(nodes, node)
		}
	}
	return append(nodes, m.ID(m.Size()-1)/c.GPUsPerNode)
}

// firstOfGroup returns a position of m with some digits set to 0.
func firstOfGroup(m mesh.Mesh, group digit.Set, position int) int {
	first := position
	for _, span := range group {
		stride := int(span.Lo)
		for axis := span.Axis + 1; axis < m.NumAxes(); axis++ {
			stride *= m.Axis(axis).Size
		}
		first -= position / stride % int(span.Size()) * stride
	}
	return first
}

// AllReduceEfficiency was measured on so many GPUs, and NetworkEfficiency on so many nodes.
const measuredGroup, uncongestedNodes = 8, 4

// rate returns the bytes a second that a rank receives, in a group of some size of which so many share a node.
func (c *Cluster) rate(p Pattern, size, near float64) float64 {
	inside, outside := c.NVLink*c.NVLinkEfficiency, c.Network*c.NetworkEfficiency
	outside /= 1 + c.Congestion*max(math.Log2(size/near/uncongestedNodes), 0)
	switch {
	case near == size && p == AllReduce:
		// A switch that adds takes as long for any group, while a ring's bytes are fewer in a small one.
		ring := func(n float64) float64 { return (n - 1) / n }
		return max(inside, c.NVLink*c.AllReduceEfficiency*min(ring(size)/ring(measuredGroup), 1))
	case near == size:
		return inside
	case p == Pairs:
		return min(inside, outside)
	case p == AllToAll:
		return min(inside, outside*(size-1)/(size-near))
	}
	// Each rank has a network card, and the group runs a ring through each.
	return min(inside, near*outside)
}

// latency returns what a call takes besides its bytes: a ring's hops inside a node, and a tree's between nodes.
func (c *Cluster) latency(p Pattern, size, near float64) float64 {
	inside, outside := near-1, math.Ceil(math.Log2(size/near))
	if slices.Contains([]Pattern{AllToAll, Pairs}, p) {
		inside, outside = min(inside, 1), min(outside, 1)
	}
	hops := inside*c.NVLinkLatency + outside*c.NetworkLatency
	if p == AllReduce {
		hops *= 2
	}
	return c.CollectiveLatency + hops
}
