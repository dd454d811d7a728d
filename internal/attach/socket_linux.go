package attach

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// filesPerMessage is below the kernel's limit of 253.
	filesPerMessage = 250
	maxAddress      = 107
)

// MakeDir creates the folder of the sockets, for this user alone. It refuses
// one in which another user could remove or replace a socket.
func MakeDir(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	stat := os.Stat
	if dir == defaultDir() {
		// Anybody could have put a link in /tmp first.
		stat = os.Lstat
	}
	info, err := stat(dir)
	if err != nil {
		return err
	}
	owner := int(info.Sys().(*syscall.Stat_t).Uid)
	if !info.IsDir() || owner != os.Geteuid() || info.Mode().Perm()&0o022 != 0 {
		return fmt.Errorf("%s is not a folder that only this user can write to (mode %v, owner %d); "+
			"use chmod go-w, or name another with --socket-dir",
			dir, info.Mode(), owner)
	}
	return nil
}

// withAddress calls use with an address for a path, however long its folder's name is.
func withAddress(path string, use func(*net.UnixAddr) error) error {
	path, err := filepath.Abs(path) // A leading @ would be an abstract address.
	if err != nil {
		return err
	}
	if len(path) > maxAddress {
		dir, err := os.Open(filepath.Dir(path))
		if err != nil {
			return err
		}
		defer dir.Close()
		path = fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path))
	}
	return use(&net.UnixAddr{Name: path, Net: "unix"})
}

// Listen takes a rank's socket, replacing one that a dead agent left behind.
func Listen(dir, program string, rank int) (_ *Listener, err error) {
	if err := MakeDir(dir); err != nil {
		return nil, err
	}
	l := &Listener{path: filepath.Join(dir, FileName(program, rank))}
	l.lock, err = os.OpenFile(l.path+".lock", os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, l.lock.Close())
		}
	}()
	if err := unix.Flock(int(l.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return nil, fmt.Errorf("rank %d of %q is already claimed: another agent on this machine serves %s",
			rank, program, l.path)
	} else if err != nil {
		return nil, fmt.Errorf("lock %s: %w", l.lock.Name(), err)
	}
	note, err := io.ReadAll(io.LimitReader(l.lock, 256))
	l.Predecessor = string(note)
	if err != nil {
		return nil, err
	}
	if err := os.Remove(l.path); err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	err = withAddress(l.path, func(addr *net.UnixAddr) (err error) {
		l.socket, err = net.ListenUnix("unix", addr)
		return err
	})
	if err != nil {
		return nil, err
	}
	l.socket.SetUnlinkOnClose(false)
	if err := os.Chmod(l.path, 0o600); err != nil {
		return nil, errors.Join(err, l.socket.Close())
	}
	return l, nil
}

// Dial connects to the agent of a rank.
func Dial(dir, program string, rank int) (conn *net.UnixConn, err error) {
	err = withAddress(filepath.Join(dir, FileName(program, rank)), func(addr *net.UnixAddr) (err error) {
		conn, err = net.DialUnix("unix", nil, addr)
		return err
	})
	if err != nil {
		return nil, err
	}
	if err := CheckPeer(conn); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// CheckPeer fails unless the other end is a process of this user.
func CheckPeer(conn *net.UnixConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	failed := raw.Control(func(fd uintptr) {
		peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	if failed != nil || err != nil {
		return errors.Join(failed, err)
	}
	if int(peer.Uid) != os.Geteuid() {
		return fmt.Errorf("%w: an agent and its workers must be one user, not %d and %d",
			os.ErrPermission, os.Geteuid(), peer.Uid)
	}
	return nil
}

// SendFiles sends files in batches, each with one byte of data.
func SendFiles(conn *net.UnixConn, files []*os.File) error {
	defer runtime.KeepAlive(files)
	for batch := range slices.Chunk(files, filesPerMessage) {
		fds := make([]int, len(batch))
		for i, f := range batch {
			fds[i] = int(f.Fd())
		}
		if _, _, err := conn.WriteMsgUnix([]byte{0}, unix.UnixRights(fds...), nil); err != nil {
			return err
		}
	}
	return nil
}

// ReceiveFiles is the other end of SendFiles. The caller closes the files, even after an error.
func ReceiveFiles(conn *net.UnixConn, count int) (files []*os.File, err error) {
	control := make([]byte, unix.CmsgSpace(4*filesPerMessage))
	for len(files) < count {
		_, n, flags, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
		if err != nil {
			return files, err
		}
		messages, err := unix.ParseSocketControlMessage(control[:n])
		if err != nil {
			return files, err
		}
		for _, m := range messages {
			fds, _ := unix.ParseUnixRights(&m) // Another kind of message has no files.
			for _, fd := range fds {
				files = append(files, os.NewFile(uintptr(fd), "device memory"))
			}
		}
		if flags&unix.MSG_CTRUNC != 0 {
			return files, fmt.Errorf("only %d of %d descriptors arrived; raise the limit on open files",
				len(files), count)
		} else if len(messages) == 0 {
			return files, io.ErrUnexpectedEOF
		}
	}
	if len(files) > count {
		return files, fmt.Errorf("%d descriptors arrived, not %d", len(files), count)
	}
	return files, nil
}
