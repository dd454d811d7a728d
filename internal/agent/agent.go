// Package agent keeps some ranks of a stored program in device memory, filled
// from a checkpoint, and hands them to workers.
//
// One goroutine places versions. Others follow the server, report to it and
// serve workers, so that none of those waits on another.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/attach"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// Config says what an agent holds, and where.
type Config struct {
	Client *client.Client
	Name   string
	// Ranks lists process ids. Without them the agent takes group NodeRank of
	// the plan's ranks, in groups of RanksPerNode, or else of one for each device.
	Ranks                  []int
	NodeRank, RanksPerNode int
	// Device is "cuda", "host" or "auto". Driver is a library in place of the system's.
	Device, Driver string
	// Devices has the ordinal of each rank's device. Default: 0, 1, 2 and so on.
	Devices []int
	// MemoryLimit is per device; 0 is none.
	MemoryLimit int64
	// GraphRegion allocates that region too.
	GraphRegion bool
	// Weights is the path of a checkpoint, or empty.
	Weights string
	// Version is one to stay on, or client.Active or client.Latest to follow.
	Version int64
	// Once returns as soon as a version is ready.
	Once      bool
	SocketDir string
	// TTL is how long the claim outlives the agent. Default: 10 seconds.
	TTL time.Duration
	// Metrics, if set, answers GET /metrics once the devices are open.
	Metrics net.Listener
	// Log gets warnings, and Events each change of state, one at a time. Both are required.
	Log    *slog.Logger
	Events func(client.Report)
}

// The states of a report.
const (
	stateLoading = "loading"
	stateWaiting = "waiting"
	stateReady   = "ready"
	stateFailed  = "failed"
)

// A failed version is tried again after a pause that doubles.
const firstPause, longestPause = 2 * time.Second, time.Minute

type agent struct {
	Config
	managers map[int]*gpu.Manager
	// devices has the manager of each of Ranks.
	devices []*gpu.Manager
	jobs    int
	// placed says that some version has been ready.
	placed bool

	mu sync.Mutex
	// changed is closed and replaced after any change to the fields below.
	changed chan struct{}
	// wanted is the version to hold, or 0 for none. current is whole, or nil.
	wanted  int64
	current *holding
	// retired lists earlier holdings that workers are still attached to.
	retired []*holding
	// draining keeps new workers off current, whose memory is wanted.
	draining bool
	report   client.Report
}

// Run holds the ranks until ctx ends. It fails if the first version cannot be
// placed, or the claim is lost; any later failure leaves the old version in place.
func Run(ctx context.Context, c Config) (err error) {
	a := &agent{Config: c, changed: make(chan struct{})}
	a.TTL, a.SocketDir = cmp.Or(a.TTL, 10*time.Second), attach.Dir(a.SocketDir)
	b, err := openBackend(&a.Config)
	if err != nil {
		return err
	}
	outer := ctx
	ctx, stop := context.WithCancelCause(ctx)
	var background, serving sync.WaitGroup
	var listeners []*attach.Listener
	var claim *client.Claim
	defer func() {
		if cause := context.Cause(ctx); outer.Err() != nil && !a.Once {
			err = nil
		} else if cause != nil {
			err = cause
		}
		stop(nil)
		background.Wait()
		a.leave(claim)
		for _, l := range listeners {
			err = errors.Join(err, l.Close())
		}
		serving.Wait()
		err = errors.Join(err, closeManagers(a.managers))
	}()

	first, version, err := a.firstPlan(ctx, &background, stop)
	if err != nil {
		return err
	}
	if err := a.assign(b, first); err != nil {
		return err
	}
	if a.Metrics != nil {
		defer a.serveMetrics()()
	}
	for _, rank := range a.Ranks {
		l, err := attach.Listen(a.SocketDir, a.Name, rank)
		if err != nil {
			return err
		}
		listeners = append(listeners, l)
	}
	if claim, err = a.claim(ctx, listeners); err != nil {
		return err
	}
	a.announce(version, stateLoading, "")
	background.Go(func() { stop(a.keepReporting(ctx, claim)) })
	for i, l := range listeners {
		serving.Go(func() { a.accept(ctx, l, a.Ranks[i], &serving) })
	}
	return a.follow(ctx, first, version)
}

// firstPlan starts to watch the program, and returns its first version to hold.
func (a *agent) firstPlan(ctx context.Context, background *sync.WaitGroup, stop func(error)) (*plan.Plan, int64, error) {
	if a.Once {
		p, version, err := a.Client.Plan(ctx, a.Name, a.Version)
		a.wanted = version
		return p, version, err
	}
	if a.Version > 0 {
		a.wanted = a.Version
	} else {
		background.Go(func() { stop(a.watch(ctx)) })
	}
	var version int64
	if err := a.await(ctx, func() bool { version = a.wanted; return version != 0 }); err != nil {
		return nil, 0, err
	}
	return a.Client.Plan(ctx, a.Name, version)
}

