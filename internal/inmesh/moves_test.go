package inmesh

import (
	"math/rand/v2"
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/program"
)

// oneTensor returns a problem on dp=2,tp=8, and a function that gives the forms of its tensor of three dims.
func oneTensor() (*Problem, func(sharding string) *form) {
	p := &program.Program{}
	p.AddVar("x", program.Input, program.Float32, 8, 2048, 1024)
	p.Vars = append(p.Vars, &program.Var{Name: "y", Unranked: true})
	p.AddOp("Relu").In("", "x").Out("", "y")
	m := problemOf(p, "cluster: H100\nmesh: dp=2,tp=8")
	return m, func(text string) *form {
		return m.formOf(m.layouts.Target(m.mesh, m.Typed.TypeOf[0], must(distattr.Parse(text, m.grid.Mesh, 3))).Layout)
	}
}

// In each pair, the second move does the same with each axis as the first, but takes other steps.
func TestMovesThatLookAlikeKeepTheirOwnRoutes(t *testing.T) {
	seconds := func(moves ...[2]string) (last float64) {
		m, formOf := oneTensor()
		for _, move := range moves {
			last = m.move(formOf(move[0]), formOf(move[1])).alone
		}
		return last
	}
	for _, pair := range [][2][2]string{
		{{"[_, tp(unit=48), _]", "[tp, _, _]"}, {"[_, 1@tp + 2047@tp, _]", "[tp, _, _]"}},
		{{"[_, dp, _]", "[_, tp, _]"}, {"[_, dp, _]", "[tp, _, _]"}},
	} {
		if got, want := seconds(pair[0], pair[1]), seconds(pair[1]); got != want || want == seconds(pair[0]) {
			t.Errorf("%v takes %v after %v, and %v alone", pair[1], got, pair[0], want)
		}
	}
}

func TestRoughPricesAreSeldomTooLow(t *testing.T) {
	p := problemOf(must(format.ReadFile("../../testdata/tiny-llama.onnx.gz")), "{cluster: H100, mesh: 'x=2,y=2'}")
	random, low, high := rand.New(rand.NewPCG(17, 3)), 0, 0
	const pairs = 1000
	for tried := 0; tried < pairs; {
		e := p.edges[random.IntN(len(p.edges))]
		from := e.from.ports.values[random.IntN(len(e.from.ports.values))]
		to := e.to.ports.values[random.IntN(len(e.to.ports.values))]
		if p.move(from, to).calls == 0 {
			continue
		}
		var want float64
		for _, step := range *p.plan(from, to) {
			want += step.Seconds * from.bytes()
		}
		tried++
		switch got := p.roughly(from, to, keyOf(from, to)).Seconds; {
		case got < 0.9*want:
			low++
		case got > 3*want:
			high++
		}
	}
	if low > pairs/20 || high > pairs/5 {
		t.Errorf("of %d rough prices, %d are too low and %d over three times too high", pairs, low, high)
	}
}

// useUpRoutes replaces those that are known by as many as are allowed, which suit no move.
func useUpRoutes(f *forms) {
	clear(f.routes)
	for k := range int64(mostRoutes) {
		f.routes[routeKey{order: routeOrder{oddFrom: k}}] = &route{}
	}
}

func TestOnlyPlainRoutesArePlannedPastTheLimit(t *testing.T) {
	m, formOf := oneTensor()
	useUpRoutes(m.forms)
	from := formOf("[dp, tp, _]")
	if mixed := m.newMove(from, formOf("[_, _, tp]")); mixed.calls != 2 || len(m.routes) != mostRoutes {
		t.Errorf("an exchange with a gather takes %v calls, and leaves %d routes", mixed.calls, len(m.routes))
	}
	if plain := m.newMove(from, formOf("[dp, _, _]")); plain.calls != 1 || len(m.routes) != mostRoutes+1 {
		t.Errorf("a gather takes %v calls, and leaves %d routes", plain.calls, len(m.routes))
	}
}

func TestNoRouteIsCheaperThanItsFloor(t *testing.T) {
	random := rand.New(rand.NewPCG(17, 4))
	for _, mesh := range []string{"x=2,y=2", "x=3,y=5", "x=2,y=8", "x=8,y=4", "x=6,y=4", "x=2,y=7,z=2"} {
		p := problemOf(randomGraph(random, 12), "cluster: H100\noptimizer: adamw\nmesh: "+mesh)
		for range 3000 {
			e := p.edges[random.IntN(len(p.edges))]
			from := e.from.ports.values[random.IntN(len(e.from.ports.values))]
			to := e.to.ports.values[random.IntN(len(e.to.ports.values))]
			if p.move(from, to).calls == 0 {
				continue
			}
			var planned move
			for _, step := range *p.plan(from, to) {
				planned.add(cost.Time{Seconds: step.Seconds * from.bytes(), Latency: step.Latency})
			}
			if floor := p.floor(from, to, keyOf(from, to)); floor.alone > 1.001*planned.alone {
				t.Fatalf("on %s, %+v takes %v, under its floor of %v", mesh, keyOf(from, to), planned.Time, floor.Time)
			}
		}
	}
}

func TestRoughPricesLeaveTheFloorUnderTheOptimum(t *testing.T) {
	const planFile = "cluster: H100\noptimizer: adamw\nmesh: x=3,y=5"
	goal, overstated := Goal{Weights: Time{GPU: 0.6, Links: 0.4}}, 0
	for seed := range uint64(20) {
		graph := func() *program.Program { return randomGraph(rand.New(rand.NewPCG(17, seed)), 6) }
		best := problemOf(graph(), planFile).Solve(goal).Weighed(goal.Weights)
		s := spaceOf(graph(), planFile)
		useUpRoutes(s.forms)
		if must(s.Problem(s.File)).Solve(goal).Bound > 1.001*best {
			overstated++
		}
		if floor := must(s.Floor(s.File, goal, best)); floor > 1.001*best || floor < 0.9*best {
			t.Errorf("seed %d: the floor is %v, and the optimum %v", seed, floor, best)
		}
	}
	if overstated == 0 {
		t.Error("no bound at rough prices was above its optimum")
	}
}
