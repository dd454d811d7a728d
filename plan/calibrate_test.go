package plan

import (
	"bufio"
	"encoding/json"
	"flag"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/pass/simulate"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/sharded"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file fits the time model's constants to published runs, for `make calibrate`. It plans each run once, and
// simulates it again under other constants.

var (
	calibration = flag.String("calibrate", "", "a folder with runs.jsonl, and with the files that bench/predict.py kept for it")
	folds       = flag.Int("folds", 4, "into how many parts the runs are split, each to be predicted from the others")
)

// A constant is one that is fitted. It starts from a prior, which it keeps unless the runs say otherwise.
type constant struct {
	name  string
	prior float64
	// spread is by how much its logarithm is expected to differ from the prior's.
	spread float64
	// in returns where a plan file has it, or nil.
	in func(*planfile.File) *float64
}

func constants() (all []constant) {
	type (
		cluster   = *cost.Cluster
		framework = *cost.Framework
	)
	ofClusters := func(gpus, name string, prior, spread float64, field func(cluster) *float64) {
		all = append(all, constant{strings.TrimSpace(gpus + " " + name), prior, spread, func(f *planfile.File) *float64 {
			if gpus != "" && !strings.Contains(gpus, f.Cluster.GPU) {
				return nil
			}
			return field(f.Cluster)
		}})
	}
	ofFrameworks := func(names, name string, prior, spread float64, field func(framework) *float64) {
		all = append(all, constant{names + " " + name, prior, spread, func(f *planfile.File) *float64 {
			if !slices.Contains(strings.Split(names, ","), f.Framework.Name) {
				return nil
			}
			return field(&f.Framework)
		}})
	}
	// A step's products reach about 85% of the best that one has. Least is known of the newest GPU.
	for _, g := range []struct {
		names                   string
		best, attention, spread float64
	}{{"A100", 271.0 / 312, 0.6, 0.05}, {"H100,H200", 795.0 / 989, 0.33, 0.05}, {"B200", 1745.0 / 2250, 0.3, 0.15}} {
		ofClusters(g.names, "product_efficiency", 0.85*g.best, g.spread, func(c cluster) *float64 { return &c.ProductEfficiency })
		ofClusters(g.names, "attention_efficiency", g.attention, g.spread, func(c cluster) *float64 { return &c.AttentionEfficiency })
	}
	ofClusters("", "product_ramp", 15e-6, 0.7, func(c cluster) *float64 { return &c.ProductRamp })
	ofClusters("", "contention", 0.13, 0.7, func(c cluster) *float64 { return &c.Contention })
	ofClusters("", "congestion", 0.2, 1.5, func(c cluster) *float64 { return &c.Congestion })
	ofFrameworks("megatron", "attention_speed", 1.7, 0.3, func(w framework) *float64 { return &w.AttentionSpeed })
	ofFrameworks("composer", "attention_speed", 0.6, 0.3, func(w framework) *float64 { return &w.AttentionSpeed })
	ofFrameworks("megatron", "hiding", 0.7, 0.15, func(w framework) *float64 { return &w.Hiding })
	ofFrameworks("nanotron,torchtitan", "hiding", 0.4, 0.5, func(w framework) *float64 { return &w.Hiding })
	for _, name := range []string{"megatron", "torchtitan", "composer", "megatron-deepspeed", "nanotron"} {
		ofFrameworks(name, "memory_speed", 0.7, 0.25, func(w framework) *float64 { return &w.MemorySpeed })
	}
	// The host never held up the other frameworks' runs, so those say nothing of it.
	for _, name := range []string{"megatron-deepspeed", "nanotron"} {
		ofFrameworks(name, "kernel_time", 40e-6, 2.5, func(w framework) *float64 { return &w.KernelTime })
		ofFrameworks(name, "collective_time", 100e-6, 2.5, func(w framework) *float64 { return &w.CollectiveTime })
		ofFrameworks(name, "skew", 30e-6, 2.5, func(w framework) *float64 { return &w.Skew })
		ofFrameworks(name, "step_time", 10e-3, 2.5, func(w framework) *float64 { return &w.StepTime })
	}
	return all
}

// A measuredRun is a row of the runs, with its program.
type measuredRun struct {
	ID, Set, Unit, Status string
	Trusted               bool    `json:"time_trusted"`
	Seconds               float64 `json:"step_s"`
	PeakGiB               float64 `json:"peak_gib"`

	row, fold int
	framework string
	input     simulate.Input
	// stages has the memory with no slack and no workspace.
	stages []*distattrv1.Stage
	// A step's time is worked out as it is planned. These are the routes with no congestion, and with 1.
	free, congested []sharded.Route
}

func readRuns(t *testing.T) (runs []*measuredRun) {
	t.Helper()
	file, err := os.Open(filepath.Join(*calibration, "runs.jsonl"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	// Units are dealt to the folds in turn: in each set, those that were timed and then the rest.
	timed, others := map[string][]string{}, map[string][]string{}
	for lines, row := bufio.NewScanner(file), 0; lines.Scan(); row++ {
		run := &measuredRun{row: row}
		if err := json.Unmarshal(lines.Bytes(), run); err != nil {
			t.Fatal(err)
		}
		if run.Status != "ok" {
			continue
		}
		units := others
		if run.Trusted {
			units = timed
		}
		if !slices.Contains(units[run.Set], run.Unit) {
			units[run.Set] = append(units[run.Set], run.Unit)
		}
		runs = append(runs, run)
	}
	for _, run := range runs {
		run.fold = slices.Index(slices.Concat(timed[run.Set], others[run.Set]), run.Unit) % *folds
	}
	return runs
}

func (r *measuredRun) load(t *testing.T) error {
	folder := filepath.Join(*calibration, strconv.Itoa(r.row))
	spec, err := ReadSpec(filepath.Join(folder, "plan.json"))
	if err != nil {
		return err
	}
	model, err := format.ReadFileFor(filepath.Join(folder, "config.json"), spec)
	if err != nil {
		return err
	}
	g, err := Prepare(model)
	if err != nil {
		return err
	}
	spec.Framework.Slack, spec.Framework.Workspace = new(0.0), "0"
	for congestion, routes := range []*[]sharded.Route{&r.free, &r.congested} {
		spec.Cluster.Congestion = new(float64(congestion))
		p, err := g.Plan(t.Context(), spec)
		if err != nil {
			return err
		}
		r.stages, r.framework = p.Summary().Stages, p.Summary().Prediction.Framework
		if !r.Trusted {
			return nil
		}
		code, err := p.lowerAgain(nil, false, nil)
		if err != nil {
			return err
		}
		r.input = simulate.Input{Program: *code.Program, Typed: code.Typed, File: code.File}
		*routes = code.Program.Routes
	}
	return nil
}

// routes returns them with the times of some congestion.
func (r *measuredRun) routes(congestion float64) []sharded.Route {
	routes := slices.Clone(r.free)
	sameBytes := func(a, b sharded.Step) bool { return a.Kind == b.Kind && a.RecvBytes == b.RecvBytes }
	for i := range routes {
		steps := slices.Clone(routes[i].Steps)
		if i >= len(r.congested) || !slices.EqualFunc(steps, r.congested[i].Steps, sameBytes) {
			continue // it takes another way under congestion
		}
		for k := range steps {
			steps[k].Seconds += congestion * (r.congested[i].Steps[k].Seconds - steps[k].Seconds)
		}
		routes[i].Steps = steps
	}
	return routes
}

// miss returns the logarithm of predicted over measured, where each constant is its prior times exp(x).
func (r *measuredRun) miss(all []constant, x []float64) float64 {
	for k, c := range all {
		if field := c.in(r.input.File); field != nil {
			*field = c.prior * math.Exp(x[k])
		}
	}
	r.input.Program.Routes = r.routes(r.input.File.Cluster.Congestion)
	step, err := simulate.Run(nil, r.input)
	if err != nil {
		panic(err)
	}
	return math.Log(step.Seconds / r.Seconds)
}

// slopes returns miss, and how that changes with each of x.
func (r *measuredRun) slopes(all []constant, x []float64) (miss float64, slopes []float64) {
	const step = 0.02
	miss, slopes = r.miss(all, x), make([]float64, len(x))
	for k, c := range all {
		if c.in(r.input.File) != nil {
			moved := slices.Clone(x)
			moved[k] += step
			slopes[k] = (r.miss(all, moved) - miss) / step
		}
	}
	return miss, slopes
}

// fit minimises the sets' mean errors and the distance from the priors, by Gauss-Newton steps on reweighted squares.
func fit(all []constant, runs []*measuredRun) []float64 {
	const iterations, priorWeight, smallMiss, largestStep = 10, 0.01, 0.03, 0.5
	sizes := map[string]float64{}
	for _, r := range runs {
		sizes[r.Set]++
	}
	x := make([]float64, len(all))
	for range iterations {
		misses, slopes := make([]float64, len(runs)), make([][]float64, len(runs))
		var group errgroup.Group
		for i, r := range runs {
			group.Go(func() error {
				misses[i], slopes[i] = r.slopes(all, x)
				return nil
			})
		}
		_ = group.Wait() // none fails
		// The step is found one constant at a time, over and over, on the linear model.
		step := make([]float64, len(x))
		weights := make([]float64, len(runs))
		for i, r := range runs {
			weights[i] = 1 / (sizes[r.Set] * max(math.Abs(misses[i]), smallMiss))
		}
		for sweep := range 200 * len(x) {
			k := sweep % len(x)
			curvature := priorWeight / (all[k].spread * all[k].spread)
			gradient := curvature * (x[k] + step[k])
			for i := range runs {
				gradient += weights[i] * slopes[i][k] * misses[i]
				curvature += weights[i] * slopes[i][k] * slopes[i][k]
			}
			change := min(max(step[k]-gradient/curvature, -largestStep), largestStep) - step[k]
			step[k] += change
			for i := range runs {
				misses[i] += change * slopes[i][k]
			}
		}
		for k := range x {
			x[k] += step[k]
		}
	}
	return x
}

// thinned keeps at most about so many timed runs of each set, evenly spread.
func thinned(runs []*measuredRun, most int) (kept []*measuredRun) {
	runs = slices.DeleteFunc(slices.Clone(runs), func(r *measuredRun) bool { return !r.Trusted })
	sizes, seen := map[string]int{}, map[string]int{}
	for _, r := range runs {
		sizes[r.Set]++
	}
	for _, r := range runs {
		if seen[r.Set]%(1+sizes[r.Set]/most) == 0 {
			kept = append(kept, r)
		}
		seen[r.Set]++
	}
	return kept
}

// An overhead is nanotron's slack, and its workspace in GiB. Only its runs measured what the allocator held.
type overhead struct{ slack, workspace float64 }

func (r *measuredRun) peakGiB(o overhead) (peak float64) {
	if r.framework != "nanotron" {
		o = overhead{}
	}
	for _, s := range r.stages {
		peak = max(peak, (float64(s.PeakBytes)+o.slack*float64(s.GraphRegionBytes))/(1<<30)+o.workspace)
	}
	return peak
}

// fitOverhead tries a grid.
func fitOverhead(runs []*measuredRun) (best overhead) {
	least := math.Inf(1)
	for n := range 50 * 20 {
		o := overhead{slack: float64(n/20) / 100, workspace: float64(n%20) / 16}
		var sum float64
		for _, r := range runs {
			if r.PeakGiB > 0 {
				sum += math.Abs(r.peakGiB(o)/r.PeakGiB - 1)
			}
		}
		if sum < least {
			best, least = o, sum
		}
	}
	return best
}

// TestCalibration prints the constants that fit all runs. It writes held-out.jsonl, in
// which each run is predicted by constants that were fitted without its fold of the units.
func TestCalibration(t *testing.T) {
	if *calibration == "" {
		t.Skip("run make calibrate")
	}
	const mostOfSet = 150
	runs, all := readRuns(t), constants()
	for _, r := range runs {
		if err := r.load(t); err != nil {
			t.Fatal(r.ID, ": ", err)
		}
	}
	x, held := fit(all, thinned(runs, mostOfSet)), fitOverhead(runs)
	for k, c := range all {
		fmt.Printf("%-40s %.3g\n", c.name, c.prior*math.Exp(x[k]))
	}
	fmt.Printf("nanotron slack %v, workspace %v GiB\n", held.slack, held.workspace)
	var lines []byte
	for fold := range *folds {
		isHeldOut := func(r *measuredRun) bool { return r.fold == fold }
		if rest := slices.DeleteFunc(slices.Clone(runs), isHeldOut); *folds > 1 {
			x, held = fit(all, thinned(rest, mostOfSet)), fitOverhead(rest)
		}
		for _, r := range runs {
			if !isHeldOut(r) {
				continue
			}
			var seconds float64
			if r.Trusted {
				seconds = r.Seconds * math.Exp(r.miss(all, x))
			}
			lines = fmt.Appendf(lines, `{"id": %q, "step_s": %g, "peak_gib": %g}`+"\n", r.ID, seconds, r.peakGiB(held))
		}
	}
	if err := os.WriteFile(filepath.Join(*calibration, "held-out.jsonl"), lines, 0o644); err != nil {
		t.Fatal(err)
	}
}
