package gpu

import (
	"errors"
	"os"
	"sync"
)

// A page is one physical allocation, mapped whole. It is the unit of sharing
// and of giving memory back, for regions and pools alike.
type page struct {
	at     Ptr
	size   int64
	handle Handle
	charge *Charge // nil for an import
	// mapped and held record which steps of freeing the page are still to be done, so that a failed
	// free can resume.
	mapped, held bool
}

func (p *page) free(dev Device) error {
	if p.mapped {
		if err := dev.Unmap(p.at, p.size); err != nil {
			return err
		}
		p.mapped = false
	}
	if p.held {
		if err := dev.Release(p.handle); err != nil {
			return err
		}
		p.held = false
	}
	if p.charge != nil {
		p.charge.Release()
	}
	return nil
}

// freePages frees pages from the last, and returns those that a failure left.
func freePages(dev Device, pages []*page) ([]*page, error) {
	for ; len(pages) > 0; pages = pages[:len(pages)-1] {
		if err := pages[len(pages)-1].free(dev); err != nil {
			return pages, err
		}
	}
	return nil, nil
}

// back puts new memory behind size bytes at at, in pages of at most pageSize
// that each take their part of charge. Even on failure it returns the pages
// made so far, which the caller must free.
func (m *Manager) back(at Ptr, size, pageSize int64, charge *Charge) (pages []*page, err error) {
	pageSize = roundUp(pageSize, m.info.Granularity)
	for done := int64(0); done < size; done += pageSize {
		p := &page{at: at.Add(done), size: min(pageSize, size-done)}
		p.handle, err = m.dev.Create(p.size)
		if err != nil {
			return pages, err
		}
		p.held, p.charge = true, charge.split(p.size)
		pages = append(pages, p)
		if err := m.dev.Map(p.at, p.size, p.handle); err != nil {
			return pages, err
		}
		p.mapped = true
	}
	return pages, nil
}

// A Piece is an exported physical allocation. The driver cannot tell an
// importer its size, so the size must travel with the file.
type Piece struct {
	File *os.File
	Size int64
}

// A Share is memory on offer to another process, which passes the pieces to
// [Manager.Import]. Until it is closed the memory stays where it is and stays
// in the ledger, so keep it open while that process is attached. An importer
// can write to all of every piece, and cannot be cut off.
type Share struct {
	// Pieces are laid end to end. Their files may be closed once they are sent.
	Pieces []Piece
	// Offset and Size locate the shared bytes in the pieces.
	Offset, Size int64

	mu      sync.Mutex
	release func() error // nil once closed
	retry   func() error // finishes a release that failed
}

func (m *Manager) export(pages []*page) (*Share, error) {
	s := &Share{}
	for _, p := range pages {
		f, err := m.dev.Export(p.handle)
		if err != nil {
			return nil, errors.Join(err, s.Close())
		}
		s.Pieces = append(s.Pieces, Piece{f, p.size})
	}
	return s, nil
}

// Close closes the files and lets go of the memory. Closing again does nothing.
func (s *Share) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.Pieces {
		_ = p.File.Close() // Nothing was written through it, and the user may have closed it.
	}
	if release := s.release; release != nil {
		s.release = nil
		return release()
	}
	if s.retry != nil {
		return s.retry()
	}
	return nil
}
