package store

import (
	"context"
	"encoding/json"
	"errors"
	"hash/crc32"
	"slices"
	"strconv"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// RequestLife is how long the outcome of a write is remembered.
	RequestLife = 24 * time.Hour

	maxNoteBytes    = 4 << 10
	maxSummaryBytes = 128 << 10
)

// A Write is what all changes to a program have in common.
type Write struct {
	Name string
	// RequestID makes a repeat return the first outcome. Default: a new one.
	RequestID string
	// Fingerprint identifies what is asked, so that an id used for two
	// different requests is refused.
	Fingerprint string
	// IfVersion, if set, must be the latest version, or 0 if there is none.
	IfVersion *int64
	// IfCommit, if set, must be the latest version's commit.
	IfCommit string
}

// An Outcome is the recorded result of a write.
type Outcome struct {
	Name        string    `json:"name"`
	Fingerprint string    `json:"fingerprint"`
	Time        time.Time `json:"time"`
	// Version is the one that was committed or made active, or the latest after a repair.
	Version int64 `json:"version,omitempty"`
	// Commit is that of a version that was committed. The first release left it out.
	Commit string `json:"commit,omitempty"`
	// Active is the active version just after the write.
	Active int64 `json:"active,omitempty"`
	// Pruned counts the versions that a prune dropped.
	Pruned int64 `json:"pruned,omitempty"`
	// Dropped lists the first thousand versions that a repair dropped.
	Dropped []int64 `json:"dropped,omitempty"`

	// Manifest is set if this very call committed its content, and was not
	// answered from the record of an earlier try.
	Manifest *Manifest `json:"-"`

	// revision is that of the record, and so of the write.
	revision int64
}

// Stored reports whether m is the version that the write committed, and not
// another that has its number.
func (o Outcome) Stored(m Manifest) bool {
	return o.Commit == m.Commit || o.Commit == "" && o.revision == m.Created
}

// Content is a version to commit.
type Content struct {
	Blobs [][]byte
	// PlanFile and Table are text for people who read etcd directly.
	PlanFile, Table []byte
	Mesh            string
	// Summary is JSON, or empty.
	Summary         []byte
	Author, Message string
	// Edits counts the plan file's overrides.
	Edits int
	// Inactive leaves the active version as it is.
	Inactive bool
}

func (w *Write) prepare() error {
	if w.RequestID == "" {
		w.RequestID = NewID()
	}
	if err := CheckName(w.Name); err != nil {
		return err
	}
	return checkWord("request id", w.RequestID)
}

// Admit checks a write's conditions against a head that Begin or Peek returned.
func (s *Store) Admit(ctx context.Context, w Write, h Head) error {
	if err := w.checkVersion(h); err != nil || w.IfCommit == "" {
		return err
	}
	if h.Latest != 0 {
		latest, err := s.ManifestUnder(ctx, h, h.Latest)
		if err != nil || latest.Commit == w.IfCommit {
			return err
		}
	}
	e := errorf(ErrConflict, "program %q: commit %.140q is not the latest version's; read it again and retry",
		w.Name, w.IfCommit)
	e.Latest = h.Latest
	return e
}

func (w Write) checkVersion(h Head) error {
	if w.IfVersion == nil || *w.IfVersion == h.Latest {
		return nil
	}
	e := errorf(ErrConflict, "program %q: version %d is not the latest (%d); read it again and retry",
		w.Name, *w.IfVersion, h.Latest)
	if h.Latest == 0 {
		e = errorf(ErrConflict, "program %q has no versions, so version %d is not the latest; 0 creates it",
			w.Name, *w.IfVersion)
	} else if *w.IfVersion == 0 {
		e = errorf(ErrConflict, "program %q exists already, at version %d", w.Name, h.Latest)
	}
	e.Latest = h.Latest
	return e
}

// Begin returns the program's head, and the write's outcome if it has already been applied. With no
// outcome, the head is sure not to include the write.
func (s *Store) Begin(ctx context.Context, w Write) (Head, *Outcome, error) {
	h, err := s.Peek(ctx, w.Name)
	if err != nil || w.RequestID == "" {
		return h, nil, err
	}
	done, err := s.recorded(ctx, w)
	return h, done, err
}

