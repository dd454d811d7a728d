// Package attach is the protocol by which an agent hands a rank's memory to a
// worker, over a Unix socket. docs/agent.md describes it.
package attach

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"regexp"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// Limits on one frame.
const (
	MaxRequest  = 4 << 10
	MaxResponse = 1 << 30
)

// The actions of an UpdateRequest.
const (
	Begin   = "begin"
	End     = "end"
	Abandon = "abandon"
)

// Dir returns the folder of the sockets: dir if it is given, else
// $DISTATTR_SOCKET_DIR, else one for this user. The last ignores $TMPDIR, which
// schedulers set differently for each job.
func Dir(dir string) string { return cmp.Or(dir, os.Getenv("DISTATTR_SOCKET_DIR"), defaultDir()) }

func defaultDir() string { return fmt.Sprintf("/tmp/distattr-%d", os.Geteuid()) }

var shortName = regexp.MustCompile(`^[A-Za-z0-9._-]{1,48}$`)

// FileName returns the name of a rank's socket. Addresses are short, so a long
// program name is replaced by its digest.
func FileName(program string, rank int) string {
	if !shortName.MatchString(program) {
		digest := sha256.Sum256([]byte(program))
		program = fmt.Sprintf("+%x", digest[:16])
	}
	return fmt.Sprintf("%s.%d.sock", program, rank)
}

// Frame returns a message as JSON, after its length in four little-endian bytes.
func Frame(msg proto.Message) ([]byte, error) {
	frame, err := protojson.MarshalOptions{EmitDefaultValues: true}.MarshalAppend(make([]byte, 4), msg)
	if err == nil {
		binary.LittleEndian.PutUint32(frame, uint32(len(frame)-4))
	}
	return frame, err
}

// Write sends one frame.
func Write(w io.Writer, msg proto.Message) error {
	frame, err := Frame(msg)
	if err == nil {
		_, err = w.Write(frame)
	}
	return err
}

// Read reads one frame, and not a byte more. Unknown fields are an error in a
// request, whose meaning they might change, but not in a response.
func Read(r io.Reader, msg proto.Message, limit uint32) error {
	var size uint32
	if err := binary.Read(r, binary.LittleEndian, &size); err != nil {
		return err
	}
	if size > limit {
		return fmt.Errorf("a frame has %d bytes, and the limit is %d", size, limit)
	}
	data := make([]byte, size)
	if _, err := io.ReadFull(r, data); err != nil {
		return err
	}
	return protojson.UnmarshalOptions{DiscardUnknown: limit > MaxRequest}.Unmarshal(data, msg)
}
