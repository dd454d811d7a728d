//go:build !linux

package attach

import (
	"errors"
	"net"
	"os"
)

var errNotLinux = errors.New("agents and their workers need Linux")

// MakeDir fails outside Linux.
func MakeDir(string) error { return errNotLinux }

// Listen fails outside Linux.
func Listen(string, string, int) (*Listener, error) { return nil, errNotLinux }

// Dial fails outside Linux.
func Dial(string, string, int) (*net.UnixConn, error) { return nil, errNotLinux }

// CheckPeer fails outside Linux.
func CheckPeer(*net.UnixConn) error { return errNotLinux }

// SendFiles fails outside Linux.
func SendFiles(*net.UnixConn, []*os.File) error { return errNotLinux }

// ReceiveFiles fails outside Linux.
func ReceiveFiles(*net.UnixConn, int) ([]*os.File, error) { return nil, errNotLinux }
