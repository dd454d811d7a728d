package cuda

import (
	"errors"

	"github.com/distattr/distattrd/gpu"
)

const (
	codeInvalidValue = 1
	codeNoDevice     = 100
	codeNoPeerAccess = 217
	codeNotReady     = 600
	codeTooManyPeers = 711
	codeNotSupported = 801
)

// codes is our own table because the toolkit's stub library, which is one of
// the things to diagnose, cannot name errors.
var codes = map[int]struct {
	name  string
	class error
}{
	1: {"INVALID_VALUE", gpu.ErrInvalid},
	2: {"OUT_OF_MEMORY", gpu.ErrOutOfMemory},
	3: {"NOT_INITIALIZED", nil},
	4: {"DEINITIALIZED", gpu.ErrUnavailable},
	34: {
		"STUB_LIBRARY: the library found is the toolkit's link stub, not the driver; check LD_LIBRARY_PATH",
		gpu.ErrUnavailable,
	},
	36:  {"CALL_REQUIRES_NEWER_DRIVER", gpu.ErrUnavailable},
	46:  {"DEVICE_UNAVAILABLE: the GPU is busy, or its compute mode excludes this process", gpu.ErrUnavailable},
	100: {"NO_DEVICE: the driver sees no GPU", gpu.ErrUnavailable},
	101: {"INVALID_DEVICE", gpu.ErrInvalid},
	201: {"INVALID_CONTEXT", nil},
	214: {"ECC_UNCORRECTABLE", gpu.ErrBroken},
	217: {"PEER_ACCESS_UNSUPPORTED", nil},
	226: {"CONTAINED", gpu.ErrBroken},
	304: {"OPERATING_SYSTEM", nil},
	400: {"INVALID_HANDLE", gpu.ErrInvalid},
	500: {"NOT_FOUND", nil},
	600: {"NOT_READY", nil},
	700: {"ILLEGAL_ADDRESS", gpu.ErrBroken},
	702: {"LAUNCH_TIMEOUT", gpu.ErrBroken},
	709: {"CONTEXT_IS_DESTROYED", gpu.ErrBroken},
	711: {"TOO_MANY_PEERS", nil},
	714: {"HARDWARE_STACK_ERROR", gpu.ErrBroken},
	715: {"ILLEGAL_INSTRUCTION", gpu.ErrBroken},
	716: {"MISALIGNED_ADDRESS", gpu.ErrBroken},
	717: {"INVALID_ADDRESS_SPACE", gpu.ErrBroken},
	718: {"INVALID_PC", gpu.ErrBroken},
	719: {"LAUNCH_FAILED", gpu.ErrBroken},
	721: {"TENSOR_MEMORY_LEAK", gpu.ErrBroken},
	800: {"NOT_PERMITTED", nil},
	801: {"NOT_SUPPORTED", nil},
	802: {
		"SYSTEM_NOT_READY: a service that the GPUs need, such as the fabric manager, is not running",
		gpu.ErrUnavailable,
	},
	803: {"SYSTEM_DRIVER_MISMATCH: the driver library and the kernel module differ in version", gpu.ErrUnavailable},
	804: {"COMPAT_NOT_SUPPORTED_ON_DEVICE: this GPU cannot use the forward-compatibility driver", gpu.ErrUnavailable},
	810: {"MPS_CLIENT_TERMINATED", gpu.ErrBroken},
	911: {"EXTERNAL_DEVICE", gpu.ErrBroken},
	999: {"UNKNOWN", nil},
}

func newError(call string, code int) error {
	e := &gpu.DriverError{Call: call, Code: code, Reason: "CUDA error"}
	if c, ok := codes[code]; ok {
		e.Reason, e.Class = "CUDA_ERROR_"+c.name, c.class
	}
	return e
}

func hasCode(err error, code int) bool {
	var e *gpu.DriverError
	return errors.As(err, &e) && e.Code == code
}
