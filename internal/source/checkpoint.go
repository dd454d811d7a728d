package source

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/distattr/distattrd/internal/saved"
	"github.com/distattr/distattrd/internal/weights"
	"github.com/distattr/distattrd/plan"
)

// An Identity tells one checkpoint from another. The zero Identity is that of no checkpoint.
type Identity struct {
	// Fingerprint is the same for copies on different machines.
	Fingerprint string
	// sampled says that the fingerprint does not cover every byte.
	sampled bool
	files   map[string]os.FileInfo
}

// Same reports whether two checkpoints that this process has opened surely hold the same values.
func (id Identity) Same(other Identity) bool {
	return id.Fingerprint == other.Fingerprint && (!id.sampled || maps.EqualFunc(id.files, other.files, sameFile))
}

func sameFile(a, b os.FileInfo) bool {
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

// ErrChanged is a checkpoint that was being written, and may be whole a moment later.
var ErrChanged = errors.New("changed while it was being read")

// unchanged fails if a file has been replaced or written to. The files that are
// still as they were may then be those of a checkpoint that was only half written.
func (id Identity) unchanged() error {
	for path, before := range id.files {
		now, err := os.Stat(path)
		if err != nil || !sameFile(before, now) {
			return fmt.Errorf("%s %w", path, ErrChanged)
		}
	}
	return nil
}

// A Checkpoint is what --weights names: safetensors files, a save, or nothing.
type Checkpoint struct {
	Identity
	path        string
	safetensors *weights.Checkpoint
	save        *saved.Save
}

// Open opens a checkpoint. The empty path gives one that holds no tensor.
func Open(path string) (*Checkpoint, error) {
	c := &Checkpoint{path: path}
	var digest []byte
	var err error
	switch {
	case path == "":
		return c, nil
	case saved.Is(path):
		c.save, err = saved.Open(path)
		if err != nil {
			return nil, err
		}
		digest, c.sampled, c.files = c.save.Fingerprint(), true, c.save.Files()
	default:
		c.safetensors, err = weights.Open(path)
		if err != nil {
			return nil, err
		}
		var exact bool
		digest, exact, err = c.safetensors.Fingerprint()
		if err != nil {
			c.Close()
			return nil, err
		}
		c.sampled, c.files = !exact, c.safetensors.Files()
	}
	c.Fingerprint = hex.EncodeToString(digest[:8])
	return c, nil
}

// Close closes the files. It may be called on nil.
func (c *Checkpoint) Close() {
	if c != nil {
		c.safetensors.Close()
		c.save.Close()
	}
}

// A Loader is a checkpoint as the source of some ranks of one plan. It also
// supplies the small constants whose values the program keeps.
type Loader struct {
	checkpoint *Checkpoint
	shards     map[shardKey]*load
}

type shardKey struct {
	rank   int
	tensor string
}

// A load says how one shard is filled. One of its fields is set.
type load struct {
	fill  weights.Fill
	boxes []Want
	value *placedValue
}

// For refuses a checkpoint that cannot fill p, and reads no weights. The
// loader lasts as long as the checkpoint is open.
func (c *Checkpoint) For(ctx context.Context, p *plan.Plan, views []*plan.RankView) (*Loader, error) {
	l := &Loader{checkpoint: c, shards: map[shardKey]*load{}}
	var err error
	switch {
	case c.safetensors != nil:
		err = l.addFills(ctx, p, views)
	case c.save != nil:
		err = l.addBoxes(ctx, p, views)
	}
	if err != nil {
		return nil, fmt.Errorf("checkpoint %s: %w", c.path, err)
	}
	values := Values(p)
	for _, view := range views {
		l.addValues(values, view)
	}
	return l, nil
}

// addValues covers the shards that the files do not.
func (l *Loader) addValues(values map[string][]byte, view *plan.RankView) {
	var end int64
	for _, t := range view.Tensors {
		key := shardKey{int(view.Rank), t.Name}
		whole := values[cmp.Or(t.Stored.GetName(), t.Name)]
		if whole != nil && l.shards[key] == nil {
			if value := cutValue(t, whole); value != nil {
				l.shards[key] = &load{value: &placedValue{t.Offset, value, t.Offset - end}}
			}
		}
		end = max(end, t.Offset+t.Bytes)
	}
}

func (l *Loader) addFills(ctx context.Context, p *plan.Plan, views []*plan.RankView) error {
	fills, err := l.checkpoint.safetensors.Fills(ctx, p, views)
	for i := range fills {
		for name, fill := range fills[i] {
			l.shards[shardKey{int(views[i].Rank), name}] = &load{fill: fill}
		}
	}
	return err
}

// Has reports whether Fill writes anything to a shard.
func (l *Loader) Has(w Want) bool { return l.shards[shardKey{w.Rank, w.Tensor.Name}] != nil }

// Bytes returns how much Fill takes from files.
func (l *Loader) Bytes(wants []Want) (total int64) {
	for _, w := range wants {
		switch s := l.shards[shardKey{w.Rank, w.Tensor.Name}]; {
		case s == nil:
		case s.boxes != nil:
			total += w.Tensor.Bytes
		default:
			total += s.fill.Bytes()
		}
	}
	return total
}

// Fill loads whole shards into memory that holds zeros. It leaves alone those that it does not have.
func (l *Loader) Fill(ctx context.Context, into Targets, wants []Want, progress *weights.Progress) error {
	fills := map[int][]weights.Fill{}
	values := map[int][]placedValue{}
	var boxes []Want
	for _, w := range wants {
		switch s := l.shards[shardKey{w.Rank, w.Tensor.Name}]; {
		case s == nil:
		case s.value != nil:
			values[w.Rank] = append(values[w.Rank], *s.value)
		case s.boxes != nil:
			boxes = append(boxes, s.boxes...)
		default:
			fills[w.Rank] = append(fills[w.Rank], s.fill)
		}
	}
	for rank, list := range values {
		if err := writeValues(into[rank], list); err != nil {
			return err
		}
	}
	var targets []weights.Target
	for _, rank := range slices.Sorted(maps.Keys(fills)) {
		targets = append(targets, weights.Target{
			Manager: into[rank].Manager,
			Region:  into[rank].Region,
			Fills:   fills[rank],
		})
	}
	var err error
	switch {
	case len(targets) > 0:
		err = l.checkpoint.safetensors.Load(ctx, targets, progress)
	case len(boxes) > 0:
		err = Ranks(l.checkpoint.save.Ranks).Fill(ctx, into, boxes, progress)
	default:
		return nil
	}
	return cmp.Or(l.checkpoint.unchanged(), err)
}

// Everything returns a Want for each shard of the ranks that is not empty.
func Everything(views []*plan.RankView) []Want {
	var wants []Want
	for _, view := range views {
		for _, t := range view.Tensors {
			if t.Bytes > 0 {
				wants = append(wants, Want{Rank: int(view.Rank), Tensor: t})
			}
		}
	}
	return wants
}
