package server_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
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

// TestFaults deletes this program all the time, and restores it from backups that
// have the same version numbers and different contents. Its model follows the
// contents, so it sees a read or an edit of the wrong version 2.
const reborn = "reborn"

const editable = 8

// A content is all that tells one version of reborn from another.
type content struct {
	// graph is the type of the program's op, and stamp the first declared tensor.
	graph, stamp string
	// edited has a bit for each of the tensors e0, e1 and so on that has an edit.
	edited uint8
}

func (c content) program() *program.Program {
	p := mul()
	p.Ops[1].Type = c.graph
	return p
}

func (c content) spec() *plan.Spec {
	spec := &plan.Spec{Tensors: oneTensor(c.stamp).Tensors}
	for i := range editable {
		spec.Tensors = append(spec.Tensors, oneTensor(fmt.Sprint("e", i)).Tensors...)
	}
	return spec
}

func contentIn(p *plan.Plan) content {
	c := content{graph: p.Graph().Program().Ops[1].Type, stamp: p.Spec().Tensors[0].Name}
	for _, e := range p.Spec().Overrides {
		c.edited |= 1 << (e.Tensor[1] - '0')
	}
	return c
}

// A life is the state of reborn. latest is 0 while it is deleted.
type life struct {
	latest int64
	content
	// over is set by the last operation of a history.
	over bool
}

// A lifeCall is one operation on reborn, with its outcome.
type lifeCall struct {
	kind string
	// ifVersion and ifContent are a write's conditions. The second stands for
	// if_commit, and is zero if there is none.
	ifVersion int64
	ifContent content
	// life is what was read, restored or written, as far as the caller knows it.
	life
	// refusal is 0 for a call that succeeded.
	refusal connect.Code
}

func stepLife(s life, c lifeCall) (bool, life) {
	admitted := (c.ifVersion == client.Any || c.ifVersion == s.latest) && (c.ifContent == content{} || c.ifContent == s.content)
	switch {
	case c.kind == "start":
		return true, c.life
	case c.kind == "end":
		return true, life{over: true}
	case c.kind == "restore?":
		// Its answer was lost. Placed after the end, it never happened.
		return s.over || s.latest == 0, life{c.latest, c.content, s.over}
	case c.refusal == connect.CodeAborted:
		return !admitted, s
	case c.refusal == connect.CodeNotFound, c.refusal == connect.CodeFailedPrecondition:
		return s.latest == 0, s
	case c.kind == "read":
		return c.life == s, s
	case c.kind == "prune":
		return s.latest != 0, s
	case c.kind == "rm":
		// It also succeeds on what an unfinished restore has stored.
		return true, life{}
	case c.kind == "restore":
		return s.latest == 0 || s == c.life, c.life
	case !admitted || c.latest <= s.latest:
		return false, s
	case c.kind == "put":
		return true, c.life
	case c.kind == "put without a program":
		return s.latest != 0, life{latest: c.latest, content: content{graph: s.graph, stamp: c.stamp}}
	}
	return s.latest != 0, life{latest: c.latest, content: content{s.graph, s.stamp, s.edited | c.edited}}
}

var lifeModel = porcupine.Model{
	Init: func() any { return life{} },
	Step: func(state, input, _ any) (bool, any) { return stepLife(state.(life), input.(lifeCall)) },
}

type lifeBackup struct {
	life
	file []byte
}

// lifeWorkload is the part of TestFaults that works on reborn.
type lifeWorkload struct {
	t       *testing.T
	begun   time.Time
	backups []lifeBackup
	stamps  atomic.Int64

	mu      sync.Mutex
	history []porcupine.Operation
	// issued has the numbers of all acknowledged commits.
	issued map[int64]bool
	// counts says how many calls of each kind succeeded.
	counts map[string]int
}

