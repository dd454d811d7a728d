package peer

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distattr/distattrd/internal/shard"
)

const (
	secret    = "of this round"
	rankBytes = shard.MaxPiece
	// patience is a limit that no test reaches.
	patience = time.Minute
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// lend returns a lender of ranks 0 and 1, and their contents.
func lend(t *testing.T) (*Lender, [][]byte) {
	random, ranks := rand.NewChaCha8([32]byte{}), map[int]shard.Memory{}
	contents := [][]byte{make([]byte, rankBytes), make([]byte, rankBytes)}
	for rank, data := range contents {
		f := must(os.Create(filepath.Join(t.TempDir(), "rank")))
		t.Cleanup(func() { must(0, f.Close()) })
		must(random.Read(data))
		must(f.Write(data))
		ranks[rank] = shard.File{File: f, Bytes: rankBytes}
	}
	l := &Lender{Stall: patience}
	l.Lend(secret, ranks)
	return l, contents
}

// listen serves a handler, with TLS unless config is nil, and returns its address.
func listen(t *testing.T, handler http.Handler, config *tls.Config) string {
	s := httptest.NewUnstartedServer(handler)
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	if config != nil {
		s.Listener = tls.NewListener(s.Listener, config)
	}
	s.Start()
	t.Cleanup(s.Close)
	return s.Listener.Addr().String()
}

// read returns the bytes of the blocks that the client accepted.
func read(ctx context.Context, c *Client, blocks ...Block) (accepted []byte, err error) {
	defer c.Close()
	err = c.Read(ctx, blocks, func(i int, fill func([]byte) error) error {
		packed := make([]byte, blocks[i].Size())
		if err := fill(packed); err != nil {
			return err
		}
		accepted = append(accepted, packed...)
		return nil
	})
	return accepted, err
}

func run(rank int, offset, size int64) Block {
	return Block{rank, shard.Block{Offset: offset, Run: size}}
}

func expectError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func TestReadsBlocks(t *testing.T) {
	config, digest, err := NewIdentity()
	must(0, err)
	l, contents := lend(t)
	strided := Block{1, shard.Block{Offset: 5, Run: 3, Counts: []int64{2, 2}, Strides: []int64{100, 10}}}
	want := slices.Concat(contents[1][5:8], contents[1][15:18], contents[1][105:108], contents[1][115:118], contents[0])
	for name, c := range map[string]*Client{
		"plain": NewClient(listen(t, l.Handler(), nil), nil, secret, patience),
		"TLS":   NewClient(listen(t, l.Handler(), config), digest, secret, patience),
	} {
		if !bytes.Equal(must(read(t.Context(), c, strided, run(0, 0, rankBytes))), want) {
			t.Errorf("%s: the bytes are wrong", name)
		}
	}
	if got := l.Sent.Load(); got != 2*int64(len(want)) {
		t.Errorf("%d bytes count as sent, want %d", got, 2*len(want))
	}
}

func TestLendsOnlyForTheSecret(t *testing.T) {
	l, _ := lend(t)
	address := listen(t, l.Handler(), nil)
	refuses := func(secrets ...string) {
		t.Helper()
		for _, shown := range secrets {
			_, err := read(t.Context(), NewClient(address, nil, shown, patience), run(0, 0, 1))
			expectError(t, err, "401")
		}
	}
	refuses("", "another", secret[:5], secret+"s")
	l.Lend("of the next round", l.ranks)
	refuses(secret)
	l.Recall()
	refuses("", secret, "of the next round")
	if l.Sent.Load() != 0 {
		t.Errorf("it sent %d bytes", l.Sent.Load())
	}
}

func TestRefusesBlocksThatItLacks(t *testing.T) {
	l, _ := lend(t)
	address := listen(t, l.Handler(), nil)
	for reason, blocks := range map[string][]Block{
		"does not hold rank 2":  {run(2, 0, 1)},
		"does not hold rank -1": {run(-1, 0, 1)},
		"over the limit":        slices.Repeat([]Block{run(0, 0, 1)}, MaxBlocks),
	} {
		_, err := read(t.Context(), NewClient(address, nil, secret, patience), append(blocks, run(0, 0, 1))...)
		expectError(t, err, reason)
	}
	for _, b := range []shard.Block{
		{Offset: rankBytes, Run: 1}, {Offset: 1, Run: rankBytes}, {Offset: -1, Run: 1}, {Run: 0},
		{Offset: math.MaxInt64, Run: 2},
		{Run: 1, Counts: []int64{2}},
		{Run: 1, Counts: []int64{2}, Strides: []int64{rankBytes}},
		{Offset: 9, Run: 1, Counts: []int64{2}, Strides: []int64{-1}},
		{Run: 1, Counts: []int64{5}, Strides: []int64{1 << 62}},
	} {
		_, err := read(t.Context(), NewClient(address, nil, secret, patience), run(0, 0, 1), Block{0, b})
		expectError(t, err, "outside its rank's memory")
	}
	if l.Sent.Load() != 0 {
		t.Errorf("it sent %d bytes", l.Sent.Load())
	}
}

// The answer is far longer than a socket's buffers, so the lender is still at it when the memory is recalled.
func TestRecallEndsAnAnswerThatIsNotBeingRead(t *testing.T) {
	l, _ := lend(t)
	c := NewClient(listen(t, l.Handler(), nil), nil, secret, patience)
	defer c.Close()
	packed := make([]byte, rankBytes)
	err := c.Read(t.Context(), slices.Repeat([]Block{run(0, 0, rankBytes)}, 100), func(_ int, fill func([]byte) error) error {
		l.Recall()
		return fill(packed)
	})
	expectError(t, err, "broke off")
}

func TestLenderGivesUpOnAStalledReader(t *testing.T) {
	l, _ := lend(t)
	l.Stall = 20 * time.Millisecond
	answered := make(chan struct{})
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer close(answered)
		l.Handler().ServeHTTP(w, r)
	})
	c := NewClient(listen(t, handler, nil), nil, secret, patience)
	defer c.Close()
	packed := make([]byte, rankBytes)
	err := c.Read(t.Context(), slices.Repeat([]Block{run(0, 0, rankBytes)}, 100), func(_ int, fill func([]byte) error) error {
		<-answered
		return fill(packed)
	})
	if err == nil {
		t.Error("the whole answer arrived")
	}
}

