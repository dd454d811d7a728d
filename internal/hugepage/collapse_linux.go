package hugepage

import (
	"errors"

	"golang.org/x/sys/unix"
)

// collapse turns an aligned stretch of shared memory into huge pages, with
// the same contents. That costs a third of what small pages would, and works
// even where the system's policy gives shared memory none. It reports whether
// another try could succeed.
func collapse(memory []byte) bool {
	// The kernel collapses only a huge page's worth that has at least one small page.
	var err error
	for at := 0; at < len(memory) && err == nil; at += pageSize {
		err = unix.Madvise(memory[at:at+1], unix.MADV_POPULATE_WRITE)
	}
	if err == nil {
		err = unix.Madvise(memory, unix.MADV_COLLAPSE)
	}
	return err == nil || errors.Is(err, unix.EAGAIN)
}
