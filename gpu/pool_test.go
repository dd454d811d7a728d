package gpu_test

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/gputest"
)

var eager = gpu.PoolOptions{SmallSize: 2 * mib, Compact: true, DryRun: true}

// arrange makes a pool with a layout such as "F40 U8 F20". Used block i holds pattern i.
func arrange(t *testing.T, m *gpu.Manager, opts gpu.PoolOptions, layout string) (*gpu.Pool, []gpu.Block) {
	t.Helper()
	p := must(m.NewPool(opts))
	var free, live []gpu.Block
	for word := range strings.FieldsSeq(layout) {
		b := must(p.Alloc(must(strconv.ParseInt(word[1:], 10, 64)) * mib))
		if word[0] == 'F' {
			free = append(free, b)
			continue
		}
		ok(t, fill(m, b, uint64(len(live))))
		live = append(live, b)
	}
	for _, b := range free {
		ok(t, p.Free(b))
	}
	equal(t, "layout", p.Layout(), layout)
	return p, live
}

// The numbered cases are those of Paddle's compaction check.
func TestDecisions(t *testing.T) {
	for _, c := range []struct {
		name    string
		change  func(*gpu.PoolOptions)
		layout  string
		mibs    []int64
		compact bool
		rule    gpu.Rule
		after   string
	}{
		{"P1 disabled", func(o *gpu.PoolOptions) { o.Compact = false }, "", nil, false, 1, ""},
		{"P2 below reserved", func(o *gpu.PoolOptions) { o.ReservedThreshold = 80 * gib }, "", nil, false, 2, ""},
		{"P3 below allocated", func(o *gpu.PoolOptions) { o.AllocatedThreshold = 80 * gib }, "", nil, false, 3, ""},
		{"P4 empty", nil, "", nil, false, 6, ""},
		{"P5 no elements", nil, "", []int64{0}, false, 6, ""},
		{"P6 negative elements", nil, "", []int64{-1}, false, 6, ""},
		// A null entry is a size of 0 here. It still counts as an entry, so two free
		// blocks are summed and the dry run decides, where rule 5 otherwise would.
		{"P7 null", nil, "", []int64{0}, false, 6, ""},
		{"P7 null counts", nil, "F10 U4 F6", []int64{0, 12}, true, 6, "U4 U12 F4"},
		{"P8 one block", nil, "F40", []int64{8}, false, 4, "U8 F32"},
		// On purpose: Paddle compacts by rule 5, stalling the device to move nothing.
		{"P9 cannot help", nil, "F40", []int64{80}, false, gpu.RuleCannotHelp, "U80"},
		{"P10 no dry run", func(o *gpu.PoolOptions) { o.DryRun = false }, "F40 U8 F20", []int64{32, 16}, false, 7, "U32 F8 U8 U16 F4"},
		{"P11 fits", nil, "F60 U8 F40", []int64{40, 36}, false, 6, "U36 F24 U8 U40"},
		{"P12 fits exactly", nil, "F40 U8 F40", []int64{40, 40}, false, 6, "U40 U8 U40"},
		{"P13 dry run fails", nil, "F40 U8 F20", []int64{44, 8}, true, 6, "U8 U44 U8 F8"},
		{"P14 equals largest", nil, "F40", []int64{40}, false, 6, "U40"},
		{"P15 bad order", nil, "F10 U4 F6", []int64{4, 6, 6}, true, 6, "U4 U4 U6 U6"},
		{"P15 good order", nil, "F10 U4 F6", []int64{6, 6, 4}, false, 6, "U6 U4 U4 U6"},
		{"fragmented", nil, "F40 U8 F20", []int64{100}, true, 5, "U8 U100"},
		{"small requests are not weighed", nil, "F10 U4 F6", []int64{2, 2, 2, 8}, false, 4, "U8 F2 U4 F6"},
		{"room to grow", func(o *gpu.PoolOptions) { o.PreferGrowth = true },
			"F40 U8 F20", []int64{44, 8}, false, gpu.RuleRoomToGrow, "U8 F32 U8 U44"},
	} {
		t.Run(c.name, func(t *testing.T) {
			each(t, func(t *testing.T, m *gpu.Manager) {
				opts := eager
				if c.change != nil {
					c.change(&opts)
				}
				p, live := arrange(t, m, opts, c.layout)
				var sizes []int64
				for _, n := range c.mibs {
					sizes = append(sizes, n*mib)
				}
				want := gpu.Decision{Compact: c.compact, Rule: c.rule}
				equal(t, "check", must(p.Check(sizes)), want)
				equal(t, "layout after the check", p.Layout(), c.layout)
				blocks, d, err := p.AllocBatch(sizes)
				ok(t, err)
				equal(t, "decision", d, want)
				equal(t, "layout after the batch", p.Layout(), c.after)
				for i, b := range blocks {
					equal(t, "size", b.Size(), max(sizes[i], 0))
				}
				for i, b := range live {
					ok(t, intact(m, b, uint64(i)))
				}
			})
		})
	}
}

