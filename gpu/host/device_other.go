//go:build !linux

package host

import (
	"fmt"
	"runtime"

	"github.com/distattr/distattrd/gpu"
)

func open(gpu.Info) (gpu.Device, error) {
	return nil, fmt.Errorf("%w: host devices need Linux's memfd, and this is %s", gpu.ErrUnavailable, runtime.GOOS)
}
