package shard_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/distattr/distattrd/internal/shard"
)

func noise(size int64) []byte {
	data := make([]byte, size)
	must(rand.NewChaCha8([32]byte{}).Read(data))
	return data
}

func TestPiecesOutsideAMemoryAreRefused(t *testing.T) {
	m, lane := hostManager(t), newLane(t)
	to, from := regionOn(m, 100), regionOn(m, 100)
	inside, late, early := shard.Whole(50, 50, 50, 50)[0], shard.Whole(0, 51, 50, 50)[0], shard.Whole(51, 0, 50, 50)[0]
	must(0, lane.Copy(to, from, inside))
	_, read := lane.Read(from, early.From())
	received := lane.Receive(to, late, func([]byte) error { return nil })
	for i, err := range []error{read, received, lane.Copy(to, from, late), lane.Copy(to, from, early)} {
		if err == nil || !strings.Contains(err.Error(), "outside its rank's memory") {
			t.Errorf("call %d: got %v", i, err)
		}
	}
}

func TestAFileThatIsCutShort(t *testing.T) {
	file := placeOnDisk(t, 100)
	file.store(noise(99))
	_, err := newLane(t).Read(file.Memory, shard.Block{Run: 100})
	if err == nil || !strings.Contains(err.Error(), "cut short") {
		t.Errorf("got %v", err)
	}
}

func TestEqualSeesEveryByte(t *testing.T) {
	const size = 3 << 20
	m, lane, data := hostManager(t), newLane(t), noise(size)
	a, b := placeOn(m, size), placeOn(m, size)
	a.store(data)
	for _, at := range []int{0, 1, 4096, 4097, 1 << 20, size - 2, size - 1} {
		data[at]++
		b.store(data)
		data[at]--
		want := at == 0 || at == size-1
		if must(lane.Equal(a.Memory, b.Memory, 1, size-2)) != want {
			t.Errorf("with byte %d changed, equal is not %t", at, want)
		}
	}
}

func TestEachReportsWhatStoppedIt(t *testing.T) {
	failure, items := errors.New("failure"), []int{0, 1, 2, 3, 4, 5, 6}
	err := shard.Each(t.Context(), items, 2, func(_ context.Context, _ *shard.Lane, run []int) error {
		if run[0] == 6 {
			return failure
		}
		return nil
	})
	if !errors.Is(err, failure) {
		t.Errorf("after a failure in the last run: got %v", err)
	}
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(failure)
	err = shard.Each(ctx, items, 2, func(context.Context, *shard.Lane, []int) error { return nil })
	if !errors.Is(err, failure) {
		t.Errorf("after the context has ended: got %v", err)
	}
}

// Pieces of the largest size go through host memory and every GPU, on several lanes at once.
func TestGPUCopyAll(t *testing.T) {
	const size = 9*shard.MaxPiece + 5
	memory, want := hostManager(t), noise(size)
	from := placeOn(memory, size)
	from.store(want)
	for _, m := range append(gpuManagers(t), memory) {
		to, got := placeOn(m, size), make([]byte, size)
		must(0, shard.CopyAll(t.Context(), to.Memory, from.Memory, shard.Whole(0, 0, size, shard.MaxPiece)))
		to.load(got)
		if !bytes.Equal(got, want) {
			t.Fatalf("the copy on %s differs", m.Device().Info().Name)
		}
		from = to
	}
}
