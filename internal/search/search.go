// Package search finds the fastest plan that fits.
//
// On one mesh, package inmesh proposes layouts. Given only a number of devices, the search profiles a few
// splits of a layer among them, and estimates from those every way to add stages, replicas and recomputation.
// Either way, each proposal that is taken seriously becomes a plan file, and is planned in full.
//
// Work goes in waves. What a wave holds depends only on the waves before it, never on the cores or the clock.
package search

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/inmesh"
	"github.com/distattr/distattrd/internal/pass/simulate"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/mesh"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A Planner runs the passes on one graph. It is safe for concurrent use.
type Planner interface {
	// Read checks a plan file.
	Read(*budget.Meter, *distattrv1.Spec) (*planfile.File, error)
	// Open runs the passes before propagation.
	Open(*budget.Meter, *planfile.File) (inmesh.Input, error)
	// Try runs them all. Unless timed is nil, it puts the step there, with its events.
	Try(work *budget.Meter, file *planfile.File, timed *simulate.Result) (*frozen.Plan, error)
	// Evaluate plans files just as a user would.
	Evaluate(context.Context, ...*distattrv1.Spec) ([]*distattrv1.Candidate, error)
}

// An Input says what to search for.
type Input struct {
	Planner Planner
	Graph   *flat.Graph
	Batch   Batch
	Spec    *distattrv1.Spec
	// Mesh is the program's own, or the zero Mesh.
	Mesh mesh.Mesh
	// The rest is as in plan.SearchOptions.
	Devices    int
	Throughput bool
	Top        int
	Progress   func(planned int, best *distattrv1.Candidate)
}

// A Batch is the dim of an input that counts a microbatch's sequences.
type Batch struct {
	// Input is -1 if there is none.
	Input int32
	Dim   int
	// Symbolic says that dims.batch gives its size.
	Symbolic bool
}

// MaxTop is the most candidates that a search shows.
const MaxTop = 100

const defaultTop = 5

// A searcher holds the trials so far.
type searcher struct {
	*job
	ctx context.Context
	// isShown says that the user is to see the plans of its sketches.
	isShown bool

	mutex sync.Mutex
	// trials finds each by its plan file's text.
	trials map[string]*trial
	best   *trial
	// troubles holds the warnings that came up, in any order.
	troubles []string
	// dropped counts those that were planned, and are no candidates.
	dropped int
}

func newSearcher(ctx context.Context, j *job) *searcher {
	return &searcher{job: j, ctx: ctx, trials: map[string]*trial{}}
}

// Run searches. If ctx ends after some plan has been made, it returns the best so far with the context's error.
func Run(ctx context.Context, in Input) (*distattrv1.SearchResult, error) {
	switch {
	case in.Devices < 0 || in.Devices > mesh.MaxSize:
		return nil, fmt.Errorf("a search takes 1 to %d devices, not %d", mesh.MaxSize, in.Devices)
	case in.Top < 0 || in.Top > MaxTop:
		return nil, fmt.Errorf("a search shows 1 to %d candidates, not %d", MaxTop, in.Top)
	case len(in.Graph.Ops) == 0:
		return nil, errors.New("a search needs a model with ops to time; give a graph or a config.json")
	}
	in.Top = cmp.Or(in.Top, defaultTop)
	j, err := readJob(ctx, in)
	if err != nil {
		return nil, err
	}
	s := newSearcher(ctx, j)
	if j.mesh.IsZero() {
		err = s.chooseMesh(in.Devices)
	} else {
		err = s.useMesh()
	}
	if err == nil && j.growsBatch() {
		err = s.fillMemory()
	}
	return s.conclude(err)
}

// metered runs some work that keeps nothing large, under a meter of its own.
func (s *searcher) metered(do func(*budget.Meter) error) (err error) {
	ctx, release := budget.Scope(s.ctx)
	defer release()
	work := budget.Open(ctx)
	defer work.Close(&err)
	work.Check()
	return do(work)
}

// stops reports whether an error ends the search. Any other only rules out one candidate.
func (s *searcher) stops(err error) bool {
	return err != nil && (budget.Exceeded(err) || s.ctx.Err() != nil || errors.Is(err, ErrInternal))
}

// ifStopping returns an error only if it ends the search.
func (s *searcher) ifStopping(err error) error {
	if s.stops(err) {
		return err
	}
	return nil
}

// warnUnlessStopping returns an error that ends the search, and makes a warning of any other.
func (s *searcher) warnUnlessStopping(what string, err error) error {
	if err == nil || s.stops(err) {
		return err
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.troubles = appendNew(s.troubles, what+": "+brief.Error(err).Error())
	return nil
}

// ErrInternal is wrapped by an error that is the search's own fault.
var ErrInternal = errors.New("internal error in the search")

// wave calls do for each item, on all cores, and returns the results in order.
func wave[T, R any](items []T, do func(T) (R, error)) ([]R, error) {
	results, failures := make([]R, len(items)), make([]error, len(items))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, item := range items {
		group.Go(func() error {
			// A panic here could not be recovered by the caller, and would end a server.
			defer func() {
				if p := recover(); p != nil {
					failures[i] = fmt.Errorf("%w: %v", ErrInternal, p)
				}
			}()
			results[i], failures[i] = do(item)
			return nil
		})
	}
	return results, cmp.Or(append(failures, group.Wait())...)
}
