package plan

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/mesh"
)

// maxSweep bounds the meshes that a sweep tries.
const maxSweep = 10_000

// Sweep tries every way to share so many devices among the axes of spec's
// mesh. The candidates that are not rejected come first: the fastest first if spec
// has a cluster, and otherwise that with the least communication. The strict check's
// findings reject a candidate. Where a candidate has another number of stages than
// split_before, it is balanced: by FLOPs if spec has a cluster.
func (g *Graph) Sweep(ctx context.Context, spec *Spec, devices int) ([]*Candidate, error) {
	spec = cmp.Or(spec, &Spec{})
	file, err := planfile.Check(nil, spec, g.firstMesh())
	if err != nil {
		return nil, err
	}
	if devices < 1 || devices > mesh.MaxSize {
		return nil, fmt.Errorf("a sweep takes 1 to %d devices, not %d", mesh.MaxSize, devices)
	}
	var specs []*Spec
	factorise(devices, make([]int, 0, file.Mesh.NumAxes()), func(sizes []int) bool {
		specs = append(specs, resized(spec, file, sizes, devices))
		return len(specs) <= maxSweep
	})
	if len(specs) > maxSweep {
		return nil, fmt.Errorf("%w: %d devices can be shared among %d axes in more than the limit of %d ways",
			ErrTooLarge, devices, file.Mesh.NumAxes(), maxSweep)
	}
	candidates, err := g.Evaluate(ctx, specs...)
	slices.SortStableFunc(candidates, func(a, b *Candidate) int {
		return cmp.Or(standing(a)-standing(b), total(a.Summary).Compare(total(b.Summary)))
	})
	for _, c := range candidates {
		c.Spec.Lines = nil
	}
	return candidates, err
}

// resized returns a strict copy of spec whose mesh has other sizes.
func resized(spec *Spec, file *planfile.File, sizes []int, devices int) *Spec {
	axes := make([]string, len(sizes))
	for i, size := range sizes {
		axes[i] = file.Mesh.Axis(i).Name + "=" + strconv.Itoa(size)
	}
	spec = proto.CloneOf(spec)
	spec.Mesh = strings.Join(axes, ",")
	spec.Strict = true
	if devices != file.Mesh.Size() {
		spec.ProcessIds = ""
	}
	if p := file.Pipeline; p != nil && sizes[p.Axis] != p.Stages {
		if len(p.SplitBefore) > 0 && file.Cluster != nil {
			spec.Pipeline.Balance = "flops"
		}
		spec.Pipeline.SplitBefore = nil
	}
	return spec
}

// standing puts the candidates that fit before those that do not, and those that failed last.
func standing(c *Candidate) int {
	switch {
	case c.Summary == nil:
		return 2
	case c.Rejected != "":
		return 1
	}
	return 0
}

func total(s *Summary) cost.Total {
	return cost.Total{
		OverBytes:   s.GetOverBytes(),
		StepSeconds: s.GetStepSeconds(),
		CommSeconds: s.GetCommSeconds(),
		RecvBytes:   s.GetRecvBytes(),
		PeakBytes:   s.GetPeakBytes(),
	}
}

// factorise fills the rest of sizes' capacity in every way whose product is n, until visit returns false.
func factorise(n int, sizes []int, visit func([]int) bool) bool {
	if len(sizes) == cap(sizes)-1 {
		return visit(append(sizes, n))
	}
	var divisors []int
	for k := 1; k*k <= n; k++ {
		if n%k == 0 {
			divisors = append(divisors, k, n/k)
		}
	}
	slices.Sort(divisors)
	for _, k := range slices.Compact(divisors) {
		if !factorise(n/k, append(sizes, k), visit) {
			return false
		}
	}
	return true
}