func TestPreferGrowthCompactsAtTheLimit(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		p, _ := arrange(t, m, gpu.PoolOptions{Compact: true, DryRun: true, PreferGrowth: true}, "F40 U8 F20")
		ok(t, m.Ledger().SetLimit(0, 70*mib))
		equal(t, "decision", must(p.Check([]int64{44 * mib, 8 * mib})), gpu.Decision{Compact: true, Rule: gpu.RuleDryRun})
	})
}

func TestP16CopiesInPieces(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		p, live := arrange(t, m, eager, "F4 U10")
		equal(t, "compaction", must(p.Compact()), gpu.Compaction{Blocks: 1, Copies: 3, Bytes: 10 * mib})
		equal(t, "layout", p.Layout(), "U10 F4")
		ok(t, intact(m, live[0], 0))
	})
}

// On purpose: Paddle would move the large block by 256 bytes, in two million copies.
func TestNoCopyStorm(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		p := must(m.NewPool(gpu.PoolOptions{}))
		tiny := must(p.Alloc(256))
		must(p.Alloc(512 * mib))
		ok(t, p.Free(tiny))
		equal(t, "compaction", must(p.Compact()), gpu.Compaction{})
	})
}

func TestPinnedAndExportedBlocksStay(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		p, live := arrange(t, m, eager, "F4 U4 F6 U8 F4 U6")
		must(live[0].Pin())
		share := must(live[1].Export())
		must(p.Compact())
		equal(t, "layout", p.Layout(), "F4 U4 F6 U8 U6 F4")
		is(t, "freeing a pinned block", p.Free(live[0]), gpu.ErrInvalid)
		is(t, "freeing a shared block", p.Free(live[1]), gpu.ErrInvalid)
		is(t, "unpinning a shared block", live[1].Unpin(), gpu.ErrInvalid)
		equal(t, "decision", must(p.Check([]int64{10 * mib})).Rule, gpu.RuleCannotHelp)

		got := make([]byte, share.Size)
		ok(t, m.Read(got, must(m.Import(share.Pieces)).Addr().Add(share.Offset)))
		equal(t, "the importer sees the block", slices.Equal(got, pattern(1, 8*mib)), true)

		ok(t, live[0].Unpin(), share.Close(), share.Close(), second(p.Compact()))
		equal(t, "layout", p.Layout(), "U4 U8 U6 F14")
		for i, b := range live {
			ok(t, intact(m, b, uint64(i)))
		}
	})
}

func TestTrimAndRegrowth(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		p, live := arrange(t, m, eager, "U4 F40 U4 F8")
		at := must(live[1].Addr())
		equal(t, "freed", must(p.Trim()), 48*mib)
		equal(t, "layout", p.Layout(), "U4 H40 U4")
		equal(t, "ledger", used(m, 0), 8*mib)
		equal(t, "address", must(live[1].Addr()), at)
		must(p.Alloc(5 * mib))
		equal(t, "layout", p.Layout(), "U4 U5 F1 H34 U4")
		ok(t, p.Free(live[1]))
		must(p.Alloc(39 * mib))
		equal(t, "layout", p.Layout(), "U4 U5 U39")
		ok(t, intact(m, live[0], 0))
	})
}

func TestBestFitAndSplitting(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		p, _ := arrange(t, m, eager, "F8 U4 F6 U4 F6")
		must(p.Alloc(5 * mib))
		equal(t, "the lowest of the smallest", p.Layout(), "F8 U4 U5 F1 U4 F6")
		must(p.Alloc(6*mib - 300))
		equal(t, "a rest of 256 bytes is not split off", p.Layout(), "F8 U4 U5 F1 U4 U6")
		a, b := must(p.Alloc(1)), must(p.Alloc(2*mib))
		equal(t, "small requests keep apart", p.Layout(), "F8 U4 U5 F1 U4 U6")
		equal(t, "rounding", must(b.Addr())-must(a.Addr()), 256)
	})
}

