package server_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/anishathalye/porcupine"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

var (
	faultCount = flag.Int("faults", 6, "how many faults TestFaults injects")
	faultSeed  = flag.Uint64("seed", 1, "the seed of TestFaults")
)

// startCluster returns three etcd members and two servers, joined by links.
func startCluster(t *testing.T) (members, servers []*process) {
	var cluster []string
	for i := range 3 {
		members = append(members, &process{
			child: child{Member: fmt.Sprint("m", i), Dir: t.TempDir(), Listen: freeAddr(), PeerListen: freeAddr()},
		})
	}
	for _, m := range members {
		m.PeerURL = link(t, m.PeerListen, m, func(first []byte) *process {
			// Members give their own URL in a header.
			for _, other := range members {
				if other != m && bytes.Contains(first, []byte(other.PeerURL)) {
					return other
				}
			}
			return nil
		})
		cluster = append(cluster, m.Member+"=http://"+m.PeerURL)
	}
	for _, m := range members {
		m.Cluster = strings.Join(cluster, ",")
		m.launch(t)
	}
	for range 2 {
		s := &process{child: child{Listen: freeAddr()}}
		for _, m := range members {
			// A member that is cut off from its peers can still be asked, and must not answer stale.
			s.Etcd = append(s.Etcd, link(t, m.Listen, s, func([]byte) *process { return nil }))
		}
		servers = append(servers, s.launch(t))
	}
	for _, s := range servers {
		s.awaitListening(t)
	}
	return members, servers
}

// A call is one operation on one program, with its outcome.
type call struct {
	name, kind string
	// arg is a put's condition, or the version to activate.
	arg            int64
	refused        bool
	latest, active int64
}

type headState struct{ latest, active int64 }

var headModel = porcupine.Model{
	Partition: func(history []porcupine.Operation) (parts [][]porcupine.Operation) {
		for _, name := range faultPrograms {
			parts = append(parts, slices.DeleteFunc(slices.Clone(history), func(op porcupine.Operation) bool {
				return op.Input.(call).name != name
			}))
		}
		return parts
	},
	Init: func() any { return headState{} },
	Step: func(state, input, _ any) (bool, any) {
		s, c := state.(headState), input.(call)
		switch admitted := c.arg == client.Any || c.arg == s.latest; {
		case c.kind == "start":
			return true, headState{c.latest, c.active}
		case c.kind == "head":
			return c.latest == s.latest && c.active == s.active, s
		case c.kind == "get":
			return c.active == s.active, s
		case c.kind == "put" && c.refused:
			return !admitted, s
		case c.kind == "put":
			return admitted && c.latest == s.latest+1, headState{c.latest, c.latest}
		case c.refused: // Only a version that could have been pruned may be missing.
			return c.name == "large" && c.arg != s.latest && c.arg != s.active, s
		}
		return c.arg <= s.latest, headState{s.latest, c.arg}
	},
}

// The versions of "small" are all kept. Those of "large" take several
// transactions, share a few graphs, and are pruned and collected all the time.
var faultPrograms = []string{"small", "large"}

type workload struct {
	t      *testing.T
	begun  time.Time
	graphs []*program.Program
	stamps atomic.Int64

	mu      sync.Mutex
	history []porcupine.Operation
	// acked and seen give, by program and version, the stamp that was written and read.
	acked, seen map[client.Ref]string
}

