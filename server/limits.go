package server

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// The fixed limits. docs/limits.md states them.
const (
	// Sizes are after decompression.
	maxSmallBytes   = 4 << 10
	maxMessageBytes = 4 << 20
	maxProgramBytes = 64 << 20 // a message that can carry a whole program
	maxUploadBytes  = 1 << 30
	maxPackedBytes  = 256 << 20

	// Past maxMessageBytes, a compressed message may inflate by this much.
	maxInflation = 256

	maxObjects = 1 << 22
	maxNesting = 100
	maxOps     = 1 << 21
	maxVars    = 1 << 22

	maxAnswerOps  = 1 << 17
	maxLookups    = 1 << 16
	maxCandidates = 4096
	maxPage       = 1000

	// A call gets one share of budget for each shareBytes of its input, and at least one.
	shareBytes    = 64 << 10
	stepsPerShare = 1_000_000_000
	bytesPerShare = 96 << 20
	// A search gets so many times the steps of its shares, and no more memory.
	searchSteps = 16
	// Evaluate counts a stored program again for each so many candidates.
	candidatesPerRead = 32
	// Past unpooledBytes each, the calls of a lane share its memory.
	unpooledBytes = 1 << 20
	readBytes     = 2 << 30
	writeBytes    = 8 << 30

	// A body may pause for bodyPatience, or for streamPatience if it is a stream of messages.
	bodyPatience   = 10 * time.Second
	streamPatience = time.Minute
	// These are the fewest bytes a second that a caller must send, and take.
	bodyRate   = 16 << 10
	answerRate = 256 << 10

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
