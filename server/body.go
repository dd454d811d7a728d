package server

import (
	"context"
	"io"
	"net/http"
	"sync"
	"time"

	"connectrpc.com/connect/v2"

	"github.com/distattr/distattrd/internal/budget"
)

// A pacedBody fails a request whose body stalls or trickles. It counts only the
// time spent waiting for the caller, and not that which the server takes between reads.
type pacedBody struct {
	io.ReadCloser
	ctx  context.Context
	call *call
	// left is how long the next read may take. Bytes that arrive add to it, up to patience.
	left, patience time.Duration
	timer          *time.Timer

	mu sync.Mutex
	// ended says that all of the body is in, and finished that the handler has returned.
	ended, finished, timedOut bool
}

func newPacedBody(ctx context.Context, body io.ReadCloser, c *call) *pacedBody {
	patience := bodyPatience
	if c.streamsIn {
		patience = streamPatience
	}
	return &pacedBody{
		ReadCloser: body,
		ctx:        ctx,
		call:       c,
		left:       patience,
		patience:   patience,
		ended:      body == http.NoBody,
	}
}

func (b *pacedBody) Read(p []byte) (int, error) {
	// Setting a deadline for every read would cost a message to HTTP/2's own goroutine.
	if b.timer == nil {
		b.timer = time.AfterFunc(b.left, b.timeOut)
	} else {
		b.timer.Reset(b.left)
	}
	start := time.Now()
	n, err := b.ReadCloser.Read(p)
	b.timer.Stop()
	b.left = min(b.left-time.Since(start)+time.Duration(n)*time.Second/bodyRate, b.patience)

	b.mu.Lock()
	b.ended = b.ended || err != nil
	timedOut := b.timedOut
	b.mu.Unlock()
	if timedOut {
		return 0, connect.Errorf(connect.CodeUnavailable,
			"the request's body came too slowly: it may pause for %v, and must keep up %d KiB a second",
			b.patience, bodyRate>>10)
	}
	// The buffer that the bytes go into doubles as it grows.
	if b.call.input.Add(int64(n)) > shareBytes && !b.call.lasts {
		if refusal := budget.Run(b.ctx, func(work *budget.Meter) { work.Hold(budget.Request, 2*n) }); refusal != nil {
			return 0, refusal
		}
	}
	return n, err
}

// timeOut ends the read in progress.
func (b *pacedBody) timeOut() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.finished {
		b.timedOut = true
		_ = b.call.response.SetReadDeadline(time.Now()) // Only a response that is not HTTP's own has no deadlines.
	}
}

// finish must be called before the handler returns. HTTP/1 then reads what is
// left of the body, so as to use the connection again.
func (b *pacedBody) finish(protoMajor int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.finished = true
	if !b.ended && protoMajor == 1 {
		_ = b.call.response.SetReadDeadline(time.Now().Add(b.left)) // As above.
	}
}
