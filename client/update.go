package client

import (
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"github.com/distattr/distattrd/internal/attach"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// updates tracks the calls of Updating on one attachment. Calls that overlap count as one update.
type updates struct {
	conn       *net.UnixConn
	superseded atomic.Bool

	mu sync.Mutex
	// alone says that the agent is gone, so nothing can be copying the weights.
	alone bool
	open  int
	// failed says that one of the overlapping calls has failed.
	failed bool
}

// Updating runs write, such as an optimiser's step, so that no copy of the
// weights sees a part of it: neither a new version nor a save. It first waits
// for any copy that is being made. Every rank that writes should call it once
// for each step, and write must wait for the GPU work that it queues.
//
// If write fails or panics, the agent counts the memory as torn, and copies
// nothing from it until a later update has finished.
func (a *Attachment) Updating(write func() error) error {
	if a.conn == nil {
		return errors.New("the attachment is closed")
	}
	finished := false
	a.updates.enter()
	defer func() { a.updates.leave(finished) }()
	err := write()
	finished = err == nil
	return err
}

// Superseded reports whether the last call of Updating found that the job has
// moved on to other memory. Writes to this then reach no later worker.
func (a *Attachment) Superseded() bool { return a.updates != nil && a.updates.superseded.Load() }

func (u *updates) enter() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.open++
	if u.open == 1 {
		u.failed = false
		u.tell(attach.Begin)
	}
}

func (u *updates) leave(finished bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.open--
	u.failed = u.failed || !finished
	switch {
	case u.open > 0:
	case u.failed:
		u.tell(attach.Abandon)
	default:
		u.tell(attach.End)
	}
}

// tell sends a request to the agent and waits for its answer. Workers outlive their agent, so a
// broken connection is no error.
func (u *updates) tell(action string) {
	if u.alone {
		return
	}
	res := &pb.UpdateResponse{}
	err := attach.Write(u.conn, &pb.UpdateRequest{Action: action})
	if err == nil {
		err = attach.Read(u.conn, res, attach.MaxResponse)
	}
	u.alone = err != nil
	if err == nil {
		u.superseded.Store(res.Superseded)
	}
}
