package gpu

// A lender is a Device that can let another read its memory, as those of both
// back ends can.
type lender interface {
	// Lend lets reader's streams copy from one whole mapping until it is unmapped.
	Lend(at Ptr, size int64, reader Device) (bool, error)
}

// OpenTo lets the streams of m's device use r as the source of [Stream.Copy] and
// [RowStream.CopyRows] until r is closed. It reports false, with no error, if
// that device cannot reach r's: the bytes must then pass through pinned memory.
// Host devices always reach each other. Repeating the call is cheap.
//
// Writes to r must have finished before such a copy is queued, since the streams
// of two devices are not ordered. Freeing r waits for the copies from it.
func (r *Region) OpenTo(m *Manager) (bool, error) {
	if m == nil {
		return false, invalid("the manager to open the region to is nil")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return false, errRegionClosed
	}
	if m == r.m {
		return true, nil
	}
	owner, ok := r.m.dev.(lender)
	if !ok {
		return false, nil
	}
	for _, p := range r.pages {
		lent, err := owner.Lend(p.at, p.size, m.dev)
		if err != nil || !lent {
			return false, err
		}
	}
	return true, nil
}