// watch keeps wanted up to date. Once it has begun, only ctx ends it.
func (a *agent) watch(ctx context.Context) error {
	for begun := false; ; {
		for event, err := range a.Client.Watch(ctx, a.Name, client.Latest) {
			if err != nil && (!begun || ctx.Err() != nil) {
				return err
			} else if err != nil || event.Head.Damage != "" {
				a.Log.Warn("cannot follow the program, so staying as is", "cause", cmp.Or(err, errors.New(event.Head.Damage)))
				continue
			}
			wanted := event.Head.Active
			if a.Version == client.Latest {
				wanted = event.Head.Latest
			}
			if event.Head.Deleted {
				wanted = 0
			}
			if !begun && wanted == 0 {
				a.Log.Info("waiting for the program to have an active version", "program", a.Name)
			}
			begun = true
			a.update(func() { a.wanted = wanted })
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(firstPause):
		}
	}
}

// assign settles the ranks, and opens their devices.
func (a *agent) assign(b backend, p *plan.Plan) (err error) {
	if a.Ranks == nil {
		n, all := cmp.Or(a.RanksPerNode, len(a.Devices), b.gpus), p.Ranks()
		if n == 0 {
			return errors.New("with host memory, --node-rank needs --ranks-per-node")
		}
		if nodes := (len(all)-1)/n + 1; a.NodeRank >= nodes {
			return fmt.Errorf("there is no node %d: at %d ranks each, the plan's %d ranks fill nodes 0 to %d", a.NodeRank, n, len(all), nodes-1)
		}
		a.Ranks = all[a.NodeRank*n : min(len(all), (a.NodeRank+1)*n)]
	}
	for i, rank := range a.Ranks {
		if _, err := p.Rank(rank); err != nil {
			return err
		}
		if slices.Contains(a.Ranks[:i], rank) {
			return fmt.Errorf("rank %d is named twice", rank)
		}
	}
	ordinals, err := b.ordinals(a.Devices, len(a.Ranks))
	if err != nil {
		return err
	}
	a.managers, err = b.managers(ordinals, a.MemoryLimit)
	for _, ordinal := range ordinals {
		a.devices = append(a.devices, a.managers[ordinal])
	}
	return err
}

// claim takes the ranks on the server. Holding their sockets proves that
// whoever held those before is dead, so its claim need not be waited out.
func (a *agent) claim(ctx context.Context, listeners []*attach.Listener) (*client.Claim, error) {
	for _, l := range listeners {
		if l.Predecessor != "" {
			// If this fails, so does the claim, with a better message.
			_, _ = a.Client.Service().ReleaseRanks(ctx, &pb.ReleaseRanksRequest{Name: a.Name, Agent: l.Predecessor})
		}
	}
	claim, err := a.Client.Claim(ctx, a.Name, a.Ranks, a.TTL)
	for i := 0; err == nil && i < len(listeners); i++ {
		err = listeners[i].Sign(claim.ID())
	}
	return claim, err
}

// follow places each wanted version in turn, starting with the given one.
func (a *agent) follow(ctx context.Context, p *plan.Plan, version int64) error {
	for pause := firstPause; ; {
		var err error
		if version != 0 && p == nil {
			p, _, err = a.Client.Plan(ctx, a.Name, version)
		}
		if version == 0 {
			a.update(func() { a.replaceCurrent(nil) })
			a.announce(0, stateWaiting, "the program has no active version")
		} else if err == nil {
			err = a.place(ctx, p, version)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		patience, cancel := context.WithCancel(ctx)
		if err != nil && !errors.Is(err, errSuperseded) {
			cancel()
			if a.announce(version, stateFailed, err.Error()); !a.placed || errors.Is(err, gpu.ErrBroken) {
				return fmt.Errorf("version %d: %w", version, err)
			}
			patience, cancel = context.WithTimeout(ctx, pause)
			pause = min(2*pause, longestPause)
		} else if a.Once {
			cancel()
			return nil
		}
		tried := version
		if a.await(patience, func() bool { version = a.wanted; return version != tried || errors.Is(err, errSuperseded) }) == nil {
			p, pause = nil, firstPause
		}
		cancel()
	}
}

// update changes the shared state, and wakes those who await it.
func (a *agent) update(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
	close(a.changed)
	a.changed = make(chan struct{})
}

// await returns once done, which runs under the lock, is true.
func (a *agent) await(ctx context.Context, done func() bool) error {
	for {
		a.mu.Lock()
		ok, changed := done(), a.changed
		a.mu.Unlock()
		if ok {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
