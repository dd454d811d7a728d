package store

import (
	"archive/tar"
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"

	"github.com/klauspost/compress/zstd"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// backupReader reads a backup in order, checking all that it can.
type backupReader struct {
	index
	zstd *zstd.Decoder
	tar  *tar.Reader
	seen map[string]bool
}

func badBackup(format string, args ...any) error {
	return errorf(ErrInvalid, "not a whole distattrd backup: "+format, args...)
}

func openBackup(r io.Reader) (*backupReader, error) {
	dec, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(64<<20))
	if err != nil {
		return nil, err
	}
	b := &backupReader{zstd: dec, tar: tar.NewReader(dec), seen: map[string]bool{}}
	_, data, err := b.entry(indexName, 256<<20)
	if err != nil {
		return nil, err
	}
	// Only the number is sure to keep its place in later formats.
	var format struct{ Format int }
	if json.Unmarshal(data, &format) == nil && format.Format > Format {
		return nil, errorf(ErrFormat, "the backup has format %d and this release reads format %d; run a newer distattrd", format.Format, Format)
	}
	if err := json.Unmarshal(data, &b.index); err != nil || b.Format != Format {
		return nil, badBackup("%s is unreadable", indexName)
	}
	for _, p := range b.Programs {
		if h := p.Head; CheckName(h.Name) != nil || h.Check != h.checksum() || len(h.Summary) > maxSummaryBytes {
			return nil, badBackup("the head of %.140q is damaged", h.Name)
		}
	}
	return b, nil
}

// entry returns the next entry, which must have the given name if there is one.
func (b *backupReader) entry(want string, limit int64) (string, []byte, error) {
	h, err := b.tar.Next()
	if err != nil {
		return "", nil, badBackup("%v", err)
	}
	if want != "" && h.Name != want {
		return "", nil, badBackup("found %.200q in place of %q", h.Name, want)
	}
	if h.Size > limit {
		return "", nil, errorf(ErrTooLarge, "backup entry %.200q has %d bytes; the limit is %d", h.Name, h.Size, limit)
	}
	data, err := io.ReadAll(b.tar)
	if err != nil {
		return "", nil, badBackup("%.200q: %v", h.Name, err)
	}
	return h.Name, data, nil
}

// each calls version for every version of a program, and then head.
func (b *backupReader) each(version func(*draft) error, head func(Head) error) error {
	defer b.zstd.Close()
	for _, p := range b.Programs {
		var last int64
		active := p.Head.Active == 0
		for range p.Versions {
			d, err := b.draft()
			if err != nil {
				return err
			}
			if d.Name != p.Head.Name || d.Version <= last {
				return badBackup("%s is out of place", folderOf(d.Manifest))
			}
			last, active = d.Version, active || d.Version == p.Head.Active
			if err := version(d); err != nil {
				return err
			}
		}
		if last != p.Head.Latest || !active {
			return badBackup("the head of %q names a version that is missing", p.Head.Name)
		}
		if err := head(p.Head); err != nil {
			return err
		}
	}
	// Reading past the archive's end marker makes zstd verify its checksum.
	_, end := b.tar.Next()
	if n, err := io.Copy(io.Discard, io.LimitReader(b.zstd, 1)); !errors.Is(end, io.EOF) || err != nil || n != 0 {
		return badBackup("its end is missing or damaged")
	}
	return nil
}

func (b *backupReader) draft() (*draft, error) {
	name, data, err := b.entry("", 2*maxSummaryBytes)
	if err != nil {
		return nil, err
	}
	d := &draft{data: map[string][]byte{}}
	if json.Unmarshal(data, &d.Manifest) != nil || d.check() != nil || name != folderOf(d.Manifest)+"manifest" {
		return nil, badBackup("%.200q is no manifest", name)
	}
	folder := folderOf(d.Manifest)
	if _, d.planFile, err = b.entry(folder+"plan", MaxVersionBytes); err != nil {
		return nil, err
	}
	if _, d.table, err = b.entry(folder+"tensors", MaxVersionBytes); err != nil {
		return nil, err
	}
	for _, ref := range d.Blobs {
		if b.seen[ref.Digest] {
			continue
		}
		b.seen[ref.Digest] = true
		if _, data, err = b.entry(folder+ref.Digest, ref.Size); err != nil {
			return nil, err
		}
		if refOf(data) != ref {
			return nil, badBackup("%s%s does not match its digest", folder, ref.Digest)
		}
		d.data[ref.Digest] = data
	}
	return d, nil
}