func (w *workload) record(c call, do func(c *call) error, refusal error) call {
	start := time.Since(w.begun)
	err := do(&c)
	c.refused = err != nil
	if c.refused && !errors.Is(err, refusal) {
		w.t.Errorf("%+v: %v", c, err)
		return c
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.history = append(w.history, porcupine.Operation{Input: c, Call: int64(start), Return: int64(time.Since(w.begun))})
	return c
}

func (w *workload) note(table map[client.Ref]string, name string, version int64, stamp string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if old, ok := table[client.Ref{Name: name, Version: version}]; ok && old != stamp {
		w.t.Errorf("%s version %d is both %s and %s", name, version, old, stamp)
	}
	table[client.Ref{Name: name, Version: version}] = stamp
}

// put stores a version whose plan file names its graph.
func (w *workload) put(ctx context.Context, c *client.Client, name string, ifVersion int64, rng *rand.Rand) {
	graph := 0
	if name == "large" {
		graph = 1 + rng.IntN(len(w.graphs)-1)
	}
	stamp := fmt.Sprintf("g%d_%d", graph, w.stamps.Add(1))
	done := w.record(call{name: name, kind: "put", arg: ifVersion}, func(op *call) error {
		res, err := c.Put(ctx, name, ifVersion, w.graphs[graph], &plan.Spec{Tensors: oneTensor(stamp).Tensors}, nil)
		op.latest = res.Version
		return err
	}, client.ErrConflict)
	if !done.refused {
		w.note(w.acked, name, done.latest, stamp)
	}
}

// read checks that a version is whole.
func (w *workload) read(ctx context.Context, c *client.Client, name string, version int64) (int64, error) {
	p, version, err := c.Plan(ctx, name, version)
	if err != nil {
		return 0, err
	}
	stamp := p.Spec().Tensors[0].Name
	if want := w.graphs[stamp[1]-'0'].Ops[1].Attrs["data"]; !bytes.Equal(want.([]byte), p.Graph().Program().Ops[1].Attrs["data"].([]byte)) {
		w.t.Errorf("%s version %d mixes %s with another graph", name, version, stamp)
	}
	w.note(w.seen, name, version, stamp)
	return version, nil
}

func (w *workload) head(ctx context.Context, c *client.Client, name string) call {
	return w.record(call{name: name, kind: "head"}, func(op *call) error {
		h, err := c.Head(ctx, name)
		op.latest, op.active = h.Latest, h.Active
		return err
	}, nil)
}

// check verifies the history so far, and begins a new one. No call may be under way.
func (w *workload) check(ctx context.Context, c *client.Client) (operations int) {
	var next []porcupine.Operation
	for _, name := range faultPrograms {
		last := w.head(ctx, c, name)
		last.kind = "start"
		next = append(next, porcupine.Operation{Input: last, Call: -2, Return: -1})
	}
	operations = len(w.history)
	if result := porcupine.CheckOperationsTimeout(headModel, w.history, time.Minute); result != porcupine.Ok {
		w.t.Errorf("the history of %d operations is not linearizable: %s", operations, result)
	}
	w.history = next
	return operations
}

func (w *workload) step(ctx context.Context, c *client.Client, name string, rng *rand.Rand) {
	head := w.head(ctx, c, name)
	switch choice := rng.IntN(10); {
	case choice < 3:
		w.put(ctx, c, name, head.latest, rng)
	case choice < 6:
		w.put(ctx, c, name, client.Any, rng)
	case choice < 7:
		w.record(call{name: name, kind: "activate", arg: max(1, head.latest-rng.Int64N(3))},
			func(op *call) error { return c.Activate(ctx, name, op.arg) }, client.ErrNotFound)
	default:
		w.record(call{name: name, kind: "get"}, func(op *call) (err error) {
			op.active, err = w.read(ctx, c, name, client.Active)
			return err
		}, nil)
	}
	if name == "large" {
		if _, err := c.Service().Prune(ctx, &pb.PruneRequest{Name: name, Keep: 1}); err != nil {
			w.t.Errorf("prune: %v", err)
		}
	}
}

// inject applies one fault, and undoes it after a while. Every six in a row
// cover each kind on both a member and a server.
func inject(t *testing.T, i int, rng *rand.Rand, members, servers []*process) {
	group := [][]*process{members, servers}[i%2]
	p, length := group[rng.IntN(len(group))], time.Duration(100+rng.IntN(2400))*time.Millisecond
	if rng.IntN(12) == 0 {
		length *= 5 // Long enough for pings and probes to give up.
	}
	switch i % 3 {
	case 0:
		p.kill()
		time.Sleep(length / 2)
		p.start()
	case 1:
		must(0, p.cmd.Process.Signal(syscall.SIGSTOP))
		time.Sleep(length)
		must(0, p.cmd.Process.Signal(syscall.SIGCONT))
	case 2:
		p.cut.Store(true)
		time.Sleep(length)
		p.cut.Store(false)
	}
}

// checkEvery is how many faults go into one history. The checker's memory grows
// with the square of its length.
const checkEvery = 25

func TestFaults(t *testing.T) {
	if testing.Short() {
		t.Skip("it starts five processes")
	}
	t.Logf("seed %d", *faultSeed)
	members, servers := startCluster(t)
	connectAll := func() *client.Client {
		return dial(t, servers[0].url()+","+servers[1].url(), client.Options{Patience: 5 * time.Minute})
	}
	ctx, rng := t.Context(), rand.New(rand.NewPCG(*faultSeed, 0))
	w := &workload{t: t, begun: time.Now(), acked: map[client.Ref]string{}, seen: map[client.Ref]string{}}
	for i, size := range []int{10, 1300 << 10, 1300 << 10, 2200 << 10} {
		data := make([]byte, size)
		must(rand.NewChaCha8([32]byte{byte(i)}).Read(data))
		w.graphs = append(w.graphs, mul())
		w.graphs[i].Ops[1].Set("data", data)
	}

	var workers, watchers sync.WaitGroup
	var quit atomic.Bool
	var heard [4]atomic.Int64
	watching, stopWatching := context.WithCancel(ctx)
	defer watchers.Wait()
	defer stopWatching()
	defer workers.Wait()
	defer quit.Store(true)
	for i := range heard {
		c, name := connectAll(), faultPrograms[i%2]
		watchers.Go(func() {
			for e, err := range c.Watch(watching, name, 0) {
				if err != nil && watching.Err() == nil {
					t.Errorf("watch: %v", err)
				} else if e.Kind == "committed" && heard[i].Swap(e.Version)+1 != e.Version {
					t.Errorf("a watcher of %s skipped or repeated a version before %d", name, e.Version)
				}
			}
		})
	}
	for _, name := range faultPrograms {
		w.put(ctx, connectAll(), name, 0, rng)
	}
	// pause is held for reading during each step, and for writing while histories are checked.
	var pause sync.RWMutex
	var started uint64
	work := func(restMillis int, step func(*rand.Rand)) {
		started++
		rng := rand.New(rand.NewPCG(*faultSeed, started))
		workers.Go(func() {
			for !quit.Load() && !t.Failed() {
				pause.RLock()
				step(rng)
				pause.RUnlock()
				time.Sleep(time.Duration(rng.IntN(restMillis)) * time.Millisecond)
			}
		})
	}
	for i := range 6 {
		c, name := connectAll(), faultPrograms[i/4]
		work(200, func(rng *rand.Rand) { w.step(ctx, c, name, rng) })
	}
	// One client stays with each server, so that both are sure to be used.
	lives, patient := newLifeWorkload(t), client.Options{Patience: 5 * time.Minute}
	mixed := []*client.Client{dial(t, servers[0].url(), patient), dial(t, servers[1].url(), patient), connectAll()}
	must(0, restore(t, mixed[0], lives.backups[0].file))
	lives.add(lifeCall{kind: "restore", life: lives.backups[0].life}, -2, -1)
	for _, c := range mixed {
		work(100, func(rng *rand.Rand) { lives.step(ctx, c, rng) })
	}
	work(400, func(rng *rand.Rand) { lives.replace(ctx, mixed, rng) })
	work(2000, func(*rand.Rand) { wantNoDamage(t, mixed[2], reborn, "large") })

	operations := 0
	for i := 1; i <= *faultCount && !t.Failed(); i++ {
		// Each fault strikes a system that is at work again.
		before := w.stamps.Load()
		eventually(t, "writes go on", func() bool { return w.stamps.Load() >= before+5 || t.Failed() })
		inject(t, i-1, rng, members, servers)
		if i == *faultCount {
			quit.Store(true)
			workers.Wait()
		}
		if i%checkEvery == 0 || i == *faultCount {
			pause.Lock()
			operations += w.check(ctx, mixed[2]) + lives.check(ctx, mixed[2])
			pause.Unlock()
			t.Logf("%d faults, %d operations, after %v", i, operations, time.Since(w.begun).Round(time.Second))
		}
	}
	quit.Store(true)
	workers.Wait()

	// A new server has nothing cached, so it shows what etcd holds.
	fresh := dial(t, start(t, server.Config{Etcd: servers[0].Etcd}).URL())
	for i, name := range faultPrograms {
		var acked int64
		for ref := range w.acked {
			if ref.Name == name {
				acked++
			}
		}
		kept := must(fresh.History(ctx, name))
		if kept[0].Version != acked || name == "small" && int64(len(kept)) != acked {
			t.Errorf("%s: %d commits were acknowledged; the latest is %d, and %d are kept", name, acked, kept[0].Version, len(kept))
		}
		for _, c := range kept {
			if _, err := w.read(ctx, fresh, name, c.Version); err != nil {
				t.Error(err)
			}
		}
		eventually(t, "every watcher has the last version", func() bool {
			return heard[i].Load() == kept[0].Version && heard[i+2].Load() == kept[0].Version
		})
		t.Logf("%s: %d versions", name, acked)
	}
	for ref, stamp := range w.seen {
		if w.acked[ref] != stamp {
			t.Errorf("%+v was acknowledged as %q and read as %q", ref, w.acked[ref], stamp)
		}
	}
	wantNoDamage(t, fresh, "")
	t.Logf("%s: %v", reborn, lives.counts)
}

// wantNoDamage allows for a restore whose server was killed, which the collector undoes.
func wantNoDamage(t *testing.T, c *client.Client, names ...string) {
	for _, name := range names {
		res, err := c.StoreService().Verify(t.Context(), &pb.VerifyRequest{Name: name})
		if err != nil && connect.CodeOf(err) != connect.CodeNotFound {
			t.Errorf("verify: %v", err)
		}
		for _, d := range res.GetDamaged() {
			if len(d.Problems) > 1 || !strings.Contains(d.Problems[0], "restore was interrupted") {
				t.Errorf("verify: %v", d)
			}
		}
	}
}

func TestHeadModelRejectsAStaleRead(t *testing.T) {
	if porcupine.CheckOperations(headModel, []porcupine.Operation{
		{Input: call{name: "small", kind: "put", latest: 1}, Call: 0, Return: 1},
		{Input: call{name: "small", kind: "head"}, Call: 2, Return: 3},
	}) {
		t.Error("the model accepts a read that misses a finished write")
	}
}
