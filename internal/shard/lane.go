package shard

import (
	"bytes"
	"context"
	"errors"
	"runtime"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/distattr/distattrd/gpu"
)

// A Lane is one goroutine's buffers and streams. Each method has finished its
// copies when it returns.
type Lane struct {
	pinner  *gpu.Manager
	pinned  []*gpu.Pinned
	buffers [2][]byte
	streams map[*gpu.Manager]gpu.RowStream
}

// NewLane returns a lane for files, host memory, and the GPUs of one driver.
func NewLane() *Lane { return &Lane{streams: map[*gpu.Manager]gpu.RowStream{}} }

// pinFor changes to pinned buffers when the lane first meets a GPU's memory.
func (l *Lane) pinFor(memories ...Memory) {
	for _, m := range memories {
		if r, ok := m.(*Region); ok && l.pinner == nil && !r.Manager.Device().Info().Host {
			l.pinner, l.buffers = r.Manager, [2][]byte{}
		}
	}
}

// Close frees the lane.
func (l *Lane) Close() error {
	err := l.flush()
	for _, stream := range l.streams {
		err = errors.Join(err, stream.Close())
	}
	for _, p := range l.pinned {
		err = errors.Join(err, p.Close())
	}
	return err
}

func (l *Lane) buffer(i int, size int64) ([]byte, error) {
	if l.buffers[i] == nil && l.pinner == nil {
		l.buffers[i] = make([]byte, MaxPiece)
	} else if l.buffers[i] == nil {
		p, err := l.pinner.NewPinned(MaxPiece)
		if err != nil {
			return nil, err
		}
		l.pinned = append(l.pinned, p)
		l.buffers[i] = p.Bytes()
	}
	return l.buffers[i][:size], nil
}

func (l *Lane) stream(m *gpu.Manager) (gpu.RowStream, error) {
	if l.streams[m] == nil {
		stream, err := m.Device().NewStream()
		if err != nil {
			return nil, err
		}
		l.streams[m] = stream.(gpu.RowStream)
	}
	return l.streams[m], nil
}

func (l *Lane) flush() (err error) {
	for _, stream := range l.streams {
		err = errors.Join(err, stream.Synchronize())
	}
	return err
}

// move packs or unpacks a block.
func (l *Lane) move(m Memory, b Block, packed []byte, rows func(*Lane, []byte, int64, int64, int64) error) error {
	if err := b.Check(m.Size()); err != nil {
		return err
	}
	err := b.planes(func(offset, count, pitch int64) error {
		plane := packed[:count*b.Run]
		packed = packed[len(plane):]
		return rows(l, plane, offset, count, pitch)
	})
	return errors.Join(err, l.flush())
}

// Read returns a block packed, in a buffer that the lane's next call reuses.
func (l *Lane) Read(m Memory, b Block) ([]byte, error) {
	l.pinFor(m)
	return l.read(0, m, b)
}

func (l *Lane) read(buffer int, m Memory, b Block) ([]byte, error) {
	if err := b.Check(m.Size()); err != nil {
		return nil, err
	}
	packed, err := l.buffer(buffer, b.Size())
	if err != nil {
		return nil, err
	}
	return packed, l.move(m, b, packed, m.read)
}

// Receive writes a piece, which fill must give as its sender packs it.
func (l *Lane) Receive(to Memory, p Piece, fill func(packed []byte) error) error {
	l.pinFor(to)
	packed, err := l.buffer(0, p.From().Size())
	if err != nil {
		return err
	}
	if err := fill(packed); err != nil {
		return err
	}
	b := p.To()
	if p.convert != nil {
		converted, err := l.buffer(1, b.Size())
		if err != nil {
			return err
		}
		p.rearrange(converted, packed)
		packed = converted
	}
	return l.move(to, b, packed, to.write)
}

// Copy moves a piece within this process.
func (l *Lane) Copy(to, from Memory, p Piece) error {
	l.pinFor(to, from)
	source := p.From()
	if err := errors.Join(source.Check(from.Size()), p.To().Check(to.Size())); err != nil {
		return err
	}
	toRegion, _ := to.(*Region)
	fromRegion, _ := from.(*Region)
	if toRegion != nil && fromRegion != nil {
		if done, err := toRegion.copyDirectly(l, fromRegion, p); done || err != nil {
			return errors.Join(err, l.flush())
		}
	}
	return l.Receive(to, p, func(packed []byte) error { return l.move(from, source, packed, from.read) })
}

// Equal reports whether two memories hold the same size bytes at an offset. A
// nil other stands for zeros.
func (l *Lane) Equal(m, other Memory, offset, size int64) (bool, error) {
	l.pinFor(m, other)
	// What was written mostly differs from its first bytes on.
	for step := int64(4 << 10); size > 0; step = min(4*step, 1<<20) {
		b := Block{Offset: offset, Run: min(step, size)}
		got, err := l.read(0, m, b)
		if err != nil {
			return false, err
		}
		want := zeros[:b.Run]
		if other != nil {
			want, err = l.read(1, other, b)
		}
		if err != nil || !bytes.Equal(got, want) {
			return false, err
		}
		offset += b.Run
		size -= b.Run
	}
	return true, nil
}

var zeros [1 << 20]byte

// maxLanes is enough to keep a node's links busy.
const maxLanes = 8

// CopyAll moves pieces from one memory to another.
func CopyAll(ctx context.Context, to, from Memory, pieces []Piece) error {
	return Each(ctx, pieces, 1, func(_ context.Context, l *Lane, run []Piece) error { return l.Copy(to, from, run[0]) })
}

// Each calls work for runs of items, on several lanes at once, until one fails.
func Each[T any](ctx context.Context, items []T, run int, work func(context.Context, *Lane, []T) error) error {
	runs := slices.Collect(slices.Chunk(items, run))
	var taken atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for range min(max(runtime.GOMAXPROCS(0), 2), maxLanes, len(runs)) {
		group.Go(func() (err error) {
			l := NewLane()
			defer func() { err = errors.Join(err, l.Close()) }()
			for err == nil {
				i := int(taken.Add(1)) - 1
				if i >= len(runs) || ctx.Err() != nil {
					return context.Cause(ctx)
				}
				err = work(ctx, l, runs[i])
			}
			return err
		})
	}
	return group.Wait()
}
