//go:build !(linux && cgo && (amd64 || arm64))

package cuda

import (
	"fmt"
	"runtime"

	"github.com/distattr/distattrd/gpu"
)

func resolve(string) (map[string]uintptr, error) {
	if runtime.GOOS == "linux" && (runtime.GOARCH == "amd64" || runtime.GOARCH == "arm64") {
		return nil, fmt.Errorf("%w: this binary was built without cgo and cannot load the NVIDIA driver; "+
			"rebuild with CGO_ENABLED=1", gpu.ErrUnavailable)
	}
	return nil, fmt.Errorf("%w: CUDA needs Linux on amd64 or arm64, and this is %s/%s",
		gpu.ErrUnavailable, runtime.GOOS, runtime.GOARCH)
}

// invoke is unreachable, since Load never returns a Driver.
func invoke(_, _, _ uintptr, _ [6]uintptr) int { return codeNotSupported }
