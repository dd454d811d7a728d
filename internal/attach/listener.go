package attach

import (
	"errors"
	"net"
	"os"
)

// A Listener is a rank's socket, and the lock that keeps other agents from it.
// The kernel drops the lock when its holder dies.
type Listener struct {
	// Predecessor is what the last holder gave to Sign.
	Predecessor string

	path   string
	socket *net.UnixListener
	lock   *os.File
}

// Sign leaves a note for whoever takes the socket after this process is killed.
func (l *Listener) Sign(note string) error {
	_, err := l.lock.WriteAt([]byte(note), 0)
	return errors.Join(err, l.lock.Truncate(int64(len(note))))
}

// Accept waits for a connection, which has yet to pass CheckPeer.
func (l *Listener) Accept() (*net.UnixConn, error) { return l.socket.AcceptUnix() }

// Close removes the socket. The lock's file stays, since another agent may have it open.
func (l *Listener) Close() error {
	err := os.Remove(l.path)
	if errors.Is(err, os.ErrNotExist) {
		err = nil
	}
	return errors.Join(err, l.socket.Close(), l.lock.Close())
}
