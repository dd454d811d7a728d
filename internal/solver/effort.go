package solver

import "github.com/distattr/distattrd/internal/budget"

const (
	// itemSteps is the charge for the bookkeeping of one node, edge or load in one pass.
	itemSteps = 40
	// rowSteps is the charge for starting on one row of a table.
	rowSteps = 4
)

// An effort counts the steps of one call of Solve, and owns its scratch memory.
type effort struct {
	work *budget.Meter
	// steps have been taken. Work that can stop does so at deadline.
	steps, deadline int64

	numbers stack[int64]
	indices stack[int]
	rows    stack[[]int64]
	lists   stack[[]int]
	edges   stack[Edge]
	loads   stack[Load]
}

func newEffort(work *budget.Meter, steps int64) *effort {
	return &effort{
		work:     work,
		deadline: steps,
		numbers:  stack[int64]{work: work, itemBytes: 8},
		indices:  stack[int]{work: work, itemBytes: 8},
		rows:     stack[[]int64]{work: work, itemBytes: 24},
		lists:    stack[[]int]{work: work, itemBytes: 24},
		edges:    stack[Edge]{work: work, itemBytes: 40},
		loads:    stack[Load]{work: work, itemBytes: 48},
	}
}

func (e *effort) spend(steps int) {
	e.steps += int64(steps)
	e.work.Spend(budget.Propagation, steps)
}

func (e *effort) spent() bool {
	return e.steps >= e.deadline
}

func (e *effort) left() int64 {
	return max(e.deadline-e.steps, 0)
}

// within runs a task with the deadline at most so many steps away.
func (e *effort) within(steps int64, task func()) {
	outer := e.deadline
	e.deadline = e.steps + min(steps, e.left())
	task()
	e.deadline = outer
}

// A mark is the height of each of an effort's stacks.
type mark [6]height

func (e *effort) mark() mark {
	return mark{e.numbers.top, e.indices.top, e.rows.top, e.lists.top, e.edges.top, e.loads.top}
}

// release frees all that was taken since the mark. Use it as in defer e.release(e.mark()).
func (e *effort) release(m mark) {
	e.numbers.top = m[0]
	e.indices.top = m[1]
	e.rows.top = m[2]
	e.lists.top = m[3]
	e.edges.top = m[4]
	e.loads.top = m[5]
}