func (s *Store) recorded(ctx context.Context, w Write) (*Outcome, error) {
	if err := checkWord("request id", w.RequestID); err != nil {
		return nil, err
	}
	kv, _, err := s.getKey(ctx, s.keys.requests()+w.RequestID)
	if kv == nil {
		return nil, err
	}
	out := Outcome{revision: kv.ModRevision}
	if json.Unmarshal(kv.Value, &out) != nil || out.Name != w.Name || out.Fingerprint != w.Fingerprint {
		return nil, errorf(ErrInvalid,
			"request id %q was already used for a different request; give each write its own", w.RequestID)
	}
	return &out, nil
}

// A change is one atomic step from a head to the next.
type change struct {
	next     Head
	version  int64
	manifest *Manifest
	dropped  []int64
	cmps     []clientv3.Cmp
	ops      []clientv3.Op
}

// mutate applies the change that decide derives from the current head, exactly
// once for a request id. It asks again whenever a compare fails.
//
// The transaction requires that the request has no record and writes one. So
// it can be repeated blindly, and the record tells whether any try got through.
func (s *Store) mutate(ctx context.Context, w Write, decide func(Head) (change, error)) (Outcome, error) {
	turn := s.turns[crc32.ChecksumIEEE([]byte(w.Name))%uint32(len(s.turns))]
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-ctx.Done():
		return Outcome{}, ctx.Err()
	}
	record, sent := s.keys.requests()+w.RequestID, false
	fail := func(err error) (Outcome, error) {
		if sent && errors.Is(err, ErrUnavailable) {
			err = errorf(ErrUnavailable, "%v; the write may or may not have happened: "+
				"repeat it with request id %q to settle that", err, w.RequestID).because(err)
		}
		return Outcome{}, err
	}
	for {
		h, done, err := s.Begin(ctx, w)
		if err != nil {
			return fail(err)
		}
		if done != nil {
			return *done, nil
		}
		c, err := decide(h)
		if err != nil {
			return fail(err)
		}
		c.next.Name, c.next.Time = w.Name, now()
		out := Outcome{
			Name:        w.Name,
			Fingerprint: w.Fingerprint,
			Time:        c.next.Time,
			Version:     c.version,
			Active:      c.next.Active,
		}
		out.Dropped = c.dropped[:min(len(c.dropped), 1000)]
		if c.manifest != nil {
			out.Commit = c.manifest.Commit
		}
		if h.Deleted && !c.next.Deleted {
			c.next.DeletedAt = h.Revision
		}
		sent = true
		res, err := s.do(ctx, clientv3.OpTxn(
			slices.Concat(c.cmps, []clientv3.Cmp{
				modifiedAt(s.keys.head(w.Name), h.Revision),
				absent(record),
				clientv3.Compare(clientv3.Value(s.keys.format()), "=", strconv.Itoa(Format)),
			}),
			slices.Concat(c.ops, []clientv3.Op{
				clientv3.OpPut(s.keys.head(w.Name), c.next.encode()),
				clientv3.OpDelete(s.keys.restore(w.Name), clientv3.WithPrefix()),
				clientv3.OpPut(record, encode(out)),
			}), nil))
		switch {
		case errors.Is(err, ErrFull):
			// etcd can answer "no space" for a write that it has applied, so look for the request's record.
			if done, readErr := s.recorded(ctx, w); readErr != nil {
				return fail(readErr)
			} else if done != nil {
				return *done, nil
			}
			return fail(err)
		case err != nil:
			return fail(err)
		case res.Txn().Succeeded:
			c.next.Revision = res.Txn().Header.Revision
			out.revision = c.next.Revision
			s.hub.observe(c.next)
			if c.manifest != nil {
				out.Manifest = c.manifest
				out.Manifest.Created, out.Manifest.Seen = c.next.Revision, c.next.Revision
			}
			return out, nil
		}
		if err := s.checkFormat(ctx); err != nil {
			return fail(err)
		}
	}
}

func now() time.Time { return time.Now().UTC().Truncate(time.Millisecond) }

