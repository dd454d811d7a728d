package plan

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/mesh"
)

// maxSweep bounds the meshes that a sweep tries.
const maxSweep = 10_000

// Evaluate plans each spec, several at a time, and returns their outcomes in
// order. A spec that fails or does not fit is a rejected candidate, not an error.
func (g *Graph) Evaluate(ctx context.Context, specs ...*Spec) ([]*Candidate, error) {
	candidates := make([]*Candidate, len(specs))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, spec := range specs {
		if ctx.Err() != nil {
			break
		}
		group.Go(func() (err error) {
			// A panic here could not be recovered by the caller, and would end a server.
			defer func() {
				if p := recover(); p != nil {
					err = fmt.Errorf("internal error in planning candidate %d: %v", i, p)
				}
			}()
			candidates[i], err = g.evaluate(ctx, spec)
			return err
		})
	}
	if err := cmp.Or(group.Wait(), ctx.Err()); err != nil {
		return nil, err
	}
	return candidates, nil
}

func (g *Graph) evaluate(ctx context.Context, spec *Spec) (*Candidate, error) {
	ctx, release := budget.Scope(ctx)
	defer release()
	c := &Candidate{Spec: spec}
	p, err := g.Plan(ctx, spec)
	if budget.Exceeded(err) {
		return nil, err
	}
	if err != nil {
		c.Rejected = err.Error()
		return c, nil
	}
	if c.Summary, c.Warnings = p.Summary(), p.Warnings(); c.Summary.Fits == "no" {
		c.Rejected = fmt.Sprintf("needs %s, which is %s too much", units.Bytes(c.Summary.PeakBytes), units.Bytes(c.Summary.OverBytes))
	}
	return c, nil
}

// Sweep tries every way to share so many devices among the axes of spec's
// mesh. The candidates that are not rejected come first, the least
// communication first. The strict check's findings reject a candidate. Where a
// candidate has another number of stages than split_before, it is balanced.
func (g *Graph) Sweep(ctx context.Context, spec *Spec, devices int) ([]*Candidate, error) {
	cfg, err := newConfig(nil, cmp.Or(spec, &Spec{}), g.firstMesh())
	if err != nil {
		return nil, err
	}
	if devices < 1 || devices > mesh.MaxSize {
		return nil, fmt.Errorf("a sweep takes 1 to %d devices, not %d", mesh.MaxSize, devices)
	}
	var specs []*Spec
	factorise(devices, make([]int, 0, cfg.mesh.NumAxes()), func(sizes []int) bool {
		s := proto.CloneOf(cfg.Spec)
		axes := make([]string, len(sizes))
		for i, size := range sizes {
			axes[i] = cfg.mesh.Axis(i).Name + "=" + strconv.Itoa(size)
		}
		if s.Mesh, s.Strict = strings.Join(axes, ","), true; devices != cfg.mesh.Size() {
			s.ProcessIds = ""
		}
		if cfg.stageAxis >= 0 && sizes[cfg.stageAxis] != cfg.stages() {
			s.Pipeline.SplitBefore = nil
		}
		specs = append(specs, s)
		return len(specs) <= maxSweep
	})
	if len(specs) > maxSweep {
		return nil, fmt.Errorf("%w: %d devices can be shared among %d axes in more than the limit of %d ways", ErrTooLarge, devices, cfg.mesh.NumAxes(), maxSweep)
	}
	candidates, err := g.Evaluate(ctx, specs...)
	class := func(c *Candidate) int {
		switch {
		case c.Summary == nil:
			return 2
		case c.Rejected != "":
			return 1
		}
		return 0
	}
	slices.SortStableFunc(candidates, func(a, b *Candidate) int {
		x, y := a.GetSummary(), b.GetSummary()
		return cmp.Or(class(a)-class(b), cmp.Compare(x.GetOverBytes(), y.GetOverBytes()), cmp.Compare(x.GetCommSeconds(), y.GetCommSeconds()),
			cmp.Compare(x.GetRecvBytes(), y.GetRecvBytes()), cmp.Compare(x.GetPeakBytes(), y.GetPeakBytes()))
	})
	for _, c := range candidates {
		c.Spec.Lines = nil
	}
	return candidates, err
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
