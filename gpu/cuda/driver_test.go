package cuda_test

import (
	"errors"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/cuda"
	"github.com/distattr/distattrd/gpu/gputest"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func ok(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func fails(t *testing.T, err, class error, text string) {
	t.Helper()
	if !errors.Is(err, class) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %v with %q", err, class, text)
	}
}

func TestWhyThereIsNoDevice(t *testing.T) {
	for code, text := range map[int]string{34: "link stub", 100: "sees no GPU", 803: "differ in version", 12345: "CUDA error (12345)"} {
		_, err := cuda.Load(gputest.NewStandIn(t, gputest.Options{InitError: code}).Path)
		fails(t, err, gpu.ErrUnavailable, text)
	}
	_, err := cuda.Load(t.TempDir() + "/libcuda.so.1")
	fails(t, err, gpu.ErrUnavailable, "cannot load the NVIDIA driver")

	for attribute, text := range map[int]string{102: "virtual memory", 103: "file descriptors"} {
		driver := must(cuda.Load(gputest.NewStandIn(t, gputest.Options{Lacks: attribute}).Path))
		if info := must(driver.Devices())[0]; info.VirtualMemory == (attribute == 102) || info.FileDescriptors == (attribute == 103) {
			t.Errorf("without attribute %d: %+v", attribute, info)
		}
		_, err := driver.Open(0)
		fails(t, err, gpu.ErrUnavailable, text)
	}

	m := must(gpu.NewManager(gputest.NewStandIn(t, gputest.Options{Lacks: 110}).Open(t, 0), nil))
	must(m.NewRegion(1))
	_, err = m.ReserveRDMA(1)
	fails(t, err, gpu.ErrUnavailable, "RDMA")
	ok(t, m.Close())

	t.Setenv("CUDA_VISIBLE_DEVICES", "")
	_, err = cuda.Load(gputest.NewStandIn(t, gputest.Options{}).Path)
	fails(t, err, gpu.ErrUnavailable, `CUDA_VISIBLE_DEVICES=""`)
}

func TestExclusiveProcessMode(t *testing.T) {
	if !gputest.NewStandIn(t, gputest.Options{Exclusive: true}).Open(t, 0).Info().Exclusive {
		t.Error("the mode is not reported")
	}
	driver := must(cuda.Load(gputest.NewStandIn(t, gputest.Options{Exclusive: true, Taken: 1}).Path))
	_, err := driver.Open(0)
	fails(t, err, gpu.ErrUnavailable, "exclusive-process compute mode")
}

func TestRowsTakeOneCallWhereTheDriverAllows(t *testing.T) {
	s := gputest.NewStandIn(t, gputest.Options{})
	dev := s.Open(t, 0)
	m := must(gpu.NewManager(dev, nil))
	at, pinned := must(m.NewRegion(1<<20)).Addr(), must(m.NewPinned(1<<16)).Bytes()
	stream := must(dev.NewStream()).(gpu.RowStream)
	counts := func(what string, strided, plain int64) {
		t.Helper()
		gotStrided := s.CallsTo("cuMemcpy2DAsync_v2")
		gotPlain := s.CallsTo("cuMemcpyDtoDAsync_v2") + s.CallsTo("cuMemcpyHtoDAsync_v2") + s.CallsTo("cuMemcpyDtoHAsync_v2")
		if gotStrided != strided || gotPlain != plain {
			t.Errorf("after %s: %d strided and %d plain copies, want %d and %d", what, gotStrided, gotPlain, strided, plain)
		}
	}
	odd := gpu.Rows{Width: 282, Height: 10, DstPitch: 282, SrcPitch: 1000}
	ok(t, stream.RowsToDevice(at, pinned, odd), stream.RowsToHost(pinned, at, odd))
	ok(t, stream.CopyRows(at, at+1<<16, gpu.Rows{Width: 282, Height: 10, DstPitch: 512, SrcPitch: 1024}))
	counts("copies that the driver takes", 3, 0)
	ok(t, stream.CopyRows(at, at+1<<16, odd))
	counts("pitches that it refuses", 4, 10)
	ok(t, stream.CopyRows(at, at+1<<16, gpu.Rows{Width: 8, Height: 10, DstPitch: 8, SrcPitch: 8}))
	counts("rows with no gaps", 4, 11)
	s.Fail(1, 1, 700)
	fails(t, stream.CopyRows(at, at+1<<16, odd), gpu.ErrBroken, "cuMemcpy2DAsync_v2")
	counts("another failure", 5, 11)

	// A refusal to or from the host gets the same treatment.
	ok(t, stream.Synchronize())
	copy(pinned, "ab.cd.........")
	s.Fail(1, 1, 1)
	ok(t, stream.RowsToDevice(at, pinned, gpu.Rows{Width: 2, Height: 2, DstPitch: 5, SrcPitch: 3}))
	s.Fail(1, 1, 1)
	ok(t, stream.RowsToHost(pinned[6:], at, gpu.Rows{Width: 2, Height: 2, DstPitch: 4, SrcPitch: 5}), stream.Synchronize())
	if got := string(pinned[:14]); got != "ab.cd.ab..cd.." {
		t.Errorf("row by row through the device: got %q", got)
	}
}

func TestWideRows(t *testing.T) { wideRows(t, gputest.NewStandIn(t, gputest.Options{}).Open(t, 0)) }

func TestVisibleDevices(t *testing.T) {
	t.Setenv("CUDA_VISIBLE_DEVICES", "3,GPU-01112131,9,0")
	driver := must(cuda.Load(gputest.NewStandIn(t, gputest.Options{Devices: 4, Memory: 5 << 30}).Path))
	infos := must(driver.Devices())
	want := gpu.Info{
		Ordinal: 1, Name: "Stand-in GPU 1", UUID: "GPU-01112131-4151-6171-8191-a1b1c1d1e1f1", Memory: 5 << 30,
		Granularity: 2 << 20, VirtualMemory: true, FileDescriptors: true, RDMA: true,
	}
	if len(infos) != 2 || infos[0].Name != "Stand-in GPU 3" || infos[1] != want || driver.Version() != "12.9" {
		t.Errorf("version %s with %+v", driver.Version(), infos)
	}
	_, err := driver.Open(2)
	fails(t, err, gpu.ErrInvalid, "2 are visible")
}

func TestOneBufferFeedsTwoDevices(t *testing.T) {
	s := gputest.NewStandIn(t, gputest.Options{Devices: 2})
	a, b := s.Open(t, 0), s.Open(t, 1)
	buffer := must(a.AllocPinned(4))
	copy(buffer, "both")
	for _, dev := range []gpu.Device{a, b} {
		m := must(gpu.NewManager(dev, nil))
		r, stream, got := must(m.NewRegion(4)), must(dev.NewStream()), make([]byte, 4)
		ok(t, stream.CopyToDevice(r.Addr(), buffer), m.Read(got, r.Addr()))
		if string(got) != "\x00\x00\x00\x00" {
			t.Errorf("the stand-in did not defer the copy: %q", got)
		}
		ok(t, stream.Synchronize(), m.Read(got, r.Addr()), m.Close())
		if string(got) != "both" {
			t.Errorf("got %q", got)
		}
	}
}

// The other tests mean little unless the stand-in notices broken rules, so this
// one breaks them, below the checks of the back end.
func TestStandInIsStrict(t *testing.T) {
	const g = 2 << 20
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	s := gputest.NewStandIn(t, gputest.Options{Devices: 2, Memory: 4 * g, NoPeerAccess: true})
	d := must(cuda.Load(s.Path))
	broken := func(rule string, err error) {
		t.Helper()
		if v := s.TakeViolation(); err == nil || v == nil || !strings.Contains(v.Error(), rule) {
			t.Errorf("breaking %q: error %v, violation %v", rule, err, v)
		}
	}
	var ctx, at, h, private, stream, pinned, unused uintptr
	var fd int32
	shareable, plain, access := [8]int32{1, 1, 1}, [8]int32{1, 0, 1}, [3]int32{1, 0, 3}

	ok(t, d.Call(0, "cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&ctx)), 0))
	broken("no current context", d.Call(0, "cuStreamCreate", uintptr(unsafe.Pointer(&stream)), 1))
	ok(t, d.Call(ctx, "cuStreamCreate", uintptr(unsafe.Pointer(&stream)), 1))
	elsewhere := make(chan error)
	go func() { elsewhere <- d.Call(0, "cuCtxSynchronize") }()
	broken("no current context", <-elsewhere)

	broken("granularity", d.Call(0, "cuMemCreate", uintptr(unsafe.Pointer(&h)), g+1, uintptr(unsafe.Pointer(&shareable)), 0))
	broken("page size", d.Call(0, "cuMemAddressReserve", uintptr(unsafe.Pointer(&at)), 1, g, 0, 0))
	ok(t, d.Call(0, "cuMemCreate", uintptr(unsafe.Pointer(&h)), 2*g, uintptr(unsafe.Pointer(&shareable)), 0),
		d.Call(0, "cuMemCreate", uintptr(unsafe.Pointer(&private)), g, uintptr(unsafe.Pointer(&plain)), 0),
		d.Call(0, "cuMemAddressReserve", uintptr(unsafe.Pointer(&at)), 4*g, g, 0, 0),
		d.Call(0, "cuMemHostAlloc", uintptr(unsafe.Pointer(&pinned)), 64, 1))
	broken("requested at creation", d.Call(0, "cuMemExportToShareableHandle", uintptr(unsafe.Pointer(&fd)), private, 1, 0))
	broken("mapped whole", d.Call(0, "cuMemMap", at, g, 0, h, 0))
	broken("aligned and reserved", d.Call(0, "cuMemMap", at+3*g, 2*g, 0, h, 0))
	ok(t, d.Call(0, "cuMemMap", at, 2*g, 0, h, 0))
	broken("already mapped", d.Call(0, "cuMemMap", at+g, g, 0, private, 0))
	broken("whole mappings", d.Call(0, "cuMemSetAccess", at, g, uintptr(unsafe.Pointer(&access)), 1))
	broken("whole mappings", d.Call(0, "cuMemUnmap", at, g))
	broken("still mapped", d.Call(0, "cuMemAddressFree", at, 4*g))
	ok(t, d.Call(0, "cuMemSetAccess", at, 2*g, uintptr(unsafe.Pointer(&access)), 1))
	broken("must be pinned", d.Call(0, "cuMemcpyHtoDAsync_v2", at, uintptr(unsafe.Pointer(&unused)), 8, stream))
	broken("overlap", d.Call(0, "cuMemcpyDtoDAsync_v2", at, at+4, 8, stream))
	peer := [3]int32{1, 1, 3}
	broken("cannot access its peer", d.Call(0, "cuMemSetAccess", at, 2*g, uintptr(unsafe.Pointer(&peer)), 1))
	for rule, pitch := range map[string]uintptr{"at least the width": 7, "device's limit": 1 << 31, "overlap": 512} {
		// CUDA_MEMCPY2D, in words of eight bytes: two rows of eight bytes within the device.
		c := [16]uintptr{2: 2, 4: at, 6: pitch, 9: 2, 11: at + 64, 13: 512, 14: 8, 15: 2}
		broken(rule, d.Call(0, "cuMemcpy2DAsync_v2", uintptr(unsafe.Pointer(&c)), stream))
	}
	ok(t, d.Call(0, "cuMemcpyDtoHAsync_v2", pinned, at, 64, stream))
	broken("queued work", d.Call(0, "cuMemUnmap", at, 2*g))
	broken("queued work", d.Call(0, "cuMemFreeHost", pinned))

	ok(t, d.Call(0, "cuStreamSynchronize", stream), d.Call(0, "cuMemRelease", private))
	broken("stale handle", d.Call(0, "cuMemRelease", private))

	// A new mapping has no access, and the error surfaces on a later call.
	ok(t, d.Call(0, "cuMemUnmap", at, 2*g), d.Call(0, "cuMemMap", at, 2*g, 0, h, 0), d.Call(0, "cuMemsetD8Async", at, 0, 8, stream))
	err := d.Call(0, "cuStreamSynchronize", stream)
	broken("no access", err)
	fails(t, err, gpu.ErrBroken, "ILLEGAL_ADDRESS")
}

func TestStandInMemory(t *testing.T) {
	const g = 2 << 20
	s := gputest.NewStandIn(t, gputest.Options{Memory: g})
	dev := s.Open(t, 0)
	m := must(gpu.NewManager(dev, nil))
	h, at, first := must(dev.Create(g)), must(dev.Reserve(g)), []byte{0}
	ok(t, dev.Map(at, g, h), m.Read(first, at), dev.Unmap(at, g), m.Close())
	if first[0] == 0 {
		t.Error("new memory is clean")
	}
	f := must(dev.Export(h))
	ok(t, dev.Release(h))
	_, err := dev.Create(g)
	fails(t, err, gpu.ErrOutOfMemory, "cuMemCreate") // the open file keeps the memory
	ok(t, f.Close())
	must(dev.Create(g))
}
