package plan_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// padding is the value of an element that no transfer covers.
const padding = "0"

// carryOut follows the lists of every rank, and returns the tensors that they
// fill, whole. value names element i of a tensor of the source.
func carryOut(
	t *testing.T, from, to *plan.Plan, lists []*plan.TensorTransfers, value func(name string, i int64) string,
) map[string][]string {
	t.Helper()
	wholes := map[string][]string{}
	written := map[string]map[[2]int64]bool{}
	for _, list := range lists {
		source, target := must(from.Layout(list.Source)), must(to.Layout(list.Tensor))
		if wholes[list.Tensor] == nil {
			count := len(layouttest.Box(target.Shape(), make([]int64, len(target.Shape())), target.Shape()))
			wholes[list.Tensor], written[list.Tensor] = slices.Repeat([]string{padding}, count), map[[2]int64]bool{}
		}
		whole := wholes[list.Tensor]
		for _, tr := range list.Transfers {
			held, _ := source.Shard(int(tr.FromRank))
			shard, _ := target.Shard(int(tr.ToRank))
			values, indexes := layouttest.Indexes(source.Shape(), held), layouttest.Indexes(target.Shape(), shard)
			for i, at := range layouttest.Box(shard.Shape(), tr.ToOffset, tr.Shape) {
				position := slices.Clone(tr.FromOffset)
				for dim := len(tr.Shape) - 1; dim >= 0; dim-- {
					if s := list.SourceDims[dim]; s >= 0 {
						position[s] += int64(i) % tr.Shape[dim]
					}
					i /= int(tr.Shape[dim])
				}
				read := layouttest.Box(held.Shape(), position, slices.Repeat([]int64{1}, len(position)))[0]
				got, key := value(list.Source, values[read]), [2]int64{int64(tr.ToRank), indexes[at]}
				if old := whole[indexes[at]]; written[list.Tensor][key] || old != padding && old != got {
					t.Fatalf("%s: rank %d gets element %d twice, or as both %s and %s", list.Tensor, tr.ToRank, indexes[at], old, got)
				}
				whole[indexes[at]], written[list.Tensor][key] = got, true
			}
		}
	}
	for name, whole := range wholes {
		target := must(to.Layout(name))
		for _, shard := range target.Shards() {
			for _, index := range layouttest.Indexes(target.Shape(), shard) {
				if whole[index] != padding && !written[name][[2]int64{int64(shard.Rank), index}] {
					t.Fatalf("%s: rank %d lacks element %d", name, shard.Rank, index)
				}
			}
		}
	}
	return wholes
}

// carryAll joins the lists that the ranks get one by one.
func carryAll(t *testing.T, from, to *plan.Plan) (all []*plan.TensorTransfers, rest map[string]error) {
	t.Helper()
	const outsider = 999
	all, rest, err := to.CarryFrom(t.Context(), from, outsider)
	if err != nil {
		t.Fatal(err)
	}
	for _, rank := range to.Ranks() {
		lists, _, err := to.CarryFrom(t.Context(), from, rank)
		if err != nil || len(lists) != len(all) {
			t.Fatalf("rank %d has %d entries, not %d: %v", rank, len(lists), len(all), err)
		}
		for i, list := range lists {
			if slices.ContainsFunc(list.Transfers, func(tr *plan.Transfer) bool { return int(tr.ToRank) != rank || tr.Reduce != "" }) {
				t.Fatalf("rank %d is given %v", rank, list)
			}
			all[i].Transfers = append(all[i].Transfers, list.Transfers...)
		}
	}
	return all, rest
}

// carried writes what each tensor becomes: its elements, "-" if it may go without, or the reason why not.
func carried(t *testing.T, from, to *plan.Plan) map[string]string {
	t.Helper()
	lists, rest := carryAll(t, from, to)
	out := map[string]string{}
	for name, whole := range carryOut(t, from, to, lists, func(name string, i int64) string { return fmt.Sprint(name, i) }) {
		out[name] = strings.Join(whole, " ")
	}
	for name, why := range rest {
		out[name] = "-"
		if why != nil {
			out[name] = "refused: " + why.Error()
		}
	}
	return out
}

// expectCarried compares with want, in which "refused: TEXT" stands for any reason with that text.
func expectCarried(t *testing.T, got, want map[string]string) {
	t.Helper()
	for _, name := range slices.Sorted(maps.Keys(want)) {
		text, refused := strings.CutPrefix(want[name], "refused: ")
		if got[name] != want[name] && (!refused || !strings.HasPrefix(got[name], "refused: ") || !strings.Contains(got[name], text)) {
			t.Errorf("%s:\n got %s\nwant %s", name, got[name], want[name])
		}
	}
}

type wants = map[string]string

