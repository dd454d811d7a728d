// Package server serves programs and their plans over Connect, gRPC and
// gRPC-Web, from an etcd that is either embedded or a cluster of the user's.
//
// A server holds no state of its own, so any number can share one cluster.
// docs/api.md describes the calls, and docs/operations.md how to run it.
package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distattr/distattrd/internal/store"
)

// Config says how to run a server. It needs DataDir or Etcd; every other field
// has a default.
type Config struct {
	// Listen is the address to serve on. Default: "127.0.0.1:7420". Any but a
	// loopback address needs TLS and Principals, or Insecure.
	Listen string
	// TLS, if set, has the server's certificate, and in ClientCAs whoever
	// vouches for clients' certificates.
	TLS *tls.Config
	// Principals, unless empty, turns access control on: nobody else may call.
	Principals []Principal
	// Insecure allows listening beyond loopback without TLS or access control.
	Insecure bool
	// AllowHosts are further names by which a loopback listener may be called,
	// such as that of a proxy in front of it.
	AllowHosts []string

	// DataDir is where the embedded etcd keeps its data.
	DataDir string
	// EtcdListen is a TCP address at which etcdctl can reach the embedded etcd.
	// It cannot go with Principals. Default: a Unix socket in DataDir that only
	// this user can open.
	EtcdListen string
	// EtcdQuota limits the embedded etcd's database, in bytes. Default: 2 GiB.
	EtcdQuota int64

	// Etcd lists the endpoints of a cluster to use in place of the embedded etcd.
	Etcd []string
	// EtcdTLS is nil for plain connections to the cluster.
	EtcdTLS *tls.Config
	// EtcdUser and EtcdPassword are for etcd's own authentication.
	EtcdUser, EtcdPassword string
	// Root is the prefix of every key. Default: "/distattr/".
	Root string

	// CacheBytes bounds the estimated memory of cached versions. Default: 1 GiB.
	CacheBytes int64
	// MaxWatchers limits watches and long polls. Default: 100,000.
	MaxWatchers int
	// MaxPlanning limits the calls that plan, running or waiting for a core.
	// Reads and writes each have so many. Default: 64.
	MaxPlanning int
	// Budget multiplies the work and memory that each call may take, which
	// docs/limits.md states. It is at most a million. Default: 1.
	Budget float64

	// Viewer, if set, answers every path that the server does not, "/" among
	// them. It is open to all, so it must fetch its data through the API.
	// The function Viewer returns the one that distattrd serve has.
	Viewer http.Handler
	// Log receives structured logs. Default: none.
	Log *slog.Logger
}

// A Server is running from Start until Shutdown.
type Server struct {
	url, etcdctl string
	log          *slog.Logger
	http         *http.Server
	service      *service
	failed       chan error
	// closers run last to first, after the calls have drained.
	closers []func()
	stopped sync.Once
}

