package store

import (
	"errors"
	"testing"
	"time"
)

func ranks(from, to int64) (list []int64) {
	for r := from; r <= to; r++ {
		list = append(list, r)
	}
	return list
}

func TestClaims(t *testing.T) {
	t.Parallel()
	s, ctx := newStore(t), t.Context()
	commit(t, s, "m")
	commit(t, s, "other")
	a := Agent{ID: "a", Host: "node1", Ranks: ranks(250, 499)}
	must(0, s.Claim(ctx, "m", a, time.Minute))
	must(0, s.Claim(ctx, "m", a, time.Minute))
	must(0, s.Claim(ctx, "other", Agent{ID: "b", Ranks: a.Ranks}, time.Minute))

	// The overlap is in b's last batch, so its earlier ones must be undone.
	err := s.Claim(ctx, "m", Agent{ID: "b", Ranks: ranks(0, 250)}, time.Minute)
	wantErr(t, err, ErrExists, `rank 250 is claimed by agent "a" on host "node1"`)
	must(0, s.Claim(ctx, "m", Agent{ID: "c", Ranks: ranks(0, 249)}, time.Minute))

	first := must(s.Report(ctx, "m", "a", []int64{1}, []byte(`{"state": "ready"}`)))
	_, before, _ := s.getKey(ctx, s.keys.format())
	second := must(s.Report(ctx, "m", "a", []int64{1}, []byte(`{"state": "ready"}`)))
	if !first || second {
		t.Errorf("a new report changed something: %v; the same again: %v", first, second)
	}
	if kv, _, _ := s.getKey(ctx, s.keys.live("m")+"a"); kv.ModRevision > before {
		t.Error("an unchanged report was written")
	}

	must(0, s.Release(ctx, "m", "a"))
	_, err = s.Report(ctx, "m", "a", nil, nil)
	wantErr(t, err, ErrNotFound, "claim the ranks again")
	if got := must(s.Agents(ctx, "m")); len(got) != 2 || !got[0].Live || got[1].Live || string(got[1].Report) != `{"state":"ready"}` {
		t.Errorf("after a release: %+v", got)
	}
	must(0, s.Claim(ctx, "m", Agent{ID: "d", Ranks: a.Ranks}, time.Minute))
	if got := must(s.Agents(ctx, "m")); len(got) != 2 || got[1].ID != "d" {
		t.Errorf("after a successor's claim: %+v", got)
	}
}

func TestClaimExpires(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	commit(t, s, "m")
	must(0, s.Claim(t.Context(), "m", Agent{ID: "a", Ranks: []int64{0}}, 2*time.Second))
	eventually(t, "the silent agent's rank is free", func() bool {
		err := s.Claim(t.Context(), "m", Agent{ID: "b", Ranks: []int64{0}}, time.Minute)
		if err != nil && !errors.Is(err, ErrExists) {
			t.Fatal(err)
		}
		return err == nil
	})
	_, err := s.Report(t.Context(), "m", "a", nil, nil)
	wantErr(t, err, ErrNotFound, "expired")
}
