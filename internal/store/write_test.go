package store

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestLifecycle(t *testing.T) {
	t.Parallel()
	s, ctx := newStore(t), t.Context()
	wantErr(t, errOf(s.Head(ctx, "m")), ErrNotFound, `no program "m"`)

	large := noise(1, 2*pieceBytes+17)
	commit(t, s, "m", large, []byte("one"), nil, large)
	staged := content([]byte("two"))
	staged.Inactive = true
	if out := must(s.Commit(ctx, Write{Name: "m", IfVersion: new(int64(1))}, staged)); out.Version != 2 || out.Active != 1 {
		t.Fatalf("inactive commit: %+v", out)
	}
	wantBlobs(t, peer(t, s, nil), "m", 1, large, []byte("one"), nil, large)
	if n := count(t, s, s.keys.pins()); n != 0 {
		t.Errorf("%d pins outlive their commits", n)
	}

	_, err := s.Commit(ctx, Write{Name: "m", IfVersion: new(int64(1))}, staged)
	wantErr(t, err, ErrConflict, "version 1 is not the latest (2)")
	wantErr(t, errOf(s.Activate(ctx, Write{Name: "m"}, 3)), ErrNotFound, "the latest is 2")
	must(s.Activate(ctx, Write{Name: "m"}, 2))
	if h := must(s.Head(ctx, "m")); h.Active != 2 || h.Latest != 2 {
		t.Fatalf("after activating: %+v", h)
	}
	if list, more, _ := s.History(ctx, must(s.Head(ctx, "m")), 0, 1); len(list) != 1 || list[0].Version != 2 || !more {
		t.Fatalf("first page of history: %+v, more %v", list, more)
	}
	if list, more, _ := s.History(ctx, must(s.Head(ctx, "m")), 2, 1); len(list) != 1 || list[0].Version != 1 || more {
		t.Fatalf("second page of history: %+v, more %v", list, more)
	}

	commit(t, s, "m.other", []byte("x"))
	must(s.Delete(ctx, Write{Name: "m"}, false))
	wantErr(t, errOf(s.Manifest(ctx, "m", 1)), ErrNotFound, "deleted")
	if heads, _, _ := s.List(ctx, "", 10); len(heads) != 1 || heads[0].Name != "m.other" {
		t.Fatalf("after deleting m: %+v", heads)
	}
	if out := must(s.Commit(ctx, Write{Name: "m", IfVersion: new(int64(0))}, content())); out.Version != 3 {
		t.Fatalf("version %d was reused after a delete", out.Version)
	}
}

func TestNamesStayUnderTheirPrefix(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	for _, bad := range []string{"", "a/b", "../x", ".", "a\n", "a\x00", "a b", "é", strings.Repeat("x", 129)} {
		wantErr(t, errOf(s.Commit(t.Context(), Write{Name: bad}, content())), ErrInvalid, "program name")
		wantErr(t, s.Claim(t.Context(), "m", Agent{ID: bad, Ranks: []int64{0}}, pinTTL), ErrInvalid, "agent id")
		if bad != "" {
			wantErr(t, errOf(s.Commit(t.Context(), Write{Name: "m", RequestID: bad}, content())), ErrInvalid, "request id")
		}
	}
	if n := count(t, s, s.opts.Root); n != 1 {
		t.Errorf("%d keys after only refusals, want the format alone", n)
	}
}

func TestRacingWriters(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	stores := []*Store{s, peer(t, s, nil), peer(t, s, nil)}
	for round := range int64(3) {
		var wg sync.WaitGroup
		var winners, winner atomic.Int64
		size := 100 + int(round)*pieceBytes
		for i := range 6 {
			wg.Go(func() {
				_, err := stores[i%3].Commit(t.Context(), Write{Name: "m", IfVersion: &round},
					content(noise(byte(i), size), []byte{byte(i)}))
				if err == nil {
					winners.Add(1)
					winner.Store(int64(i))
				} else if e, _ := errors.AsType[*Error](err); !errors.Is(err, ErrConflict) || e.Latest != round+1 {
					t.Errorf("loser got %v", err)
				}
			})
		}
		wg.Wait()
		if winners.Load() != 1 {
			t.Fatalf("%d winners", winners.Load())
		}
		wantBlobs(t, s, "m", round+1, noise(byte(winner.Load()), size), []byte{byte(winner.Load())})
	}
}

func TestUnconditionalWritersAllLand(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	stores := []*Store{s, peer(t, s, nil), peer(t, s, nil)}
	var wg sync.WaitGroup
	for i := range 30 {
		wg.Go(func() {
			own := fmt.Append(nil, i)
			out, err := stores[i%3].Commit(t.Context(), Write{Name: "m"}, content([]byte("shared"), own))
			if err != nil {
				t.Error(err)
			} else if got, err := load(t.Context(), s, "m", out.Version); err != nil || !bytes.Equal(got[1], own) {
				t.Errorf("writer %d was given version %d, which holds %q (%v)", i, out.Version, got, err)
			}
		})
	}
	wg.Wait()
	if h := must(s.Head(t.Context(), "m")); h.Latest != 30 {
		t.Errorf("latest is %d after 30 commits", h.Latest)
	}
}

