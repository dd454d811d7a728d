package cost_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/mesh"
)

// plainCluster has nodes of 8, whose links carry 1000 bytes a second. A network card carries 10.
func plainCluster() *cost.Cluster {
	return &cost.Cluster{
		GPUsPerNode: 8, NVLink: 1000, Network: 10, NVLinkEfficiency: 1, AllReduceEfficiency: 1, NetworkEfficiency: 1,
		CollectiveLatency: 100, NVLinkLatency: 1, NetworkLatency: 10,
	}
}

func along(m mesh.Mesh, axes ...int) (group digit.Set) {
	for _, axis := range axes {
		group = append(group, digit.Span{Axis: axis, Lo: 1, Hi: int64(m.Axis(axis).Size)})
	}
	return group
}

func TestAGroupHasTheLinksThatItCrosses(t *testing.T) {
	const bytes = 1 << 20
	for _, c := range []struct {
		why, mesh     string
		axes          []int
		pattern       cost.Pattern
		rate, latency float64
	}{
		{"the last axis stays in a node", "dp=4,tp=8", []int{1}, cost.Ring, 1000, 107},
		{"an all-reduce goes round twice", "dp=4,tp=8", []int{1}, cost.AllReduce, 1000, 114},
		{"one rank in a node has one card", "dp=4,tp=8", []int{0}, cost.Ring, 10, 120},
		{"four ranks have four", "dp=16,tp=2", []int{0}, cost.Ring, 40, 123},
		{"both axes fill the nodes", "dp=4,tp=8", []int{0, 1}, cost.Ring, 80, 127},
		{"the order of the axes matters", "tp=8,dp=4", []int{0}, cost.Ring, 20, 121},
		{"the second group of six has two ranks in the first node", "dp=4,tp=6", []int{1}, cost.Ring, 20, 121},
		{"process ids that start inside a node", "tp=8@4-11", []int{0}, cost.Ring, 40, 113},
		{"nodes that are far apart", "dp=3,tp=8@0-7,800-803,904-907,1600-1607", []int{1}, cost.Ring, 40, 113},
		{"8 of 15 peers are behind the rank's own card", "ep=16", []int{0}, cost.AllToAll, 10 * 15.0 / 8, 111},
		{"a pair has one card", "x=16", []int{0}, cost.Pairs, 10, 111},
	} {
		m := mesh.MustParse(c.mesh)
		got := cost.OnCluster(plainCluster(), m, nil, 0).Collective(nil, c.pattern, m, along(m, c.axes...), bytes)
		if rate := bytes / got.Seconds; math.Abs(rate-c.rate) > 1e-9 || got.Latency != c.latency {
			t.Errorf("%s: got the rate %v and the latency %v, want %v and %v", c.why, rate, got.Latency, c.rate, c.latency)
		}
	}
}

func TestAStatedRateReplacesAnAxissLinks(t *testing.T) {
	m := mesh.MustParse("dp=4,tp=8")
	model := cost.OnCluster(plainCluster(), m, map[int]float64{0: 500}, 0)
	for axes, want := range map[[2]int]float64{{0, 0}: 500, {1, 1}: 1000, {0, 1}: 500} {
		group := along(m, axes[0])
		if axes[1] != axes[0] {
			group = along(m, axes[:]...)
		}
		if got := 1000 / model.Collective(nil, cost.Ring, m, group, 1000).Seconds; got != want {
			t.Errorf("along %v: got the rate %v, want %v", axes, got, want)
		}
	}
}

func TestASendLeavesItsNodeOnlyIfItMust(t *testing.T) {
	for _, c := range []struct {
		from, to string
		want     float64
	}{{"tp=4@0-3", "tp=4@4-7", 1000}, {"tp=4@4-7", "tp=4@8-11", 10}, {"tp=3@3-5", "tp=3@6-8", 10}} {
		from, to := mesh.MustParse(c.from), mesh.MustParse(c.to)
		if got := 1000 / cost.OnCluster(plainCluster(), from, nil, 0).Send(nil, from, to, 1000).Seconds; got != c.want {
			t.Errorf("from %s to %s: got the rate %v, want %v", c.from, c.to, got, c.want)
		}
	}
}

func TestCongestionStartsPastFourNodes(t *testing.T) {
	cluster := plainCluster()
	cluster.Congestion = 0.5
	for nodes, want := range map[int]float64{2: 10, 4: 10, 16: 5} {
		m := mesh.MustParse(fmt.Sprintf("dp=%d,tp=8", nodes))
		if got := 1000 / cost.OnCluster(cluster, m, nil, 0).Collective(nil, cost.Ring, m, along(m, 0), 1000).Seconds; got != want {
			t.Errorf("on %d nodes: got the rate %v, want %v", nodes, got, want)
		}
	}
}

// The twin lists every group's ranks.
func TestLinksAgreeWithListingTheGroups(t *testing.T) {
	random := rand.New(rand.NewPCG(16, 1))
	for range 300 {
		m := mesh.MustParse(fmt.Sprintf("a=%d,b=%d,c=%d", 1+random.IntN(5), 1+random.IntN(5), 1+random.IntN(5)))
		axis := random.IntN(3)
		size := m.Axis(axis).Size
		fewest := size
		for id := range m.Size() {
			group, err := m.Group(id, m.Axis(axis).Name)
			if err != nil {
				t.Fatal(err)
			}
			near := 0
			for _, peer := range group {
				if peer/8 == id/8 {
					near++
				}
			}
			fewest = min(fewest, near)
		}
		want := float64(10 * fewest)
		if fewest == size {
			want = 1000
		}
		got := 1000 / cost.OnCluster(plainCluster(), m, nil, 0).Collective(nil, cost.Ring, m, along(m, axis), 1000).Seconds
		if math.Abs(got-want) > 1e-9 {
			t.Errorf("axis %d of %s: got the rate %v, want %v", axis, m, got, want)
		}
	}
}