// twoBlocks are of one size, and answer returns what a sound lender sends for them.
var twoBlocks = []Block{run(0, 0, 8), run(1, 0, 8)}

func answer() []byte {
	first, second := []byte("01234567"), []byte("abcdefgh")
	return slices.Concat(first, checksum(twoBlocks[0], first), second, checksum(twoBlocks[1], second))
}

func TestNoticesWrongAnswers(t *testing.T) {
	var body atomic.Value
	handler := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { must(w.Write(body.Load().([]byte))) })
	c := NewClient(listen(t, handler, nil), nil, secret, patience)
	try := func(sent []byte) ([]byte, error) {
		body.Store(sent)
		return read(t.Context(), c, twoBlocks...)
	}
	whole := must(try(answer()))
	half := len(answer()) / 2
	for at := range answer() {
		flipped := answer()
		flipped[at] ^= 1 << (at % 8)
		for reason, sent := range map[string][]byte{"do not match their checksum": flipped, "broke off": answer()[:at]} {
			accepted, err := try(sent)
			expectError(t, err, reason)
			if !bytes.Equal(accepted, whole[:at/half*8]) {
				t.Errorf("with a fault at byte %d, it accepted %q", at, accepted)
			}
		}
	}
	_, err := try(slices.Concat(answer()[half:], answer()[:half]))
	expectError(t, err, "do not match their checksum")
}

func TestNoticesAStall(t *testing.T) {
	for _, sent := range []int{0, 3, len(answer()) - 1} {
		handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			must(io.Copy(io.Discard, r.Body))
			if sent > 0 {
				must(w.Write(answer()[:sent]))
				w.(http.Flusher).Flush()
			}
			<-r.Context().Done()
		})
		_, err := read(t.Context(), NewClient(listen(t, handler, nil), nil, secret, 100*time.Millisecond), twoBlocks...)
		expectError(t, err, "it has stalled")
	}
}

func TestStopsWithItsContext(t *testing.T) {
	over := errors.New("the round is over")
	ctx, cancel := context.WithCancelCause(t.Context())
	handler := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		must(io.Copy(io.Discard, r.Body))
		cancel(over)
		<-r.Context().Done()
	})
	_, err := read(ctx, NewClient(listen(t, handler, nil), nil, secret, patience), twoBlocks...)
	if !errors.Is(err, over) {
		t.Errorf("got %v", err)
	}
}

func TestShowsTheSecretToNobodyElse(t *testing.T) {
	stranger := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a stranger was sent the request") })
	config, _, err := NewIdentity()
	must(0, err)
	_, digest, err := NewIdentity()
	must(0, err)

	_, err = read(t.Context(), NewClient(listen(t, stranger, config), digest, secret, patience), twoBlocks...)
	expectError(t, err, "its certificate is not the one")

	plain := listen(t, stranger, nil)
	_, err = read(t.Context(), NewClient(plain, digest, secret, patience), twoBlocks...)
	expectError(t, err, "TLS")

	redirect := http.RedirectHandler("http://"+plain+path, http.StatusTemporaryRedirect)
	_, err = read(t.Context(), NewClient(listen(t, redirect, nil), nil, secret, patience), twoBlocks...)
	expectError(t, err, "307")
}
