package client

import (
	"context"
	"errors"
	"iter"
	"time"

	"connectrpc.com/connect/v2"

	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// Numbers that stand in for a version. Real versions count from 1.
const (
	// Active, in a read, is the version that agents follow.
	Active = 0
	// Latest, in a read, is the newest version.
	Latest = -1
	// Any, as the version that a write expects to be the latest, makes it
	// unconditional.
	Any = -1
)

// A Head says which versions a program has. 0 means none.
type Head struct {
	Name           string
	Latest, Active int64
	Deleted        bool
	// Revision differs after every change, and Time is that of the last.
	Revision int64
	Time     time.Time
	// Mesh gives the axes of the active version's mesh, or else the latest's.
	Mesh string
	// Damage says what is wrong, if the stored head cannot be trusted.
	Damage string
}

func headOf(msg *pb.Head) Head {
	h := Head{Name: msg.GetName(), Latest: msg.GetLatest(), Active: msg.GetActive(), Deleted: msg.GetDeleted(),
		Revision: msg.GetRevision(), Mesh: msg.GetMesh(), Damage: msg.GetDamage()}
	if msg.GetTime() != nil {
		h.Time = msg.Time.AsTime()
	}
	return h
}

// Head returns a program's head, as of some moment during the call.
func (c *Client) Head(ctx context.Context, name string) (Head, error) {
	res, err := c.service.GetHead(ctx, &pb.GetHeadRequest{Name: name})
	return headOf(res.GetHead()), wrap(err)
}

// List returns the head of every program, by name.
func (c *Client) List(ctx context.Context) ([]Head, error) {
	var heads []Head
	for after := ""; ; after = heads[len(heads)-1].Name {
		res, err := c.service.ListPrograms(ctx, &pb.ListProgramsRequest{After: after})
		if err != nil {
			return nil, wrap(err)
		}
		for _, h := range res.Programs {
			heads = append(heads, headOf(h))
		}
		if !res.More || len(res.Programs) == 0 {
			return heads, nil
		}
	}
}

// A Commit says when a version was stored, by whom and why.
type Commit struct {
	Version         int64
	Time            time.Time
	Author, Message string
	// ID tells the version from any other that has had its number, as one may
	// after a restore.
	ID string
}

// History returns the versions that a program keeps, newest first. It fails if
// one is so damaged that its commit is unknown.
func (c *Client) History(ctx context.Context, name string) ([]Commit, error) {
	var commits []Commit
	for before := int64(0); ; before = commits[len(commits)-1].Version {
		res, err := c.service.ListVersions(ctx, &pb.ListVersionsRequest{Name: name, Before: before})
		if err != nil {
			return nil, wrap(err)
		}
		for _, v := range res.Versions {
			if v.Commit == "" && v.Damage != "" {
				return nil, wrap(connect.NewError(connect.CodeDataLoss, v.Damage))
			}
			commits = append(commits, Commit{v.Version, v.Time.AsTime(), v.Author, v.Message, v.Commit})
		}
		if !res.More || len(res.Versions) == 0 {
			return commits, nil
		}
	}
}

// Activate makes a version the one that agents follow. Naming an older one
// rolls back.
func (c *Client) Activate(ctx context.Context, name string, version int64) error {
	_, err := c.service.Activate(ctx, &pb.ActivateRequest{Name: name, Version: version})
	return wrap(err)
}

// Delete drops a program with all its versions. Without force it is refused
// while agents hold the program.
func (c *Client) Delete(ctx context.Context, name string, force bool) error {
	_, err := c.service.DeleteProgram(ctx, &pb.DeleteProgramRequest{Name: name, Force: force})
	return wrap(err)
}

// An Event is a change to a program.
type Event struct {
	// Kind is "committed", "activated", "deleted" or "damaged", or "current"
	// for the state found when the watch begins or resumes.
	Kind string
	// Version is the one committed or activated.
	Version int64
	// Head is the program's state, which may be newer than the event.
	Head Head
}

// Watch yields a "committed" event for every version after the given one, in
// order, or with Latest for those yet to come. Other changes are merged if the
// caller is slow. There is always a first event at once, whose Head is current,
// and the program need not exist yet.
//
// An empty name, with Latest, watches every program. Versions committed while
// such a watch is broken show only in the Head of a "current" event.
//
// Once a watch has begun it outlasts any outage. It ends when the loop does,
// or with one error: ctx's, or a refusal.
func (c *Client) Watch(ctx context.Context, name string, after int64) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		req := &pb.WatchRequest{Name: name}
		if after != Latest {
			req.AfterVersion = &after
		}
		// Restoring a snapshot of etcd hands revisions out again, so whole heads are compared.
		heads := map[string]Head{}
		begun, failures := false, 0
		watch := func() error {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			stream, err := c.service.Watch(ctx, req)
			if err != nil {
				return err
			}
			defer stream.Close()
			for {
				msg, err := stream.Receive()
				if ended(err) {
					return connect.NewError(connect.CodeUnavailable, "the server ended the watch")
				} else if err != nil {
					return err
				}
				begun, failures = true, 0
				head := headOf(msg.Head)
				if name != "" && msg.Kind == "committed" {
					req.AfterVersion = &msg.Version
				} else if name != "" && req.AfterVersion == nil {
					req.AfterVersion = &head.Latest
				}
				if last, known := heads[head.Name]; known && last == head && msg.Kind == "current" {
					continue
				}
				heads[head.Name] = head
				if !yield(Event{msg.Kind, msg.Version, head}, nil) {
					return nil
				}
			}
		}
		err := c.failover.retry(ctx, func() error {
			err := watch()
			for begun && retryable(err) {
				failures++
				err = c.failover.backOff(ctx, failures)
				if err == nil {
					err = watch()
				}
			}
			return err
		})
		if err != nil && errors.Is(err, ctx.Err()) {
			yield(Event{}, ctx.Err())
		} else if err != nil {
			yield(Event{}, wrap(err))
		}
	}
}
