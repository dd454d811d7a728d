package store

import (
	"context"
	"errors"
	"io"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// maxRenewals bounds the renewals in flight, and so the logins that a burst of
// heartbeats can cause.
const maxRenewals = 8

// A renewer renews leases over streams that it keeps open. etcd's own client
// opens a stream for each renewal and logs in for each stream, which costs the
// cluster a bcrypt hash and a Raft write.
type renewer struct {
	clientv3.Lease
	client *clientv3.Client
	// busy has an entry for each renewal in flight.
	busy chan struct{}
	idle chan *renewalStream
}

// A renewalStream carries one renewal at a time. It ends with the client.
type renewalStream struct {
	etcdserverpb.Lease_LeaseKeepAliveClient
	cancel context.CancelFunc
}

func newRenewer(client *clientv3.Client) *renewer {
	return &renewer{
		Lease:  client.Lease,
		client: client,
		busy:   make(chan struct{}, maxRenewals),
		idle:   make(chan *renewalStream, maxRenewals),
	}
}

// KeepAliveOnce is that of [clientv3.Lease].
func (r *renewer) KeepAliveOnce(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseKeepAliveResponse, error) {
	select {
	case r.busy <- struct{}{}:
		defer func() { <-r.busy }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	res, err := r.renew(ctx, id)
	if err != nil {
		return nil, clientv3.ContextError(ctx, err)
	}
	if res.TTL <= 0 {
		return nil, rpctypes.ErrLeaseNotFound
	}
	return &clientv3.LeaseKeepAliveResponse{ResponseHeader: res.Header, ID: id, TTL: res.TTL}, nil
}

func (r *renewer) renew(ctx context.Context, id clientv3.LeaseID) (*etcdserverpb.LeaseKeepAliveResponse, error) {
	if stream := r.takeIdle(); stream != nil {
		res, err := r.ask(ctx, stream, id)
		if err == nil || errors.Is(ctx.Err(), context.Canceled) {
			return res, err
		}
		// The stream's token has expired or its etcd member is down. The other idle streams may
		// have the same fault, so drop them too.
		for stale := r.takeIdle(); stale != nil; stale = r.takeIdle() {
			stale.cancel()
		}
	}
	stream, err := r.open(ctx)
	if err != nil {
		return nil, err
	}
	return r.ask(ctx, stream, id)
}

// takeIdle returns nil if no stream is idle.
func (r *renewer) takeIdle() *renewalStream {
	select {
	case stream := <-r.idle:
		return stream
	default:
		return nil
	}
}

// open logs in. ctx bounds only the opening.
func (r *renewer) open(ctx context.Context) (*renewalStream, error) {
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	life, cancel := context.WithCancel(clientv3.WithRequireLeader(r.client.Ctx()))
	defer context.AfterFunc(ctx, cancel)()
	leases := etcdserverpb.NewLeaseClient(r.client.ActiveConnection())
	stream, err := leases.LeaseKeepAlive(life, grpc.WaitForReady(true))
	if err != nil {
		cancel()
		return nil, err
	}
	return &renewalStream{stream, cancel}, nil
}

// ask makes the stream idle once it has been answered. Otherwise it ends the
// stream, so that a late answer is never taken for that of another lease.
func (r *renewer) ask(
	ctx context.Context, stream *renewalStream, id clientv3.LeaseID,
) (*etcdserverpb.LeaseKeepAliveResponse, error) {
	stop := context.AfterFunc(ctx, stream.cancel)
	res, err := stream.exchange(id)
	if stop() && err == nil {
		// This cannot block: a stream is opened only by a renewal in flight that found none idle.
		r.idle <- stream
	} else {
		stream.cancel()
	}
	return res, err
}

func (s *renewalStream) exchange(id clientv3.LeaseID) (*etcdserverpb.LeaseKeepAliveResponse, error) {
	// On a stream that has ended Send gives io.EOF, and Recv the reason.
	err := s.Send(&etcdserverpb.LeaseKeepAliveRequest{ID: int64(id)})
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return s.Recv()
}
