package store

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// etcd takes 1.5 MiB and 128 operations in one transaction. These leave room
// for the head, the manifest, its copy and the keys themselves.
const (
	txnBytes = pieceBytes + 64<<10
	txnOps   = 100
)

// firstAttempt bounds the first try of a request. A member that is paused or
// cut off answers nothing, and the next try goes to another.
const firstAttempt = 2 * time.Second

// transient reports whether another try may succeed. A write that failed so
// may nevertheless have happened.
func transient(err error) bool {
	code := status.Code(err)
	if e, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		code = e.Code()
	}
	switch code {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Aborted, codes.Internal, codes.Unknown:
		return true
	}
	return errors.Is(err, rpctypes.ErrTooManyRequests) || errors.Is(err, rpctypes.ErrInvalidAuthToken)
}

// retry calls try, with a deadline that grows, until it succeeds, fails for
// good, or patience runs out. It turns etcd's errors into ours.
func (s *Store) retry(ctx context.Context, try func(context.Context) error) error {
	giveUp := time.Now().Add(s.opts.Patience)
	limit, pause := firstAttempt, 10*time.Millisecond
	for {
		attempt, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), min(limit, s.opts.Patience))
		err := try(attempt)
		expired := attempt.Err() != nil
		cancel()
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, rpctypes.ErrNoSpace):
			return s.full(err)
		case errors.Is(err, rpctypes.ErrRequestTooLarge):
			return errorf(ErrTooLarge, "etcd refused a request as too large; "+
				"it must accept its default of 1.5 MiB (--max-request-bytes)").because(err)
		case !transient(err):
			return errorf(ErrUnavailable, "etcd refused a request: %v", err).because(err)
		case time.Now().After(giveUp):
			return errorf(ErrUnavailable, "etcd has not answered for %v: %v", s.opts.Patience, err).because(err)
		}
		// While etcd is known to be away, the caller is better off at another server.
		if away := s.Ready(); errors.Is(away, ErrUnavailable) {
			return away
		}
		if expired {
			limit += limit / 2
		}
		if !sleep(ctx, pause/2+rand.N(pause)) {
			return ctx.Err()
		}
		pause = min(2*pause, 500*time.Millisecond)
	}
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	t := time.NewTimer(d)
	defer t.Stop()
	select {
	case <-t.C:
		return true
	case <-ctx.Done():
		return false
	}
}

// do runs op, perhaps more than once, so op must be safe to repeat.
func (s *Store) do(ctx context.Context, op clientv3.Op) (res clientv3.OpResponse, err error) {
	err = s.retry(ctx, func(ctx context.Context) error {
		res, err = s.etcd.Do(ctx, op)
		return err
	})
	return res, err
}

// get is linearizable. Reads are never transactions, which etcd 3.4 refuses
// when it is full.
func (s *Store) get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	res, err := s.do(ctx, clientv3.OpGet(key, opts...))
	return res.Get(), err
}

// getKey returns the key, or nil, and the revision of the read.
func (s *Store) getKey(ctx context.Context, key string) (*mvccpb.KeyValue, int64, error) {
	return s.getKeyAt(ctx, key, 0)
}

// getKeyAt is getKey as of revision rev, or of now if rev is 0.
func (s *Store) getKeyAt(ctx context.Context, key string, rev int64) (*mvccpb.KeyValue, int64, error) {
	res, err := s.get(ctx, key, clientv3.WithRev(rev))
	if err != nil {
		return nil, 0, err
	}
	rev = cmp.Or(rev, res.Header.Revision)
	if len(res.Kvs) == 0 {
		return nil, rev, nil
	}
	return res.Kvs[0], rev, nil
}

// txn reports whether the compares held. After a lost answer the transaction
// is sent again, so false can also mean that it has already been applied.
func (s *Store) txn(ctx context.Context, cmps []clientv3.Cmp, ops ...clientv3.Op) (bool, error) {
	res, err := s.do(ctx, clientv3.OpTxn(cmps, ops, nil))
	return err == nil && res.Txn().Succeeded, err
}

