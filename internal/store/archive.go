package store

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"io"

	"github.com/klauspost/compress/zstd"

	"github.com/distattr/distattrd/internal/budget"
)

// backupReader reads a backup in order, checking all that it can.
type backupReader struct {
	index
	work *budget.Meter
	zstd *zstd.Decoder
	tar  *tar.Reader
	seen map[string]bool
}

// storeSteps is about what the requests to etcd for one version cost, whatever its size.
const storeSteps = 400_000

func badBackup(format string, args ...any) error {
	return errorf(ErrInvalid, "not a whole distattrd backup: "+format, args...)
}

func openBackup(work *budget.Meter, r io.Reader) (*backupReader, error) {
	dec, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(64<<20))
	if err != nil {
		return nil, err
	}
	b := &backupReader{work: work, zstd: dec, tar: tar.NewReader(dec), seen: map[string]bool{}}
	_, data, err := b.entry(indexName, 256<<20)
	if err != nil {
		return nil, err
	}
	// Each object becomes a program, which takes a few requests to etcd.
	objects := bytes.Count(data, []byte("{"))
	work.Spend(budget.Request, 20*len(data)+storeSteps/4*objects)
	// Only the number is sure to keep its place in later formats.
	var format struct{ Format int }
	if json.Unmarshal(data, &format) == nil && format.Format > Format {
		return nil, errorf(ErrFormat,
			"the backup has format %d and this release reads format %d; run a newer distattrd", format.Format, Format)
	}
	if err := json.Unmarshal(data, &b.index); err != nil || b.Format != Format {
		return nil, badBackup("%s is unreadable", indexName)
	}
	listed := map[string]bool{}
	for _, p := range b.Programs {
		h := p.Head
		if CheckName(h.Name) != nil || listed[h.Name] || h.Check != h.checksum() ||
			len(h.Summary) > maxSummaryBytes || p.Versions < 0 {
			return nil, badBackup("the head of %.140q is damaged", h.Name)
		}
		listed[h.Name] = true
	}
	return b, nil
}

// A heldReader charges for bytes that are read into a buffer which doubles as it grows.
type heldReader struct {
	io.Reader
	work *budget.Meter
}

func (r heldReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.work.Hold(budget.Request, 2*n)
	return n, err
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
	data, err := io.ReadAll(heldReader{b.tar, b.work})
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
	defer b.work.Scratch()()
	b.work.Spend(budget.Request, storeSteps)
	name, data, err := b.entry("", 2*maxSummaryBytes)
	if err != nil {
		return nil, err
	}
	d := &draft{data: map[string][]byte{}}
	if json.Unmarshal(data, &d.Manifest) != nil || d.check() != nil || name != folderOf(d.Manifest)+"manifest" {
		return nil, badBackup("%.200q is no manifest", name)
	}
	folder := folderOf(d.Manifest)
	_, d.planFile, err = b.entry(folder+"plan", MaxVersionBytes)
	if err != nil {
		return nil, err
	}
	_, d.table, err = b.entry(folder+"tensors", MaxVersionBytes)
	if err != nil {
		return nil, err
	}
	for _, ref := range d.Blobs {
		if b.seen[ref.Digest] {
			continue
		}
		b.seen[ref.Digest] = true
		_, data, err = b.entry(folder+ref.Digest, ref.Size)
		if err != nil {
			return nil, err
		}
		if refOf(data) != ref {
			return nil, badBackup("%s%s does not match its digest", folder, ref.Digest)
		}
		d.data[ref.Digest] = data
	}
	return d, nil
}

// CheckBackup reads all of a backup and stores nothing. leftOut names the
// programs that it lacks because they were damaged.
func CheckBackup(r io.Reader) (_ Totals, leftOut []string, err error) {
	b, err := openBackup(nil, r)
	if err != nil {
		return Totals{}, nil, err
	}
	return b.totals(), b.LeftOut, b.each(func(*draft) error { return nil }, func(Head) error { return nil })
}