func TestPoolBadInput(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		p, _ := arrange(t, m, eager, "U4 F6")
		freed := must(p.Alloc(6 * mib))
		ok(t, p.Free(freed))
		must(p.Alloc(6 * mib))
		foreign := must(must(m.NewPool(eager)).Alloc(1))
		ok(t, m.Ledger().SetLimit(0, 40*mib))
		before := p.Stats()

		is(t, "double free, after reuse", p.Free(freed), gpu.ErrInvalid)
		is(t, "address of a freed block", second(freed.Addr()), gpu.ErrInvalid)
		is(t, "foreign block", p.Free(foreign), gpu.ErrInvalid)
		is(t, "zero block", p.Free(gpu.Block{}), gpu.ErrInvalid)
		is(t, "pinning the zero block", second(gpu.Block{}.Pin()), gpu.ErrInvalid)
		for _, size := range []int64{0, -1, math.MaxInt64} {
			is(t, "bad size", second(p.Alloc(size)), gpu.ErrInvalid)
		}
		is(t, "overflowing batch", second(p.Check([]int64{mib * gib * 64, mib * gib * 64})), gpu.ErrInvalid)
		is(t, "beyond the device", second(p.Alloc(5*gib)), gpu.ErrOutOfMemory)
		is(t, "negative option", second(m.NewPool(gpu.PoolOptions{SmallSize: -1})), gpu.ErrInvalid)
		_, _, err := p.AllocBatch([]int64{20 * mib, 1, 20 * mib})
		is(t, "batch beyond the limit", err, gpu.ErrOutOfMemory)

		equal(t, "stats", p.Stats(), before)
		equal(t, "layout", p.Layout(), "U4 U6")
		equal(t, "ledger", used(m, 0), 12*mib)
		ok(t, p.Close(), p.Close())
		is(t, "closed pool", second(p.Alloc(1)), gpu.ErrInvalid)
	})
}

func TestConcurrentRandomUse(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		const limit = 16 * mib
		ok(t, m.Ledger().SetLimit(0, limit))
		p := must(m.NewPool(gpu.PoolOptions{SmallSize: 4096, Compact: true, DryRun: true}))
		type tally struct{ refused, moved, trimmed int64 }
		worker := func(id uint64, seen *tally) error {
			rng := rand.New(rand.NewPCG(id, 1))
			var blocks []gpu.Block
			var seeds []uint64
			drop := func(i int) error {
				err := errors.Join(intact(m, blocks[i], seeds[i]), p.Free(blocks[i]))
				blocks, seeds = slices.Delete(blocks, i, i+1), slices.Delete(seeds, i, i+1)
				return err
			}
			for range 300 {
				var err error
				switch n := rng.IntN(20); {
				case n == 0:
					var c gpu.Compaction
					c, err = p.Compact()
					seen.moved += c.Bytes
				case n == 1:
					p.Layout()
				case n == 2:
					seen.trimmed += must(p.Trim())
				case n < 12 && len(blocks) > 0:
					err = drop(rng.IntN(len(blocks)))
				default:
					var batch []gpu.Block
					batch, _, err = p.AllocBatch([]int64{1 + rng.Int64N(8192), 1 + rng.Int64N(1<<(12+rng.IntN(11)))})
					if errors.Is(err, gpu.ErrOutOfMemory) {
						seen.refused, err = seen.refused+1, nil
					}
					for _, b := range batch {
						blocks, seeds = append(blocks, b), append(seeds, rng.Uint64())
						err = errors.Join(err, fill(m, b, seeds[len(seeds)-1]))
					}
				}
				if err != nil {
					return err
				}
			}
			for len(blocks) > 0 {
				if err := drop(0); err != nil {
					return err
				}
			}
			_, err := p.Compact()
			seen.trimmed += must(p.Trim())
			return err
		}
		var wg sync.WaitGroup
		var tallies [4]tally
		errs := make([]error, len(tallies))
		for i := range tallies {
			wg.Go(func() { errs[i] = worker(uint64(i), &tallies[i]) })
		}
		wg.Wait()
		ok(t, errs...)
		var all tally
		for _, s := range tallies {
			all = tally{all.refused + s.refused, all.moved + s.moved, all.trimmed + s.trimmed}
		}
		if min(all.refused, all.moved, all.trimmed) == 0 {
			t.Errorf("the run was too easy: %+v", all)
		}
		if u := must(m.Ledger().Usage(0)); u.Peak > limit || u.Used != 0 {
			t.Errorf("ledger at the end: %+v", u)
		}
		equal(t, "layout", p.Layout(), "")
	})
}

func TestCachedAllocationIsFree(t *testing.T) {
	s := gputest.NewStandIn(t, gputest.Options{})
	m := must(gpu.NewManager(s.Open(t, 0), nil))
	p, _ := arrange(t, m, eager, "F40 U8 F20")
	calls := s.Calls()
	equal(t, "heap allocations", testing.AllocsPerRun(100, func() { _ = p.Free(must(p.Alloc(5 * mib))) }), 0)
	equal(t, "driver calls", s.Calls(), calls)
	ok(t, m.Close())
}
