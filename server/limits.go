package server

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

// The fixed limits. docs/operations.md states them.
const (
	// Sizes are after decompression.
	maxMessageBytes = 4 << 20
	maxProgramBytes = 64 << 20 // a message that can carry a whole program
	maxUploadBytes  = 1 << 30
	maxPackedBytes  = 256 << 20

	maxObjects = 1 << 22
	maxNesting = 100
	maxOps     = 1 << 21
	maxVars    = 1 << 22

	maxAnswerOps  = 1 << 17
	maxLookups    = 1 << 16
	maxCandidates = 4096
	maxPage       = 1000

	// pieceBytes is the size that streamed messages aim for.
	pieceBytes = 1 << 20
)

type limitError string

func (e limitError) Error() string { return string(e) }

func overLimit(what string, limit int64) error {
	return limitError(fmt.Sprintf("over the limit of %d %s", limit, what))
}

// A gate admits a limited number at once and refuses the rest.
type gate struct {
	what   string
	limit  int64
	inside atomic.Int64
}

func (g *gate) enter() error {
	if g.inside.Add(1) > g.limit {
		g.leave()
		return overLimit(g.what, g.limit)
	}
	return nil
}

func (g *gate) leave() { g.inside.Add(-1) }

// onCore runs work once a core is free for it. Planning more at once would
// only hold more memory.
func onCore[T any](ctx context.Context, cores chan struct{}, work func() (T, error)) (T, error) {
	select {
	case cores <- struct{}{}:
		defer func() { <-cores }()
		return work()
	case <-ctx.Done():
		var none T
		return none, ctx.Err()
	}
}

// turns is a lock for each name, which a waiter can give up on.
type turns struct{ held sync.Map }

func (t *turns) take(ctx context.Context, name string) (release func(), err error) {
	for mine := make(chan struct{}); ; {
		other, busy := t.held.LoadOrStore(name, mine)
		if !busy {
			return func() {
				t.held.Delete(name)
				close(mine)
			}, nil
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
