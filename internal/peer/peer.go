// Package peer is the protocol by which one agent reads another's memory.
//
// A request is an HTTP POST that lists blocks, with the round's secret as its
// bearer token. The answer has each block packed and followed by a checksum.
// docs/rounds.md says why the secret and the certificate can be trusted.
package peer

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"hash/crc32"
	"time"

	"github.com/distattr/distattrd/internal/shard"
)

const (
	path = "/distattr/v1/blocks"
	// MaxBlocks is the most that one request may list.
	MaxBlocks       = 4096
	maxRequestBytes = 8 << 20
	checksumBytes   = 4
)

// A Block is some of one rank's memory.
type Block struct {
	Rank int
	shard.Block
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum covers which block was asked for, so that right bytes in a wrong place fail too.
func checksum(b Block, packed []byte) []byte {
	var where []byte
	for _, numbers := range [][]int64{{int64(b.Rank), b.Offset, b.Run}, b.Counts, b.Strides} {
		for _, n := range numbers {
			where = binary.AppendVarint(where, n)
		}
	}
	sum := crc32.Update(crc32.Checksum(where, castagnoli), castagnoli, packed)
	return binary.LittleEndian.AppendUint32(nil, sum)
}

// NewIdentity returns a TLS configuration with a new key, and the digest by
// which other agents know its certificate.
func NewIdentity() (*tls.Config, []byte, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, nil, err
	}
	template := &x509.Certificate{NotBefore: time.Now(), NotAfter: time.Now().AddDate(100, 0, 0)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return nil, nil, err
	}
	digest := sha256.Sum256(der)
	certificate := tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}
	return &tls.Config{MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{certificate}}, digest[:], nil
}
