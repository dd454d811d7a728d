package store

import (
	"context"
	"crypto/tls"
	"fmt"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

// A Cluster says how to reach an etcd that someone else runs.
type Cluster struct {
	Endpoints []string
	// TLS is nil for plain connections.
	TLS *tls.Config
	// User is empty unless etcd's own authentication is on.
	User, Password string
}

// Dial returns a client of the cluster. Unless it has to log in, it does not
// wait for a connection.
func Dial(ctx context.Context, c Cluster) (*clientv3.Client, error) {
	// gRPC would wait up to two minutes before trying a member again.
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = 100*time.Millisecond, 2*time.Second
	client, err := clientv3.New(clientv3.Config{
		Context:              context.WithoutCancel(ctx),
		Endpoints:            c.Endpoints,
		TLS:                  c.TLS,
		Username:             c.User,
		Password:             c.Password,
		DialTimeout:          10 * time.Second,
		DialKeepAliveTime:    10 * time.Second,
		DialKeepAliveTimeout: 3 * time.Second,
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           reconnect,
			MinConnectTimeout: 3 * time.Second,
		})},
		Logger: zap.NewNop(),
	})
	if err != nil {
		return nil, fmt.Errorf("etcd at %s: %w", strings.Join(c.Endpoints, ","), err)
	}
	if c.User != "" {
		client.Lease = newRenewer(client)
	}
	return client, nil
}