func TestElementsAreMatchedThroughTheCheckpoint(t *testing.T) {
	for name, c := range map[string]struct {
		from, to string
		want     wants
	}{
		"gate and up swap": {
			`tensors: {w: "f32[4]"}, shard: {w: [x]}, sources: {w: {concat: [gate, up]}}`,
			`tensors: {w: "f32[4]"}, shard: {w: [x]}, sources: {w: {concat: [up, gate]}}`,
			wants{"w": "w2 w3 w0 w1"}},
		"segments give the sizes": {
			`tensors: {w: "f32[4]"}, shard: {w: [3@x + 1@_]}, sources: {w: {concat: [q, k]}}`,
			`tensors: {w: "f32[4]"}, sources: {w: {concat: [k, q]}}`,
			wants{"w": "w3 w0 w1 w2"}},
		"segments show that gate and up are not halves": {
			`tensors: {w: "f32[4]"}, shard: {w: [1@_ + 3@x]}, sources: {w: {concat: [gate, up]}}`,
			`tensors: {w: "f32[4]"}, shard: {w: [3@x + 1@_]}, sources: {w: {concat: [up, gate]}}`,
			wants{"w": "w1 w2 w3 w0"}},
		"one plan's segments are not halves": {
			`tensors: {w: "f32[4]"}, shard: {w: [1@_ + 3@x]}, sources: {w: {concat: [gate, up]}}`,
			`tensors: {w: "f32[4]"}, sources: {w: {concat: [up, gate]}}`,
			wants{"w": "refused: neither plan shows the size"}},
		"nothing gives the sizes": {
			`tensors: {w: "f32[4]"}, sources: {w: {concat: [q, k]}}`,
			`tensors: {w: "f32[4]"}, sources: {w: {concat: [k, q]}}`,
			wants{"w": `refused: neither plan shows the size of the part "q"`}},
		"segments disagree": {
			`tensors: {w: "f32[4]"}, shard: {w: [3@x + 1@_]}, sources: {w: {concat: [q, k]}}`,
			`tensors: {w: "f32[4]"}, shard: {w: [3@x + 1@_]}, sources: {w: {concat: [k, q]}}`,
			wants{"w": "refused: neither plan shows the size"}},
		"a fused tensor is split": {
			`tensors: {w: "f32[4]"}, shard: {w: [x]}, sources: {w: {concat: [q, k]}}`,
			`tensors: {q: "f32[3]", k: "f32[1]"}, shard: {q: [x]}`,
			wants{"q": "w0 w1 w2", "k": "w3"}},
		"the parts do not add up": {
			`tensors: {w: "f32[4]"}, sources: {w: {concat: [q, k]}}`,
			`tensors: {q: "f32[3]", k: "f32[2]"}`,
			wants{"q": "refused: the plans give its parts [3 2]"}},
		"a stack is split": {
			`tensors: {w: "f32[2,2]"}, shard: {w: [x, _]}, sources: {w: {stack: [a, b]}}`,
			`tensors: {a: "f32[2]", b: "f32[2]"}`,
			wants{"a": "w0 w1", "b": "w2 w3"}},
		"concat becomes interleave": {
			`tensors: {w: "f32[6]"}, shard: {w: [x]}, sources: {w: {concat: [a, b]}}`,
			`tensors: {w: "f32[6]"}, shard: {w: [x]}, sources: {w: {interleave: [a, b]}}`,
			wants{"w": "w0 w3 w1 w4 w2 w5"}},
		"inner entries differ": {
			`tensors: {w: "f32[1,2]"}, sources: {w: {stack: [e]}, e: {concat: [w1, w3]}}`,
			`tensors: {w: "f32[1,2]"}, sources: {w: {stack: [e]}, e: {concat: [w3, w1]}}`,
			wants{"w": "w1 w0"}},
		"only the source transposes": {
			`tensors: {w: "f32[2,2]"}, sources: {w: {transpose: true}}`, `tensors: {w: "f32[2,2]"}`,
			wants{"w": "w0 w2 w1 w3"}},
		"only the target transposes": {
			`tensors: {w: "f32[2,2]"}`, `tensors: {w: "f32[2,2]"}, sources: {w: {transpose: true}}`,
			wants{"w": "w0 w2 w1 w3"}},
		"another shape shows that the source itself is meant": {
			`tensors: {w: "f32[2,2]", v: "f32[1,2]"}, sources: {"*": {transpose: true}}`, `tensors: {w: "f32[2,2]", v: "f32[1,2]"}`,
			wants{"w": "w0 w1 w2 w3", "v": "v0 v1"}},
		"other shapes point both ways": {
			`tensors: {w: "f32[2,2]", v: "f32[1,2]", u: "f32[1,2]"}, sources: {"*": {transpose: true}}`,
			`tensors: {w: "f32[2,2]", v: "f32[1,2]", u: "f32[2,1]"}`,
			wants{"w": "refused: give both plans the same entry"}},
		"only the source renames": {
			`tensors: {a: "f32[1]", b: "f32[1]"}, sources: {a: b, b: a}`, `tensors: {a: "f32[1]", b: "f32[1]"}`,
			wants{"a": "b0", "b": "a0"}},
		"only cast differs": {
			`tensors: {w: "f32[2,2]", a: "f32[1]", b: "f32[1]"}, sources: {w: {transpose: true}, a: b, b: a}`,
			`tensors: {w: "bf16[2,2]", a: "f32[1]", b: "f32[1]"}, sources: {w: {transpose: true, cast: true}, a: {rename: b, cast: ` +
				`true}, b: a}`,
			wants{"w": "w0 w1 w2 w3", "a": "a0", "b": "b0"}},
		"padding changes": {
			`tensors: {a: "f32[3]", b: "f32[3]", c: "f32[3]", d: "f32[1]"}, sources: {"{a,b,c}": {pad: true}}`,
			`tensors: {a: "f32[4]", b: "f32[2]", c: "f32[1]", d: "f32[2]"}, shard: {"*": [x]}, sources: {"{a,b,d}": {pad: true}}`,
			wants{"a": "a0 a1 a2 0", "b": "b0 b1", "c": "c0", "d": "d0 0"}},
		"copies were trained apart": {
			`tensors: {embed: "f32[1]", head: "f32[1]"}, sources: {head: embed}`,
			`tensors: {embed: "f32[1]", head: "f32[2]"}, sources: {head: {rename: embed, pad: true}}`,
			wants{"embed": "embed0", "head": "head0 0"}},
		"the parts have other names": {
			`tensors: {w: "f32[2]", v: "f32[2]"}, sources: {w: {concat: [a, b]}, v: {concat: [old.q, old.k]}}`,
			`tensors: {w: "f32[2]", v: "f32[2]"}, sources: {w: {concat: [c, d]}, v: {concat: [new.q, new.k]}}`,
			wants{"w": "refused: from different parts", "v": "v0 v1"}},
		"an engine reads a trainer's own names": {
			`tensors: {l.q: "f32[1]", l.k: "f32[1]"}, sources: {"l.*": "model.l.*"}`,
			`tensors: {qk: "f32[2]"}, sources: {qk: {concat: [l.q, l.k]}}`,
			wants{"qk": "l.q0 l.k0"}},
	} {
		t.Run(name, func(t *testing.T) {
			from, to := statedPlan(t, nil, "{mesh: x=2, "+c.from+"}"), statedPlan(t, nil, "{mesh: x=3, "+c.to+"}")
			expectCarried(t, carried(t, from, to), c.want)
			all, rest := carryAll(t, from, to)
			lists, err := to.TransfersFrom(t.Context(), from, plan.AllRanks)
			same := slices.EqualFunc(lists, all, func(a, b *plan.TensorTransfers) bool { return proto.Equal(a, b) })
			if (err != nil) != (len(rest) > 0) || err == nil && !same {
				t.Errorf("TransfersFrom differs from CarryFrom: %v", err)
			}
		})
	}
}