func newLifeWorkload(t *testing.T) *lifeWorkload {
	w := &lifeWorkload{t: t, begun: time.Now(), issued: map[int64]bool{}, counts: map[string]int{}}
	for i := range 3 {
		s := start(t, server.Config{})
		c, made := dial(t, s.URL()), content{graph: fmt.Sprint("restored", i), stamp: fmt.Sprint("backup", i)}
		// The first version of one backup takes several transactions.
		data := make([]byte, 1+i/2*1300<<10)
		must(rand.NewChaCha8([32]byte{}).Read(data))
		first := made.program()
		first.Ops[1].Set("data", data)
		must(c.Put(t.Context(), reborn, 0, first, made.spec(), nil))
		must(c.Put(t.Context(), reborn, 1, made.program(), made.spec(), nil))
		w.backups = append(w.backups, lifeBackup{life{latest: 2, content: made}, must(backUp(t, c))})
		stop(s)
	}
	return w
}

// record runs a call and adds it to the history. It may fail only with one of the refusals.
func (w *lifeWorkload) record(c lifeCall, do func(*lifeCall) error, refusals ...connect.Code) lifeCall {
	start := time.Since(w.begun)
	if err := do(&c); err != nil {
		c.refusal = connect.CodeOf(err)
		if !slices.Contains(refusals, c.refusal) {
			w.t.Errorf("%+v: %v", c, err)
			return c
		}
	}
	w.add(c, start, time.Since(w.begun))
	return c
}

func (w *lifeWorkload) add(c lifeCall, start, end time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.history = append(w.history, porcupine.Operation{Input: c, Call: int64(start), Return: int64(end)})
	if c.refusal == 0 {
		w.counts[c.kind]++
	}
}

func (w *lifeWorkload) read(ctx context.Context, c *client.Client, version int64) lifeCall {
	return w.record(lifeCall{kind: "read"}, func(op *lifeCall) error {
		p, number, err := c.Plan(ctx, reborn, version)
		if err == nil {
			op.life = life{latest: number, content: contentIn(p)}
		}
		return err
	}, connect.CodeNotFound)
}

func (w *lifeWorkload) write(c lifeCall, do func() (client.Result, error), refusals ...connect.Code) {
	c = w.record(c, func(op *lifeCall) error {
		res, err := do()
		op.latest = res.Version
		return err
	}, refusals...)
	w.mu.Lock()
	defer w.mu.Unlock()
	if c.refusal == 0 && w.issued[c.latest] {
		w.t.Errorf("version %d of %s was given out twice", c.latest, reborn)
	}
	w.issued[c.latest] = true
}

func randomEdit(rng *rand.Rand) (lifeCall, []*plan.Edit) {
	tensor := rng.IntN(editable)
	call := lifeCall{kind: "edit", ifVersion: client.Any, life: life{content: content{edited: 1 << tensor}}}
	return call, []*plan.Edit{client.Shard(fmt.Sprint("e", tensor), "[_, _]")}
}

func (w *lifeWorkload) edit(ctx context.Context, c *client.Client, rng *rand.Rand) {
	call, edits := randomEdit(rng)
	w.write(call, func() (client.Result, error) { return c.Update(ctx, reborn, client.Any, edits, nil) }, connect.CodeNotFound)
}

// step reads, and then may write something that derives from the latest version.
func (w *lifeWorkload) step(ctx context.Context, c *client.Client, rng *rand.Rand) {
	seen := w.read(ctx, c, []int64{client.Active, client.Latest}[rng.IntN(2)])
	made := content{graph: fmt.Sprint("put", rng.IntN(3)), stamp: fmt.Sprint("s", w.stamps.Add(1))}
	replace := &client.WriteOptions{Replace: true}
	switch choice := rng.IntN(20); {
	case choice < 3:
		w.edit(ctx, c, rng)
	case choice < 5:
		commits, err := c.History(ctx, reborn)
		if err != nil {
			w.allow(err, client.ErrNotFound)
			return
		}
		p, err := c.PlanOf(ctx, reborn, commits[0])
		if err != nil {
			w.allow(err, client.ErrNotFound)
			return
		}
		edit, edits := randomEdit(rng)
		edit.ifVersion, edit.ifContent = commits[0].Version, contentIn(p)
		w.write(edit, func() (client.Result, error) {
			return c.Update(ctx, reborn, client.Any, edits, &client.WriteOptions{IfCommit: commits[0].ID})
		}, connect.CodeAborted)
	case choice < 7 && seen.latest != 0:
		w.write(lifeCall{kind: "put without a program", ifVersion: seen.latest, life: life{content: made}},
			func() (client.Result, error) { return c.Put(ctx, reborn, seen.latest, nil, made.spec(), replace) }, connect.CodeAborted)
	case choice == 7:
		// It is refused while a restore is under way.
		w.write(lifeCall{kind: "put", ifVersion: client.Any, life: life{content: made}},
			func() (client.Result, error) {
				return c.Put(ctx, reborn, client.Any, made.program(), made.spec(), replace)
			}, connect.CodeFailedPrecondition)
	}
}