func (c Content) draft(name string) (*draft, error) {
	d := &draft{
		Manifest: Manifest{
			Name:    name,
			Author:  c.Author,
			Message: c.Message,
			Commit:  NewID(),
			Mesh:    c.Mesh,
			Summary: c.Summary,
			Edits:   c.Edits,
		},
		data:     map[string][]byte{},
		planFile: c.PlanFile,
		table:    c.Table,
	}
	total := 0
	for _, b := range c.Blobs {
		total += len(b)
	}
	for _, l := range []struct {
		what        string
		size, limit int
	}{
		{"bytes of graph and attributes", total, MaxVersionBytes},
		{"blobs", len(c.Blobs), maxBlobs},
		{"bytes of table", len(c.Table), MaxVersionBytes},
		{"bytes of plan file", len(c.PlanFile), MaxVersionBytes},
		{"bytes of summary", len(c.Summary), maxSummaryBytes},
		{"bytes of mesh text", len(c.Mesh), maxNoteBytes},
		{"bytes of author", len(c.Author), maxNoteBytes},
		{"bytes of message", len(c.Message), maxNoteBytes},
	} {
		if l.size > l.limit {
			return nil, errorf(ErrTooLarge, "program %q: %d %s; the limit is %d", name, l.size, l.what, l.limit)
		}
	}
	if len(c.Summary) > 0 && !json.Valid(c.Summary) {
		return nil, errorf(ErrInvalid, "program %q: the summary is not JSON", name)
	}
	d.Tables = []BlobRef{refOf(c.PlanFile), refOf(c.Table)}
	for _, b := range c.Blobs {
		ref := refOf(b)
		d.Blobs = append(d.Blobs, ref)
		d.data[ref.Digest] = b
	}
	return d, nil
}

// Commit stores c as the program's next version. Readers see all of it or none.
func (s *Store) Commit(ctx context.Context, w Write, c Content) (out Outcome, err error) {
	if err := w.prepare(); err != nil {
		return out, err
	}
	d, err := c.draft(w.Name)
	if err != nil {
		return out, err
	}
	err = s.withStaged(ctx, d, func(st *staging) error {
		tried := int64(-1)
		out, err = s.mutate(ctx, w, func(h Head) (change, error) {
			if h.Damage != nil {
				return change{}, h.Damage
			}
			if err := s.Admit(ctx, w, h); err != nil {
				return change{}, err
			}
			m := d.Manifest
			m.Version, m.Time = h.Issued+1, now()
			key := s.keys.version(w.Name, m.Version)
			unused := span{key: key}
			if h.Latest == 0 {
				unused = span{s.keys.versions(w.Name), true}
			}
			if tried == h.Revision {
				return change{}, s.whyRefused(ctx, h, unused)
			}
			tried = h.Revision
			if h.Latest == 0 || h.Latest != h.Issued {
				h.First = m.Version
			}
			h.Latest, h.Issued, h.Deleted = m.Version, m.Version, false
			if !c.Inactive {
				h.Active = m.Version
			}
			if !c.Inactive || h.Active == 0 {
				h.Mesh, h.Summary = m.Mesh, m.Summary
			}
			return change{
				next: h, version: m.Version, manifest: &m,
				cmps: append(slices.Clip(st.cmps), unused.untouchedSince(0)),
				ops:  slices.Concat(st.ops, s.manifestPuts(m)),
			}, nil
		})
		return err
	})
	if errors.Is(err, ErrFull) {
		// This may be a repeat of a write that has finished, in which only the staging was refused.
		if done, _ := s.recorded(ctx, w); done != nil {
			return *done, nil
		}
	}
	return out, err
}

// whyRefused explains a commit that failed although the head is still h.
func (s *Store) whyRefused(ctx context.Context, h Head, unused span) error {
	res, err := s.get(ctx, unused.key, unused.opts(clientv3.WithCountOnly(), clientv3.WithRev(h.read))...)
	if err != nil {
		return err
	} else if res.Count == 0 {
		return errRestage
	}
	restore, err := s.unfinishedUnder(ctx, h)
	if err != nil {
		return err
	} else if restore != nil {
		return errorf(ErrHeld, "program %q is being restored; "+
			"if that restore was interrupted, run it again, or clear it with `distattrd repair %s`", h.Name, h.Name)
	}
	return damagedHead(h.Name, "etcd holds versions that its head does not know")
}

// Activate makes a stored version the active one.
func (s *Store) Activate(ctx context.Context, w Write, version int64) (Outcome, error) {
	if err := w.prepare(); err != nil {
		return Outcome{}, err
	}
	return s.mutate(ctx, w, func(h Head) (change, error) {
		if err := firstError(h.live(), s.Admit(ctx, w, h)); err != nil {
			return change{}, err
		}
		m, err := s.ManifestUnder(ctx, h, version)
		h.Active, h.Mesh, h.Summary = version, m.Mesh, m.Summary
		return change{next: h, version: version, cmps: []clientv3.Cmp{present(s.keys.version(w.Name, version))}}, err
	})
}

func firstError(a, b error) error {
	if a != nil {
		return a
	}
	return b
}
