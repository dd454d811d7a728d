// Package cuda is the back end for NVIDIA GPUs. It loads the driver at run time,
// so building needs a C compiler but no CUDA toolkit. Without cgo, or outside
// Linux, it still compiles and [Load] says why it cannot work.
//
// Devices use their primary context, the one that PyTorch and the CUDA runtime
// use. A call leaves that context current on the thread that made it.
package cuda

import (
	"bytes"
	"fmt"
	"os"
	"unsafe"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/internal/checked"
)

// symbols are the entry points used. The suffixes matter: without them some
// take 32-bit sizes.
var symbols = []string{
	"cuInit", "cuDriverGetVersion", "cuDeviceGetCount", "cuDeviceGet", "cuDeviceGetName", "cuDeviceGetUuid_v2",
	"cuDeviceTotalMem_v2", "cuDeviceGetAttribute", "cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease_v2",
	"cuCtxSetCurrent", "cuCtxSynchronize", "cuDeviceCanAccessPeer", "cuMemGetInfo_v2",
	"cuMemGetAllocationGranularity", "cuMemAddressReserve", "cuMemAddressFree", "cuMemCreate", "cuMemRelease",
	"cuMemMap", "cuMemUnmap", "cuMemSetAccess", "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle",
	"cuMemHostAlloc", "cuMemFreeHost",
	"cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuMemcpyDtoDAsync_v2", "cuMemcpy2DAsync_v2", "cuMemsetD8Async",
	"cuStreamCreate", "cuStreamWaitEvent", "cuStreamSynchronize", "cuStreamDestroy_v2",
	"cuEventCreate", "cuEventRecord", "cuEventQuery", "cuEventSynchronize", "cuEventDestroy_v2",
	// The baseline that BenchmarkGPUPlaceRank compares with.
	"cuMemAlloc_v2", "cuMemFree_v2",
}

const (
	attributeMaxPitch        = 11
	attributeComputeMode     = 20
	attributeVirtualMemory   = 102
	attributeFileDescriptors = 103
	attributeRDMA            = 110

	modeExclusiveProcess = 3

	allocationPinned = 1
	locationDevice   = 1
	handleFD         = 1
	accessReadWrite  = 3
	hostPortable     = 1
	streamNonBlock   = 1
	eventBlocking    = 1
	eventNoTiming    = 2
)

// These mirror CUmemLocation, CUmemAllocationProp and CUmemAccessDesc.
type (
	location   struct{ kind, id int32 }
	properties struct {
		kind, handleTypes int32
		location          location
		_                 uint64
		_, rdma           uint8
		_                 [6]byte
	}
	access struct {
		location location
		flags    int32
	}
)

// A Driver is a loaded and initialised driver library. It is never unloaded.
type Driver struct {
	entries    map[string]uintptr
	setContext uintptr
	version    int32
}

// Load opens the driver library at path, or the system's libcuda.so.1 if path
// is empty. If there is no usable driver or no visible GPU, the error is a
// [gpu.ErrUnavailable] that says why.
func Load(path string) (*Driver, error) {
	if path == "" {
		path = "libcuda.so.1"
	}
	entries, err := resolve(path)
	if err != nil {
		return nil, err
	}
	d := &Driver{entries: entries, setContext: entries["cuCtxSetCurrent"]}
	if err := d.call(0, "cuInit", 0); err != nil {
		if visible, set := os.LookupEnv("CUDA_VISIBLE_DEVICES"); set && hasCode(err, codeNoDevice) {
			err = fmt.Errorf("%w, with CUDA_VISIBLE_DEVICES=%q", err, visible)
		}
		return nil, fmt.Errorf("%w: %w", gpu.ErrUnavailable, err)
	}
	if err := d.call(0, "cuDriverGetVersion", uintptr(unsafe.Pointer(&d.version))); err != nil {
		return nil, err
	}
	return d, nil
}

// call runs an entry point, with context current unless that is 0. A Go
// pointer must be converted to uintptr in the argument list itself, where the
// directive keeps it alive and in place.
//
//go:uintptrescapes
func (d *Driver) call(context uintptr, symbol string, args ...uintptr) error {
	var a [6]uintptr
	copy(a[:], args)
	switch code := invoke(d.setContext, context, d.entries[symbol], a); {
	case code < 0:
		return newError("cuCtxSetCurrent", -code)
	case code > 0:
		return newError(symbol, code)
	}
	return nil
}

// Version is the newest CUDA version that the driver supports, such as "12.9".
func (d *Driver) Version() string { return fmt.Sprintf("%d.%d", d.version/1000, d.version%1000/10) }

