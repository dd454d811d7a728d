package peer

import (
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/distattr/distattrd/internal/shard"
)

// A Lender serves memory to other agents, between Lend and Recall. At other
// times it refuses everyone.
type Lender struct {
	// Stall is how long a reader may take nothing.
	Stall time.Duration
	// Sent counts the bytes of blocks.
	Sent atomic.Int64

	// mu is held for reading while memory is, but never during a write to the network.
	mu     sync.RWMutex
	secret string
	ranks  map[int]shard.Memory
}

// Lend offers the ranks' memory to whoever shows the secret.
func (l *Lender) Lend(secret string, ranks map[int]shard.Memory) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.secret, l.ranks = secret, ranks
}

// Recall returns once the memory is no longer being read.
func (l *Lender) Recall() { l.Lend("", nil) }

// Handler answers other agents.
func (l *Lender) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST "+path, l.serve)
	return mux
}

var errRefused = errors.New("this agent lends its memory only during a round, to those who take part")

// with runs use on the memory, if an Authorization header shows the present secret.
func (l *Lender) with(authorization string, use func(map[int]shard.Memory) error) error {
	l.mu.RLock()
	defer l.mu.RUnlock()
	if l.secret == "" || subtle.ConstantTimeCompare([]byte(authorization), []byte("Bearer "+l.secret)) != 1 {
		return errRefused
	}
	return use(l.ranks)
}

func (l *Lender) serve(w http.ResponseWriter, r *http.Request) {
	authorization := r.Header.Get("Authorization")
	if err := l.with(authorization, func(map[int]shard.Memory) error { return nil }); err != nil {
		http.Error(w, err.Error(), http.StatusUnauthorized)
		return
	}
	var blocks []Block
	var size int64
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxRequestBytes)).Decode(&blocks)
	if err == nil {
		err = l.with(authorization, func(ranks map[int]shard.Memory) (err error) {
			size, err = answerSize(blocks, ranks)
			return err
		})
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Length", strconv.FormatInt(size, 10))
	lane := shard.NewLane()
	defer lane.Close()
	for _, b := range blocks {
		if err := l.send(w, lane, authorization, b); err != nil {
			return // The answer falls short of its length, which the reader notices.
		}
	}
}

func answerSize(blocks []Block, ranks map[int]shard.Memory) (size int64, err error) {
	if len(blocks) > MaxBlocks {
		return 0, fmt.Errorf("%d blocks are over the limit of %d", len(blocks), MaxBlocks)
	}
	for _, b := range blocks {
		if ranks[b.Rank] == nil {
			return 0, fmt.Errorf("this agent does not hold rank %d", b.Rank)
		}
		if err := b.Check(ranks[b.Rank].Size()); err != nil {
			return 0, err
		}
		size += b.Size() + checksumBytes
	}
	return size, nil
}

func (l *Lender) send(w http.ResponseWriter, lane *shard.Lane, authorization string, b Block) error {
	var packed []byte
	err := l.with(authorization, func(ranks map[int]shard.Memory) (err error) {
		packed, err = lane.Read(ranks[b.Rank], b.Block)
		return err
	})
	if err != nil {
		return err
	}
	if err := http.NewResponseController(w).SetWriteDeadline(time.Now().Add(l.Stall)); err != nil {
		return err
	}
	sum := checksum(b, packed)
	if _, err := w.Write(packed); err != nil {
		return err
	}
	l.Sent.Add(int64(len(packed)))
	_, err = w.Write(sum)
	return err
}
