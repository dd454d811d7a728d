package saved

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/mesh"
)

// Choose returns a manifest's Tensors: for each shard, the lowest of the held
// ranks on which it is filled, or else of all that are held. It leaves out
// gradients, and the tensors that are blank.
func Choose(
	index *shard.Index, held map[int]bool, blank func(tensor string) bool, filled func(tensor string, rank int) bool,
) (map[string]string, error) {
	tensors := map[string]string{}
	for _, t := range index.Tensors {
		if t.Role == shard.Gradient || blank(t.Name) {
			continue
		}
		layout, err := index.Plan.Layout(t.Name)
		if err != nil {
			return nil, err
		}
		if shard.IsPartial(layout) {
			return nil, fmt.Errorf("tensor %q is partial, and an agent cannot add up its terms", t.Name)
		}
		replicas, err := index.Replicas(t.Name)
		if err != nil {
			return nil, err
		}
		var writers, missing []int
		for rank, group := range replicas {
			if group[0] != rank {
				continue
			}
			writer := slices.IndexFunc(group, func(replica int) bool {
				return held[replica] && filled(t.Name, replica)
			})
			if writer < 0 {
				writer = slices.IndexFunc(group, func(replica int) bool { return held[replica] })
			}
			if writer < 0 {
				missing = append(missing, group...)
			} else {
				writers = append(writers, group[writer])
			}
		}
		slices.Sort(missing)
		slices.Sort(writers)
		if len(missing) > 0 {
			return nil, fmt.Errorf("no agent has the weights of ranks %s, so the save would lack some of tensor %q",
				brief.IDs(mesh.FormatIDs(missing), 200), t.Name)
		}
		tensors[t.Name] = mesh.FormatIDs(writers)
	}
	return tensors, nil
}

// A Draft is a save under a hidden name. Agents that share a disk write into the same one.
type Draft struct {
	id           string
	hidden, path string
}

// NewDraft checks that a label is free under dir. It creates nothing. id must
// be the same for all who take part, and fit in a file's name.
func NewDraft(dir, label, id string) (*Draft, error) {
	if !filepath.IsLocal(label) || filepath.Base(label) != label || strings.HasPrefix(label, ".") {
		return nil, fmt.Errorf("the label %q is not a plain name", label)
	}
	d := &Draft{id: id, hidden: filepath.Join(dir, ".partial-"+id), path: filepath.Join(dir, label)}
	_, err := os.Lstat(d.path)
	if err == nil {
		return nil, fmt.Errorf("%s exists; choose another label, or remove it", d.path)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return d, nil
}

// Write puts the shards that m gives to these ranks on disk, with m and the plan.
func (d *Draft) Write(ctx context.Context, m Manifest, index *shard.Index, ranks map[int]shard.Memory) error {
	parts, err := index.Plan.Parts()
	if err != nil {
		return err
	}
	m.Format, m.ID, m.PlanParts = format, d.id, len(parts)
	manifest, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	l, err := m.layOut(index, func(rank int) bool { return ranks[rank] != nil })
	if err != nil {
		return err
	}
	if err := os.MkdirAll(d.hidden, 0o777); err != nil {
		return err
	}
	common := map[string][]byte{manifestName: append(manifest, '\n')}
	for i, part := range parts {
		common[planName(i)] = part
	}
	for name, data := range common {
		// On a shared disk the first agent writes these, and answers for them.
		err := createFile(filepath.Join(d.hidden, name), data, func(*os.File) error { return nil })
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	for rank, shards := range l.shards {
		var pieces []shard.Piece
		for _, t := range index.Tensors {
			if inFile := shards[t.Name]; inFile != nil {
				inMemory, _ := index.Shard(t.Name, rank) // layOut has found it.
				pieces = append(pieces, shard.Whole(inMemory.Offset, inFile.Offset, inFile.Bytes, shard.MaxPiece)...)
			}
		}
		err := createFile(filepath.Join(d.hidden, rankName(rank)), []byte(d.id), func(f *os.File) error {
			return shard.CopyAll(ctx, shard.File{File: f, Bytes: l.sizes[rank]}, ranks[rank], pieces)
		})
		if err != nil {
			return err
		}
	}
	return syncDir(d.hidden)
}

// createFile makes a file that must not exist, writes its start, has rest write the rest, and syncs it.
func createFile(path string, start []byte, rest func(*os.File) error) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	_, err = f.Write(start)
	if err == nil {
		err = rest(f)
	}
	if err == nil {
		err = f.Sync()
	}
	return errors.Join(err, f.Close())
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// Publish gives the draft its label, unless another agent has just done so.
func (d *Draft) Publish() error {
	if err := os.Rename(d.hidden, d.path); err != nil {
		m, unreadable := readManifest(d.path)
		if unreadable != nil || m.ID != d.id {
			return err
		}
	}
	return syncDir(filepath.Dir(d.path))
}

// Discard removes a draft that will not be published.
func (d *Draft) Discard() error { return os.RemoveAll(d.hidden) }