// Start opens the store and begins to serve. ctx bounds only the start.
func Start(ctx context.Context, c Config) (_ *Server, err error) {
	c.Listen = cmp.Or(c.Listen, "127.0.0.1:7420")
	c.Root = strings.TrimSuffix(cmp.Or(c.Root, store.DefaultRoot), "/") + "/"
	c.Log = cmp.Or(c.Log, slog.New(slog.DiscardHandler))
	if (c.DataDir == "") == (len(c.Etcd) == 0) {
		return nil, errors.New("give either a data folder for the embedded etcd (--data-dir) " +
			"or a cluster's endpoints (--etcd)")
	}
	if c.EtcdQuota < 0 || c.CacheBytes < 0 || c.MaxWatchers < 0 || c.MaxPlanning < 0 {
		return nil, errors.New("a quota or limit cannot be negative")
	}
	if !(c.Budget >= 0 && c.Budget <= 1e6) {
		return nil, fmt.Errorf("the budget is %v times the usual; want more than 0, and at most a million", c.Budget)
	}
	access, err := newAccess(&c)
	if err != nil {
		return nil, err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", c.Listen)
	if err != nil {
		return nil, err
	}
	s := &Server{log: c.Log, failed: make(chan error, 1), closers: []func(){func() { listener.Close() }}}
	defer func() {
		if err != nil {
			s.close()
		}
	}()

	c.Budget = cmp.Or(c.Budget, 1)
	svc := &service{
		log:         c.Log,
		access:      access,
		answers:     newCache[answerKey, []byte](answerCacheBytes),
		budgetScale: c.Budget,
		reads:       newLane("reads", &c, readBytes),
		writes:      newLane("writes", &c, writeBytes),
	}
	s.service = svc
	svc.store, err = s.openStore(ctx, &c)
	if err != nil {
		return nil, err
	}
	svc.jobs = newJobs(svc.store, c.Log)
	s.closers = append(s.closers, svc.jobs.close)
	svc.metrics = newMetrics(svc)
	svc.versions = newVersions(svc, cmp.Or(c.CacheBytes, 1<<30))

	// No write timeout: it would cut watches short. Pings find dead peers.
	s.http = &http.Server{
		Handler:   svc.routes(c.Viewer),
		Protocols: new(http.Protocols),
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: 1000,
			SendPingTimeout:      time.Minute,
			WriteByteTimeout:     time.Minute,
		},
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       5 * time.Minute,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(c.Log.Handler(), slog.LevelWarn),
	}
	s.http.Protocols.SetHTTP1(true)
	s.http.Protocols.SetHTTP2(true)
	s.http.Protocols.SetUnencryptedHTTP2(true)
	s.url = "http://" + listener.Addr().String()
	serve := s.http.Serve
	if c.TLS != nil {
		s.url = "https://" + listener.Addr().String()
		s.http.TLSConfig = c.TLS.Clone()
		if c.TLS.ClientCAs != nil && c.TLS.ClientAuth == tls.NoClientCert {
			s.http.TLSConfig.ClientAuth = tls.VerifyClientCertIfGiven
		}
		serve = func(l net.Listener) error { return s.http.ServeTLS(l, "", "") }
	}
	go func() {
		if err := serve(listener); !errors.Is(err, http.ErrServerClosed) {
			s.failed <- err
		}
	}()
	return s, nil
}

func (s *Server) openStore(ctx context.Context, c *Config) (*store.Store, error) {
	opts := store.Options{Root: c.Root, Log: c.Log, NotReady: s.service.interrupts.fire, AgentBytes: c.EtcdQuota / 4}
	endpoints := strings.Join(c.Etcd, ",")
	var etcd *clientv3.Client
	if c.DataDir != "" {
		e, err := store.Embed(ctx, store.EmbedOptions{
			Dir:    c.DataDir,
			Listen: cmp.Or(c.EtcdListen, "unix"),
			Quota:  c.EtcdQuota,
			Log:    c.Log,
		})
		if err != nil {
			return nil, err
		}
		s.closers = append(s.closers, e.Close)
		etcd, endpoints, opts.Reclaim = e.Client, e.Endpoint, e.Reclaim
	} else {
		var err error
		etcd, err = store.Dial(ctx, store.Cluster{
			Endpoints: c.Etcd,
			TLS:       c.EtcdTLS,
			User:      c.EtcdUser,
			Password:  c.EtcdPassword,
		})
		if err != nil {
			return nil, err
		}
		s.closers = append(s.closers, func() { etcd.Close() })
	}
	st, err := store.Open(ctx, etcd, opts)
	if errors.Is(err, store.ErrUnavailable) {
		return nil, fmt.Errorf("%s: %w", endpoints, err)
	} else if err != nil {
		return nil, err
	}
	s.closers = append(s.closers, st.Close)
	if endpoints != "" {
		s.etcdctl = fmt.Sprintf("etcdctl --endpoints %s get --prefix %s", shellWord(endpoints), shellWord(c.Root+"v1/"))
	}
	return st, nil
}

func shellWord(s string) string {
	if strings.Trim(s, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/:.,_-") == "" {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}

// URL returns the address that the server listens on, with its scheme.
func (s *Server) URL() string { return s.url }

// Etcdctl returns a shell command that prints what etcd holds. It is empty if
// the embedded etcd has no listener, its socket's path being too long.
func (s *Server) Etcdctl() string { return s.etcdctl }

// Failed delivers an error if the server stops serving of its own accord.
func (s *Server) Failed() <-chan error { return s.failed }

// Shutdown stops taking calls, tells watchers to go elsewhere, and waits for
// the other calls to finish. If ctx ends first it cuts them off, and returns
// ctx's error. Either way the server has stopped when it returns.
func (s *Server) Shutdown(ctx context.Context) (err error) {
	s.stopped.Do(func() {
		s.service.draining.Store(true)
		s.service.interrupts.fire()
		err = s.http.Shutdown(ctx)
		if err != nil {
			s.http.Close()
		}
		s.close()
	})
	return err
}

func (s *Server) close() {
	for i := len(s.closers) - 1; i >= 0; i-- {
		s.closers[i]()
	}
}
