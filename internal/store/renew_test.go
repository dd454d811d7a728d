package store

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

type countedAuth struct {
	clientv3.Auth
	logins *atomic.Int64
}

func (c countedAuth) Authenticate(ctx context.Context, name, password string) (*clientv3.AuthenticateResponse, error) {
	c.logins.Add(1)
	return c.Auth.Authenticate(ctx, name, password)
}

// guardedEtcd starts an etcd that demands a login.
func guardedEtcd(t *testing.T) (endpoint string) {
	endpoint, stop := startEtcd(t.TempDir(), 0)
	t.Cleanup(stop)
	admin, ctx := dial(t, endpoint), t.Context()
	must(admin.UserAdd(ctx, "root", "secret"))
	must(admin.RoleAdd(ctx, "root"))
	must(admin.UserGrantRole(ctx, "root", "root"))
	must(admin.AuthEnable(ctx))
	return endpoint
}

// logIn returns a client, and the count of its logins from now on.
func logIn(t *testing.T, endpoint string) (*clientv3.Client, *atomic.Int64) {
	c := must(Dial(t.Context(), Cluster{Endpoints: []string{endpoint}, User: "root", Password: "secret"}))
	t.Cleanup(func() { c.Close() })
	logins := new(atomic.Int64)
	c.Auth = countedAuth{c.Auth, logins}
	return c, logins
}

func TestRenewalsDoNotLogIn(t *testing.T) {
	t.Parallel()
	c, logins := logIn(t, guardedEtcd(t))
	s, ctx := open(t, c, Options{Patience: 2 * time.Minute}), t.Context()
	eventually(t, "the watch has logged in", func() bool { return logins.Load() > 0 })
	lease, revoked := must(s.grant(ctx, 10*time.Minute)), must(s.grant(ctx, 10*time.Minute))
	must(c.Revoke(ctx, revoked))
	remaining := func() int64 { return must(c.TimeToLive(ctx, lease)).TTL }
	must(0, s.renew(ctx, lease))

	eventually(t, "the lease has aged", func() bool { return remaining() < 598 })
	before, aged := logins.Load(), remaining()
	for range 50 {
		must(0, s.renew(ctx, lease))
	}
	if got := logins.Load() - before; got != 0 {
		t.Errorf("50 renewals logged in %d times", got)
	}
	if got := remaining(); got <= aged {
		t.Errorf("the lease had %d seconds left before the renewals, and has %d after", aged, got)
	}

	// In a burst, each renewal gets the answer for its own lease.
	var burst sync.WaitGroup
	for i := range 200 {
		burst.Go(func() {
			id, want := lease, error(nil)
			if i%2 == 1 {
				id, want = revoked, rpctypes.ErrLeaseNotFound
			}
			if _, err := c.KeepAliveOnce(ctx, id); !errors.Is(err, want) {
				t.Errorf("renewal %d: got %v, want %v", i, err, want)
			}
		})
	}
	burst.Wait()
	if got := logins.Load() - before; got > maxRenewals {
		t.Errorf("a burst of 200 renewals logged in %d times", got)
	}

	// Setting a password voids the tokens with which the streams were opened.
	must(c.UserChangePassword(ctx, "root", "secret"))
	if _, err := c.KeepAliveOnce(ctx, lease); err != nil {
		t.Errorf("with a void token: %v", err)
	}
}

// pausable forwards connections to an endpoint. Its answers wait while gate is locked.
func pausable(t *testing.T, endpoint string, gate *sync.Mutex) string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			front, err := listener.Accept()
			if err != nil {
				return
			}
			back := must(net.Dial("tcp", endpoint))
			go forward(back, front)
			go forward(gatedConn{front, gate}, back)
		}
	}()
	return listener.Addr().String()
}

func forward(to net.Conn, from io.Reader) {
	_, _ = io.Copy(to, from) // Either end may close first.
	to.Close()
}

type gatedConn struct {
	net.Conn
	gate *sync.Mutex
}

func (c gatedConn) Write(b []byte) (int, error) {
	c.gate.Lock()
	defer c.gate.Unlock()
	return c.Conn.Write(b)
}

func TestLateRenewalAnswersNoOther(t *testing.T) {
	t.Parallel()
	var gate sync.Mutex
	c, _ := logIn(t, pausable(t, guardedEtcd(t), &gate))
	ctx := t.Context()
	lease, revoked := must(c.Grant(ctx, 600)).ID, must(c.Grant(ctx, 600)).ID
	must(c.Revoke(ctx, revoked))
	must(c.KeepAliveOnce(ctx, lease))

	gate.Lock()
	short, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
	defer cancel()
	_, err := c.KeepAliveOnce(short, lease)
	gate.Unlock()
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("while etcd is silent: got %v", err)
	}
	if _, err := c.KeepAliveOnce(ctx, revoked); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		t.Errorf("renewing a revoked lease: got %v", err)
	}
}
