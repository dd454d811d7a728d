// Package store keeps versions of programs in etcd.
//
// A version is a few opaque blobs, a plan file, a table and a summary; the
// package knows nothing of what they mean. It holds no state that matters, so
// any number of Stores can share one cluster. docs/storage.md lists the keys
// and argues why commits and the collector cannot harm each other.
package store

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"log/slog"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Format is the storage format that this package reads and writes.
const Format = 1

// DefaultRoot is the prefix of every key unless Options names another.
const DefaultRoot = "/distattr/"

// Options configures Open. The zero value is ready to use.
type Options struct {
	// Root is the prefix of every key. Default: DefaultRoot.
	Root string
	// Log receives what background work has to say. Default: discard.
	Log *slog.Logger
	// CollectEvery is the time between collections. Default: 10 minutes.
	CollectEvery time.Duration
	// Patience is how long one etcd request is retried. Default: 20 seconds.
	Patience time.Duration
	// Reclaim returns the space of deleted keys to etcd's quota. It is nil for
	// a cluster that is not ours to compact.
	Reclaim func(context.Context) error
	// AgentBytes limits the agents' claims, reports and job records together.
	// One program may have half. Default: DefaultAgentBytes.
	AgentBytes int64
	// NotReady, if set, is called after each probe of etcd that fails.
	NotReady func()
}

// A Store is safe for concurrent use.
type Store struct {
	etcd *clientv3.Client
	opts Options
	keys keys
	hub  *hub

	// turns queues this process's writers of a name, which would otherwise
	// spend their time failing each other's compares.
	turns  [64]chan struct{}
	sound  soundBlobs
	usage  agentUsage
	health atomic.Pointer[error]

	stop context.CancelFunc
	done sync.WaitGroup
}

// Open checks that etcd answers and holds a format that we understand, then
// starts the watch and the collector. The caller still owns etcd.
func Open(ctx context.Context, etcd *clientv3.Client, opts Options) (*Store, error) {
	if opts.Root == "" {
		opts.Root = DefaultRoot
	}
	if !strings.HasSuffix(opts.Root, "/") {
		opts.Root += "/"
	}
	if opts.Log == nil {
		opts.Log = slog.New(slog.DiscardHandler)
	}
	if opts.CollectEvery == 0 {
		opts.CollectEvery = 10 * time.Minute
	}
	if opts.Patience == 0 {
		opts.Patience = 20 * time.Second
	}
	if opts.AgentBytes == 0 {
		opts.AgentBytes = DefaultAgentBytes
	}
	s := &Store{etcd: etcd, opts: opts, keys: keys(opts.Root), hub: newHub()}
	s.usage.turn = make(chan struct{}, 1)
	for i := range s.turns {
		s.turns[i] = make(chan struct{}, 1)
	}
	if err := s.checkFormat(ctx); err != nil {
		return nil, err
	}
	rev, err := s.relist(ctx)
	if err != nil {
		return nil, err
	}
	background, stop := context.WithCancel(context.WithoutCancel(ctx))
	s.stop = stop
	s.done.Go(func() { s.follow(background, rev) })
	s.done.Go(func() { s.probeLoop(background) })
	s.done.Go(func() { s.collectLoop(background) })
	return s, nil
}

// Close stops the background work and waits for it.
func (s *Store) Close() {
	s.stop()
	s.done.Wait()
}

// Ready returns nil if the latest probe of etcd, made every second, succeeded.
func (s *Store) Ready() error {
	if err := s.health.Load(); err != nil {
		return *err
	}
	return nil
}

