// Package saved reads and writes the folder that `distattrd save` makes.
//
// It holds a manifest, the plan, and a file for each rank that had shards to
// give. Replicas are written once. docs/weights.md has the format.
package saved

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

const (
	format       = 1
	manifestName = "save.json"
)

func planName(part int) string { return fmt.Sprintf("plan-%d.part", part) }
func rankName(rank int) string { return fmt.Sprintf("rank-%05d.shards", rank) }

// A Manifest describes a save. All the agents write the same one.
type Manifest struct {
	Format int `json:"format"`
	// ID starts each rank's file, so that files of two saves cannot be mixed.
	ID      string `json:"id"`
	Program string `json:"program"`
	Version int64  `json:"version"`
	Commit  string `json:"commit"`
	// Weights is the id of the state that was saved.
	Weights   string `json:"weights"`
	PlanParts int    `json:"planParts"`
	// Tensors gives the ranks whose files hold each tensor, as in "0-3".
	Tensors map[string]string `json:"tensors"`
}

// A layout says where each rank's file has its shards.
type layout struct {
	// shards are views whose offsets count from the start of the file.
	shards map[int]map[string]*pb.TensorView
	sizes  map[int]int64
}

// layOut packs the shards after the id, in the order of the plan's tensors.
func (m *Manifest) layOut(index *shard.Index, include func(rank int) bool) (layout, error) {
	l := layout{map[int]map[string]*pb.TensorView{}, map[int]int64{}}
	for _, t := range index.Tensors {
		ranks, err := mesh.ParseIDs(m.Tensors[t.Name])
		if err != nil {
			return l, fmt.Errorf("tensor %q: %w", t.Name, err)
		}
		for _, rank := range ranks {
			if !include(rank) {
				continue
			}
			view, err := index.Shard(t.Name, rank)
			if err != nil {
				return l, err
			}
			if l.shards[rank] == nil {
				l.shards[rank], l.sizes[rank] = map[string]*pb.TensorView{}, int64(len(m.ID))
			}
			view = proto.CloneOf(view)
			view.Offset = l.sizes[rank]
			l.shards[rank][t.Name] = view
			l.sizes[rank] += view.Bytes
		}
	}
	return l, nil
}

// A Save is an open folder whose files are all there, and of the right sizes.
type Save struct {
	Manifest
	Plan *plan.Plan
	// Ranks has the files.
	Ranks map[int]shard.Memory

	index  *shard.Index
	layout layout
	files  []*os.File
	opened map[string]os.FileInfo
}

// Is reports whether a path is a folder with a manifest.
func Is(path string) bool {
	_, err := os.Stat(filepath.Join(path, manifestName))
	return err == nil
}

func readManifest(dir string) (Manifest, error) {
	var m Manifest
	data, err := os.ReadFile(filepath.Join(dir, manifestName))
	if err != nil {
		return m, err
	}
	if err := json.Unmarshal(data, &m); err != nil {
		return m, fmt.Errorf("%s is damaged: %w", manifestName, err)
	}
	if m.Format != format {
		return m, fmt.Errorf("it has format %d, and this release reads format %d", m.Format, format)
	}
	return m, nil
}

// Open opens a save.
func Open(dir string) (*Save, error) {
	s := &Save{Ranks: map[int]shard.Memory{}, opened: map[string]os.FileInfo{}}
	if err := s.open(dir); err != nil {
		s.Close()
		return nil, fmt.Errorf("the save %s: %w", dir, err)
	}
	return s, nil
}

func (s *Save) open(dir string) (err error) {
	s.Manifest, err = readManifest(dir)
	if err != nil {
		return err
	}
	var parts [][]byte
	for i := range s.PlanParts {
		part, err := os.ReadFile(filepath.Join(dir, planName(i)))
		if err != nil {
			return err
		}
		parts = append(parts, part)
	}
	s.Plan, err = plan.FromParts(parts)
	if err != nil {
		return err
	}
	s.index = shard.NewIndex(s.Plan)
	s.layout, err = s.layOut(s.index, func(int) bool { return true })
	if err != nil {
		return fmt.Errorf("%s is damaged: %w", manifestName, err)
	}
	var missing []int
	for rank, size := range s.layout.sizes {
		err := s.openRank(filepath.Join(dir, rankName(rank)), rank, size)
		if errors.Is(err, fs.ErrNotExist) {
			missing = append(missing, rank)
		} else if err != nil {
			return err
		}
	}
	if len(missing) > 0 {
		slices.Sort(missing)
		return fmt.Errorf("it lacks the files of ranks %s; "+
			"if each node saved to a disk of its own, copy them all into one folder",
			brief.IDs(mesh.FormatIDs(missing), 200))
	}
	return nil
}

func (s *Save) openRank(path string, rank int, size int64) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	s.files = append(s.files, f)
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if info.Size() != size {
		return fmt.Errorf("%s has %d bytes, and should have %d", rankName(rank), info.Size(), size)
	}
	id := make([]byte, len(s.ID))
	if _, err := f.ReadAt(id, 0); err != nil {
		return err
	}
	if string(id) != s.ID {
		return fmt.Errorf("%s belongs to another save", rankName(rank))
	}
	s.opened[path] = info
	s.Ranks[rank] = shard.File{File: f, Bytes: size}
	return nil
}

// Close closes the files. It may be called on nil.
func (s *Save) Close() {
	if s != nil {
		for _, f := range s.files {
			_ = f.Close() // Nothing was written.
		}
	}
}

// Fingerprint is the same for all copies of the save.
func (s *Save) Fingerprint() []byte {
	sum := sha256.Sum256([]byte(s.ID))
	return sum[:]
}

// Files returns, by path, what the ranks' files were when they were opened.
func (s *Save) Files() map[string]os.FileInfo { return s.opened }

// Has reports whether a tensor was saved. Gradients are not, nor what nothing had filled.
func (s *Save) Has(tensor string) bool { return s.Tensors[tensor] != "" }

// Shard returns the rank whose file has a rank's shard of a tensor, and where in that file.
func (s *Save) Shard(tensor string, rank int) (int, *pb.TensorView, error) {
	replicas, err := s.index.Replicas(tensor)
	if err != nil {
		return 0, nil, err
	}
	for _, replica := range replicas[rank] {
		if view := s.layout.shards[replica][tensor]; view != nil {
			return replica, view, nil
		}
	}
	return 0, nil, fmt.Errorf("%s is damaged: it lists no file with rank %d's shard of %q", manifestName, rank, tensor)
}
