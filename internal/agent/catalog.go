package agent

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
)

// A version is a commit and its plan.
type version struct {
	client.Commit
	plan *plan.Plan
}

// A catalog is the agent's view of the versions that the server stores for the program.
type catalog struct {
	// read is false until the server has answered.
	read bool
	// wanted is the version to hold. Its number is 0 if there is none.
	wanted client.Commit
	// stored has the ids of the versions that are there now.
	stored map[string]bool
	// incarnation goes up when the name comes to mean another program, as after a delete or a restore.
	incarnation int
}

// A cataloguer turns the program's heads into catalogs.
type cataloguer struct {
	*agent
	last catalog
	head client.Head
	// seen has the ids of all this incarnation's versions so far, and since is the revision of its first head.
	seen  map[string]bool
	since int64
}

// watch keeps the catalog up to date. Once it has begun, only ctx ends it.
func (a *agent) watch(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer fail(nil)
	heads := make(chan client.Head)
	watching.Go(func() { fail(a.watchHeads(ctx, heads)) })

	// A watch can miss that etcd was restored from a snapshot, so the head is also read now and then.
	tick := time.NewTicker(a.TTL / 2)
	defer tick.Stop()
	c := &cataloguer{agent: a, seen: map[string]bool{}}
	for reached := true; ; {
		var told client.Head
		select {
		case told = <-heads:
		case <-tick.C:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		err := c.refresh(ctx, told)
		if err != nil && reached && ctx.Err() == nil {
			a.Log.Warn("cannot follow the program, so staying as is", "cause", err)
		}
		reached = err == nil
	}
}

func (a *agent) watchHeads(ctx context.Context, heads chan<- client.Head) error {
	for begun := false; ; {
		for event, err := range a.Client.Watch(ctx, a.Name, client.Latest) {
			if err != nil && !begun {
				return err
			}
			begun = true
			select {
			case heads <- event.Head:
			case <-ctx.Done():
			}
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(firstPause):
		}
	}
}

// refresh reads the program's head and history again. told is the head in the watch event that
// caused the refresh, if there was one.
func (c *cataloguer) refresh(ctx context.Context, told client.Head) error {
	head, err := c.Client.Head(ctx, c.Name)
	// Ignore a delete event that is older than the program which now has the name.
	if told.Deleted && (err != nil || told.Revision > c.since) {
		c.forget()
		c.publish(client.Head{}, nil)
	}
	if errors.Is(err, client.ErrNotFound) {
		c.publish(client.Head{}, nil)
		return nil
	}
	if err != nil || head == c.head {
		return err
	}
	commits, err := c.Client.History(ctx, c.Name)
	if err != nil {
		return err
	}
	// Versions that an agent holds are never pruned. So if none of the stored versions has been
	// seen before, the name now belongs to another program.
	if !slices.ContainsFunc(commits, func(commit client.Commit) bool { return c.seen[commit.ID] }) {
		c.forget()
		c.since = head.Revision
	}
	c.publish(head, commits)
	return nil
}

func (c *cataloguer) forget() {
	c.last.incarnation++
	clear(c.seen)
}

func (c *cataloguer) publish(head client.Head, commits []client.Commit) {
	number := c.Version
	switch number {
	case client.Active:
		number = head.Active
	case client.Latest:
		number = head.Latest
	}
	next := catalog{read: true, stored: map[string]bool{}, incarnation: c.last.incarnation}
	for _, commit := range commits {
		next.stored[commit.ID], c.seen[commit.ID] = true, true
		if commit.Version == number {
			next.wanted = commit
		}
	}
	if !c.last.read && number == 0 {
		c.Log.Info("waiting for the program to have an active version", "program", c.Name)
	}
	c.last, c.head = next, head
	c.update(func() { c.catalog = next })
}

// firstVersion waits for a version to hold, unless the flags name one.
func (a *agent) firstVersion(ctx context.Context) (version, error) {
	var wanted client.Commit
	if !a.Once {
		err := a.await(ctx, func() bool {
			wanted = a.catalog.wanted
			return wanted.Version != 0 || a.catalog.read && a.Version > 0
		})
		if err != nil {
			return version{}, err
		}
	}
	if wanted.Version != 0 {
		return a.download(ctx, wanted)
	}
	p, number, err := a.Client.Plan(ctx, a.Name, a.Version)
	return version{client.Commit{Version: number}, p}, err
}

func (a *agent) download(ctx context.Context, commit client.Commit) (version, error) {
	if a.downloaded.plan == nil || a.downloaded.ID != commit.ID || a.downloaded.Version != commit.Version {
		p, err := a.Client.PlanOf(ctx, a.Name, commit)
		if err != nil {
			return version{}, err
		}
		a.downloaded = version{commit, p}
	}
	return a.downloaded, nil
}
