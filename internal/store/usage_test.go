package store

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

func reportOf(bytes int) []byte { return fmt.Appendf(nil, "%q", strings.Repeat("x", bytes)) }

func TestReportsNeedAProgram(t *testing.T) {
	t.Parallel()
	s, ctx, a := newStore(t), t.Context(), Agent{ID: "a", Ranks: []int64{0}}
	must(0, s.Claim(ctx, "m", a, time.Minute))
	wantErr(t, errOf(s.Report(ctx, "m", "a", nil, reportOf(1))), ErrNotFound, `no program "m"`)
	wantErr(t, errOf(s.SwapJob(ctx, "m", 0, 0, []byte("{}"))), ErrNotFound, `no program "m"`)
	commit(t, s, "m")

	// Damage does not silence agents.
	must(s.do(ctx, clientv3.OpDelete(s.keys.head("m"))))
	must(s.Report(ctx, "m", "a", nil, reportOf(1)))

	// A delete comes between a report's check and its write.
	racing := peer(t, s, func(op clientv3.Op, send func() error) error {
		if touches(op, "/reports/") {
			must(s.Delete(ctx, Write{Name: "m"}, true))
		}
		return send()
	})
	wantErr(t, errOf(racing.Report(ctx, "m", "a", nil, reportOf(2))), ErrNotFound, "was deleted")
	wantErr(t, errOf(s.Report(ctx, "m", "a", nil, reportOf(1))), ErrNotFound, "was deleted")
	if n := count(t, s, s.keys.allReports()); n != 0 {
		t.Errorf("%d reports outlive the program", n)
	}
}

// crowd has new agents claim and report until that is refused, or limit have done so.
func crowd(t *testing.T, s *Store, name string, limit int, release bool) error {
	for i := range limit {
		a := Agent{ID: fmt.Sprint("a", i), Ranks: []int64{int64(i)}}
		if err := s.Claim(t.Context(), name, a, time.Hour); err != nil {
			return err
		}
		if _, err := s.Report(t.Context(), name, a.ID, nil, reportOf(10<<10)); err != nil {
			return err
		}
		if release {
			must(0, s.Release(t.Context(), name, a.ID))
		}
	}
	return nil
}

func TestAgentsAreBounded(t *testing.T) {
	t.Parallel()
	const limit = 400 << 10
	s, ctx := open(t, dial(t, sharedEndpoint), Options{Root: "/" + NewID(), AgentBytes: limit}), t.Context()
	for _, name := range []string{"dead", "a", "b", "c"} {
		commit(t, s, name)
	}
	// Dead reports make way, however many there are.
	must(0, crowd(t, s, "dead", 50, true))
	wantErr(t, crowd(t, s, "a", 50, false), ErrTooLarge, `of program "a"`)
	eventually(t, "the dead reports have made way", func() bool { return crowd(t, s, "b", 8, false) == nil })
	wantErr(t, crowd(t, s, "c", 50, false), ErrTooLarge, "of all programs")
	wantErr(t, s.Claim(ctx, "c", Agent{ID: "wide", Ranks: ranks(100, 10000)}, time.Hour), ErrTooLarge, "over the limit")
	wantErr(t, errOf(s.SwapJob(ctx, "c", 0, 0, reportOf(100<<10))), ErrTooLarge, "over the limit")
	must(0, s.countAgentBytes(ctx))
	if s.usage.total > limit {
		t.Errorf("the agents have %d bytes", s.usage.total)
	}
	// Those who are in go on reporting.
	must(s.Report(ctx, "a", "a0", []int64{1}, reportOf(9<<10)))
}

func TestTheDefaultLimitFitsALargeJob(t *testing.T) {
	// Each of 16,384 agents has one rank, and a report several times the usual size.
	k := keys(DefaultRoot)
	a := Agent{ID: "1234567-abcdefghij", Host: strings.Repeat("h", 64), Ranks: []int64{16383}, Report: reportOf(6 << 10)}
	each := 2*weigh(k.live("llama")+a.ID, len(encode(a))) + weigh(k.rank("llama", 0), len(a.owner()))
	if 16384*each > DefaultAgentBytes/2 {
		t.Errorf("the job needs %d bytes", 16384*each)
	}
}

func TestJobsAreBounded(t *testing.T) {
	t.Parallel()
	s, ctx := newStore(t), t.Context()
	commit(t, s, "m")
	wantErr(t, errOf(s.SwapJob(ctx, "m", 0, 0, reportOf(maxJobBytes))), ErrTooLarge, "the limit is")
	for follows := range int64(maxJobs + 1) {
		_, err := s.SwapJob(ctx, "m", follows, 0, []byte("{}"))
		if errors.Is(err, ErrTooLarge) != (follows == maxJobs) {
			t.Fatalf("job %d: %v", follows, err)
		}
	}
}

func TestOldReportsOfDeadAgentsAreDropped(t *testing.T) {
	t.Parallel()
	s, ctx := newStore(t), t.Context()
	commit(t, s, "m")
	must(0, s.Claim(ctx, "m", Agent{ID: "live", Ranks: []int64{0}}, time.Hour))
	old := now().Add(-reportLife - time.Hour)
	for rank, a := range []Agent{{ID: "live", Time: old}, {ID: "recent", Time: now()}, {ID: "old", Time: old}} {
		a.Ranks = []int64{int64(rank)}
		must(s.do(ctx, clientv3.OpPut(s.keys.reports("m")+fmt.Sprint(rank), encode(a))))
	}
	must(0, s.dropDeadReports(ctx, reportLife, nil))
	if kept := must(s.scanAgents(ctx, s.keys.reports("m"), 0)).agents; len(kept) != 2 || kept[0].ID != "live" || kept[1].ID != "recent" {
		t.Errorf("kept %+v", kept)
	}
}
