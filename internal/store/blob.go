package store

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"regexp"
	"sync"

	"github.com/klauspost/compress/zstd"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// MaxVersionBytes limits a version's blobs together, before compression,
	// and likewise its table.
	MaxVersionBytes = 1 << 30
	maxBlobs        = 16

	// Piece i is bytes [i*pieceBytes, (i+1)*pieceBytes) of its blob, compressed
	// on its own. Writers with different compressors can thus mix their pieces.
	pieceBytes = 1 << 20
)

// A BlobRef names a blob by the SHA-256 and the size of its uncompressed bytes.
type BlobRef struct {
	Digest string `json:"sha256"`
	Size   int64  `json:"size"`
}

var digestForm = regexp.MustCompile(`^[0-9a-f]{64}$`)

func refOf(data []byte) BlobRef {
	sum := sha256.Sum256(data)
	return BlobRef{hex.EncodeToString(sum[:]), int64(len(data))}
}

func (r BlobRef) pieces() int { return int((r.Size + pieceBytes - 1) / pieceBytes) }

var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		// The options are valid.
		enc, _ := zstd.NewWriter(nil, zstd.WithWindowSize(pieceBytes), zstd.WithEncoderCRC(false))
		return enc
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		dec, _ := zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true)) // The options are valid.
		return dec
	})
)

// scanPieces visits those of the blob's pieces that are stored, and returns
// the revision of the newest.
func (s *Store) scanPieces(
	ctx context.Context, ref BlobRef, rev int64, visit func(*mvccpb.KeyValue) error, opts ...clientv3.OpOption,
) (newest int64, err error) {
	opts = append(opts, clientv3.WithRange(s.keys.used(ref.Digest)), clientv3.WithLimit(8))
	next := 0
	_, err = s.scan(ctx, s.keys.blob(ref.Digest), rev, func(kv *mvccpb.KeyValue) error {
		// Writing the blob again would not remove a stray key, so it must not count.
		if next == ref.pieces() || string(kv.Key) != s.keys.piece(ref.Digest, next) {
			return nil
		}
		next++
		newest = max(newest, kv.ModRevision)
		return visit(kv)
	}, opts...)
	return newest, err
}

func (s *Store) readBlob(ctx context.Context, ref BlobRef, rev int64) ([]byte, error) {
	damaged := errorf(ErrDamaged, "the pieces under %s are incomplete or do not match their digest",
		s.keys.blob(ref.Digest))
	data := make([]byte, 0, ref.Size)
	newest, err := s.scanPieces(ctx, ref, rev, func(kv *mvccpb.KeyValue) (err error) {
		data, err = decompressor().DecodeAll(kv.Value, data)
		if err != nil {
			return damaged
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	if refOf(data) != ref {
		return nil, damaged
	}
	s.sound.add(ref.Digest, newest)
	return data, nil
}

// findBlob returns the revision of the blob's first piece if all of the blob
// is stored and sound, and otherwise 0. Pieces that this process has not seen
// before are read, so that a new version never inherits damage.
func (s *Store) findBlob(ctx context.Context, ref BlobRef) (int64, error) {
	var first int64
	var count int
	newest, err := s.scanPieces(ctx, ref, 0, func(kv *mvccpb.KeyValue) error {
		count++
		if count == 1 {
			first = kv.ModRevision
		}
		return nil
	}, clientv3.WithKeysOnly())
	if err != nil || count != ref.pieces() {
		return 0, err
	}
	if !s.sound.has(ref.Digest, newest) {
		if _, err := s.readBlob(ctx, ref, 0); errors.Is(err, ErrDamaged) {
			return 0, nil
		} else if err != nil {
			return 0, err
		}
	}
	return first, nil
}

func (s *Store) piecePuts(ref BlobRef, data []byte) []clientv3.Op {
	ops := make([]clientv3.Op, ref.pieces())
	var buf []byte
	for i := range ops {
		buf = compressor().EncodeAll(data[i*pieceBytes:min(len(data), (i+1)*pieceBytes)], buf[:0])
		ops[i] = clientv3.OpPut(s.keys.piece(ref.Digest, i), string(buf))
	}
	return ops
}

// soundBlobs remembers, for blobs that matched their digest, the revision of
// the newest piece at the time.
type soundBlobs struct {
	mu     sync.Mutex
	newest map[string]int64
}

func (b *soundBlobs) add(digest string, newest int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.newest == nil || len(b.newest) >= 4096 {
		b.newest = map[string]int64{}
	}
	b.newest[digest] = newest
}

func (b *soundBlobs) has(digest string, newest int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.newest[digest] == newest
}
