// Package agent keeps some ranks of a stored program in device memory, and
// hands them to workers. All that it offers under one version is one state of
// the weights.
//
// One goroutine stages versions and takes part in the rounds through which a
// job's agents change together (docs/rounds.md). Others follow the server,
// report to it and serve workers, so that none of those waits on another.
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
	"sync/atomic"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/attach"
	"github.com/distattr/distattrd/internal/peer"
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
	// Weights is the path of a checkpoint, and SaveDir the folder for saves. Either may be empty.
	Weights, SaveDir string
	// Version is one to stay on, or client.Active or client.Latest to follow.
	Version int64
	// Once returns as soon as a version is ready.
	Once      bool
	SocketDir string
	// TTL is how long the claim outlives the agent. The agent's other limits on
	// waiting are multiples of it. Default: 10 seconds.
	TTL time.Duration
	// Metrics, if set, answers GET /metrics once the devices are open.
	Metrics net.Listener
	// Peers, if set, serves other agents, who reach it at PeerAddress. PeerTLS encrypts that.
	Peers       net.Listener
	PeerAddress string
	PeerTLS     bool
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

type agent struct {
	Config
	id       string
	managers map[int]*gpu.Manager
	// devices has the manager of each of Ranks.
	devices map[int]*gpu.Manager
	// spare is host memory that does not count against MemoryLimit. It holds versions for which the
	// devices have no room yet (parked ones), and shards that are being compared with the
	// checkpoint.
	spare       *gpu.Manager
	lender      peer.Lender
	certificate []byte
	// copiedBytes counts what the ranks have received from running weights.
	copiedBytes atomic.Int64

	// Only the goroutine that stages versions uses the fields in this group.
	allocations int
	// placed says that some version has been ready.
	placed     bool
	downloaded version
	failure    failure
	// joined has the ids of the rounds that the agent has taken part in.
	joined map[string]bool
	// notice says why the last reload or save failed.
	notice string

	mu sync.Mutex
	// changed is closed and replaced after any change to the fields below, or to what they lead to.
	changed chan struct{}
	catalog catalog
	// job is nil until the server has answered.
	job *pb.Job
	// outOfTouch says that the claim has probably expired.
	outOfTouch bool
	// displaced says that the server's last answer was that another agent has claimed some of the ranks.
	displaced bool
	status    status
	vote      *pb.Vote
	// waiting holds the requests of workers that have yet to get memory.
	waiting map[*pb.AttachRequest]bool
	// Only the goroutine that stages changes current and next, so it reads them without the lock.
	current *holding
	next    *staging
	// retired lists the earlier holdings that workers are still attached to, newest first.
	retired []*holding
	// freeing counts the released holdings whose memory is not yet free.
	freeing int
	// While draining is set, only workers that ask for the old version by number may attach. While
	// sealed is set, none may.
	draining, sealed bool
}

// Run holds the ranks until ctx ends. It fails if the first version cannot be
// placed, or the claim is lost; any later failure leaves the old version in place.
func Run(ctx context.Context, c Config) (err error) {
	a := &agent{
		Config:  c,
		changed: make(chan struct{}),
		waiting: map[*pb.AttachRequest]bool{},
		joined:  map[string]bool{},
	}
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
		a.awaitFreed(nil)
		err = errors.Join(err, closeManagers(a.managers), closeManager(a.spare))
	}()

	if !a.Once {
		background.Go(func() { stop(a.watch(ctx)) })
	}
	first, err := a.firstVersion(ctx)
	if err != nil {
		return err
	}
	if err := a.assign(b, first.plan); err != nil {
		return err
	}
	if a.Metrics != nil {
		defer a.serveMetrics()()
	}
	if a.Peers != nil {
		stopServing, err := a.servePeers()
		if err != nil {
			return err
		}
		defer stopServing()
	}
	for _, rank := range a.Ranks {
		l, err := attach.Listen(a.SocketDir, a.Name, rank)
		if err != nil {
			return err
		}
		listeners = append(listeners, l)
	}
	claim, err = a.claim(ctx, listeners)
	if err != nil {
		return err
	}
	a.id = claim.ID()
	a.announce(first.Commit, stateLoading, "")
	background.Go(func() { stop(a.keepReporting(ctx, claim)) })
	if a.Once {
		return a.placeOnce(ctx, first)
	}
	background.Go(func() { stop(a.followJob(ctx)) })
	for i, l := range listeners {
		serving.Go(func() { a.accept(ctx, l, a.Ranks[i], &serving) })
	}
	return a.follow(ctx)
}

// NodeSize returns how many ranks each node holds, given the number of GPUs on this one. With host
// memory that is 0, so the configuration must give the size.
func (c *Config) NodeSize(gpus int) (int, error) {
	n := cmp.Or(c.RanksPerNode, len(c.Devices), gpus)
	if n == 0 {
		return 0, errors.New("with host memory, --node-rank needs --ranks-per-node")
	}
	return n, nil
}

// assign decides which ranks the agent holds, and opens their devices.
func (a *agent) assign(b backend, p *plan.Plan) (err error) {
	if a.Ranks == nil {
		n, err := a.NodeSize(b.gpus)
		if err != nil {
			return err
		}
		all := p.Ranks()
		if nodes := (len(all)-1)/n + 1; a.NodeRank >= nodes {
			return fmt.Errorf("there is no node %d: at %d ranks each, the plan's %d ranks fill nodes 0 to %d",
				a.NodeRank, n, len(all), nodes-1)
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
	if err != nil {
		return err
	}
	a.devices = map[int]*gpu.Manager{}
	for i, rank := range a.Ranks {
		a.devices[rank] = a.managers[ordinals[i]]
	}
	spare, err := backend{}.managers([]int{0}, 0)
	a.spare = spare[0]
	return err
}

// claim claims the ranks on the server. This process holds their sockets, which proves that the
// agent that held them before is dead. That agent's claim is therefore released, without waiting
// for it to expire.
func (a *agent) claim(ctx context.Context, listeners []*attach.Listener) (*client.Claim, error) {
	for _, l := range listeners {
		if l.Predecessor != "" {
			// If the release fails, the claim below fails too, with a better message.
			_, _ = a.Client.Service().ReleaseRanks(ctx, &pb.ReleaseRanksRequest{Name: a.Name, Agent: l.Predecessor})
		}
	}
	claim, err := a.Client.Claim(ctx, a.Name, a.Ranks, a.TTL)
	for i := 0; err == nil && i < len(listeners); i++ {
		err = listeners[i].Sign(claim.ID())
	}
	return claim, err
}

// update changes the shared state, and wakes those who await it.
func (a *agent) update(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
	a.notify()
}

// notify wakes those who await a change. The caller has the lock.
func (a *agent) notify() {
	close(a.changed)
	a.changed = make(chan struct{})
}

// inspect runs look under the lock, and wakes nobody.
func (a *agent) inspect(look func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	look()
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
			return context.Cause(ctx)
		}
	}
}
