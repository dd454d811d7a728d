package budget

import "context"

const (
	// checkEvery is how many steps a meter takes between looks at its budget and its context.
	checkEvery = 200_000
	// largest caps one charge, so that sums cannot overflow.
	largest = 1 << 50
)

// A Meter charges the work of one goroutine. A nil Meter charges nothing.
type Meter struct {
	ctx   context.Context
	scope *scope // nil without a budget
	// owed holds the steps that the budget has yet to hear of, and unchecked their sum.
	owed      [causes]int64
	unchecked int64
}

// An abort carries the reason for stopping from a charge to Close.
type abort struct{ error }

// Open returns a meter for the context's budget. The caller must defer Close.
func Open(ctx context.Context) *Meter {
	s, _ := ctx.Value(scopeKey{}).(*scope)
	return &Meter{ctx: ctx, scope: s}
}

// Close must be deferred directly. If the budget has run out or the context has
// ended, it puts that in *err in place of anything else.
func (m *Meter) Close(err *error) {
	switch p := recover().(type) {
	case nil:
	case abort:
		*err = p.error
	default:
		panic(p)
	}
	if stop := m.settle(); stop != nil {
		*err = stop
	}
}

// Run opens a meter for one function.
func Run(ctx context.Context, charge func(*Meter)) (err error) {
	work := Open(ctx)
	defer work.Close(&err)
	charge(work)
	return nil
}

// Context returns the context to pass to functions that open meters of their own.
func (m *Meter) Context() context.Context {
	if m == nil {
		return context.Background()
	}
	return m.ctx
}

// Spend charges steps.
func (m *Meter) Spend(cause Cause, steps int) {
	if m == nil {
		return
	}
	n := capped(steps)
	m.owed[cause] += n
	m.unchecked += n
	if m.unchecked >= checkEvery {
		m.Check()
	}
}

// Hold charges bytes until the request or its [Scope] ends, and the steps that
// it takes to allocate and collect them.
func (m *Meter) Hold(cause Cause, bytes int) {
	if m == nil {
		return
	}
	if m.scope != nil {
		m.scope.held[cause].Add(capped(bytes))
		m.scope.budget.hold(cause, capped(bytes))
	}
	m.Spend(cause, bytes)
}

// Release gives back bytes that were held for a part of the work only.
func (m *Meter) Release(cause Cause, bytes int) {
	if m != nil && m.scope != nil {
		m.scope.held[cause].Add(-capped(bytes))
		m.scope.budget.addBytes(cause, -capped(bytes))
	}
}

// Scratch returns a function that releases all that has been held since, by any
// meter of the same [Scope]. Use it as in defer work.Scratch()().
func (m *Meter) Scratch() (release func()) {
	if m == nil || m.scope == nil {
		return func() {}
	}
	var before [causes]int64
	for cause := range causes {
		before[cause] = m.scope.held[cause].Load()
	}
	return func() { m.scope.releaseTo(before) }
}

// Check stops at once if the budget has run out or the context has ended.
func (m *Meter) Check() {
	if m == nil {
		return
	}
	if err := m.settle(); err != nil {
		panic(abort{err})
	}
}

func (m *Meter) settle() error {
	if m.scope != nil {
		for cause, steps := range m.owed {
			if steps > 0 {
				m.scope.budget.spend(Cause(cause), steps)
			}
		}
		if refusal := m.scope.budget.refusal.Load(); refusal != nil {
			m.owed = [causes]int64{}
			return refusal
		}
	}
	m.owed, m.unchecked = [causes]int64{}, 0
	return m.ctx.Err()
}

// capped takes a negative number for a product that overflowed.
func capped(n int) int64 {
	if n < 0 {
		return largest
	}
	return min(int64(n), largest)
}