// checkFormat marks an empty store with our format and refuses any other.
func (s *Store) checkFormat(ctx context.Context) error {
	key, ours := s.keys.format(), strconv.Itoa(Format)
	for {
		kv, _, err := s.getKey(ctx, key)
		if err != nil {
			return err
		}
		if kv == nil {
			if _, err := s.txn(ctx, []clientv3.Cmp{absent(key)}, clientv3.OpPut(key, ours)); err != nil {
				return err
			}
			continue
		}
		if string(kv.Value) == ours {
			return nil
		}
		if n, err := strconv.Atoi(string(kv.Value)); err == nil && n > Format {
			return errorf(ErrFormat,
				"the store under %s has format %d and this release reads format %d; run a newer distattrd",
				s.opts.Root, n, Format)
		}
		return errorf(ErrFormat, "%s holds %.40q, which is no storage format; this release writes %d",
			key, kv.Value, Format)
	}
}

// keys is a root, ending in a slash. Every name that its methods take has
// passed checkWord, so none holds a slash or can leave its prefix.
type keys string

func (k keys) format() string              { return string(k) + "v1/format" }
func (k keys) heads() string               { return string(k) + "v1/heads/" }
func (k keys) allVersions() string         { return string(k) + "v1/versions/" }
func (k keys) allTables() string           { return string(k) + "v1/tables/" }
func (k keys) requests() string            { return string(k) + "v1/requests/" }
func (k keys) pins() string                { return string(k) + "v1/pins/" }
func (k keys) blobs() string               { return string(k) + "blobs/" }
func (k keys) head(name string) string     { return k.heads() + name }
func (k keys) versions(name string) string { return k.allVersions() + name + "/" }
func (k keys) agents() string              { return string(k) + "v1/agents/" }
func (k keys) allReports() string          { return k.agents() + "reports/" }
func (k keys) allJobs() string             { return k.agents() + "jobs/" }
func (k keys) live(name string) string     { return k.agents() + "live/" + name + "/" }
func (k keys) reports(name string) string  { return k.allReports() + name + "/" }
func (k keys) jobs(name string) string     { return k.allJobs() + name + "/" }
func (k keys) blob(digest string) string   { return k.blobs() + digest + "/" }
func (k keys) used(digest string) string   { return k.blob(digest) + "used" }

func (k keys) version(name string, v int64) string {
	return fmt.Sprintf("%s%010d", k.versions(name), v)
}

// splitVersion is the inverse of version. The number is 0 if no version has that key.
func (k keys) splitVersion(key string) (name string, number int64) {
	name, digits, _ := strings.Cut(strings.TrimPrefix(key, k.allVersions()), "/")
	number, err := strconv.ParseInt(digits, 10, 64)
	if err != nil || number < 1 || k.version(name, number) != key {
		return name, 0
	}
	return name, number
}

func (k keys) tables(name, commit string) string {
	return k.allTables() + name + "/" + commit + "/"
}

// copyName is the key, among a version's tables, of the copy of its manifest.
const copyName = "manifest"

func (k keys) manifestCopy(name, commit string) string { return k.tables(name, commit) + copyName }

func (k keys) allRestores() string               { return string(k) + "v1/restores/" }
func (k keys) restore(name string) string        { return k.allRestores() + name + "/" }
func (k keys) restoreBegan(name string) string   { return k.restore(name) + "began" }
func (k keys) restoreRunning(name string) string { return k.restore(name) + "running" }

func (k keys) piece(digest string, i int) string {
	return fmt.Sprintf("%s%04d", k.blob(digest), i)
}

func (k keys) rank(name string, rank int64) string {
	return fmt.Sprintf("%sv1/agents/ranks/%s/%010d", k, name, rank)
}

var word = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$`)

func checkWord(what, s string) error {
	if !word.MatchString(s) {
		return errorf(ErrInvalid,
			"%s %.140q: want 1 to 128 letters, digits, '.', '_' or '-', starting with a letter or digit", what, s)
	}
	return nil
}

// CheckName reports whether name can name a program.
func CheckName(name string) error { return checkWord("program name", name) }

// CheckWord reports whether text, which is what, is spelt like a name.
func CheckWord(what, text string) error { return checkWord(what, text) }

// NewID returns a random identifier, fit for a request.
func NewID() string {
	var b [12]byte
	rand.Read(b[:])
	return hex.EncodeToString(b[:])
}