func TestUnknownOutcomes(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name    string
		applied bool
		answer  error
		want    error
	}{
		{"applied but timed out", true, rpctypes.ErrTimeout, nil},
		{"lost and timed out", false, rpctypes.ErrTimeoutDueToLeaderFail, nil},
		{"applied but called full", true, rpctypes.ErrNoSpace, nil},
		{"refused as full", false, rpctypes.ErrNoSpace, ErrFull},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newStore(t)
			var struck atomic.Bool
			flaky := peer(t, s, func(op clientv3.Op, send func() error) error {
				if !touches(op, "/heads/") || struck.Swap(true) {
					return send()
				}
				if c.applied {
					must(0, send())
				}
				return c.answer
			})
			w := Write{Name: "m", RequestID: "r1", Fingerprint: "a", IfVersion: new(int64(0))}
			if out, err := flaky.Commit(t.Context(), w, content([]byte("x"))); !errors.Is(err, c.want) || err == nil && out.Version != 1 {
				t.Fatalf("got %+v, %v; want error %v", out, err, c.want)
			}
			if out := must(s.Commit(t.Context(), w, content([]byte("x")))); out.Version != 1 || must(s.Head(t.Context(), "m")).Latest != 1 {
				t.Fatalf("the repeat gave %+v", out)
			}
			w.Fingerprint = "b"
			wantErr(t, errOf(s.Commit(t.Context(), w, content())), ErrInvalid, "already used")
		})
	}
}

func TestStoredBlobIsNotWrittenAgain(t *testing.T) {
	t.Parallel()
	s, graph := newStore(t), noise(1, 2*pieceBytes)
	commit(t, s, "a", graph, []byte("1"))
	other := peer(t, s, func(op clientv3.Op, send func() error) error {
		if touches(op, refOf(graph).Digest+"/0") {
			t.Error("a piece of the shared blob was written again")
		}
		return send()
	})
	commit(t, other, "b", graph, []byte("2"))
	wantBlobs(t, s, "b", 1, graph, []byte("2"))
}

func TestDamagedPieceIsCaughtAndMended(t *testing.T) {
	t.Parallel()
	s, ctx, graph := newStore(t), t.Context(), noise(1, pieceBytes+5)
	commit(t, s, "m", graph)
	key := s.keys.piece(refOf(graph).Digest, 1)
	for _, damage := range []clientv3.Op{
		clientv3.OpPut(key, "junk"),
		clientv3.OpPut(key, string(compressor().EncodeAll([]byte("wrong"), nil))),
		clientv3.OpPut(key, string(compressor().EncodeAll(make([]byte, 64<<20), nil))),
		clientv3.OpDelete(key),
	} {
		must(s.do(ctx, damage))
		wantErr(t, errOf(load(ctx, s, "m", 1)), ErrDamaged, `program "m", version 1`)
		commit(t, s, "m", graph)
		wantBlobs(t, s, "m", 1, graph)
	}
}

func TestHeadChangedByHand(t *testing.T) {
	t.Parallel()
	s, ctx := newStore(t), t.Context()
	commit(t, s, "fine")
	commit(t, s, "m", []byte("1"))
	commit(t, s, "m", []byte("2"))
	key := s.keys.head("m")
	edited := strings.Replace(must(s.Head(ctx, "m")).encode(), `"active":2`, `"active":1`, 1)
	for _, damage := range []clientv3.Op{clientv3.OpPut(key, edited), clientv3.OpPut(key, "{"), clientv3.OpDelete(key)} {
		must(s.do(ctx, damage))
		wantErr(t, errOf(s.Head(ctx, "m")), ErrDamaged, "distattrd repair m")
		wantErr(t, errOf(s.Commit(ctx, Write{Name: "m"}, content())), ErrDamaged, "distattrd repair m")
		eventually(t, "watchers see the damage", func() bool { return s.Sight("m").Damage != nil })
		commit(t, s, "fine")
		if heads, _, err := s.List(ctx, "", 10); err != nil || heads[0].Damage != nil {
			t.Fatalf("listing: %+v, %v", heads, err)
		}
		must(s.Repair(ctx, Write{Name: "m"}, RepairOptions{Active: 1}))
		if h := must(s.Head(ctx, "m")); h.Latest != 2 || h.Active != 1 {
			t.Fatalf("repaired to %+v", h)
		}
	}

	// An old head put back has a good checksum, but must not overwrite version 3.
	old := must(s.Head(ctx, "m")).encode()
	commit(t, s, "m", []byte("3"))
	must(s.do(ctx, clientv3.OpPut(key, old)))
	wantErr(t, errOf(s.Commit(ctx, Write{Name: "m"}, content())), ErrDamaged, "does not know")
	must(s.Repair(ctx, Write{Name: "m"}, RepairOptions{}))
	if v := commit(t, s, "m"); v != 4 {
		t.Errorf("version %d follows the repair", v)
	}
}

func TestNewerFormatIsRefused(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	must(s.do(t.Context(), clientv3.OpPut(s.keys.format(), "2")))
	wantErr(t, errOf(Open(t.Context(), s.etcd, s.opts)), ErrFormat, "run a newer distattrd")
	wantErr(t, errOf(s.Commit(t.Context(), Write{Name: "m"}, content())), ErrFormat, "format 2")
	eventually(t, "not ready", func() bool { return errors.Is(s.Ready(), ErrFormat) })
}
