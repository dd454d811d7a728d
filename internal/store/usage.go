package store

import (
	"context"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// DefaultAgentBytes is a quarter of etcd's default quota.
	DefaultAgentBytes = DefaultQuota / 4

	// keyOverhead is charged for each key, so that a limit on bytes is one on keys too.
	keyOverhead = 128

	// reportLife is how long a dead agent's report is kept after its last change.
	reportLife = 30 * 24 * time.Hour
)

// agentUsage estimates the bytes of the agents' keys: claims, ranks, reports and
// job records. Counting them for each report would cost too much, so it adds
// what this Store writes to the last count. It counts again before it refuses,
// and after each sixteenth of the limit, which bounds what it misses of others.
type agentUsage struct {
	// turn is a lock on the other fields that a waiter can give up on.
	turn chan struct{}
	// byName is nil before the first count.
	byName map[string]int64
	total  int64
	// added is what has been reserved since the count.
	added int64
	// restUntil keeps refused callers from having etcd scanned without a pause.
	restUntil time.Time
}

func weigh(key string, valueBytes int) int64 { return int64(keyOverhead + len(key) + valueBytes) }

// reserve admits the growth of a program's agent keys by some bytes. Before it
// refuses, it drops the reports of dead agents.
func (s *Store) reserve(ctx context.Context, name string, bytes int64) error {
	if bytes <= 0 {
		return nil
	}
	u, limit := &s.usage, s.opts.AgentBytes
	select {
	case u.turn <- struct{}{}:
		defer func() { <-u.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	refusal := func() error {
		switch {
		case u.byName[name]+bytes > limit/2:
			return errorf(ErrTooLarge, "over the limit of %d bytes in the claims, reports and rounds of program %q",
				limit/2, name)
		case u.total+bytes > limit:
			return errorf(ErrTooLarge, "over the limit of %d bytes in the claims, reports and rounds of all programs",
				limit)
		}
		return nil
	}
	// The caller's deadline may be shorter than a count, which must finish some time.
	whole, start := context.WithoutCancel(ctx), time.Now()
	mayRetry := start.After(u.restUntil)
	if u.byName == nil || u.added > limit/16 || refusal() != nil && mayRetry {
		if err := s.countAgentBytes(whole); err != nil {
			return err
		}
	}
	if refusal() != nil && mayRetry {
		crowded := []string{name}
		if u.total+bytes > limit {
			crowded = nil
		}
		if err := firstError(s.dropDeadReports(whole, 0, crowded), s.countAgentBytes(whole)); err != nil {
			return err
		}
		if refusal() != nil {
			u.restUntil = time.Now().Add(4 * time.Since(start))
		}
	}
	if err := refusal(); err != nil {
		return err
	}
	u.byName[name] += bytes
	u.total += bytes
	u.added += bytes
	return nil
}

func (s *Store) countAgentBytes(ctx context.Context) error {
	byName, total := map[string]int64{}, int64(0)
	count := func(kv *mvccpb.KeyValue) error {
		_, rest, _ := strings.Cut(strings.TrimPrefix(string(kv.Key), s.keys.agents()), "/")
		name, _, _ := strings.Cut(rest, "/")
		bytes := weigh(string(kv.Key), len(kv.Value))
		byName[name] += bytes
		total += bytes
		return nil
	}
	if _, err := s.scan(ctx, s.keys.agents(), 0, count, clientv3.WithLimit(256)); err != nil {
		return err
	}
	s.usage.byName, s.usage.total, s.usage.added = byName, total, 0
	return nil
}

// dropDeadReports deletes unreadable reports, and those of dead agents that have
// not changed for age. With no names it does so for all programs.
func (s *Store) dropDeadReports(ctx context.Context, age time.Duration, names []string) (err error) {
	if names == nil {
		names, _, err = s.folders(ctx, s.keys.allReports(), 0)
		if err != nil {
			return err
		}
	}
	for _, name := range names {
		alive := map[string]bool{}
		rev, err := s.scan(ctx, s.keys.live(name), 0, func(kv *mvccpb.KeyValue) error {
			alive[strings.TrimPrefix(string(kv.Key), s.keys.live(name))] = true
			return nil
		}, clientv3.WithKeysOnly())
		if err != nil {
			return err
		}
		var dead []span
		if _, err := s.scan(ctx, s.keys.reports(name), rev, func(kv *mvccpb.KeyValue) error {
			if a, readable := decodeAgent(kv); !readable || !alive[a.ID] && time.Since(a.Time) >= age {
				dead = append(dead, span{key: string(kv.Key)})
			}
			return nil
		}, clientv3.WithLimit(256)); err != nil {
			return err
		}
		if err := s.dropUntouched(ctx, dead, rev); err != nil {
			return err
		}
	}
	return nil
}

// dropOrphanedReports deletes the reports and job records of names that have no
// program. The first release accepted those.
func (s *Store) dropOrphanedReports(ctx context.Context) error {
	reported, _, err := s.folders(ctx, s.keys.allReports(), 0)
	if err != nil {
		return err
	}
	withJobs, _, err := s.folders(ctx, s.keys.allJobs(), 0)
	if err != nil {
		return err
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(append(reported, withJobs...)))) {
		h, err := s.Peek(ctx, name)
		if err != nil {
			return err
		}
		if h.exists() {
			continue
		}
		victims := []span{{s.keys.reports(name), true}, {s.keys.jobs(name), true}}
		if _, err := s.drop(ctx, victims, []guard{{span{key: s.keys.head(name)}, h.read}}); err != nil {
			return err
		}
	}
	return nil
}
