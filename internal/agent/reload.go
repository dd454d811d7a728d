package agent

import (
	"context"
	"errors"
	"fmt"

	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A reloading is this agent's task in a round that loads the checkpoint again, into new memory.
type reloading struct {
	*agent
	staged *staging
}

func (l *reloading) survey(ctx context.Context, r *pb.Round, vote *pb.Vote) error {
	if l.Weights == "" {
		return errors.New("it has no --weights to load")
	}
	var now catalog
	l.update(func() {
		now = l.catalog
		// A staged version that waits to be filled takes memory that the reload needs. It is staged
		// again if the reload fails.
		l.discard(l.next)
	})
	if now.wanted.ID != r.Commit {
		return errStale
	}
	v, err := l.download(ctx, now.wanted)
	if err != nil {
		return err
	}
	l.staged, err = l.newStaging(ctx, v, nil, now.incarnation)
	if err != nil {
		return err
	}
	s := l.staged
	l.openCheckpoint(ctx, s)
	if s.unusable != nil {
		return s.unusable
	}
	vote.Checkpoint = &s.checkpoint.Fingerprint
	inTheWay, err := l.reserve(s)
	if len(inTheWay) > 0 {
		return fmt.Errorf("old and new weights do not fit together; detach the workers from version %v first", inTheWay)
	}
	l.update(func() { l.sealed = !s.resident })
	return err
}

func (l *reloading) copy(ctx context.Context, _ *pb.Round, _ *pb.Vote) error {
	if err := l.preload(ctx, l.staged); err != nil {
		return err
	}
	// From here on another agent may have switched, and a worker here must not get the old weights.
	l.update(func() { l.sealed = true })
	return nil
}

func (l *reloading) commit(to *pb.WeightsState) error {
	l.adopt(l.staged, to)
	// Whoever asked for the reload hears of it only after this, and may then ask for the status.
	if l.staged.resident {
		l.show(l.staged.Commit, stateReady, l.staged.detail)
	}
	return nil
}

func (l *reloading) conclude(e ending) error {
	if !e.committed {
		l.update(func() { l.discard(l.staged) })
		l.noteFailure("reload", e)
	}
	return nil
}

// noteFailure keeps in the report why a reload or a save failed.
func (a *agent) noteFailure(what string, e ending) {
	a.notice = ""
	if e.problem != "" {
		a.notice = fmt.Sprintf("the last %s failed: %s", what, e.problem)
	}
}