// CheckBackup reads all of a backup and stores nothing.
func CheckBackup(r io.Reader) (Totals, error) {
	b, err := openBackup(r)
	if err != nil {
		return Totals{}, err
	}
	return b.totals(), b.each(func(*draft) error { return nil }, func(Head) error { return nil })
}

// Restore stores a backup's programs under their names and version numbers.
// It first checks that no name is in use by another program, or by a later
// state of the same one. Each head is written after its versions, and running
// an interrupted restore again finishes it.
func (s *Store) Restore(ctx context.Context, r io.Reader) (Totals, error) {
	b, err := openBackup(r)
	if err != nil {
		return Totals{}, err
	}
	found := map[string]Head{}
	for _, p := range b.Programs {
		name := p.Head.Name
		h, err := s.Peek(ctx, name)
		if err != nil {
			return Totals{}, err
		}
		if h.Damage != nil && h.Revision != 0 {
			return Totals{}, h.Damage
		}
		if h.Latest != 0 && !p.Head.Deleted {
			if m, err := s.Manifest(ctx, name, h.Latest); err != nil {
				return Totals{}, err
			} else if m.Commit != p.Commit {
				return Totals{}, errorf(ErrExists, "program %q exists and differs from the backup's; delete it first, or restore into an empty store", name)
			}
		}
		found[name] = h
	}
	return b.totals(), b.each(
		func(d *draft) error { return s.restoreVersion(ctx, found[d.Name], d) },
		func(h Head) error { return s.restoreHead(ctx, found[h.Name], h) })
}

func changedUnderRestore(name string) error {
	return errorf(ErrExists, "program %q was written to during the restore, or holds other versions; repair and delete it, then restore again", name)
}

func (s *Store) restoreVersion(ctx context.Context, found Head, d *draft) error {
	key, manifest := s.keys.version(d.Name, d.Version), encode(d.Manifest)
	return s.withStaged(ctx, d, func(st *staging) error {
		old, _, err := s.getKey(ctx, key)
		if err != nil {
			return err
		}
		var rev int64
		if old != nil {
			if m, err := s.decodeManifest(old, 0); err == nil && m.Commit != d.Commit {
				return changedUnderRestore(d.Name)
			}
			rev = old.ModRevision
		}
		// A version that is there already is written again, which mends it.
		ok, err := s.txn(ctx, append(slices.Clip(st.cmps), modifiedAt(s.keys.head(d.Name), found.Revision), modifiedAt(key, rev)),
			append(slices.Clip(st.ops), clientv3.OpPut(key, manifest))...)
		if ok || err != nil {
			return err
		}
		if h, err := s.Peek(ctx, d.Name); err != nil {
			return err
		} else if h.Revision != found.Revision {
			return changedUnderRestore(d.Name)
		}
		return errRestage
	})
}

func (s *Store) restoreHead(ctx context.Context, found, h Head) error {
	if found.Latest != 0 || h.Deleted && found.Damage != nil {
		return nil
	}
	h.Issued = max(h.Issued, found.Issued)
	if !h.Deleted {
		h.DeletedAt = found.Revision
	}
	key := s.keys.head(h.Name)
	ok, err := s.txn(ctx, []clientv3.Cmp{modifiedAt(key, found.Revision)}, clientv3.OpPut(key, h.encode()))
	if ok || err != nil {
		return err
	}
	if now, err := s.Peek(ctx, h.Name); err != nil {
		return err
	} else if now.Check != h.checksum() {
		return changedUnderRestore(h.Name)
	}
	return nil
}