func TestCarryCoversWhatWorkersWrite(t *testing.T) {
	from := statedPlan(t, nil, `{mesh: x=2, sources: {value: ignore}, shard: {sum: "[_] partial(x)", moved: "[_] partial(x)"}, tensors: {
  value: "f32[1]", dropped: "f32[1]", cache: "state f32[1]", grown: "f32[1]", half: "f32[1]", codes: "i8[1]",
  sum: "state f32[1]", moved: "state f32[1]"}}`)
	to := statedPlan(t, nil,
		`{mesh: x=2, sources: {"{value,dropped}": ignore, codes: {cast: true}}, shard: {sum: "[_] partial(x)"}, tensors: {
  value: "f32[1]", dropped: "f32[1]", cache: "state f32[2]", grown: "f32[2]", half: "f16[1]", codes: "f32[1]",
  sum: "state f32[1]", moved: "state f32[1]",
  new: "f32[1]", spare: "buffer f32[1]"}}`)
	expectCarried(t, carried(t, from, to), wants{
		"value": "value0", "dropped": "-", "cache": "-", "spare": "-", "sum": "sum0",
		"grown": "refused: has shape [2]", "half": "refused: cast: true", "codes": "refused: cannot be cast",
		"new": "refused: no tensor", "moved": "refused: partial",
	})
	lists, _ := carryAll(t, from, to)
	for _, list := range lists {
		if sent, _ := traffic(list.Transfers); len(sent) > 0 {
			t.Errorf("%s moves %v", list.Tensor, sent)
		}
	}
}