// scan visits the keys under prefix in order, as of revision rev, or of now if
// rev is 0. It returns the revision that it read.
func (s *Store) scan(
	ctx context.Context, prefix string, rev int64, visit func(*mvccpb.KeyValue) error, opts ...clientv3.OpOption,
) (int64, error) {
	for from := prefix; ; {
		page := []clientv3.OpOption{
			clientv3.WithRange(clientv3.GetPrefixRangeEnd(prefix)), clientv3.WithLimit(512), clientv3.WithRev(rev),
		}
		res, err := s.get(ctx, from, append(page, opts...)...)
		if err != nil {
			return 0, err
		}
		if rev == 0 {
			rev = res.Header.Revision
		}
		for _, kv := range res.Kvs {
			if err := visit(kv); err != nil {
				return 0, err
			}
		}
		if !res.More || len(res.Kvs) == 0 {
			return rev, nil
		}
		from = string(res.Kvs[len(res.Kvs)-1].Key) + "\x00"
	}
}

func absent(key string) clientv3.Cmp {
	return clientv3.Compare(clientv3.CreateRevision(key), "=", 0)
}

func present(key string) clientv3.Cmp {
	return clientv3.Compare(clientv3.CreateRevision(key), ">", 0)
}

func modifiedAt(key string, rev int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(key), "=", rev)
}

// A span is one key, or with prefix set all the keys that start with it.
type span struct {
	key    string
	prefix bool
}

func (p span) opts(more ...clientv3.OpOption) []clientv3.OpOption {
	if p.prefix {
		return append(more, clientv3.WithPrefix())
	}
	return more
}

// untouchedSince holds if no key of the span was written after rev.
func (p span) untouchedSince(rev int64) clientv3.Cmp {
	c := clientv3.Compare(clientv3.ModRevision(p.key), "<", rev+1)
	if p.prefix {
		return c.WithPrefix()
	}
	return c
}

// A guard holds while no key of its span has been written after rev.
type guard struct {
	span
	rev int64
}

// drop deletes the victims if the guards hold. It puts nothing, so it works
// when etcd is full.
func (s *Store) drop(ctx context.Context, victims []span, guards []guard) (bool, error) {
	var cmps []clientv3.Cmp
	for _, g := range guards {
		cmps = append(cmps, g.untouchedSince(g.rev))
	}
	var ops []clientv3.Op
	for _, v := range victims {
		ops = append(ops, clientv3.OpDelete(v.key, v.opts()...))
	}
	ok, err := s.txn(ctx, cmps, ops...)
	if !errors.Is(err, ErrFull) {
		return ok, err
	}
	// A full etcd 3.4 refuses every transaction, even one that only deletes.
	// It refuses every writer too, so guards checked by reading stay true.
	for _, g := range guards {
		res, err := s.get(ctx, g.key, g.opts(clientv3.WithKeysOnly(), clientv3.WithMinModRev(g.rev+1))...)
		if err != nil || len(res.Kvs) > 0 {
			return false, err
		}
	}
	for _, op := range ops {
		if _, err := s.do(ctx, op); err != nil {
			return false, err
		}
	}
	return true, nil
}

func (s *Store) grant(ctx context.Context, ttl time.Duration) (id clientv3.LeaseID, err error) {
	err = s.retry(ctx, func(ctx context.Context) error {
		res, err := s.etcd.Grant(ctx, int64((ttl+time.Second-1)/time.Second))
		if err == nil {
			id = res.ID
		}
		return err
	})
	return id, err
}

func (s *Store) renew(ctx context.Context, id clientv3.LeaseID) error {
	return s.retry(ctx, func(ctx context.Context) error {
		_, err := s.etcd.KeepAliveOnce(ctx, id)
		return err
	})
}

// holdLease grants a lease, and renews it until release is called. Whoever
// relies on it must find out for itself if it is lost.
func (s *Store) holdLease(ctx context.Context) (lease clientv3.LeaseID, release func(), err error) {
	lease, err = s.grant(ctx, pinTTL)
	if err != nil {
		return 0, nil, err
	}
	renewing, stop := context.WithCancel(ctx)
	go func() {
		for sleep(renewing, pinTTL/3) {
			_ = s.renew(renewing, lease)
		}
	}()
	return lease, func() {
		stop()
		s.abandon(ctx, lease)
	}, nil
}

// abandon revokes a lease if etcd answers at once. Otherwise it expires.
func (s *Store) abandon(ctx context.Context, id clientv3.LeaseID) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), firstAttempt)
	defer cancel()
	_, _ = s.etcd.Revoke(ctx, id)
}
