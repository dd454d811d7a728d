package host_test

import (
	"errors"
	"fmt"
	"log"
	"syscall"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/host"
)

func Example() {
	dev, err := host.Open(0, 80<<30)
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	m, err := gpu.NewManager(dev, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer m.Close()
	region, err := m.NewRegion(3 << 30)
	if err != nil {
		log.Fatal(err)
	}
	memory, err := host.Bytes(dev, region.Addr(), region.Size())
	if err != nil {
		log.Fatal(err)
	}
	copy(memory, "weights")
	back := make([]byte, 8)
	fmt.Printf("%v %q\n", m.Read(back, region.Addr()), back)
	// Output: <nil> "weights\x00"
}

func TestUntouchedMemoryCostsNothing(t *testing.T) {
	dev, err := host.Open(0, 80<<30)
	if err != nil {
		t.Fatal(err)
	}
	defer dev.Close()
	m, err := gpu.NewManager(dev, nil)
	if err != nil {
		t.Fatal(err)
	}
	r, err := m.NewRegion(3 << 30)
	if err != nil {
		t.Fatal(err)
	}
	share, err := r.Export()
	if err != nil {
		t.Fatal(err)
	}
	defer share.Close()
	for _, p := range share.Pieces {
		var stat syscall.Stat_t
		if err := syscall.Fstat(int(p.File.Fd()), &stat); err != nil || stat.Blocks != 0 {
			t.Errorf("a piece has %d blocks in use (%v)", stat.Blocks, err)
		}
		if p.File.Truncate(0) == nil {
			t.Error("an importer can truncate a piece")
		}
	}
	if _, err := dev.Import(share.Pieces[0].File, 2<<30); !errors.Is(err, gpu.ErrInvalid) {
		t.Errorf("import with the wrong size: got %v", err)
	}
	if _, err := host.Bytes(dev, r.Addr(), r.Size()+1); !errors.Is(err, gpu.ErrInvalid) {
		t.Errorf("bytes past the end: got %v", err)
	}
}

func TestOpenBadInput(t *testing.T) {
	for _, c := range [][2]int64{{-1, 1}, {0, 0}, {0, -5}, {0, 1 << 62}} {
		if _, err := host.Open(int(c[0]), c[1]); !errors.Is(err, gpu.ErrInvalid) {
			t.Errorf("Open%v: got %v", c, err)
		}
	}
}
