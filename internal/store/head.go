package store

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// A Head says which versions a program has. Version numbers count from 1, and
// 0 means none.
type Head struct {
	Name   string `json:"name"`
	Latest int64  `json:"latest"`
	Active int64  `json:"active"`
	// First starts the run of consecutive commits that ends at Latest, which
	// lets a watcher name every version that it slept through.
	First int64 `json:"first"`
	// Issued is the highest number ever given out. It survives a delete.
	Issued  int64     `json:"issued"`
	Deleted bool      `json:"deleted,omitempty"`
	Time    time.Time `json:"time"`
	// Mesh and Summary describe the active version, or else the latest.
	Mesh    string          `json:"mesh,omitempty"`
	Summary json.RawMessage `json:"summary,omitempty"`
	// DeletedAt is the revision of the tombstone that the program replaced, which
	// tells a watcher of a delete that it slept through. It is 0 if there was
	// none, or once a server of the first release has written the head.
	DeletedAt int64 `json:"deleted_at,omitempty"`
	// Check is a checksum of the name and numbers, which exposes a hand edit.
	Check string `json:"check"`

	// Revision is etcd's revision of the last change, or 0 with no head.
	Revision int64 `json:"-"`
	// Damage is set, and the other fields but Name and Revision are zero, if
	// the stored head cannot be trusted.
	Damage error `json:"-"`

	// read is the revision of the store at which Peek found this head.
	read int64
}

func (h Head) checksum() string {
	fields := fmt.Appendf(nil, "%s %d %d %d %d %t", h.Name, h.Latest, h.Active, h.First, h.Issued, h.Deleted)
	return fmt.Sprintf("%08x", crc32.ChecksumIEEE(fields))
}

func (h Head) encode() string {
	h.Check = h.checksum()
	return encode(h)
}

// encode returns v as one line of JSON. It is given only our own types, whose
// raw fields were checked on the way in.
func encode(v any) string {
	var b bytes.Buffer
	enc := json.NewEncoder(&b)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(v); err != nil {
		panic(err)
	}
	return strings.TrimSuffix(b.String(), "\n")
}

func (s *Store) decodeHead(kv *mvccpb.KeyValue) Head {
	name := strings.TrimPrefix(string(kv.Key), s.keys.heads())
	var h Head
	if err := json.Unmarshal(kv.Value, &h); err != nil || h.Name != name || h.Check != h.checksum() {
		h = Head{
			Name:   name,
			Damage: damagedHead(name, "its head in etcd was changed by something other than distattrd"),
		}
	}
	h.Revision = kv.ModRevision
	if h.DeletedAt >= h.Revision {
		// The key was copied from another cluster, whose revisions mean nothing here.
		h.DeletedAt = 0
	}
	return h
}

// Peek returns the state of a name, whatever it is: live, deleted, damaged or
// never used. The read is linearizable.
func (s *Store) Peek(ctx context.Context, name string) (Head, error) {
	return s.peekAt(ctx, name, 0)
}

// peekAt is Peek as of a revision, or of now if that is 0.
func (s *Store) peekAt(ctx context.Context, name string, rev int64) (Head, error) {
	if err := CheckName(name); err != nil {
		return Head{}, err
	}
	kv, rev, err := s.getKeyAt(ctx, s.keys.head(name), rev)
	if err != nil {
		return Head{}, err
	}
	if kv != nil {
		h := s.decodeHead(kv)
		h.read = rev
		s.hub.observe(h)
		return h, nil
	}
	h := Head{Name: name, read: rev}
	headless, err := s.hasOwnVersions(ctx, h)
	if err != nil {
		return Head{}, err
	}
	if headless {
		h.Damage = damagedHead(name, "it has versions but no head in etcd")
	}
	return h, nil
}

// Head returns the head of a live program. The read is linearizable.
func (s *Store) Head(ctx context.Context, name string) (Head, error) {
	h, err := s.Peek(ctx, name)
	if err != nil {
		return Head{}, err
	}
	return h, h.live()
}

func (h Head) live() error {
	switch {
	case h.Damage != nil:
		return h.Damage
	case h.Deleted:
		return errorf(ErrNotFound, "program %q was deleted", h.Name)
	case h.Latest == 0:
		return errorf(ErrNotFound, "no program %q; `distattrd ls` lists those there are", h.Name)
	}
	return nil
}

// exists reports whether the name has a program, sound or damaged.
func (h Head) exists() bool { return h.Latest != 0 || h.Damage != nil }

// named returns the versions that the head itself names.
func (h Head) named() []int64 {
	return slices.DeleteFunc(slices.Compact([]int64{h.Active, h.Latest}), func(number int64) bool {
		return number == 0
	})
}

// List returns up to limit live or damaged heads whose names sort after the
// given one, and whether there are more. It reads nothing but heads.
func (s *Store) List(ctx context.Context, after string, limit int) (heads []Head, more bool, err error) {
	_, err = s.scan(ctx, s.keys.heads(), 0, func(kv *mvccpb.KeyValue) error {
		if string(kv.Key) <= s.keys.head(after) {
			return nil
		}
		h := s.decodeHead(kv)
		if !h.exists() || CheckName(h.Name) != nil {
			return nil
		}
		if len(heads) == limit {
			return errEnough
		}
		heads = append(heads, h)
		return nil
	})
	if errors.Is(err, errEnough) {
		return heads, true, nil
	}
	return heads, false, err
}

var errEnough = errors.New("the page is full")

// ListChecked is List, but finds what Verify would without reading tables or
// pieces. So it has programs with no head, and a head may have Damage beside its numbers.
func (s *Store) ListChecked(ctx context.Context, after string, limit int) (heads []Head, more bool, err error) {
	names, rev, err := s.names(ctx)
	if err != nil {
		return nil, false, err
	}
	for _, name := range names {
		if name <= after {
			continue
		}
		inv, err := s.inventoryAt(ctx, name, rev)
		if err != nil {
			return nil, false, err
		}
		h, f := inv.head, inv.brokenLinks()
		f.addUnfinished(inv)
		if d := f.damage(name); d != nil {
			h.Damage, h.Deleted = errorf(ErrDamaged, "%v", d), false
		}
		if !h.exists() {
			continue
		}
		if len(heads) == limit {
			return heads, true, nil
		}
		heads = append(heads, h)
	}
	return heads, false, nil
}
