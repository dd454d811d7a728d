package store

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// maxProblems is how many of a program's problems are spelt out.
const maxProblems = 10

// Damage says what is wrong with one program, and how to mend it.
type Damage struct {
	Name     string
	Problems []string
	Remedy   string
}

func (d Damage) String() string {
	return fmt.Sprintf("program %q: %s; %s", d.Name, strings.Join(d.Problems, "; "), d.Remedy)
}

// A Decoder returns the plan file and the table of a version with these blobs,
// or why it cannot read them. An error that is not ErrDamaged ends the whole check.
type Decoder func(ctx context.Context, blobs [][]byte) (tables [2][]byte, err error)

// findings gathers the problems of one program.
type findings struct {
	problems []string
	// lossy says that some version cannot be mended from what etcd holds, and
	// headless that there are versions and nothing says which is active.
	lossy, headless bool
	// badPieces and undecodable count the problems of those kinds.
	badPieces, undecodable int
}

func (f *findings) add(format string, args ...any) {
	f.problems = append(f.problems, fmt.Sprintf(format, args...))
}

// damage returns nil if there is none.
func (f findings) damage(name string) *Damage {
	if len(f.problems) == 0 {
		return nil
	}
	d := &Damage{Name: name, Problems: f.problems}
	if more := len(f.problems) - maxProblems; more > 0 {
		d.Problems = append(f.problems[:maxProblems], fmt.Sprintf("and %d more", more))
	}
	switch {
	case f.lossy:
		d.Remedy = fmt.Sprintf("keep the sound versions with `distattrd repair %[1]s --drop-damaged`, "+
			"or go back to a backup that has the program, "+
			"with `distattrd rm %[1]s` and `distattrd restore FILE --only %[1]s`", name)
		if f.badPieces > 0 {
			d.Remedy = "pushing a version's model and plan file again mends its pieces and loses nothing; " +
				"failing that, " + d.Remedy
		}
	case f.undecodable == len(f.problems):
		d.Remedy = "the pieces are as they were stored, so upgrade this server if a newer release wrote them; " +
			"otherwise push a replacement with --replace, and prune"
	case f.headless:
		d.Remedy = fmt.Sprintf("rebuild the head with `distattrd repair %[1]s`, "+
			"which makes the latest version active unless --active names another, "+
			"or drop the versions with `distattrd rm %[1]s`", name)
	default:
		d.Remedy = fmt.Sprintf("run `distattrd repair %s`", name)
	}
	return d
}

// brokenLinks returns what can be found without reading tables or pieces.
func (inv inventory) brokenLinks() (f findings) {
	h := inv.head
	switch {
	case h.Revision != 0 && h.Damage != nil:
		f.add("its head was changed by something other than distattrd")
		f.headless = true
	case h.Latest == 0 && len(inv.versions) > 0:
		f.add("it has %d version(s) and no head", len(inv.versions))
		f.headless = true
	case inv.highest() > h.Latest:
		f.add("etcd holds version %d, and its head knows of none after %d", inv.highest(), h.Latest)
	}
	for _, e := range inv.versions {
		switch {
		case e.Version == 0:
			f.add("the key %.300q is no version's", e.key)
		case e.fault != "":
			f.add("version %d: %s", e.Version, e.fault)
		}
		f.lossy = f.lossy || !e.readable()
	}
	for _, number := range h.named() {
		if _, found := inv.find(number); !found {
			f.add("version %d: %s", number, faultMissing)
			f.lossy = true
		}
	}
	return f
}

// addUnfinished adds a restore that nobody is running any more.
func (f *findings) addUnfinished(inv inventory) {
	if inv.restore != nil && !inv.restore.running {
		f.add("a restore was interrupted after %d version(s)", len(inv.leftovers))
	}
}

// An examiner reads the tables and pieces of versions.
type examiner struct {
	*Store
	// rev is the revision to read at, or 0 for whatever is there now.
	rev int64
	// decode may be nil.
	decode Decoder
	// previous has the blobs of the last version, most of which the next shares.
	previous map[BlobRef][]byte
}

