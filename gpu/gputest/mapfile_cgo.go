//go:build linux && cgo && (amd64 || arm64)

package gputest

import (
	"os"
	"syscall"
)

const loadable = true

// mapFile creates a file and maps it for good, as a loaded driver is for good.
func mapFile(path string, size int) ([]byte, error) {
	f, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := f.Truncate(int64(size)); err != nil {
		return nil, err
	}
	return syscall.Mmap(int(f.Fd()), 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
}
