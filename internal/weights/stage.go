package weights

import (
	"errors"
	"slices"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/hugepage"
)

// fileWrite is the least that goes to a host device through its file. Without
// huge pages, that spares a fault and the zeroing of every new page.
const fileWrite = 16 << 10

// A sink is a target that is open for writing.
type sink struct {
	Target
	// The rest is set for a region in host memory.
	share *gpu.Share
	pages *hugepage.Pages
}

func openSinks(targets []Target) (sinks []sink, err error) {
	for _, t := range targets {
		s := sink{Target: t}
		if t.Manager.Device().Info().Host && t.Region.Size() > 0 {
			s.pages, err = hugepage.Of(t.Manager, t.Region)
			if err != nil {
				break
			}
			s.share, err = t.Region.Export()
			if err != nil {
				break
			}
		}
		sinks = append(sinks, s)
	}
	return sinks, err
}

func closeSinks(sinks []sink) (err error) {
	for _, s := range sinks {
		if s.share != nil {
			err = errors.Join(err, s.share.Close())
		}
	}
	return err
}

func (s sink) writeFiles(at int64, data []byte) error {
	for _, piece := range s.share.Pieces {
		if at < piece.Size && len(data) > 0 {
			n, err := piece.File.WriteAt(data[:min(int64(len(data)), piece.Size-at)], at)
			if err != nil {
				return err
			}
			at, data = at+int64(n), data[n:]
		}
		at -= piece.Size
	}
	return nil
}

// A buffer is pinned memory, and the streams that may still be reading it.
type buffer struct {
	*gpu.Pinned
	streams []gpu.Stream
	events  []gpu.Event
}

// What a buffer is used for.
const (
	reading = iota
	gathering
)

// A stage is one reader's buffers and streams. It has two buffers for each
// use, so that one fills while the other is being copied.
type stage struct {
	sinks   []sink
	size    int64
	buffers [2][2]buffer
	turns   [2]int
	streams map[*gpu.Manager]gpu.Stream
}

func newStage(sinks []sink, size int64) *stage {
	return &stage{sinks: sinks, size: size, streams: map[*gpu.Manager]gpu.Stream{}}
}

// next returns a buffer that no copy is reading. The one before it may not be written from again.
func (s *stage) next(use int) (_ *buffer, err error) {
	b := &s.buffers[use][s.turns[use]]
	// Where no copy is pending, staying with one buffer keeps it in the cache.
	if len(b.streams) > 0 {
		for _, stream := range b.streams {
			event, err := stream.Record()
			if err != nil {
				return nil, err
			}
			b.events = append(b.events, event)
		}
		b.streams, s.turns[use] = b.streams[:0], 1-s.turns[use]
		b = &s.buffers[use][s.turns[use]]
	}
	for _, event := range b.events {
		err = errors.Join(err, event.Wait(), event.Close())
	}
	b.events = b.events[:0]
	if b.Pinned == nil {
		b.Pinned, err = s.sinks[0].Manager.NewPinned(s.size)
	}
	return b, err
}

// write copies rows from an offset of b to an offset of a target's region.
func (s *stage) write(target int, at int64, b *buffer, from int64, rows gpu.Rows) error {
	to, data := s.sinks[target], b.Bytes()[from:]
	end := at + (rows.Height-1)*rows.DstPitch + rows.Width
	if at < 0 || end > to.Region.Size() {
		return errors.New("internal error: a write lies outside its region")
	}
	to.pages.Prepare(at, end)
	if to.share != nil && rows.Width >= fileWrite {
		return oneByOne(at, data, rows, to.writeFiles)
	}
	stream, err := s.stream(to.Manager)
	if err != nil {
		return err
	}
	if !slices.Contains(b.streams, stream) {
		b.streams = append(b.streams, stream)
	}
	if strided, ok := stream.(gpu.RowStream); ok && rows.Height > 1 {
		return strided.RowsToDevice(to.Region.Addr().Add(at), data, rows)
	}
	return oneByOne(at, data, rows, func(at int64, row []byte) error {
		return stream.CopyToDevice(to.Region.Addr().Add(at), row)
	})
}

func oneByOne(at int64, data []byte, rows gpu.Rows, write func(at int64, row []byte) error) error {
	for i := range rows.Height {
		if err := write(at+i*rows.DstPitch, data[i*rows.SrcPitch:][:rows.Width]); err != nil {
			return err
		}
	}
	return nil
}

func (s *stage) stream(m *gpu.Manager) (gpu.Stream, error) {
	if stream := s.streams[m]; stream != nil {
		return stream, nil
	}
	stream, err := m.Device().NewStream()
	if err == nil {
		s.streams[m] = stream
	}
	return stream, err
}

// close waits for the copies, and frees everything.
func (s *stage) close() (err error) {
	for manager, stream := range s.streams {
		if failed := stream.Synchronize(); failed != nil {
			// The buffers must outlive whatever is still queued.
			err = errors.Join(err, failed, manager.Device().Synchronize())
		}
		err = errors.Join(err, stream.Close())
	}
	for _, pair := range s.buffers {
		for _, b := range pair {
			for _, event := range b.events {
				err = errors.Join(err, event.Close())
			}
			if b.Pinned != nil {
				err = errors.Join(err, b.Close())
			}
		}
	}
	return err
}
