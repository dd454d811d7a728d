package gpu_test

import (
	"math"
	"slices"
	"testing"

	"github.com/distattr/distattrd/gpu"
)

func fields(scope int, sizes ...int64) []gpu.Field {
	f, _, err := gpu.LayOutFields(scope, sizes)
	return must(f, err)
}

// The numbered cases are those of TensorFlow's scoped allocator. Where it aborts
// the process (T7, T8), we return an error on purpose.
func TestScopes(t *testing.T) {
	two, three := fields(599, 2048, 2048), fields(599, 2048, 36, 2048)
	type env struct {
		m    *gpu.Manager
		pool *gpu.Pool
		step *gpu.Step
	}
	for name, run := range map[string]func(*testing.T, env){
		"T1 containers": func(t *testing.T, e env) {
			other := e.m.Step(201)
			equal(t, "same step", e.m.Step(101), e.step)
			equal(t, "other step differs", other != e.step, true)
			ok(t, e.m.EndStep(101), e.m.EndStep(7))
			equal(t, "a new container after the end", e.m.Step(101) != e.step, true)
			ok(t, other.AddScope(599, must(e.pool.Alloc(4096)), two, 2), e.m.Close())
			is(t, "201 went with the manager", second(other.Alloc(600, 2048)), gpu.ErrNotFound)
		},
		"T2 T11 layout": func(t *testing.T, _ env) {
			got, total, err := gpu.LayOutFields(599, []int64{2048, 36, 2048})
			ok(t, err)
			want := []gpu.Field{{ID: 600, Offset: 0, Size: 2048}, {ID: 601, Offset: 2048, Size: 36}, {ID: 602, Offset: 2112, Size: 2048}}
			if !slices.Equal(got, want) {
				t.Errorf("got %v, want %v", got, want)
			}
			equal(t, "total", total, 4160)
		},
		"T3 T4 ids in use": func(t *testing.T, e env) {
			b := must(e.pool.Alloc(4096))
			ok(t, e.step.AddScope(599, b, two, 2))
			is(t, "T3", e.step.AddScope(599, b, two, 2), gpu.ErrInvalid)
			is(t, "T4", e.step.AddScope(602, b, two, 2), gpu.ErrInvalid)
			ok(t, e.step.Free(must(e.step.Alloc(600, 2048))), e.step.Free(must(e.step.Alloc(601, 2048))), e.pool.Free(b))
		},
		"T5 T6 lookup and uses": func(t *testing.T, e env) {
			_, _, err := e.step.Scope(599)
			is(t, "T5", err, gpu.ErrNotFound)
			b := must(e.pool.Alloc(4196))
			ok(t, e.step.AddScope(599, b, three, 3))
			base, size, err := e.step.Scope(599)
			ok(t, err)
			equal(t, "backing", [2]int64{int64(base), size}, [2]int64{int64(must(b.Addr())), 4196})
			for i, offset := range []int64{0, 2048, 2112} {
				equal(t, "address", must(e.step.Alloc(600+i, three[i].Size)), base.Add(offset))
			}
			_, _, err = e.step.Scope(599)
			is(t, "T6", err, gpu.ErrNotFound)
			ok(t, e.step.Free(base), e.step.Free(base+2048))
			is(t, "the backing is held while a field lives", e.pool.Free(b), gpu.ErrInvalid)
			ok(t, e.step.Free(base+2112), e.pool.Free(b))
		},
		"scopes over the same memory take turns": func(t *testing.T, e env) {
			b, other := must(e.pool.Alloc(4096)), e.m.Step(201)
			inside := func(id int) []gpu.Field { return []gpu.Field{{ID: id, Offset: 64, Size: 64}} }
			ok(t, e.step.AddScope(599, b, two, 2), e.step.AddScope(700, b, inside(701), 1), other.AddScope(700, b, inside(701), 1))
			first := must(e.step.Alloc(600, 2048))
			is(t, "within a live field", second(e.step.Alloc(701, 64)), gpu.ErrInvalid)
			is(t, "from another step", second(other.Alloc(701, 64)), gpu.ErrInvalid)
			ok(t, e.step.Free(first))
			is(t, "within a field of an unfinished scope", second(e.step.Alloc(701, 64)), gpu.ErrInvalid)
			ok(t, e.step.Free(must(e.step.Alloc(601, 2048))))
			equal(t, "once that has finished", must(e.step.Alloc(701, 64)), first.Add(64))
			ok(t, e.m.EndStep(101))
			equal(t, "once its step has ended", must(other.Alloc(701, 64)), first.Add(64))
		},
		"T7 small backing": func(t *testing.T, e env) {
			is(t, "T7", e.step.AddScope(599, must(e.pool.Alloc(32)), fields(599, 64), 1), gpu.ErrInvalid)
		},
		"T8 T9 T10 misuse": func(t *testing.T, e env) {
			b := must(e.pool.Alloc(4096))
			ok(t, e.step.AddScope(599, b, two, 2))
			first := must(e.step.Alloc(600, 2048))
			is(t, "T8", e.step.Free(first+8), gpu.ErrInvalid)
			// On purpose: TensorFlow hands a field out twice, and frees one that is not live.
			is(t, "field twice", second(e.step.Alloc(600, 2048)), gpu.ErrInvalid)
			is(t, "free before alloc", e.step.Free(first+2048), gpu.ErrInvalid)
			is(t, "scope id as a field", second(e.step.Alloc(599, 2048)), gpu.ErrNotFound)
			is(t, "T9 smaller", second(e.step.Alloc(601, 1024)), gpu.ErrInvalid)
			is(t, "T9 larger", second(e.step.Alloc(601, 4096)), gpu.ErrInvalid)
			last := must(e.step.Alloc(601, 2048))
			is(t, "T10", second(e.step.Alloc(600, 2048)), gpu.ErrNotFound)
			ok(t, e.step.Free(first), e.step.Free(last), e.pool.Free(b))
			is(t, "double free", e.step.Free(first), gpu.ErrInvalid)
		},
		"bad fields": func(t *testing.T, e env) {
			b := must(e.pool.Alloc(4096))
			for name, f := range map[string][]gpu.Field{
				"none":          nil,
				"overlap":       {{ID: 600, Offset: 0, Size: 128}, {ID: 601, Offset: 64, Size: 64}},
				"repeated id":   {{ID: 600, Offset: 0, Size: 64}, {ID: 600, Offset: 64, Size: 64}},
				"scope's id":    {{ID: 599, Offset: 0, Size: 64}},
				"first outside": {{ID: 600, Offset: 4096, Size: 64}, {ID: 601, Offset: 0, Size: 64}},
				"misaligned":    {{ID: 600, Offset: 8, Size: 64}},
				"overflow":      {{ID: 600, Offset: 64, Size: math.MaxInt64}},
			} {
				is(t, name, e.step.AddScope(599, b, f, 1), gpu.ErrInvalid)
			}
			is(t, "too many uses", e.step.AddScope(599, b, two, 3), gpu.ErrInvalid)
			_, _, err := gpu.LayOutFields(599, []int64{64, -1})
			is(t, "negative size", err, gpu.ErrInvalid)
			ok(t, e.pool.Free(b))
			is(t, "freed backing", e.step.AddScope(599, b, two, 2), gpu.ErrInvalid)
		},
		// On purpose: TensorFlow leaks a scope whose step is interrupted.
		"interrupted step": func(t *testing.T, e env) {
			r := must(e.m.NewRegion(mib))
			is(t, "slice outside", second(r.Slice(mib-1, 2)), gpu.ErrInvalid)
			ok(t, e.step.AddScope(599, must(r.Slice(512, 4096)), two, 2), r.Close())
			equal(t, "address", must(e.step.Alloc(601, 2048)), r.Addr()+512+2048)
			equal(t, "held by the scope", used(e.m, 0), 2*mib)
			ok(t, e.m.EndStep(101))
			equal(t, "after the step", used(e.m, 0), 0)
		},
	} {
		t.Run(name, func(t *testing.T) {
			each(t, func(t *testing.T, m *gpu.Manager) { run(t, env{m, must(m.NewPool(eager)), m.Step(101)}) })
		})
	}
}
