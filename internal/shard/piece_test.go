package shard_test

import (
	"math"
	"math/big"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/distattr/distattrd/internal/shard"
)

// fits is the twin of Block.Check, in numbers that cannot overflow.
func fits(b shard.Block, within int64) bool {
	if b.Offset < 0 || b.Run < 1 || len(b.Counts) != len(b.Strides) {
		return false
	}
	size, end := big.NewInt(b.Run), big.NewInt(b.Offset)
	end.Add(end, size)
	for i, count := range b.Counts {
		if count < 1 || b.Strides[i] < b.Run || b.Strides[i] > within {
			return false
		}
		size.Mul(size, big.NewInt(count))
		end.Add(end, new(big.Int).Mul(big.NewInt(count-1), big.NewInt(b.Strides[i])))
	}
	return size.Cmp(big.NewInt(shard.MaxPiece)) <= 0 && end.Cmp(big.NewInt(within)) <= 0
}

func TestCheckOnHostileValues(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	edges := []int64{0, 1 << 11, shard.MaxPiece, 1 << 32, 1 << 40, 1 << 61, 1 << 62, math.MaxInt64 - 1, math.MinInt64 + 1}
	number := func() int64 {
		if r.IntN(3) > 0 {
			return 1 + r.Int64N(8)
		}
		return edges[r.IntN(len(edges))] + r.Int64N(3) - 1
	}
	accepted := 0
	for range 300_000 {
		b, within := shard.Block{Offset: number(), Run: number()}, number()
		for range r.IntN(4) {
			b.Counts, b.Strides = append(b.Counts, number()), append(b.Strides, number())
		}
		if r.IntN(50) == 0 {
			b.Counts = append(b.Counts, 1)
		}
		err := b.Check(within)
		if (err == nil) != fits(b, within) {
			t.Fatalf("%+v within %d: got %v", b, within, err)
		}
		if err == nil {
			accepted++
		}
	}
	if accepted < 1000 {
		t.Errorf("only %d blocks were accepted", accepted)
	}
}

func TestCutRefusals(t *testing.T) {
	for _, c := range []struct{ dtype, from, to, want string }{
		{"uint4[4,6]", "[x, _]", "[_, x]", "between whole bytes"},
		{"uint4[4,8]", "[x, _]", "[_, x]", ""},
		{"uint4[2,3]", "[x, _]", "[x, _]", ""},
		{"uint4[2,3]", "[x, _]", "[_, _]", "between whole bytes"},
		{"float32[4,4]", "[_, _] partial(x)", "[x, _]", "cannot add up its terms"},
	} {
		from, to := shard.NewIndex(pair(t, c.dtype, c.from)), shard.NewIndex(pair(t, c.dtype, c.to))
		list := must(to.Plan.TransfersFrom(t.Context(), from.Plan, 1))[0]
		transfer := list.Transfers[0]
		sender, receiver := must(from.Shard("w", int(transfer.FromRank))), must(to.Shard("w", int(transfer.ToRank)))
		_, err := shard.Cut(list, transfer, sender, receiver, shard.MaxPiece)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}
