package server

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/budget"
)

// A call is what one HTTP request has taken of the server.
type call struct {
	policy
	lane     *lane
	budget   *budget.Budget
	response *http.ResponseController
	// input counts the bytes that earn the call its budget: those that it sent,
	// as they were on the wire, and those of the stored versions that it reads.
	input atomic.Int64
	// planning says that the call holds one of its lane's MaxPlanning slots.
	planning bool
}

type callKey struct{}

func callOf(ctx context.Context) *call { return ctx.Value(callKey{}).(*call) }

// begin gives a request its budget and paces its body. end gives back all that it took.
func (s *service) begin(w http.ResponseWriter, r *http.Request, p policy) (_ *http.Request, end func()) {
	c := &call{policy: p, lane: s.laneOf(p.role), response: http.NewResponseController(w)}
	ctx := context.WithValue(r.Context(), callKey{}, c)
	ctx, c.budget = budget.New(ctx, c.lane.memory, func() budget.Limits {
		limits := limitsFor(c.input.Load(), s.budgetScale)
		if p.searches {
			limits.Steps *= searchSteps
		}
		return limits
	})
	r = r.WithContext(ctx)
	body := newPacedBody(ctx, r.Body, c)
	r.Body = body
	return r, func() {
		body.finish(r.ProtoMajor)
		c.stopPlanning()
		c.budget.Close()
	}
}

// limitsFor returns what a call may cost, given the size of its input.
func limitsFor(input int64, scale float64) budget.Limits {
	shares := scale * float64(max(input, shareBytes)) / shareBytes
	return budget.Limits{Steps: int64(min(shares*stepsPerShare, 1<<60)), Bytes: int64(min(shares*bytesPerShare, 1<<60))}
}

// read passes on the result of looking up a stored version. If the lookup
// succeeded, the version's size is added to the call's input.
func (c *call) read(v *version, err error) (*version, error) {
	if err == nil {
		c.input.Add(v.inputSize())
	}
	return v, err
}

// readFor raises the budget of a call that plans a version's program once for each of the
// candidates. A program smaller than shareBytes raises it by nothing.
func (c *call) readFor(v *version, candidates int) {
	c.input.Add(max(v.inputSize()-shareBytes, 0) * int64(candidates) / candidatesPerRead)
}

func (c *call) startPlanning() error {
	if !c.plans || c.planning {
		return nil
	}
	err := c.lane.planning.enter()
	c.planning = err == nil
	return err
}

func (c *call) stopPlanning() {
	if c.planning {
		c.planning = false
		c.lane.planning.leave()
	}
}

// answer runs send, which writes about size bytes. It first gives up the call's planning slot, so
// that a slow reader does not keep it. If the call holds much memory, the write also gets a
// deadline.
func (c *call) answer(size int, send func() error) error {
	c.stopPlanning()
	if c.budget.Used().Bytes > unpooledBytes {
		// This fails only for a ResponseWriter that does not come from net/http, and so has no deadlines.
		_ = c.response.SetWriteDeadline(time.Now().Add(streamPatience + time.Duration(size)*time.Second/answerRate))
		defer c.response.SetWriteDeadline(time.Time{}) //nolint:errcheck // As above.
	}
	return send()
}

// A callStream takes a planning slot once the whole request has arrived, and charges each answer to
// the call's budget.
type callStream struct {
	connect.ServerStream
	ctx context.Context
	// several says that the request may be more than one message.
	several bool
}

func (s callStream) Receive(msg any) error {
	err := s.ServerStream.Receive(msg)
	if err == nil && !s.several || errors.Is(err, io.EOF) && s.several {
		if refusal := callOf(s.ctx).startPlanning(); refusal != nil {
			return refusal
		}
	}
	return err
}

func (s callStream) Send(msg any) error {
	c := callOf(s.ctx)
	var size int
	// Only reads are charged for their answers. A write has already taken effect, and its answer is short.
	if m, ok := msg.(proto.Message); ok && c.role == Read && !c.lasts {
		size = proto.Size(m)
		if err := chargeAnswer(s.ctx, size); err != nil {
			return err
		}
	}
	return c.answer(size, func() error { return s.ServerStream.Send(msg) })
}

// chargeAnswer pays for encoding and compressing a message of some binary size.
func chargeAnswer(ctx context.Context, size int) error {
	if size < 4<<10 {
		return nil
	}
	steps, bytes := 30, 3
	if !speaksBinary(ctx) {
		steps, bytes = 150, 16
	}
	return budget.Run(ctx, func(work *budget.Meter) {
		work.Hold(budget.Answer, bytes*size)
		work.Spend(budget.Answer, steps*size)
	})
}
