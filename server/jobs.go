package server

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/round"
	"github.com/distattr/distattrd/internal/store"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// An agent's death sends no report, so those who wait on a job have it looked
// at this often: during a round, and otherwise.
const (
	busyPoll = 500 * time.Millisecond
	idlePoll = 5 * time.Second
)

// A jobKey names the agents of a program that follow the same version.
type jobKey struct {
	name    string
	follows int64
}

// jobs advances the rounds of any job that it is nudged about. All its state is
// in etcd, so servers may do that for one job at once.
type jobs struct {
	store *store.Store
	log   *slog.Logger
	ctx   context.Context
	stop  context.CancelFunc
	done  sync.WaitGroup

	mu sync.Mutex
	// driven has, for each job with a driver, the channel that asks it to look again.
	driven map[jobKey]chan struct{}
}

func newJobs(st *store.Store, log *slog.Logger) *jobs {
	ctx, stop := context.WithCancel(context.Background())
	return &jobs{store: st, log: log, ctx: ctx, stop: stop, driven: map[jobKey]chan struct{}{}}
}

func (j *jobs) close() {
	j.mu.Lock()
	j.stop()
	j.mu.Unlock()
	j.done.Wait()
}

// nudge has a job looked at after this call. Nudges that come together share
// one look, so that a thousand votes do not cost a thousand scans.
func (j *jobs) nudge(key jobKey) {
	j.mu.Lock()
	defer j.mu.Unlock()
	select {
	case j.driver(key) <- struct{}{}:
	default:
	}
}

// remind is nudge, unless the job was looked at a moment ago.
func (j *jobs) remind(key jobKey) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.driven[key] == nil {
		j.driver(key) <- struct{}{}
	}
}

// driver starts one if need be. The caller has the lock.
func (j *jobs) driver(key jobKey) chan struct{} {
	if wake := j.driven[key]; wake != nil {
		return wake
	}
	wake := make(chan struct{}, 1)
	if j.ctx.Err() == nil {
		j.driven[key] = wake
		j.done.Go(func() { j.drive(key, wake) })
	}
	return wake
}

func (j *jobs) drive(key jobKey, wake chan struct{}) {
	for {
		select {
		case <-wake:
			if err := guarded(func() error { return j.advance(key) }); err != nil && j.ctx.Err() == nil {
				j.log.Warn("cannot advance a job", "program", key.name, "error", err)
			}
		case <-time.After(busyPoll / 2):
			if j.retire(key, wake) {
				return
			}
		}
	}
}

func (j *jobs) retire(key jobKey, wake chan struct{}) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(wake) == 0 {
		delete(j.driven, key)
	}
	return len(wake) == 0
}

// advance takes every step that the reports allow.
func (j *jobs) advance(key jobKey) error {
	for {
		changed, err := j.change(j.ctx, key, func(job *pb.Job, members []*pb.Agent) (*pb.Job, error) {
			return round.Advance(job, members, rand.Text), nil
		})
		// Claims outlast a forced delete by a few seconds, and have nothing left to agree on.
		if errors.Is(err, store.ErrNotFound) {
			return nil
		}
		if !changed || err != nil {
			return err
		}
	}
}

// change replaces a job by what step makes of it, and reports whether that differs.
func (j *jobs) change(ctx context.Context, key jobKey, step func(*pb.Job, []*pb.Agent) (*pb.Job, error)) (bool, error) {
	for {
		// The reports are read last, so that none is older than the record.
		job, err := j.read(ctx, key)
		if err != nil {
			return false, err
		}
		agents, err := agentsOf(ctx, j.store, key.name)
		if err != nil {
			return false, err
		}
		revision := job.Revision
		job.Revision = 0
		next, err := step(job, round.Members(agents, key.follows))
		if err != nil || proto.Equal(job, next) {
			return false, err
		}
		var data []byte
		if proto.Size(next) > 0 {
			data, err = protojson.Marshal(next)
			if err != nil {
				return false, err
			}
		}
		if swapped, err := j.store.SwapJob(ctx, key.name, key.follows, revision, data); swapped || err != nil {
			return swapped, err
		}
	}
}

// read returns a job, which is empty if it has no record or a spoilt one.
func (j *jobs) read(ctx context.Context, key jobKey) (*pb.Job, error) {
	record, err := j.store.Job(ctx, key.name, key.follows)
	job := stored[pb.Job](record.Data)
	if job == nil {
		job = &pb.Job{}
	}
	job.Revision = record.Revision
	return job, err
}

// next returns the job after the one seen, or the same after a while.
func (j *jobs) next(ctx context.Context, key jobKey, seen *pb.Job) (*pb.Job, error) {
	j.remind(key)
	patience := idlePoll
	if seen.Round != nil || seen.Waiting != "" && !seen.Blocked {
		patience = busyPoll
	}
	j.store.WaitJob(ctx, key.name, key.follows, seen.Revision, patience)
	return j.read(ctx, key)
}
