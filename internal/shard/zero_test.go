package shard_test

import (
	"slices"
	"syscall"
	"testing"

	"github.com/distattr/distattrd/internal/shard"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// checkZero puts three shards side by side at the end of a region, and sets one byte after another.
func checkZero(t *testing.T, r *shard.Region, shardBytes int64) {
	start := r.Size() - 3*shardBytes
	var shards []*pb.TensorView
	for i := range int64(3) {
		shards = append(shards, &pb.TensorView{Offset: start + i*shardBytes, Bytes: shardBytes})
	}
	for _, at := range []int64{-1, 0, shardBytes - 1, shardBytes, 3 * shardBytes / 2, 2 * shardBytes, 3*shardBytes - 1} {
		want := slices.Clone(shards)
		if at >= 0 {
			want = slices.Delete(want, int(at/shardBytes), int(at/shardBytes)+1)
		}
		must(0, r.Manager.Write(r.Addr().Add(start+at), []byte{1}))
		if got := must(r.Zero(shards)); !slices.Equal(got, want) {
			t.Errorf("with byte %d set: got %v, want %v", at, got, want)
		}
		must(0, r.Manager.Write(r.Addr().Add(start+at), []byte{0}))
	}
}

func TestZeroLeavesUntouchedPagesUnallocated(t *testing.T) {
	// The region is three files, and two of the shards reach from one into the next.
	r := regionOn(hostManager(t), 5<<29)
	checkZero(t, r, 1<<29+1<<20+1)
	share := must(r.Export())
	defer share.Close()
	var allocated int64
	for _, piece := range share.Pieces {
		allocated += 512 * must(piece.File.Stat()).Sys().(*syscall.Stat_t).Blocks
	}
	// Each byte that was set may have cost a huge page.
	if allocated == 0 || allocated > 7*2<<20 {
		t.Errorf("%d bytes are allocated", allocated)
	}
}

func TestGPUZero(t *testing.T) { checkZero(t, regionOn(gpuManagers(t)[0], 16<<20), 3<<20+1) }
