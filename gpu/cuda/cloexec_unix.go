//go:build unix

package cuda

import "syscall"

func closeOnExec(fd int32) { syscall.CloseOnExec(int(fd)) }