func TestCarryTakesOnlyTheSameConstants(t *testing.T) {
	export := func(extra string) *plan.Plan {
		prog := &program.Program{}
		for _, name := range []string{"val_1", "rope.table", extra} {
			prog.AddVar(name, program.Const, program.Float32, 1)
		}
		return statedPlan(t, must(plan.Prepare(prog)), "mesh: x=1")
	}
	expectCarried(t, carried(t, export("a"), export("a")), wants{"val_1": "val_10", "rope.table": "rope.table0"})
	expectCarried(t, carried(t, export("a"), export("b")), wants{"val_1": "-", "rope.table": "rope.table0"})
}

func TestOptimizerStateFollowsItsWeight(t *testing.T) {
	const swapped = `{mesh: x=2, optimizer: {kind: adam, shard: x}, tensors: {l.w: "bf16[2]"}, sources: {"l.*": {concat: [%s]}}}`
	from, to := statedPlan(t, nil, fmt.Sprintf(swapped, "gate, up")), statedPlan(t, nil, fmt.Sprintf(swapped, "up, gate"))
	expectCarried(t, carried(t, from, to), wants{
		"l.w.master": "l.w.master1 l.w.master0", "l.w.exp_avg": "l.w.exp_avg1 l.w.exp_avg0", "l.w.grad": "l.w.grad1 l.w.grad0"})
	weightsAlone := statedPlan(t, nil, `{mesh: x=1, tensors: {gate: "bf16[1]", up: "bf16[1]"}}`)
	expectCarried(t, carried(t, weightsAlone, to), wants{"l.w.master": "up0 gate0", "l.w.exp_avg": "-", "l.w.grad": "-"})
	stored := must(plan.FromParts(must(to.Parts())))
	if lists := must(stored.TransfersFrom(t.Context(), weightsAlone, 0)); len(lists) != 4 || lists[3].Tensor != "l.w.master" {
		t.Errorf("got %v, want the weight and its master", lists)
	}
	joinedState := statedPlan(t, nil, `{mesh: x=1, tensors: {gate: "bf16[1]", up: "bf16[1]", l.w.exp_avg: "f32[2]"}}`)
	expectCarried(t, carried(t, joinedState, to), wants{"l.w.exp_avg": "l.w.exp_avg0 l.w.exp_avg1"})
	halfTheState := statedPlan(t, nil, `{mesh: x=1, tensors: {gate: "bf16[1]", up: "bf16[1]", up.master: "f32[1]", up.exp_avg: "f32[1]"}}`)
	expectCarried(t, carried(t, halfTheState, to), wants{"l.w.master": "up.master0 gate0", "l.w.exp_avg": `refused: no exp_avg for "gate"`})
}

func TestEntriesCanNameOptimizerState(t *testing.T) {
	from := statedPlan(t, nil, `{mesh: x=1, tensors: {w: "bf16[1]", optim.w.m: "f32[1]", w.exp_avg_sq: "bf16[1]"}}`)
	to := statedPlan(t, nil, `{mesh: x=1, optimizer: {kind: adam}, tensors: {w: "bf16[1]"},
  sources: {"*.exp_avg": "optim.*.m", "*.exp_avg_sq": {cast: true}}}`)
	expectCarried(t, carried(t, from, to), wants{"w.exp_avg": "optim.w.m0", "w.exp_avg_sq": "w.exp_avg_sq0", "w.master": "w0"})
}

func TestAnIgnoredMasterStartsAsItsWeight(t *testing.T) {
	from := statedPlan(t, nil, `{mesh: x=1, tensors: {w: "bf16[1]", w.master: "f32[1]", w.exp_avg: "f32[1]"}}`)
	to := statedPlan(t, nil, `{mesh: x=1, optimizer: {kind: adam}, tensors: {w: "bf16[1]"}, sources: {"*.{master,exp_avg}": ignore}}`)
	expectCarried(t, carried(t, from, to), wants{"w.master": "w0", "w.exp_avg": "-"})
}

func TestTwoTensorsAreNotCarriedIntoATiedOne(t *testing.T) {
	prog := &program.Program{}
	prog.AddVar("embed", program.Parameter, program.Float32, 1).Aliases = []string{"head"}
	tied := statedPlan(t, must(plan.Prepare(prog)), "mesh: x=1")
	chosen := statedPlan(t, tied.Graph(), "{mesh: x=1, sources: {embed: head}}")
	apart := statedPlan(t, nil, `{mesh: x=1, tensors: {embed: "f32[1]", head: "f32[1]"}}`)
	expectCarried(t, carried(t, apart, tied), wants{"embed": `refused: both "embed" and "head"`})
	expectCarried(t, carried(t, apart, chosen), wants{"embed": "head0"})
	expectCarried(t, carried(t, tied, apart), wants{"embed": "embed0", "head": "embed0"})
}
