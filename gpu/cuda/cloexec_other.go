//go:build !unix

package cuda

func closeOnExec(int32) {}
