//go:build linux && cgo && (amd64 || arm64)

package cuda

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

// dlerror is per thread, so it is read in the same call as dlopen.
static void *open_library(const char *path, char *why, size_t n) {
	void *lib = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	if (!lib) snprintf(why, n, "%s", dlerror());
	return lib;
}

// Every entry point takes at most six integers or pointers. Both supported
// ABIs pass those in the same registers whatever their width, and let a
// function ignore the ones it does not declare.
typedef int (*entry)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);

// The context belongs to the thread, and a goroutine may change threads between
// cgo calls, so it is set here. A failure to set it comes back negated.
static int invoke(uintptr_t set_context, uint64_t context, uintptr_t fn,
		uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f) {
	if (context) {
		int result = ((entry)set_context)(context, 0, 0, 0, 0, 0);
		if (result) return -result;
	}
	return ((entry)fn)(a, b, c, d, e, f);
}
*/
import "C"

import (
	"fmt"
	"unsafe"

	"github.com/distattr/distattrd/gpu"
)

// resolve opens a library for good and looks up the entry points.
func resolve(path string) (map[string]uintptr, error) {
	name := C.CString(path)
	defer C.free(unsafe.Pointer(name))
	var why [512]C.char
	lib := C.open_library(name, &why[0], C.size_t(len(why)))
	if lib == nil {
		return nil, fmt.Errorf("%w: cannot load the NVIDIA driver: %s", gpu.ErrUnavailable, C.GoString(&why[0]))
	}
	entries := make(map[string]uintptr, len(symbols))
	for _, symbol := range symbols {
		name := C.CString(symbol)
		entries[symbol] = uintptr(C.dlsym(lib, name))
		C.free(unsafe.Pointer(name))
		if entries[symbol] == 0 {
			return nil, fmt.Errorf("%w: %s has no %s; a driver for CUDA 11.4 or later is needed",
				gpu.ErrUnavailable, path, symbol)
		}
	}
	return entries, nil
}

func invoke(setContext, context, fn uintptr, a [6]uintptr) int {
	return int(C.invoke(C.uintptr_t(setContext), C.uint64_t(context), C.uintptr_t(fn),
		C.uint64_t(a[0]), C.uint64_t(a[1]), C.uint64_t(a[2]), C.uint64_t(a[3]), C.uint64_t(a[4]), C.uint64_t(a[5])))
}
