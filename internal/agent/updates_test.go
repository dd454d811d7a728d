package agent_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distattr/distattrd/client"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// train has a worker on each of two ranks write the number of its step into a
// and then b, until stop is called. They meet between steps, and rank 1 dawdles.
func train(n *node) (stop func()) {
	workers := []*worker{n.attachRank(0, current), n.attachRank(1, current)}
	var stopped atomic.Bool
	var running sync.WaitGroup
	begun := make(chan struct{})
	running.Go(func() {
		for step := int64(1); !stopped.Load(); step++ {
			var stepping sync.WaitGroup
			for rank, w := range workers {
				stepping.Go(func() {
					time.Sleep(time.Duration(rank) * 20 * time.Millisecond)
					must(0, w.Updating(func() error {
						w.set("a", step, step)
						time.Sleep(5 * time.Millisecond)
						w.set("b", step, step)
						return nil
					}))
				})
			}
			stepping.Wait()
			if step == 1 {
				close(begun)
			}
		}
	})
	<-begun
	return func() {
		stopped.Store(true)
		running.Wait()
	}
}

func TestACopyHasWholeStepsOfAllRanks(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	n.startWith(n.lending(n.member(0)))
	n.startWith(n.lending(n.member(1)))
	n.ready()
	stop := train(n)
	defer stop()
	n.heardOfWorkers()
	for i := range 8 {
		label := fmt.Sprint("s", i)
		must(n.Client.Save(n.ctx, "m", label))
		saved := n.merged(filepath.Join(n.SaveDir, label))
		if all := slices.Concat(saved["a"], saved["b"]); slices.Min(all) != slices.Max(all) {
			t.Fatalf("save %d has %v", i, saved)
		}
	}
	n.push("[_, tp]", 8)
	w := n.attach(client.AttachOptions{Version: 2})
	step := w.get("a", 1)[0]
	w.has("b", step, step)
	n.attachRank(0, current).has("a", step, step)
}

func TestAnUnfinishedUpdateIsNotCopied(t *testing.T) {
	for name, interrupt := range map[string]func(w *worker) error{
		"an error": func(*worker) error { return errors.New("no") },
		"a death":  func(w *worker) error { w.close(); return nil },
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, "host")
			n.push("[tp, _]", 8)
			n.start()
			w := n.attach(current)
			_ = w.Updating(func() error { return interrupt(w) })
			w.close()
			n.eventually("torn", func(s *pb.GetStatusResponse) bool { return slices.Equal(s.Agents[0].Report.GetTornRanks(), []int32{1}) })
			if _, err := n.Client.Save(n.ctx, "m", "x"); err == nil || !strings.Contains(err.Error(), "never finished it") {
				t.Errorf("save gave %v", err)
			}
			n.push("[_, tp]", 8)
			n.refused("never finished it")

			w = n.attach(current)
			if !w.Torn {
				t.Error("the next worker is not told")
			}
			must(0, w.Updating(func() error { w.set("b", 5, 6); return nil }))
			n.attach(client.AttachOptions{Version: 2}).has("b", 11, 6)
			must(0, w.Updating(func() error { return nil }))
			if !w.Superseded() {
				t.Error("the old worker is not told that the job has moved on")
			}
		})
	}
}

func TestAnUpdateThatNeverEnds(t *testing.T) {
	t.Parallel()
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	n.startWith(n.member(0, 1))
	w := n.attach(current)
	n.heardOfWorkers()
	must(0, w.Updating(func() error {
		if _, err := n.Client.Save(n.ctx, "m", "x"); err == nil || !strings.Contains(err.Error(), "rank 1 has been inside one update") {
			t.Errorf("save gave %v", err)
		}
		return nil
	}))
	must(n.Client.Save(n.ctx, "m", "x"))
}

func TestWorkersAreNotHeldForAServerThatIsAway(t *testing.T) {
	t.Parallel()
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	n.startWith(n.member(0, 1))
	slow, other := n.attach(current), n.attachRank(0, current)
	n.push("[_, tp]", 8)
	n.ready()
	must(0, slow.Updating(func() error {
		// The round that this request starts waits for the update, with the gate closed.
		go func() {
			if a, err := client.Attach(n.ctx, "m", 0, &client.AttachOptions{Version: 2, SocketDir: n.SocketDir}); err == nil {
				must(0, a.Close())
			}
		}()
		for must(n.Client.WeightsService().WaitJob(n.ctx, &pb.WaitJobRequest{Name: "m"})).Job.Round.GetPhase() != "survey" {
			time.Sleep(time.Millisecond)
		}
		n.stopServer()
		return nil
	}))
	for range 2 {
		must(0, other.Updating(func() error { return nil }))
	}
	must(0, slow.Updating(func() error { slow.set("b", 5, 6); return nil }))
	n.attach(current).has("b", 5, 6)
	n.startServer()
	n.attach(client.AttachOptions{Version: 2}).has("b", 11, 6)
}

func TestRanksAtDifferentStepsAreNotCopied(t *testing.T) {
	t.Parallel()
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	n.startWith(n.member(0))
	n.startWith(n.member(1))
	step := func(workers ...*worker) {
		for _, w := range workers {
			must(0, w.Updating(func() error { return nil }))
		}
	}
	fast, slow := n.attachRank(0, current), n.attachRank(1, current)
	n.heardOfWorkers()
	step(fast, slow, fast)
	_, err := n.Client.Save(n.ctx, "m", "x")
	n.fails(err, "rank 1 is still at update 1, and other ranks are at 2")
	step(slow)
	must(n.Client.Save(n.ctx, "m", "x"))

	// An update that is made again after a failure is still one step.
	step(fast)
	n.fails(slow.Updating(func() error { return errors.New("no room") }), "no room")
	_, err = n.Client.Save(n.ctx, "m", "again")
	n.fails(err, "ranks 1 began an update and never finished it")
	step(slow)
	must(n.Client.Save(n.ctx, "m", "again"))

	// How far an earlier run got says nothing of this one.
	fast.close()
	slow.close()
	n.eventually("detached", func(*pb.GetStatusResponse) bool { return !n.anyAttached() })
	step(n.attachRank(0, current), n.attachRank(1, current))
	n.heardOfWorkers()
	must(n.Client.Save(n.ctx, "m", "y"))
}

// A round leaves out the pause if no report tells of a worker, but reports can be late.
func TestWorkersThatTheServerHasNotHeardOfAreNotCopiedAtDifferentSteps(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	n.TTL = time.Minute
	n.start()
	fast, slow := n.attachRank(0, current), n.attachRank(1, current)
	for _, w := range []*worker{fast, slow, fast} {
		must(0, w.Updating(func() error { return nil }))
	}
	// Only a change or a heartbeat makes the agent report again.
	time.Sleep(500 * time.Millisecond)
	late := n.job().Agents[0]
	late.Report.Member.Attached = false
	must(n.Client.Service().Report(n.ctx, &pb.ReportRequest{Name: "m", Agent: late.Id, Report: late.Report}))
	_, err := n.Client.Save(n.ctx, "m", "x")
	n.fails(err, "try again")
	must(0, slow.Updating(func() error { return nil }))
	must(n.Client.Save(n.ctx, "m", "x"))
}
