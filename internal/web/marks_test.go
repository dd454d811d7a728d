package web_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/internal/listing"
	"github.com/distattr/distattrd/internal/web"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// markedLines returns the line that the page's script finds for each event of a pass, in a rank's program.
func markedLines(b tab, p *plan.Plan, rank int, pass *pb.Pass) (lines []int) {
	b.Helper()
	program, err := web.EncodeProgram(b.Context(), p, rank)
	check(b, err)
	tasks := []map[string]any{}
	for _, e := range pass.Events {
		if e.Kind == "collective" {
			tasks = append(tasks, map[string]any{"pass": pass.Kind, "op": e.OpIndex, "name": e.Name, "tensor": e.Tensor})
		}
	}
	list, err := json.Marshal(tasks)
	check(b, err)
	found := b.text(fmt.Sprintf(`(async () => { %s
const zipped = new Blob([Uint8Array.from(atob(%q), (c) => c.charCodeAt(0))]).stream();
const program = await new Response(zipped.pipeThrough(new DecompressionStream("gzip"))).json();
return JSON.stringify(%s.map((task) => lineOf(program, task))); })()`,
		readFile(b, "assets/program.js"), base64.StdEncoding.EncodeToString(program), list))
	check(b, json.Unmarshal([]byte(found), &lines))
	return lines
}

// checkMarks wants each collective of the timeline to mark a line that has a collective of its kind just below it.
func checkMarks(t *testing.T, b tab, p *plan.Plan) {
	step, err := p.Timeline(t.Context())
	check(t, err)
	collectives := 0
	for _, stage := range step.Stages {
		ranks, err := mesh.ParseIDs(stage.Ranks)
		check(t, err)
		own, err := p.Lower(ranks[0])
		check(t, err)
		lines := strings.Split(listing.Text(nil, own), "\n")
		for _, pass := range stage.Passes {
			marked := markedLines(b, p, ranks[0], pass)
			for _, e := range pass.Events {
				if e.Kind != "collective" {
					continue
				}
				collectives++
				line, kind := marked[0], strings.TrimSuffix(strings.Fields(e.Name)[0], ":")
				marked = marked[1:]
				if line < 0 {
					t.Errorf("%s pass: %s marks nothing", pass.Kind, e.Name)
				} else if !strings.Contains(linesBelow(lines, line), kind) {
					t.Errorf("%s pass: %s marks %.200s", pass.Kind, e.Name, lines[line])
				}
			}
		}
	}
	if collectives == 0 {
		t.Error("the plan has no collectives")
	}
}

// linesBelow returns a line with those that are indented under it.
func linesBelow(lines []string, at int) string {
	indent := lines[at][:len(lines[at])-len(strings.TrimLeft(lines[at], " "))] + " "
	end := at + 1
	for end < len(lines) && strings.HasPrefix(lines[end], indent) {
		end++
	}
	return strings.Join(lines[at:end], "\n")
}

func TestEveryCollectiveHasItsLine(t *testing.T) {
	const timed = "\ncluster: H100\n"
	experts := filepath.Join(t.TempDir(), "config.json")
	check(t, os.WriteFile(experts, []byte(`{"model_type": "mixtral", "hidden_size": 256, "intermediate_size": 512,
"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 1024, "num_local_experts": 4}`), 0o666))
	b := newTab(t)
	for name, c := range map[string][2]string{
		"experts": {experts, `{mesh: ep=4, cluster: H100, dims: {batch: 4, seq: 64}, optimizer: adamw,
shard: {"{input_ids,labels}": [ep, _], "*.experts.*": [ep, _, _]}}`},
		"sequences": {llamaConfig(t, 2), readFile(t, "../../examples/llama/train.yaml") + `recompute: ["model.layers.0"]`},
		"joint": {"../../testdata/tiny-llama.joint.json.gz", timed + `mesh: pp=2,dp=2,tp=2
shard: {"*.{q,k,v,gate,up}_proj.weight": [tp, _], "*.{o,down}_proj.weight": [_, tp]}
pipeline: {axis: pp, microbatches: 4}
optimizer: {kind: adam, shard: dp}`},
		"spelled out": {"../../testdata/stablehlo/shard_map.mlir.gz", timed},
	} {
		t.Run(name, func(t *testing.T) { checkMarks(t, b, planOf(t, c[0], c[1])) })
	}
	for _, c := range [][2]string{{"qwen3-8b.joint.json.gz", "qwen3-8b.pp.yaml"}, {"qwen3moe.joint.json.gz", "moe.ep.yaml"}} {
		t.Run(c[0], func(t *testing.T) {
			checkMarks(t, b, planOf(t, corpus.Path(t, "torch", c[0]), readFile(t, corpus.Path(t, "torch", c[1]))+timed))
		})
	}
}
