package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	pinTTL    = 30 * time.Second
	pageBytes = 256 << 10
)

// A pin tells the collector what a commit in flight needs.
type pin struct {
	Name  string    `json:"name"`
	Blobs []BlobRef `json:"blobs"`
}

// A draft is a version that has yet to be written.
type draft struct {
	Manifest
	// data has each blob by digest. One that it lacks must be in etcd already.
	data     map[string][]byte
	planFile []byte
	table    []byte
}

// A staging is what is left to do for a draft: ops go into the transaction
// that publishes it, and cmps hold there if the collector has taken nothing.
type staging struct {
	cmps    []clientv3.Cmp
	ops     []clientv3.Op
	release func()
}

// errRestage says that what was staged may have been collected.
var errRestage = errors.New("staged data lost its pin")

// stage prepares a draft for publishing. A small one is left whole to the
// publishing transaction; a large one is written now, under a pin.
func (s *Store) stage(ctx context.Context, d *draft) (*staging, error) {
	tables := s.keys.tables(d.Name, d.Commit)
	puts := slices.Concat(pagePuts(tables+"plan/", d.planFile), pagePuts(tables+"tensors/", d.table))
	st := &staging{release: func() {}}
	var marks []clientv3.Op
	var seen []BlobRef
	for _, ref := range d.Blobs {
		if ref.Size == 0 || slices.Contains(seen, ref) {
			continue
		}
		seen = append(seen, ref)
		marks = append(marks, clientv3.OpPut(s.keys.used(ref.Digest), ""))
		rev, err := s.findBlob(ctx, ref)
		if err != nil {
			return nil, err
		}
		if rev != 0 {
			// The collector deletes a blob whole, so one piece stands for all.
			st.cmps = append(st.cmps, modifiedAt(s.keys.piece(ref.Digest, 0), rev))
		} else if data, ok := d.data[ref.Digest]; ok {
			puts = append(puts, s.piecePuts(ref, data)...)
		} else {
			return nil, errorf(ErrDamaged, "program %q, version %d: blob %s is missing", d.Name, d.Version, ref.Digest)
		}
	}
	// The copy of the manifest counts, since it goes into the publishing transaction too.
	if len(puts) == 0 || len(firstBatch(slices.Concat(puts, s.manifestPuts(d.Manifest)[:1]))) > len(puts) {
		st.ops = append(puts, marks...)
		return st, nil
	}

	lease, release, err := s.holdLease(ctx)
	if err != nil {
		return nil, err
	}
	st.release = release
	key := s.keys.pins() + d.Commit
	putPin := clientv3.OpPut(key, encode(pin{d.Name, d.Blobs}), clientv3.WithLease(lease))
	ok, err := s.txn(ctx, st.cmps, append(marks, putPin)...)
	// Compare the lease, and not just the key: the same commit may be pinned again later, and the
	// collector could have run in between.
	st.cmps = []clientv3.Cmp{clientv3.Compare(clientv3.LeaseValue(key), "=", lease)}
	for ok && len(puts) > 0 {
		batch := firstBatch(puts)
		ok, err = s.txn(ctx, st.cmps, batch...)
		puts = puts[len(batch):]
	}
	if !ok {
		st.release()
		if err == nil || errors.Is(err, rpctypes.ErrLeaseNotFound) {
			err = errRestage
		}
		return nil, err
	}
	return st, nil
}

// firstBatch returns as many of the puts as fit one transaction, at least one.
func firstBatch(puts []clientv3.Op) []clientv3.Op {
	size := 0
	for i, op := range puts {
		size += len(op.KeyBytes()) + len(op.ValueBytes())
		if i > 0 && (size > txnBytes || i == txnOps) {
			return puts[:i]
		}
	}
	return puts
}

// pagePuts cuts text into pages, at line ends where it has them.
func pagePuts(prefix string, text []byte) []clientv3.Op {
	var ops []clientv3.Op
	for len(text) > 0 {
		n := min(len(text), pageBytes)
		if end := bytes.LastIndexByte(text[:n], '\n'); n < len(text) && end >= 0 {
			n = end + 1
		}
		ops = append(ops, clientv3.OpPut(fmt.Sprintf("%s%04d", prefix, len(ops)), string(text[:n])))
		text = text[n:]
	}
	return ops
}

// withStaged stages d and calls publish, and does both again for as long as
// either returns errRestage.
func (s *Store) withStaged(ctx context.Context, d *draft, publish func(*staging) error) error {
	for range 8 {
		st, err := s.stage(ctx, d)
		if err == nil {
			err = publish(st)
			st.release()
		}
		if !errors.Is(err, errRestage) {
			return err
		}
	}
	return errorf(ErrUnavailable, "program %q: the staged data kept losing its pin; etcd may be overloaded", d.Name)
}
