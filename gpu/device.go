package gpu

import "os"

// A Ptr is an address on a device.
type Ptr uint64

// Add returns the address n bytes on.
func (p Ptr) Add(n int64) Ptr { return p + Ptr(n) }

// A Handle names a physical allocation of one Device.
type Handle uint64

// Info describes a device.
type Info struct {
	// Ordinal numbers the device in this process only. Other processes know
	// it by its UUID.
	Ordinal    int
	Name, UUID string
	Memory     int64
	// Granularity divides every size and address given to Reserve, Create and Map.
	Granularity int64
	// Host is set if the device is simulated in host memory.
	Host bool
	// A device can be opened only if it has VirtualMemory (reserving and mapping)
	// and FileDescriptors (exporting). RDMA says that a network adapter can
	// reach its allocations.
	VirtualMemory, FileDescriptors, RDMA bool
	// Exclusive is set if the GPU is in exclusive-process compute mode. Unless
	// NVIDIA's Multi-Process Service runs, no other process can then use the GPU,
	// or import its memory, while this one has it open.
	Exclusive bool
}

// A Device offers virtual memory operations. Most programs hand it to
// [NewManager] and call only NewStream and Close themselves.
//
// An argument that breaks a rule below gets [ErrInvalid], and a call that fails
// changes nothing.
type Device interface {
	Info() Info

	// Reserve sets aside addresses, with no memory behind them.
	Reserve(size int64) (Ptr, error)
	// Unreserve gives back a whole reservation in which nothing is mapped.
	Unreserve(at Ptr, size int64) error
	// Create allocates memory with no address and unspecified contents.
	Create(size int64) (Handle, error)
	// Release drops a handle that is not mapped. The memory lives on while an
	// exported file or an import of it does.
	Release(h Handle) error
	// Map makes all of h, which is size bytes, readable and writable at
	// reserved, unmapped addresses. A handle may be mapped more than once.
	Map(at Ptr, size int64, h Handle) error
	// Unmap waits for the device's queued work and removes one whole mapping.
	Unmap(at Ptr, size int64) error
	// Export returns a file, which the caller closes, through which any
	// process can read and write all of h.
	Export(h Handle) (*os.File, error)
	// Import turns an exported file of the given size into a handle. The file
	// may be closed afterwards.
	Import(f *os.File, size int64) (Handle, error)

	// AllocPinned returns host memory that the streams of every device of
	// this back end can copy to and from.
	AllocPinned(size int64) ([]byte, error)
	// FreePinned waits for this device's queued work and frees a buffer from
	// its AllocPinned. Copies on other devices must have finished.
	FreePinned(b []byte) error

	NewStream() (Stream, error)
	// Synchronize waits for the work on all of the device's streams.
	Synchronize() error
	// Close frees whatever is left. Closing again does nothing.
	Close() error
}

// A Stream runs operations in order, possibly after the call has returned.
// Streams are ordered with each other only by events. Device addresses must be
// mapped on the stream's device; host slices must lie in pinned memory and be
// left alone until the copy has finished.
type Stream interface {
	CopyToDevice(dst Ptr, src []byte) error
	CopyToHost(dst []byte, src Ptr) error
	// Copy copies between ranges that do not overlap. The source may be on
	// another device: see [Region.OpenTo].
	Copy(dst, src Ptr, size int64) error
	Zero(dst Ptr, size int64) error
	// Record returns an event, which the caller closes, that happens when the
	// work queued so far has finished.
	Record() (Event, error)
	// After makes later work wait for an event of the same device.
	After(e Event) error
	// Synchronize waits for the work queued so far.
	Synchronize() error
	// Close does not wait: queued work still runs.
	Close() error
}

// Rows describes a strided copy: Height rows of Width bytes each. A pitch is the
// bytes from the start of one row to the start of the next, and is at least Width.
// With a single row the pitches are ignored.
type Rows struct{ Width, Height, DstPitch, SrcPitch int64 }

// A RowStream also makes strided copies. The streams of both back ends are RowStreams.
//
// The rules of [Stream] apply to each side's whole span, from the start of its
// first row to the end of its last: it is mapped or pinned, and does not overlap
// the other side's. A host slice may be longer. The bytes between rows are left alone.
type RowStream interface {
	Stream
	CopyRows(dst, src Ptr, r Rows) error
	RowsToDevice(dst Ptr, src []byte, r Rows) error
	RowsToHost(dst []byte, src Ptr, r Rows) error
}

// An Event is a point in a stream.
type Event interface {
	// Done polls, for callers with a deadline; Wait cannot be interrupted.
	Done() (bool, error)
	Wait() error
	Close() error
}
