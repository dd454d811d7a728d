package store

import (
	"context"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	maxJobBytes = 1 << 20
	// maxJobs limits the records of one program: one for each --version that agents use.
	maxJobs = 1024
)

// A Job is the record through which the agents of a program that follow the
// same version agree. The store does not look inside it.
type Job struct {
	// Data is JSON. It is empty, and Revision 0, if there is no record.
	Data     []byte
	Revision int64
}

func (k keys) job(name string, follows int64) string {
	return k.jobs(name) + strconv.FormatInt(follows, 10)
}

// Job returns a record. The read is linearizable.
func (s *Store) Job(ctx context.Context, name string, follows int64) (Job, error) {
	if err := CheckName(name); err != nil {
		return Job{}, err
	}
	kv, _, err := s.getKey(ctx, s.keys.job(name, follows))
	if kv == nil {
		return Job{}, err
	}
	return Job{kv.Value, kv.ModRevision}, nil
}

// Jobs lists what each of a program's jobs follows.
func (s *Store) Jobs(ctx context.Context, name string) (follows []int64, err error) {
	if err := CheckName(name); err != nil {
		return nil, err
	}
	_, err = s.scan(ctx, s.keys.jobs(name), 0, func(kv *mvccpb.KeyValue) error {
		if n, err := strconv.ParseInt(strings.TrimPrefix(string(kv.Key), s.keys.jobs(name)), 10, 64); err == nil {
			follows = append(follows, n)
		}
		return nil
	}, clientv3.WithKeysOnly())
	return follows, err
}

// SwapJob replaces a record that is still at a revision, or deletes it if data
// is empty. After false the caller must read it again: a lost answer looks the
// same. Only a program that exists can have a record.
func (s *Store) SwapJob(ctx context.Context, name string, follows, revision int64, data []byte) (bool, error) {
	key := s.keys.job(name, follows)
	if len(data) == 0 {
		return s.txn(ctx, []clientv3.Cmp{modifiedAt(key, revision)}, clientv3.OpDelete(key))
	}
	if len(data) > maxJobBytes {
		return false, errorf(ErrTooLarge, "program %q: the record of a job has %d bytes; the limit is %d",
			name, len(data), maxJobBytes)
	}
	h, err := s.existing(ctx, name)
	if err != nil {
		return false, err
	}
	old, _, err := s.getKey(ctx, key)
	if err != nil {
		return false, err
	}
	growth := weigh(key, len(data))
	if old != nil {
		growth -= weigh(key, len(old.Value))
	} else if err := s.checkRoomForJob(ctx, name); err != nil {
		return false, err
	}
	if err := s.reserve(ctx, name, growth); err != nil {
		return false, err
	}
	unchanged := []clientv3.Cmp{modifiedAt(key, revision), modifiedAt(s.keys.head(name), h.Revision)}
	return s.txn(ctx, unchanged, clientv3.OpPut(key, string(data)))
}

func (s *Store) checkRoomForJob(ctx context.Context, name string) error {
	res, err := s.get(ctx, s.keys.jobs(name), clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err == nil && res.Count >= maxJobs {
		return errorf(ErrTooLarge, "program %q: over the limit of %d jobs, which differ in --version", name, maxJobs)
	}
	return err
}

// WaitJob returns when a record may have left a revision, or after patience.
func (s *Store) WaitJob(ctx context.Context, name string, follows, revision int64, patience time.Duration) {
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), patience)
	defer cancel()
	// A watch that starts in the past is served in a batch, up to 100 ms late.
	// So this one starts now, and a read covers the gap.
	changes := s.etcd.Watch(ctx, s.keys.job(name, follows))
	if now, err := s.Job(ctx, name, follows); err == nil && now.Revision != revision {
		return
	}
	if res := <-changes; len(res.Events) == 0 {
		// A broken watch must not turn its callers' loops into busy ones.
		sleep(ctx, 100*time.Millisecond)
	}
}