// examine adds to f what is wrong with the versions' data, and returns those
// that cannot be mended. A plan that matches its digests and does not decode is
// not among them, since another release may read it.
func (x *examiner) examine(ctx context.Context, inv inventory, f *findings) (ruined []entry, err error) {
	for _, e := range inv.versions {
		if !e.readable() {
			ruined = append(ruined, e)
			continue
		}
		spoilt, problem := x.check(ctx, e.Manifest)
		if problem == nil {
			continue
		} else if !errors.Is(problem, ErrDamaged) {
			return nil, problem
		}
		if x.rev == 0 && e.fault == "" {
			if err := x.stillStored(ctx, e.Manifest); errors.Is(err, ErrNotFound) {
				continue
			} else if err != nil {
				return nil, err
			}
		}
		f.add("version %d: %v", e.Version, problem)
		switch spoilt {
		case piecesPart:
			f.lossy = true
			f.badPieces++
			ruined = append(ruined, e)
		case planPart:
			f.undecodable++
		}
	}
	return ruined, nil
}

// A part is one of the things that check looks at, in that order.
type part int

const (
	piecesPart part = iota
	planPart
	tablesPart
)

// check returns the first failure, and the part at which it came.
func (x *examiner) check(ctx context.Context, m Manifest) (part, error) {
	blobs, err := x.readBlobs(ctx, m)
	if err != nil {
		return piecesPart, err
	}
	var derived *[2][]byte
	if x.decode != nil {
		tables, err := x.decode(ctx, blobs)
		if err != nil {
			return planPart, err
		}
		derived = &tables
	}
	tables, err := x.readTables(ctx, m, x.rev)
	if err == nil && !soundTables(m, tables, derived) {
		err = errorf(ErrDamaged, "the tables under %s are incomplete or were changed", x.keys.tables(m.Name, m.Commit))
	}
	return tablesPart, err
}

func (x *examiner) readBlobs(ctx context.Context, m Manifest) ([][]byte, error) {
	blobs, current := make([][]byte, len(m.Blobs)), map[BlobRef][]byte{}
	for i, ref := range m.Blobs {
		data, known := x.previous[ref]
		if !known {
			var err error
			data, err = x.readBlob(ctx, ref, x.rev)
			if err != nil {
				return nil, err
			}
		}
		blobs[i], current[ref] = data, data
	}
	x.previous = current
	return blobs, nil
}

// tableNames are the folders of a version's two tables.
var tableNames = [2]string{"plan", "tensors"}

func (s *Store) readTables(ctx context.Context, m Manifest, rev int64) (tables [2][]byte, err error) {
	for i, name := range tableNames {
		if _, err := s.scan(ctx, s.keys.tables(m.Name, m.Commit)+name+"/", rev, func(kv *mvccpb.KeyValue) error {
			tables[i] = append(tables[i], kv.Value...)
			return nil
		}); err != nil {
			return tables, err
		}
	}
	return tables, nil
}

// soundTables compares tables with their digests. The first release stored none,
// so its tables can only be parsed, and their lines counted against those that
// the plan gives, unless derived is nil.
func soundTables(m Manifest, tables [2][]byte, derived *[2][]byte) bool {
	if len(m.Tables) > 0 {
		return slices.Equal(m.Tables, []BlobRef{refOf(tables[0]), refOf(tables[1])})
	}
	lines := 0
	for line := range bytes.Lines(tables[1]) {
		if !json.Valid(line) {
			return false
		}
		lines++
	}
	return json.Valid(tables[0]) && (derived == nil || lines == bytes.Count(derived[1], []byte("\n")))
}

// Verify reads all that is stored of one program, or of all if name is empty,
// and returns what is damaged. It changes nothing, and may run beside any write.
func (s *Store) Verify(ctx context.Context, name string, decode Decoder) (read Totals, damaged []Damage, err error) {
	names := []string{name}
	if name == "" {
		names, _, err = s.names(ctx)
		if err != nil {
			return read, nil, err
		}
	}
	x := &examiner{Store: s, decode: decode}
	for _, each := range names {
		inv, err := s.inventoryAt(ctx, each, 0)
		if err != nil {
			return read, nil, err
		}
		f := inv.brokenLinks()
		f.addUnfinished(inv)
		live, err := s.scanAgents(ctx, s.keys.live(each), inv.head.read)
		if err != nil {
			return read, nil, err
		}
		for _, key := range live.unreadable {
			f.add("the agent record %.300q is unreadable", key)
		}
		if _, err := x.examine(ctx, inv, &f); err != nil {
			return read, nil, err
		}
		d := f.damage(each)
		switch {
		case d != nil:
			damaged = append(damaged, *d)
		case inv.head.Latest == 0 && name != "":
			return read, nil, inv.head.live()
		case inv.head.Latest == 0:
			continue
		}
		read.Programs++
		read.Versions += len(inv.versions)
	}
	return read, damaged, nil
}
