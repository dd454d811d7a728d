package gputest

import (
	"bytes"
	"embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/cuda"
	"github.com/distattr/distattrd/gpu/host"
)

//go:embed testdata/standin.c testdata/standin.h
var source embed.FS

// library compiles the stand-in, once for each process.
var library = sync.OnceValues(func() ([]byte, error) {
	dir, err := os.MkdirTemp("", "standin")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	if err := os.CopyFS(dir, source); err != nil {
		return nil, err
	}
	cc := strings.Fields(os.Getenv("CC"))
	if len(cc) == 0 {
		cc = []string{"cc"}
	}
	out := filepath.Join(dir, "standin.so")
	// Symbolic binding keeps several copies in one process apart.
	args := append(cc[1:], "-std=gnu11", "-Wall", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic",
		"-o", out, filepath.Join(dir, "testdata", "standin.c"), "-ldl")
	if text, err := exec.Command(cc[0], args...).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("%s: %w\n%s", cc[0], err, text)
	}
	return os.ReadFile(out)
})

// control mirrors the structure of that name in standin.h.
type control struct {
	devices, memory, initResult, lacks      int64
	taken, noPeerAccess, exclusive          int64
	failFirst, failLast, failCode           atomic.Int64
	calls, violations, deviceBytes, objects atomic.Int64
	violation                               [256]byte
	entries                                 [64]struct {
		name  [56]byte
		count atomic.Int64
	}
}

// Options describe the machine that a stand-in imitates.
type Options struct {
	// Devices is the number of GPUs, at most 16, before CUDA_VISIBLE_DEVICES
	// is applied. 0 means 1.
	Devices int
	// Memory is the size of each. 0 means 80 GiB; what is untouched costs little.
	Memory int64
	// InitError, unless 0, is the CUresult with which cuInit fails.
	InitError int
	// Lacks, unless 0, is the number of a device attribute that is false: 102
	// for virtual memory, 103 for file descriptors, 110 for RDMA.
	Lacks int
	// Taken is how much of each GPU's memory another process holds.
	Taken int64
	// NoPeerAccess keeps the GPUs from reaching each other's memory.
	NoPeerAccess bool
	// Exclusive puts the GPUs in exclusive-process compute mode. They cannot be
	// opened then if Taken says that another process uses them.
	Exclusive bool
}

// A StandIn is a private copy of an imitation driver. It refuses whatever the
// real driver's documentation forbids or leaves unclear, fills new memory with
// garbage, and runs a copy only when something waits for it.
//
// Its counts and injected failures cover every process that loads it.
type StandIn struct {
	// Path is the library, for [cuda.Load]. It is named libcuda.so.1, so a child
	// process finds it with Dir in LD_LIBRARY_PATH.
	Path, Dir string
	ctl       *control
}

// NewStandIn builds a stand-in with the C compiler ($CC, or cc). The test fails at
// its end if a rule of the driver was broken. It is skipped if this build cannot
// load drivers at all.
func NewStandIn(t testing.TB, opts Options) *StandIn {
	t.Helper()
	if !loadable {
		t.Skip("the stand-in driver needs cgo, and Linux on amd64 or arm64")
	}
	if opts.Devices < 0 || opts.Devices > 16 || opts.Memory < 0 {
		t.Fatalf("stand-in options %+v: want up to 16 devices and no negative size", opts)
	}
	code, err := library()
	if err != nil {
		t.Fatalf("building the stand-in driver: %v", err)
	}
	s := &StandIn{Dir: t.TempDir()}
	s.Path = filepath.Join(s.Dir, "libcuda.so.1")
	if err := os.WriteFile(s.Path, code, 0o700); err != nil {
		t.Fatal(err)
	}
	shared, err := mapFile(s.Path+".control", int(unsafe.Sizeof(control{})))
	if err != nil {
		t.Fatal(err)
	}
	s.ctl = (*control)(unsafe.Pointer(&shared[0]))
	s.ctl.devices, s.ctl.memory = int64(max(opts.Devices, 1)), opts.Memory
	if opts.Memory == 0 {
		s.ctl.memory = 80 << 30
	}
	s.ctl.initResult, s.ctl.lacks = int64(opts.InitError), int64(opts.Lacks)
	if opts.Taken < 0 || opts.Taken > s.ctl.memory {
		t.Fatalf("stand-in options %+v: Taken must be from 0 to the device's %d bytes", opts, s.ctl.memory)
	}
	s.ctl.taken = opts.Taken
	if opts.NoPeerAccess {
		s.ctl.noPeerAccess = 1
	}
	if opts.Exclusive {
		s.ctl.exclusive = 1
	}
	t.Cleanup(func() {
		if err := s.TakeViolation(); err != nil {
			t.Errorf("a rule of the driver was broken: %v", err)
		}
	})
	return s
}

// Open loads the stand-in and opens a device, which is closed when the test ends.
func (s *StandIn) Open(t testing.TB, ordinal int) gpu.Device {
	t.Helper()
	driver, err := cuda.Load(s.Path)
	if err != nil {
		t.Fatal(err)
	}
	dev, err := driver.Open(ordinal)
	return closeAtEnd(t, dev, err)
}

func closeAtEnd(t testing.TB, dev gpu.Device, err error) gpu.Device {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := dev.Close(); err != nil {
			t.Errorf("closing the device: %v", err)
		}
	})
	return dev
}

// Calls is the number of driver calls so far.
func (s *StandIn) Calls() int64 { return s.ctl.calls.Load() }

// CallsTo is the number of calls so far to one symbol, such as "cuMemCreate".
func (s *StandIn) CallsTo(symbol string) int64 {
	for i := range s.ctl.entries {
		if e := &s.ctl.entries[i]; text(e.name[:]) == symbol {
			return e.count.Load()
		}
	}
	return 0
}

// Fail lets skip calls pass, then makes count calls return the CUresult code and
// do nothing. It replaces any earlier Fail; a count of 0 cancels it.
func (s *StandIn) Fail(skip, count int64, code int) {
	first := s.Calls() + skip + 1
	s.ctl.failLast.Store(0)
	s.ctl.failCode.Store(int64(code))
	s.ctl.failFirst.Store(first)
	s.ctl.failLast.Store(first + count - 1)
}

// Live returns the device memory that was allocated at the end of the last driver
// call, and the number of driver objects of any kind, from contexts to mappings.
func (s *StandIn) Live() (bytes, objects int64) {
	return s.ctl.deviceBytes.Load(), s.ctl.objects.Load()
}

// TakeViolation returns the first rule broken since it was last called, or nil.
func (s *StandIn) TakeViolation() error {
	if s.ctl.violations.Swap(0) == 0 {
		return nil
	}
	return errors.New(text(s.ctl.violation[:]))
}

func text(c []byte) string {
	before, _, _ := bytes.Cut(c, []byte{0})
	return string(before)
}

// EachBackend runs f as two subtests, with a device of the given size on the host
// back end and on the CUDA back end over a stand-in.
func EachBackend(t *testing.T, memory int64, f func(t *testing.T, dev gpu.Device)) {
	t.Helper()
	t.Run("host", func(t *testing.T) {
		dev, err := host.Open(0, memory)
		if errors.Is(err, gpu.ErrUnavailable) {
			t.Skip(err)
		}
		f(t, closeAtEnd(t, dev, err))
	})
	t.Run("standin", func(t *testing.T) { f(t, NewStandIn(t, Options{Memory: memory}).Open(t, 0)) })
}
