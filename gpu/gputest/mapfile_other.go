//go:build !(linux && cgo && (amd64 || arm64))

package gputest

import "errors"

const loadable = false

func mapFile(string, int) ([]byte, error) { return nil, errors.ErrUnsupported }