// Devices describes the GPUs that CUDA_VISIBLE_DEVICES leaves visible, in order
// of ordinal, those that cannot be opened included. It uses no device memory.
func (d *Driver) Devices() ([]gpu.Info, error) {
	count, err := d.count()
	if err != nil {
		return nil, err
	}
	infos := make([]gpu.Info, count)
	for i := range infos {
		dev, err := d.describe(i)
		if err != nil {
			return nil, fmt.Errorf("GPU %d: %w", i, err)
		}
		infos[i] = dev.info
	}
	return infos, nil
}

func (d *Driver) count() (int, error) {
	var n int32
	err := d.call(0, "cuDeviceGetCount", uintptr(unsafe.Pointer(&n)))
	return int(n), err
}

// describe returns a device with no context yet.
func (d *Driver) describe(ordinal int) (*device, error) {
	dev := &device{driver: d, info: gpu.Info{Ordinal: ordinal}}
	if err := d.call(0, "cuDeviceGet", uintptr(unsafe.Pointer(&dev.id)), uintptr(ordinal)); err != nil {
		return nil, err
	}
	id, info := uintptr(dev.id), &dev.info
	var name [256]byte
	if err := d.call(0, "cuDeviceGetName", uintptr(unsafe.Pointer(&name)), uintptr(len(name)), id); err != nil {
		return nil, err
	}
	text, _, _ := bytes.Cut(name[:], []byte{0})
	info.Name = string(text)
	var u [16]byte
	if err := d.call(0, "cuDeviceGetUuid_v2", uintptr(unsafe.Pointer(&u)), id); err != nil {
		return nil, err
	}
	info.UUID = fmt.Sprintf("GPU-%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
	if err := d.call(0, "cuDeviceTotalMem_v2", uintptr(unsafe.Pointer(&info.Memory)), id); err != nil {
		return nil, err
	}
	values := map[uintptr]int32{}
	for _, attribute := range []uintptr{
		attributeMaxPitch, attributeComputeMode, attributeVirtualMemory, attributeFileDescriptors, attributeRDMA,
	} {
		var v int32
		if err := d.call(0, "cuDeviceGetAttribute", uintptr(unsafe.Pointer(&v)), attribute, id); err != nil {
			return nil, err
		}
		values[attribute] = v
	}
	dev.maxPitch = int64(values[attributeMaxPitch])
	info.Exclusive = values[attributeComputeMode] == modeExclusiveProcess
	info.VirtualMemory = values[attributeVirtualMemory] != 0
	info.FileDescriptors = values[attributeFileDescriptors] != 0
	info.RDMA = values[attributeRDMA] != 0
	if !info.VirtualMemory || !info.FileDescriptors {
		return dev, nil
	}
	dev.properties = properties{
		kind:        allocationPinned,
		handleTypes: handleFD,
		location:    location{locationDevice, dev.id},
	}
	if info.RDMA {
		dev.properties.rdma = 1
	}
	return dev, d.call(0, "cuMemGetAllocationGranularity",
		uintptr(unsafe.Pointer(&info.Granularity)), uintptr(unsafe.Pointer(&dev.properties)), 0)
}

// Open opens the visible GPU with the given ordinal.
func (d *Driver) Open(ordinal int) (gpu.Device, error) {
	dev, err := d.open(ordinal)
	if err != nil {
		return nil, fmt.Errorf("GPU %d: %w", ordinal, err)
	}
	return checked.Wrap(dev), nil
}

func (d *Driver) open(ordinal int) (*device, error) {
	count, err := d.count()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("%w: no such device: %d are visible, numbered from 0", gpu.ErrInvalid, count)
	}
	dev, err := d.describe(ordinal)
	switch {
	case err != nil:
		return nil, err
	case !dev.info.VirtualMemory:
		return nil, fmt.Errorf("%w: %s does not support virtual memory management", gpu.ErrUnavailable, dev.info.Name)
	case !dev.info.FileDescriptors:
		return nil, fmt.Errorf("%w: %s cannot export memory as file descriptors", gpu.ErrUnavailable, dev.info.Name)
	}
	err = d.call(0, "cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&dev.context)), uintptr(dev.id))
	if err != nil && dev.info.Exclusive {
		return nil, fmt.Errorf("%w; %s is in exclusive-process compute mode, which admits one process: "+
			"change that with nvidia-smi --compute-mode=DEFAULT", err, dev.info.Name)
	}
	return dev, err
}
