package cli

import (
	"strings"
	"testing"
)

func TestOfflineCommands(t *testing.T) {
	const tiny = "../../testdata/tiny-llama.onnx.gz --spec ../../testdata/tiny-llama.yaml"
	exported := saveServeFile(t, "")
	small := saveServeFile(t, "mesh: x=2\nmemory: 1KiB\ntensors: {\"w\\e[2J\": \"float32[1000]\"}\nshard: {\"w*\": [x(unit=3)]}")
	for _, c := range []struct {
		line   string
		status int
		want   []string
	}{
		{"shards --shape 4,2 --mesh x=2,y=2 --process-ids 3,1,0,2 --sharding [x,_]", 0, []string{"│ 0:2 │ r1,3 │", "│ 2:4 │ r0,2 │"}},
		{"shards --shape 1 --mesh x=2 --sharding S(0) --json", 0, []string{
			`{"rank":0,"localShape":["1"],"dims":[{"ranges":[{"start":"0","stop":"1"}]}]},` +
				`{"rank":1,"localShape":["0"],"dims":[{"ranges":[]}]}`,
		}},
		{"shards --shape 4 --mesh x=2 --sharding [y]", 1, []string{`no axis "y" in mesh x=2`}},
		{"shards --shape 4 --mesh x=2 --process-ids 1,1 --sharding [x]", 1, []string{"distinct"}},
		{"shards --shape 4 --mesh x=2", 2, []string{`"sharding" not set`}},
		{"plna", 2, []string{"plan"}},
		{"plan", 2, []string{"give a MODEL"}},
		{"plan " + tiny + " --rank 3", 0, []string{
			"all_reduce 4", "fits: yes", "model.layers.*.mlp.up_proj.weight (2) float32[176,64] [tp, _] [88:176, 0:64]",
		}},
		{"plan " + tiny + " --json", 0, []string{`"opsWithoutRule":0`, `"parameterBytes":"283904"`, `"notCounted":[]`, `"warnings":[]`}},
		{"plan " + tiny + " --rank 4", 1, []string{"rank 4 not found", "0-3"}},
		{"plan " + tiny + " --mesh dp=1,tp=8", 0, []string{"warning:", "half a head"}},
		{"plan " + tiny + " --mesh dp=1,tp=8 --strict", 1, []string{"half a head"}},
		{"plan --spec " + small + " --rank 0", 3, []string{"fits: no", `w\x1b[2J`, "does not fit"}},
		{"plan " + small + " --mesh x=2", 1, []string{"no known format"}},
		{"sweep " + tiny + " --devices 4", 0, []string{"dp=4,tp=1 yes", "dp=1,tp=4 strict check"}},
		{"sweep --spec " + small + " --devices 1", 3, []string{"too much"}},
		{"explain " + tiny, 0, []string{"3 all_reduce tp"}},
		{"explain " + tiny + " logits", 0, []string{"axis tp comes from shard: lm_head.weight", "axis dp comes from shard: input_ids"}},
		{"explain " + tiny + " --collective 0", 0, []string{"partial(tp)", "model.layers.0.self_attn.o_proj.weight [_, tp]"}},
		{"explain " + tiny + " --op 0", 0, []string{"needs input_ids [dp, _]"}},
		{"explain " + tiny + " logit", 1, []string{`nearest: "logits"`}},
		{"export " + tiny + " --format jax", 0, []string{"lm_head.weight float32[256,64] dp=2,tp=2 P('tp', None)"}},
		{"export --spec " + small + " --format torch", 1, []string{`tensor "w\x1b[2J": torch cannot express`}},
		{"export " + tiny + " --format yaml", 2, []string{`no format "yaml"`}},
		{"export " + tiny + " --format protobuf -o " + exported, 0, nil},
		{"plan --strict " + exported, 0, []string{"all_reduce 4"}},
		{"export " + tiny + " --format json -o " + exported, 0, nil},
		{"plan --strict " + exported, 0, []string{"all_reduce 4"}},
		{"completion bash", 0, []string{"__start_distattrd"}},
	} {
		var out strings.Builder
		status := Run(t.Context(), strings.Fields(c.line), &out, &out)
		for _, want := range append(c.want, "") {
			if text := strings.Join(strings.Fields(out.String()), " "); status != c.status ||
				!strings.Contains(text, want) || strings.Contains(text, "\x1b") {
				t.Errorf("distattrd %s: status %d, want %d and %q in:\n%.2000s", c.line, status, c.status, want, out.String())
				break
			}
		}
	}
}

func TestEveryCommandHasAnExample(t *testing.T) {
	for _, cmd := range newRoot().Commands() {
		if !strings.Contains(cmd.Example, "distattrd "+cmd.Name()) || cmd.Short == "" || cmd.GroupID == "" {
			t.Errorf("the help of %s lacks a summary, a group or an example", cmd.Name())
		}
	}
}
