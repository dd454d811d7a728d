package server

import (
	"cmp"
	"context"
	"runtime"

	"github.com/distattr/distattrd/internal/budget"
)

// A lane is the share of the server that one kind of caller competes for. Reads
// have one and writes another, so that no number of reads holds up a write.
type lane struct {
	// planning admits the calls that plan, running or waiting for a core.
	planning gate
	// watchers admits those that wait for a change.
	watchers gate
	// cores are taken in turn for planning, and listers for listing a large plan.
	cores, listers chan struct{}
	memory         *budget.Pool
	inflater       inflater
}

func newLane(kind string, c *Config, bytes int64) *lane {
	return &lane{
		planning: gate{what: kind + " that plan at once (--max-planning)", limit: int64(cmp.Or(c.MaxPlanning, 64))},
		watchers: gate{what: "watchers (--max-watchers)", limit: int64(cmp.Or(c.MaxWatchers, 100_000))},
		cores:    make(chan struct{}, runtime.GOMAXPROCS(0)),
		listers:  make(chan struct{}, runtime.GOMAXPROCS(0)),
		inflater: newInflater(),
		memory:   budget.NewPool(kind, int64(c.Budget*float64(bytes)), unpooledBytes),
	}
}

func (s *service) laneOf(role Role) *lane {
	if role > Read {
		return s.writes
	}
	return s.reads
}

// onCore runs work once a core of the call's lane is free for it. Planning more
// at once would only hold more memory.
func onCore[T any](ctx context.Context, work func() (T, error)) (T, error) {
	return inTurn(ctx, callOf(ctx).lane.cores, work)
}

// listing is onCore for work that lists a version's tensors. The ranks of a job all ask at once,
// and each list is far larger than its encoding. Such calls have a queue of their own, so that they
// do not wait for reads that plan.
func listing[T any](ctx context.Context, v *version, work func() (T, error)) (T, error) {
	if v.inputSize() <= shareBytes {
		return work()
	}
	return inTurn(ctx, callOf(ctx).lane.listers, work)
}

func inTurn[T any](ctx context.Context, places chan struct{}, work func() (T, error)) (T, error) {
	select {
	case places <- struct{}{}:
		defer func() { <-places }()
		return work()
	case <-ctx.Done():
		var none T
		return none, ctx.Err()
	}
}
