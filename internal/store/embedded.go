package store

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// DefaultQuota is etcd's own.
const DefaultQuota = 2 << 30

// EmbedOptions configures Embed.
type EmbedOptions struct {
	// Dir holds the data. It is created if need be.
	Dir string
	// Listen is where etcdctl can connect: HOST:PORT, "unix" for a socket in a
	// folder of Dir that only this user can enter, or empty for nowhere.
	Listen string
	// Quota limits the database, in bytes. Default: DefaultQuota.
	Quota int64
	// Log receives etcd's errors. Default: discard.
	Log *slog.Logger
}

// Embedded is a single etcd member inside this process. It compacts and
// defragments itself.
type Embedded struct {
	// Client calls the member directly.
	Client *clientv3.Client
	// Endpoint is for etcdctl, or empty.
	Endpoint string

	etcd       *embed.Etcd
	lock       *fileutil.LockedFile
	quota      int64
	reclaiming sync.Mutex
	logLevel   zap.AtomicLevel
	stop       context.CancelFunc
	done       sync.WaitGroup
}

// A Unix socket's path must fit sockaddr_un.
const maxSocketPath = 103

// Embed starts a member and waits until it serves.
func Embed(ctx context.Context, opts EmbedOptions) (_ *Embedded, err error) {
	if opts.Quota == 0 {
		opts.Quota = DefaultQuota
	}
	if opts.Log == nil {
		opts.Log = slog.New(slog.DiscardHandler)
	}
	dir, err := filepath.Abs(filepath.Join(opts.Dir, "etcd"))
	if err != nil {
		return nil, err
	}
	if err := firstError(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700)); err != nil {
		return nil, fmt.Errorf("data folder: %w", err)
	}
	e := &Embedded{quota: opts.Quota, logLevel: zap.NewAtomicLevelAt(zap.ErrorLevel)}
	// Without this a second server would wait for the database in silence.
	e.lock, err = fileutil.TryLockFile(filepath.Join(opts.Dir, "lock"), os.O_WRONLY|os.O_CREATE, 0o600)
	if errors.Is(err, fileutil.ErrLocked) {
		return nil, fmt.Errorf("data folder %s is in use by another server; stop that one or choose another folder",
			opts.Dir)
	} else if err != nil {
		return nil, fmt.Errorf("data folder: %w", err)
	}
	defer func() {
		if err != nil {
			e.lock.Close()
		}
	}()

	cfg := embed.NewConfig()
	cfg.Dir = dir
	cfg.ListenPeerUrls, cfg.ListenClientUrls = nil, nil
	switch socket := filepath.Join(dir, "etcd.sock"); {
	case opts.Listen == "unix" && len(socket) <= maxSocketPath:
		cfg.ListenClientUrls = []url.URL{{Scheme: "unix", Path: socket}}
		e.Endpoint = "unix://" + socket
	case opts.Listen != "" && opts.Listen != "unix":
		cfg.ListenClientUrls = []url.URL{{Scheme: "http", Host: opts.Listen}}
	}
	// The JSON gateway would let any web page reach the keys.
	cfg.EnableGRPCGateway = false
	cfg.TickMs, cfg.ElectionMs = 10, 100
	cfg.QuotaBackendBytes = opts.Quota
	cfg.AutoCompactionMode, cfg.AutoCompactionRetention = "periodic", "10m"
	// Raft keeps this many entries in memory, and ours reach a megabyte.
	cfg.SnapshotCount, cfg.SnapshotCatchUpEntries = 256, 16
	cfg.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.New(zapcore.NewCore(
		zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "message", ConsoleSeparator: " "}),
		zapcore.AddSync(logWriter{opts.Log}), e.logLevel)))
	e.etcd, err = embed.StartEtcd(cfg)
	if err != nil {
		return nil, fmt.Errorf("embedded etcd: %w", err)
	}
	select {
	case <-e.etcd.Server.ReadyNotify():
	case err = <-e.etcd.Err():
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		e.etcd.Close()
		return nil, fmt.Errorf("embedded etcd: %w", err)
	}
	if e.Endpoint == "" && len(e.etcd.Clients) > 0 {
		e.Endpoint = e.etcd.Clients[0].Addr().String()
	}
	e.Client = v3client.New(e.etcd.Server)

	tidy := func(ctx context.Context) {
		if err := e.Reclaim(ctx); err != nil && ctx.Err() == nil {
			opts.Log.Warn("reclaiming etcd's space failed", "error", err)
		}
	}
	tidy(ctx) // The quota may have been raised since the alarm went off.
	background, stop := context.WithCancel(context.WithoutCancel(ctx))
	e.stop = stop
	e.done.Go(func() {
		for sleep(background, time.Minute) {
			tidy(background)
		}
	})
	return e, nil
}

type logWriter struct{ log *slog.Logger }

func (w logWriter) Write(p []byte) (int, error) {
	line, level := strings.TrimSpace(string(p)), slog.LevelError
	// A new member says this before its first commit, and then tries again.
	if strings.Contains(line, "missing term information") {
		level = slog.LevelDebug
	}
	w.log.Log(context.Background(), level, "embedded etcd", "error", line)
	return len(p), nil
}

// Reclaim defragments the database if it is mostly holes. If it is near its
// quota, Reclaim first drops etcd's history, and lifts the alarm if it can.
func (e *Embedded) Reclaim(ctx context.Context) error {
	e.reclaiming.Lock()
	defer e.reclaiming.Unlock()
	alarms, err := e.Client.AlarmList(ctx)
	if err != nil {
		return err
	}
	db := e.etcd.Server.Backend()
	alarmed, compacted := len(alarms.Alarms) > 0, false
	if alarmed || db.Size() > e.quota/10*8 {
		_, err := e.Client.Compact(ctx, e.etcd.Server.KV().Rev(), clientv3.WithCompactPhysical())
		if err != nil && !errors.Is(err, rpctypes.ErrCompacted) {
			return err
		}
		compacted = err == nil
		// Freed pages count as free only after a later commit.
		db.ForceCommit()
	}
	holes := db.Size() - db.SizeInUse()
	// Pages that an open read can still see do not count as holes, so a full database does not go by those alone.
	mayRecover := alarmed && (compacted || holes > db.Size()/100)
	if mayRecover || holes > max(db.Size()/2, 64<<20) {
		// The in-process client panics in its Defragment.
		if err := e.etcd.Server.Defragment(); err != nil {
			return err
		}
	}
	if alarmed && db.Size() < e.quota {
		_, err = e.Client.AlarmDisarm(ctx, &clientv3.AlarmMember{})
	}
	return err
}

// Close stops the member.
func (e *Embedded) Close() {
	e.stop()
	e.done.Wait()
	// etcd reports the closing of its own listeners as errors.
	e.logLevel.SetLevel(zap.FatalLevel)
	e.Client.Close()
	e.etcd.Close()
	e.lock.Close()
}
