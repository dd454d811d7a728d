package plan_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

func tryStated(t testing.TB, g *plan.Graph, text string) (*plan.Plan, error) {
	t.Helper()
	spec, err := plan.ParseSpec([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	if g == nil {
		g, _ = plan.Prepare(nil)
	}
	return g.AsStated(t.Context(), spec)
}

func statedPlan(t testing.TB, g *plan.Graph, text string) *plan.Plan {
	t.Helper()
	p, err := tryStated(t, g, text)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// gathered carries out the transfers of the tensor "w", whose ranks must
// agree, and returns it whole. Element i of source s is written "si".
func gathered(t *testing.T, from, to *plan.Plan) string {
	t.Helper()
	var lists []*plan.TensorTransfers
	for _, rank := range to.Ranks() {
		for _, list := range must(to.TransfersFrom(t.Context(), from, rank)) {
			received := proto.CloneOf(list)
			received.Transfers = slices.DeleteFunc(received.Transfers, func(tr *plan.Transfer) bool { return int(tr.ToRank) != rank })
			lists = append(lists, received)
		}
	}
	wholes := carryOut(t, from, to, lists, func(name string, i int64) string { return fmt.Sprint(name, i) })
	return strings.Join(wholes["w"], " ")
}

const sourcePlan = `
mesh: x=3
tensors: {a: "f32[2,3]", b: "f32[2,3]", c: "f32[1,3]", h: "bf16[2,3]",
  e.0.u: "f32[2]", e.0.v: "f32[1]", e.1.u: "f32[2]", e.1.v: "f32[1]", w: "f32[2,2]"}
shard: {a: [x, _], b: [_, x], "e.*": [x]}
`

func TestSourcesMapEveryElement(t *testing.T) {
	from := statedPlan(t, nil, sourcePlan)
	for _, c := range []struct{ shape, sharding, sources, want string }{
		{"2,3", "[_, y]", "w: a", "a0 a1 a2 a3 a4 a5"},
		{"2,2", "[y, _]", "w: {transpose: true}", "w0 w2 w1 w3"},
		{"3,2", "[y, _]", "w: {rename: b, transpose: true}", "b0 b3 b1 b4 b2 b5"},
		{"5,3", "[2@y + 1@_ + 2@y, _]", "w: {concat: [a, c, h], cast: true}", "a0 a1 a2 a3 a4 a5 c0 c1 c2 h0 h1 h2 h3 h4 h5"},
		{"2,6", "[_, y(blocks=2)]", "w: {concat: ['{a,b}'], dim: -1}", "a0 a1 a2 b0 b1 b2 a3 a4 a5 b3 b4 b5"},
		{"3,2,2", "[y, _, _]", "w: {stack: [a, b], dim: 1, transpose: [1, 0]}", "a0 a3 b0 b3 a1 a4 b1 b4 a2 a5 b2 b5"},
		{"2,3", "[_, y]", "w: {stack: ['e.{0..1}.uv']}, 'e.*.uv': {concat: ['e.*.u', 'e.*.v']}",
			"e.0.u0 e.0.u1 e.0.v0 e.1.u0 e.1.u1 e.1.v0"},
		{"3,3", "[_, y]", "w: {rename: t, transpose: true}, t: {concat: [c, a]}", "c0 a0 a3 c1 a1 a4 c2 a2 a5"},
		{"2,2", "[y, _]", "w: {concat: [absent, missing]}", "w0 w1 w2 w3"},
	} {
		to := statedPlan(t, nil, fmt.Sprintf(`{mesh: y=2, process_ids: 2-3, tensors: {w: "parameter f32[%s]"}, shard: {w: `+
			`"%s"}, sources: {%s}}`, c.shape, c.sharding, c.sources))
		if got := gathered(t, from, to); got != c.want {
			t.Errorf("%s:\n got %s\nwant %s", c.sources, got, c.want)
		}
	}
}

// An entry for the name that TorchScript made up makes the matrix as it is stored,
// whose transpose is the module's weight.
func TestSourcesMayUseAMatrixsFormerName(t *testing.T) {
	from := statedPlan(t, nil, strings.Replace(sourcePlan, "{a:", `{"onnx::MatMul_7": "f32[3,2]", a:`, 1))
	for _, c := range []struct {
		rows, columns int64
		entry, want   string
	}{
		{3, 2, "{rename: a, transpose: true}", "a0 a1 a2 a3 a4 a5"},
		{2, 3, "b", "b0 b3 b1 b4 b2 b5"},
		{3, 3, "{concat: [a, c]}", "a0 a3 c0 a1 a4 c1 a2 a5 c2"},
		{3, 3, "{concat: [a, c], dim: 1, transpose: true}", "a0 a1 a2 a3 a4 a5 c0 c1 c2"},
		{3, 2, "{}", "70 72 74 71 73 75"},
	} {
		source := &program.Program{}
		v := source.AddVar("onnx::MatMul_7", program.Parameter, program.Float32, c.rows, c.columns)
		v.OriginalName, v.OriginalDims = "w", []int{1, 0}
		to := statedPlan(t, must(plan.Prepare(source)), `{mesh: y=2, shard: {w: [y, _]}, sources: {"onnx::*": `+c.entry+`}}`)
		if got := strings.ReplaceAll(gathered(t, from, to), "onnx::MatMul_", ""); got != c.want {
			t.Errorf("%s:\n got %s\nwant %s", c.entry, got, c.want)
		}
	}
}

// The module may have scaled its weight before the exporter folded it, so its name is trusted only on request.
func TestAGuessedNameIsReadOnlyIfAnEntryAsks(t *testing.T) {
	source := &program.Program{}
	v := source.AddVar("onnx::MatMul_7", program.Parameter, program.Float32, 2, 2)
	v.OriginalName, v.OriginalDims = "w", []int{1, 0}
	g, stateDict := must(plan.Prepare(source)), statedPlan(t, nil, sourcePlan)
	plain := statedPlan(t, g, "{mesh: y=2, shard: {w: [y, _]}}")
	if _, err := plain.TransfersFrom(t.Context(), stateDict, 0); err == nil || !strings.Contains(err.Error(), "onnx::MatMul_7") {
		t.Errorf("with no entry: %v", err)
	}
	initializers := statedPlan(t, nil, `{mesh: x=1, tensors: {"onnx::MatMul_7": "f32[2,2]"}}`)
	expect(t, gathered(t, stateDict, statedPlan(t, g, "{mesh: y=2, sources: {w: {}}}")), "w0 w1 w2 w3",
		strings.ReplaceAll(gathered(t, initializers, plain), "onnx::MatMul_7", ""), "0 2 1 3",
		gathered(t, statedPlan(t, g, "{mesh: x=2, shard: {w: [_, x]}}"), plain), "w0 w1 w2 w3")
}

func TestSourcesAreNotAppliedBetweenVersions(t *testing.T) {
	const text = `{mesh: y=%d, tensors: {w: "parameter f32[2,2]"}, shard: {w: [y, _]}, sources: {w: {transpose: true}}}`
	if got := gathered(t, statedPlan(t, nil, fmt.Sprintf(text, 2)), statedPlan(t, nil, fmt.Sprintf(text, 1))); got != "w0 w1 w2 w3" {
		t.Errorf("got %s", got)
	}
}

func TestSourcesRefused(t *testing.T) {
	from := statedPlan(t, nil, sourcePlan)
	for sources, want := range map[string]string{
		"":                                  `tensor "t": the source has no tensor "t"`,
		"t: {concat: [a, cc]}":              `no tensor "cc" (nearest: "c"`,
		"t: {concat: [a, c]}":               `has shape [4 3], but its source "a" + "c" has shape [3 3]`,
		"t: {concat: [a, b, c]}":            `has shape [5 3]`,
		"t: {concat: [a, h]}":               `it is float32, but its source "h" is bfloat16`,
		"t: {concat: [a, w]}":               `source "w": its shape [2 2] cannot be joined along dim 0`,
		"t: {concat: [a, b], dim: 2}":       `dim must be from -2 to 1, not 2`,
		"t: {rename: a, transpose: [0]}":    `transpose [0] has 1 dims`,
		"t: {rename: a, transpose: [1, 1]}": `must list each of the dims`,
		"t: {rename: a, concat: [a]}":       `only one of`,
		"t: '*.a'":                          `more stars`,
		"t: '{a,b}'":                        `renamed from 2 names`,
		"t: u, u: t":                        `no tensor "t"`,
		"tt: a":                             `pattern "tt" matches no persistent tensor`,
		"t: {concat: [a, b]}, a: {transpose: true}": `"a" is never applied`,
	} {
		to, err := tryStated(t, nil,
			`{mesh: y=2, process_ids: 2-3, tensors: {t: "parameter f32[4,3]"}, shard: {t: [y, _]}, sources: {`+sources+`}}`)
		for rank := range 4 {
			if to != nil {
				_, err = to.TransfersFrom(t.Context(), from, rank)
			}
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%s, rank %d: got %v, want %s", sources, rank, err, want)
			}
		}
	}
}

func TestOnlyParametersNeedASource(t *testing.T) {
	to := statedPlan(t, nil,
		`{mesh: y=2, tensors: {cache: "state f32[4]", b: "buffer f32[2,3]", p: "parameter f32[4]"}, sources: {p: ignore}}`)
	lists, err := to.TransfersFrom(t.Context(), statedPlan(t, nil, sourcePlan), 0)
	if err != nil || len(lists) != 1 || lists[0].Tensor != "b" {
		t.Errorf("got %v, %v; want only b", lists, err)
	}
}

// An export that renames and transposes weights is still the same model.
func TestTransfersUseOriginalNames(t *testing.T) {
	var plans []*plan.Plan
	for _, file := range []string{"tiny-llama.safetensors", "tiny-llama.opt.onnx.gz"} {
		prog, err := format.ReadFile("../testdata/" + file)
		if err != nil {
			t.Fatal(err)
		}
		g, _ := plan.Prepare(prog)
		plans = append(plans, statedPlan(t, g, `{mesh: tp=2, shard: {"*.k_proj.weight": [tp, _]}}`))
	}
	lists, err := plans[1].TransfersFrom(t.Context(), plans[0], plan.AllRanks)
	if err != nil ||
		!slices.ContainsFunc(lists, func(l *plan.TensorTransfers) bool { return strings.HasSuffix(l.Tensor, "k_proj.weight") }) {
		t.Fatalf("got %d lists, %v", len(lists), err)
	}
	for _, list := range lists {
		if sent, _ := traffic(list.Transfers); len(sent) > 0 {
			t.Errorf("%s moves %v", list.Tensor, sent)
		}
	}
}

func TestDiff(t *testing.T) {
	from := statedPlan(t, nil, `{mesh: x=2, shard: {"{same,turned,q,k}": [x, _]},
  tensors: {same: "f32[8,8]", turned: "f32[8,8]", q: "f32[8,8]", k: "f32[4,8]", gone: "f32[1]", grown: "f32[2]"}}`)
	to := statedPlan(t, nil,
		`{mesh: x=2, memory: 4KiB, shard: {"{same,qk}": [x, _], turned: [_, x]}, sources: {qk: {concat: [q, k], cast: true}},
  tensors: {same: "f32[8,8]", turned: "f32[8,8]", qk: "bf16[12,8]", new: "f32[1]", grown: "f32[3]"}}`)
	diff, err := plan.Diff(t.Context(), from, to)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, c := range diff.Tensors {
		got = append(got, fmt.Sprint(c.Name, " ", c.Kind, " ", c.MovedBytes))
	}
	// Of qk, rank 0 lacks rows 4 and 5 of q, and rank 1 rows 0 and 1 of k.
	want := []string{"turned resharded 128", "qk mapped 64", "new added 0", "grown replaced 0", "gone removed 0"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if diff.Unchanged != 1 || diff.MovedBytes != 192 || diff.RecvBytes != 96 || diff.ChangeoverBytes != 11*512 ||
		!strings.Contains(diff.Notes[len(diff.Notes)-1], "do not fit in 4 KiB") {
		t.Errorf("got %v", diff)
	}
	if same, err := plan.Diff(t.Context(), to, to); err != nil || len(same.Tensors) > 0 || same.Unchanged != 5 {
		t.Errorf("against itself: %v, %v", same, err)
	}
}
