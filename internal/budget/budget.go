// Package budget bounds what one request may cost, whatever it expands to.
//
// A [Budget] travels in a context. Code that loops or allocates by more than
// the size of its input opens a [Meter], and charges it before it does the work:
//
//	func List(ctx context.Context, m mesh.Mesh) (_ []int, err error) {
//		work := budget.Open(ctx)
//		defer work.Close(&err)
//		work.Hold(budget.Ranks, 8*m.Size())
//		return m.ProcessIDs(), nil
//	}
//
// A charge does not return if the budget has run out or the context has ended.
// It unwinds to Close, so that deep arithmetic needs no error results and no
// half-made value gets out. A meter must therefore not outlive the function
// that opened it. In a context with no budget, a meter sees only cancellation.
package budget

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/distattr/distattrd/internal/units"
)

// An Error says that a request has run out of budget.
type Error struct {
	// Busy says that other requests held the memory, so that this one may fit later.
	Busy  bool
	limit string
	cause Cause
}

func (e *Error) Error() string {
	if e.Busy {
		return fmt.Sprintf("the %s (--budget); try again", e.limit)
	}
	return fmt.Sprintf("over the budget of %s (--budget), mostly by %s", e.limit, causeTexts[e.cause])
}

// Exceeded reports whether err wraps an [Error].
func Exceeded(err error) bool {
	_, ok := errors.AsType[*Error](err)
	return ok
}

// A Cause is a kind of work. A refusal names the one that cost the most.
type Cause int

// The causes.
const (
	Request Cause = iota
	Program
	Patterns
	Names
	Ranks
	Shardings
	Propagation
	Reshards
	Packing
	Transfers
	Answer
	causes
)

var causeTexts = [causes]string{
	Request:     "reading the request",
	Program:     "going through the program's ops and tensors",
	Patterns:    "expanding and matching patterns",
	Names:       "making and comparing names",
	Ranks:       "going through a mesh's ranks",
	Shardings:   "working out the pieces of shardings",
	Propagation: "choosing how ops run",
	Reshards:    "searching for reshards",
	Packing:     "packing buffers",
	Transfers:   "listing transfers; ask for one rank at a time",
	Answer:      "writing the answer; ask for less at once",
}

// Limits are what a request may cost.
type Limits struct {
	// Steps counts work. A step is weighted to take about a nanosecond of one core.
	Steps int64
	// Bytes counts memory that is held at once.
	Bytes int64
}

// A Pool bounds the memory of many requests together.
type Pool struct {
	name        string
	limit, free int64
	held        atomic.Int64
}

// NewPool takes a plural noun for its requests. The first free bytes of each are
// not counted, so that small ones are never refused for the sake of large ones.
func NewPool(name string, limit, free int64) *Pool {
	return &Pool{name: name, limit: limit, free: free}
}

// A Budget is safe for concurrent use. Once it has run out it stays so, even if
// its limits rise, so code that ignores one refusal still fails at its Close.
type Budget struct {
	limits       func() Limits
	pool         *Pool
	steps, bytes tally
	refusal      atomic.Pointer[Error]
}

type tally struct {
	total   atomic.Int64
	byCause [causes]atomic.Int64
}

func (t *tally) add(cause Cause, n int64) (total int64) {
	t.byCause[cause].Add(n)
	return t.total.Add(n)
}

func (t *tally) largest() Cause {
	var largest Cause
	for cause := range causes {
		if t.byCause[cause].Load() > t.byCause[largest].Load() {
			largest = cause
		}
	}
	return largest
}

// New returns a context that carries a budget. It asks for the limits at each
// check, so they may rise as more of the request arrives. The caller must Close it.
func New(ctx context.Context, pool *Pool, limits func() Limits) (context.Context, *Budget) {
	b := &Budget{limits: limits, pool: pool}
	return context.WithValue(ctx, scopeKey{}, &scope{budget: b}), b
}

// Close gives the budget's memory back to its pool. Nothing may charge it afterwards.
func (b *Budget) Close() { b.addBytes(Request, -b.bytes.total.Load()) }

// Used returns the steps taken so far, and the bytes held now.
func (b *Budget) Used() Limits { return Limits{b.steps.total.Load(), b.bytes.total.Load()} }

func (b *Budget) spend(cause Cause, steps int64) {
	total := b.steps.add(cause, steps)
	if limit := b.limits().Steps; total > limit {
		b.refuse(&Error{limit: fmt.Sprintf("%d million steps", limit/1e6), cause: b.steps.largest()})
	}
}

func (b *Budget) hold(cause Cause, bytes int64) {
	total, fits := b.addBytes(cause, bytes)
	if limit := min(b.limits().Bytes, b.pool.limit); total > limit {
		b.refuse(&Error{limit: units.Bytes(limit) + " of memory", cause: b.bytes.largest()})
	} else if !fits {
		b.refuse(&Error{
			Busy:  true,
			limit: fmt.Sprintf("%s in progress hold all of their %s of memory", b.pool.name, units.Bytes(b.pool.limit)),
		})
	}
}

// addBytes returns the bytes that are then held, and whether the pool has room for them.
func (b *Budget) addBytes(cause Cause, bytes int64) (total int64, fits bool) {
	total = b.bytes.add(cause, bytes)
	pooled := max(total-b.pool.free, 0) - max(total-bytes-b.pool.free, 0)
	return total, pooled == 0 || b.pool.held.Add(pooled) <= b.pool.limit
}

func (b *Budget) refuse(e *Error) { b.refusal.CompareAndSwap(nil, e) }

type scopeKey struct{}

// A scope is the part of a request whose memory is let go together.
type scope struct {
	budget *Budget
	held   [causes]atomic.Int64
}

// Without returns a context that has no budget, for work that outlives its request.
func Without(ctx context.Context) context.Context { return context.WithValue(ctx, scopeKey{}, nil) }

// Scope returns a context for a goroutine whose work keeps nothing. release gives back the
// bytes that were held under it; its steps stay spent.
func Scope(ctx context.Context) (_ context.Context, release func()) {
	outer, ok := ctx.Value(scopeKey{}).(*scope)
	if !ok {
		return ctx, func() {}
	}
	s := &scope{budget: outer.budget}
	return context.WithValue(ctx, scopeKey{}, s), func() { s.releaseTo([causes]int64{}) }
}

func (s *scope) releaseTo(kept [causes]int64) {
	for cause := range causes {
		if extra := s.held[cause].Swap(kept[cause]) - kept[cause]; extra != 0 {
			s.budget.addBytes(cause, -extra)
		}
	}
}
