package gputest

import (
	"testing"

	"github.com/distattr/distattrd/gpu"
)

// TestPeers checks [gpu.Region.OpenTo] between two devices of one back end, and
// leaves them open. It skips the test if reader has no access to owner.
func TestPeers(t *testing.T, owner, reader gpu.Device) {
	const size = 1 << 16
	from, to := newFixture(t, owner), newFixture(t, reader)
	source, target, s := from.region(size), to.region(2*size), to.rowStream()
	want := pattern(8, size)
	from.ok(from.m.Write(source.Addr(), want))
	to.refused(map[string]error{"copy before opening": s.Copy(target.Addr(), source.Addr(), size)})

	opened, err := source.OpenTo(to.m)
	from.ok(err)
	if !opened {
		to.refused(map[string]error{"copy with no access": s.Copy(target.Addr(), source.Addr(), size)})
		t.Skipf("device %d has no access to device %d", reader.Info().Ordinal, owner.Info().Ordinal)
	}
	to.refused(map[string]error{
		"copy into the peer": s.Copy(source.Addr(), target.Addr(), size),
		"zero of the peer":   s.Zero(source.Addr(), size),
	})
	from.ok(from.m.Write(source.Addr(), want)) // The owner's access is as it was.

	rows := gpu.Rows{Width: 100, Height: 50, DstPitch: 101, SrcPitch: 1000}
	to.ok(s.Copy(target.Addr(), source.Addr(), size), s.CopyRows(target.Addr()+size, source.Addr(), rows))
	from.ok(source.Close()) // It waits for those copies.
	to.holds(target.Addr(), want)
	to.holds(target.Addr()+size, withRows(make([]byte, size), want, rows))
	to.refused(map[string]error{
		"copy after closing":    s.Copy(target.Addr(), source.Addr(), size),
		"opening after closing": second(source.OpenTo(to.m)),
	})
}
