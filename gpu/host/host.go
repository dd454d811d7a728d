// Package host simulates devices in host memory, with Linux's memfd and mmap.
//
// A page costs nothing until it is touched, so a laptop can place a rank that
// is meant for an 80 GiB GPU. Memory is really shared with the processes that
// import it. Copies finish before they return.
package host

import (
	"fmt"
	"unsafe"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/internal/checked"
)

// granularity is that of current GPUs, so that sizes round alike on both back ends.
const granularity = 2 << 20

// Open returns a new device that refuses to hold more than capacity bytes.
// Imported memory does not count. The ordinal names the device and its ledger
// account. Outside Linux the error is a [gpu.ErrUnavailable].
func Open(ordinal int, capacity int64) (gpu.Device, error) {
	// Address space bounds the capacity: a pool reserves a multiple of it.
	const most = 1 << 44
	if ordinal < 0 || capacity <= 0 || capacity > most {
		return nil, fmt.Errorf("%w: host device %d of %d bytes: want an ordinal from 0 and 1 to %d bytes",
			gpu.ErrInvalid, ordinal, capacity, int64(most))
	}
	return open(gpu.Info{
		Ordinal: ordinal, Name: "host memory", UUID: fmt.Sprintf("host-%d", ordinal),
		Memory: capacity, Granularity: granularity,
		Host: true, VirtualMemory: true, FileDescriptors: true, RDMA: true,
	})
}

// Bytes returns the memory of a host device itself, so that a file can be read
// into it with no copy. Using the slice after that memory is unmapped crashes
// the process.
func Bytes(dev gpu.Device, at gpu.Ptr, size int64) ([]byte, error) {
	d, ok := dev.(*checked.Device)
	if !ok || !d.Info().Host {
		return nil, fmt.Errorf("%w: the device is not a host device", gpu.ErrInvalid)
	}
	if err := d.Mapped(at, size); err != nil || size == 0 {
		return nil, err
	}
	return view(at, size), nil
}

// pointer is safe because device addresses lie outside the Go heap.
func pointer(at gpu.Ptr) unsafe.Pointer { return unsafe.Add(nil, at) }

func view(at gpu.Ptr, size int64) []byte { return unsafe.Slice((*byte)(pointer(at)), size) }
