package gpu_test

import (
	"math"
	"testing"

	"github.com/distattr/distattrd/gpu"
)

type options = map[string]string

// The numbered cases are those of GraphEngine's variable manager.
func TestJobs(t *testing.T) {
	standard := func(m *gpu.Manager) *gpu.Job { return must(m.NewJob("0", gpu.DefaultBudget(gib))) }
	for name, run := range map[string]func(*testing.T, *gpu.Manager){
		"G1 G6 defaults": func(t *testing.T, m *gpu.Manager) {
			j := must(m.NewJob("0", must(gpu.ParseBudget(gib, nil))))
			equal(t, "G1", j.Budget(), gpu.Budget{Graph: 872_415_232, Variable: 167_772_160})
			equal(t, "G6", j.Budget().Base(), 5_167_382_528)
			equal(t, "lookup", must(m.Job("0")), j)
			is(t, "same name", second(m.NewJob("0", gpu.Budget{})), gpu.ErrInvalid)
			ok(t, j.Close(), j.Close())
			is(t, "lookup after Close", second(m.Job("0")), gpu.ErrNotFound)
			is(t, "region after Close", second(j.VariableRegion()), gpu.ErrInvalid)
		},
		"G2 G6 graph option": func(t *testing.T, m *gpu.Manager) {
			j := must(m.NewJob("0", must(gpu.ParseBudget(gib, options{"graph": "536870912"}))))
			equal(t, "G2", j.Budget(), gpu.Budget{Graph: 536_870_912, Variable: 167_772_160})
			equal(t, "G6", j.Budget().Base(), 4_831_838_208)
		},
		// On purpose: the options parse, as in GraphEngine, but no job starts beyond the device.
		"G3 variable option": func(t *testing.T, m *gpu.Manager) {
			b := must(gpu.ParseBudget(gib, options{"variable": "536870912"}))
			equal(t, "G3", b, gpu.Budget{Graph: 872_415_232, Variable: 536_870_912})
			equal(t, "request", refusal(t, second(m.NewJob("0", b))).Request, b.Graph+b.Variable)
			is(t, "negative", second(m.NewJob("0", gpu.Budget{Graph: -1})), gpu.ErrInvalid)
			is(t, "overflow", second(m.NewJob("0", gpu.Budget{Graph: math.MaxInt64, Variable: 1})), gpu.ErrInvalid)
		},
		// A job always has a manager here; a ledger that grants nothing plays the missing one.
		"G4 no memory": func(t *testing.T, m *gpu.Manager) {
			ok(t, m.Ledger().SetLimit(0, 1))
			j := standard(m)
			v := must(j.Assign("w", "", gpu.HBM, 1024))
			is(t, "allocating", second(j.VariableRegion()), gpu.ErrOutOfMemory)
			is(t, "translating with no region", second(j.Translate(gpu.HBM, v.Addr)), gpu.ErrInvalid)
			is(t, "translating null", second(j.Translate(gpu.RDMA, 0)), gpu.ErrInvalid)
			is(t, "assigning to RDMA", second(j.Assign("global_step", "", gpu.RDMA, 0)), gpu.ErrInvalid)
		},
		"G5 translation": func(t *testing.T, m *gpu.Manager) {
			j := standard(m)
			r := must(j.VariableRegion())
			equal(t, "the same region again", must(j.VariableRegion()), r)
			equal(t, "HBM", must(j.Translate(gpu.HBM, j.Budget().Base()+1024)), r.Addr()+1024)
			// On purpose: GraphEngine translates any address at all.
			for _, addr := range []gpu.Ptr{64, j.Budget().Base() - 1, j.Budget().Base().Add(r.Size() + 1), math.MaxUint64} {
				is(t, "arbitrary address", second(j.Translate(gpu.HBM, addr)), gpu.ErrInvalid)
			}
			equal(t, "graph", must(j.GraphRegion()).Addr()+64, must(j.Translate(gpu.HBM, 64)))
			is(t, "empty RDMA pool", second(j.Assign("global_step", "", gpu.RDMA, 0)), gpu.ErrInvalid)
			base := must(m.ReserveRDMA(4096))
			v := must(j.Assign("global_step", "", gpu.RDMA, 0))
			equal(t, "RDMA translates to itself", [2]gpu.Ptr{v.Addr, must(j.Translate(gpu.RDMA, v.Addr))}, [2]gpu.Ptr{base, base})
			equal(t, "RDMA is outside the budget", j.Used(), 0)
		},
		"G7 offsets": func(t *testing.T, m *gpu.Manager) {
			j := standard(m)
			for i, c := range [][2]int64{{1, 0}, {512, 1536}, {513, 3072}} {
				equal(t, "address", must(j.Assign("abc"[i:], "", gpu.HBM, c[0])).Addr, j.Budget().Base().Add(c[1]))
			}
			equal(t, "used", j.Used(), 5120)
			equal(t, "assigning takes no memory", used(m, 0), 0)
		},
		"G8 exact fit": func(t *testing.T, m *gpu.Manager) {
			j := must(m.NewJob("0", gpu.Budget{Variable: 2048}))
			equal(t, "1025", refusal(t, second(j.Assign("w", "", gpu.HBM, 1025))), gpu.LimitError{
				What: "variable budget", Limit: 2048, Request: 2560,
			})
			ok(t, second(j.Assign("w", "", gpu.HBM, 1024)))
			equal(t, "used", j.Used(), 2048)
		},
		"G9 G10 options": func(t *testing.T, m *gpu.Manager) {
			memory := m.Device().Info().Memory
			equal(t, "G9", must(gpu.ParseBudget(memory, options{"graph": "2 * 1024*1024"})).Graph, 2_097_152)
			// On purpose: GraphEngine reads 010 as 8, 4**2 as 0 and 4* as 4, and fails on a large device.
			equal(t, "decimal", must(gpu.ParseBudget(memory, options{"graph": "010"})).Graph, 10)
			ok(t, second(gpu.ParseBudget(288*gib, nil)))
			for _, text := range []string{"", "1G", "-1", "257*1024*1024*1024", "4**2", "4*", "+4"} {
				is(t, "G9 "+text, second(gpu.ParseBudget(memory, options{"variable": text})), gpu.ErrInvalid)
			}
			is(t, "G10 sum", second(gpu.ParseBudget(memory, options{
				"graph": "200*1073741824", "variable": "57*1073741824",
			})), gpu.ErrInvalid)
			is(t, "G10 base", second(gpu.ParseBudget(memory, options{"graph": "253*1073741824"})), gpu.ErrInvalid)
			is(t, "unknown key", second(gpu.ParseBudget(memory, options{"grpah": "1"})), gpu.ErrInvalid)
		},
		"reassigning": func(t *testing.T, m *gpu.Manager) {
			j := standard(m)
			first := must(j.Assign("w", "12", gpu.HBM, 1000))
			equal(t, "smaller", must(j.Assign("w", "12", gpu.HBM, 10)).Addr, first.Addr)
			equal(t, "new format", must(j.Assign("w", "f16", gpu.HBM, 1000)).Addr, first.Addr)
			// On purpose: GraphEngine loses space here, and confuses w1/2 with w/12.
			is(t, "growing", second(j.Assign("w", "12", gpu.HBM, 1001)), gpu.ErrInvalid)
			equal(t, "used", j.Used(), 2048)
			equal(t, "another name", must(j.Assign("w1", "2", gpu.HBM, 10)).Addr, first.Addr+2048)
			larger := must(j.Assign("w", "f64", gpu.HBM, 2000))
			equal(t, "larger in a new format", larger.Addr, first.Addr+3584)
			equal(t, "lookup", must(j.Variable("w")).Addr, larger.Addr)
			is(t, "unknown name", second(j.Variable("x")), gpu.ErrNotFound)
			is(t, "unknown kind", second(j.Assign("x", "", 17, 1)), gpu.ErrInvalid)
			is(t, "negative size", second(j.Assign("x", "", gpu.HBM, -1)), gpu.ErrInvalid)
		},
		"planned offsets": func(t *testing.T, m *gpu.Manager) {
			j := must(m.NewJob("0", gpu.Budget{Variable: 2048}))
			equal(t, "address", must(j.Place("b", 1024, 1024)).Addr, j.Budget().Base()+1024)
			ok(t, second(j.Place("empty", 2048, 0)))
			is(t, "overlap", second(j.Place("a", 0, 1025)), gpu.ErrInvalid)
			is(t, "same name", second(j.Place("b", 0, 1)), gpu.ErrInvalid)
			is(t, "beyond the budget", second(j.Place("c", math.MaxInt64, 1)), gpu.ErrOutOfMemory)
			ok(t, second(j.Place("a", 0, 1024)))
		},
		"RDMA and pinned kinds": func(t *testing.T, m *gpu.Manager) {
			base := must(m.ReserveRDMA(4096))
			a, b := must(m.NewJob("a", gpu.Budget{})), must(m.NewJob("b", gpu.Budget{}))
			for i, size := range []int64{1024, 1, 512, 1} {
				must([]*gpu.Job{a, b}[i%2].Assign("wxyz"[i:], "", gpu.RDMA, size))
			}
			is(t, "full", second(b.Assign("big", "", gpu.RDMA, 2048)), gpu.ErrOutOfMemory)
			ok(t, a.Close())
			equal(t, "best fit", must(b.Assign("v", "", gpu.RDMA, 100)).Addr, base+1536)

			before := used(m, gpu.HostGroup)
			v := must(b.Assign("p", "", gpu.PinnedHost, 100))
			equal(t, "pinned", [2]int64{int64(len(v.Host)), used(m, gpu.HostGroup) - before}, [2]int64{100, 100})
			equal(t, "translation", must(b.Translate(gpu.PinnedHost, v.Addr+99)), v.Addr+99)
			ok(t, b.Close())
			equal(t, "after Close", used(m, gpu.HostGroup), before)
		},
	} {
		t.Run(name, func(t *testing.T) { each(t, run) })
	}
}
