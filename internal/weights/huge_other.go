//go:build !linux

package weights

func makeHuge([]byte) bool { return false }