func (w *lifeWorkload) allow(err, allowed error) {
	if err != nil && !errors.Is(err, allowed) {
		w.t.Errorf("%s: %v", reborn, err)
	}
}

// replace prunes, deletes and restores the program, each through any of the clients.
func (w *lifeWorkload) replace(ctx context.Context, clients []*client.Client, rng *rand.Rand) {
	pick := func() *client.Client { return clients[rng.IntN(len(clients))] }
	if rng.IntN(4) == 0 {
		w.record(lifeCall{kind: "prune"}, func(*lifeCall) error {
			return errOf(pick().Service().Prune(ctx, &pb.PruneRequest{Name: reborn, Keep: 1}))
		}, connect.CodeNotFound)
	}
	w.record(lifeCall{kind: "rm"}, func(*lifeCall) error { return pick().Delete(ctx, reborn, false) }, connect.CodeNotFound)

	backup, begun := w.backups[rng.IntN(len(w.backups))], time.Since(w.begun)
	err := restore(w.t, pick(), backup.file)
	e, _ := errors.AsType[*connect.Error](err)
	switch {
	case err == nil:
		w.add(lifeCall{kind: "restore", life: backup.life}, begun, time.Since(w.begun))
	case e == nil || !e.IsRemote() || e.Code() == connect.CodeUnavailable:
		// A restore has no request id, so nothing settles whether it happened.
		w.add(lifeCall{kind: "restore?", life: backup.life}, begun, math.MaxInt64)
	case e.Code() != connect.CodeAlreadyExists:
		w.t.Errorf("restore: %v", err)
	}
	if rng.IntN(3) == 0 {
		// No read has yet told a server that what it has cached is gone.
		w.edit(ctx, pick(), rng)
		w.read(ctx, pick(), client.Latest)
	}
}

// check verifies the history so far, and begins a new one. No call may be under way.
func (w *lifeWorkload) check(ctx context.Context, c *client.Client) (operations int) {
	last := w.read(ctx, c, client.Latest)
	end := int64(time.Since(w.begun))
	history := append(w.history, porcupine.Operation{Input: lifeCall{kind: "end"}, Call: end + 1, Return: end + 2})
	if result := porcupine.CheckOperationsTimeout(lifeModel, history, time.Minute); result != porcupine.Ok {
		w.t.Errorf("the history of %d operations on %s is not linearizable: %s", len(history), reborn, result)
	}
	w.history = []porcupine.Operation{{Input: lifeCall{kind: "start", life: last.life}, Call: -2, Return: -1}}
	for _, op := range history {
		// A server that was paused may yet act on it.
		if op.Input.(lifeCall).kind == "restore?" && time.Duration(end-op.Call) < time.Minute {
			w.history = append(w.history, op)
		}
	}
	return len(history)
}

func TestLifeModelRejectsAnEditOfADeletedProgram(t *testing.T) {
	old, restored := content{graph: "old"}, content{graph: "restored"}
	for read, want := range map[string]bool{"restored": true, "old": false} {
		var history []porcupine.Operation
		for i, c := range []lifeCall{
			{kind: "start", life: life{latest: 2, content: old}},
			{kind: "rm"},
			{kind: "restore", life: life{latest: 2, content: restored}},
			{kind: "edit", ifVersion: 2, life: life{latest: 3, content: content{edited: 1}}},
			{kind: "read", life: life{latest: 3, content: content{graph: read, edited: 1}}},
		} {
			history = append(history, porcupine.Operation{Input: c, Call: int64(2 * i), Return: int64(2*i + 1)})
		}
		wantEqual(t, want, porcupine.CheckOperations(lifeModel, history))
	}
}
