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
	cores    chan struct{}
	memory   *budget.Pool
	inflater inflater
}

func newLane(kind string, c *Config, bytes int64) *lane {
	return &lane{
		planning: gate{what: kind + " that plan at once (--max-planning)", limit: int64(cmp.Or(c.MaxPlanning, 64))},
		watchers: gate{what: "watchers (--max-watchers)", limit: int64(cmp.Or(c.MaxWatchers, 100_000))},
		cores:    make(chan struct{}, runtime.GOMAXPROCS(0)),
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
	cores := callOf(ctx).lane.cores
	select {
	case cores <- struct{}{}:
		defer func() { <-cores }()
		return work()
	case <-ctx.Done():
		var none T
		return none, ctx.Err()
	}
}
