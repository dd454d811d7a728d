package web_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/web"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

func writeReport(t testing.TB, title string, p *plan.Plan) (url string, size int) {
	t.Helper()
	return write(t, web.Report{Title: title, Plan: p})
}

func write(t testing.TB, report web.Report) (url string, size int) {
	t.Helper()
	page, err := report.Page(t.Context())
	check(t, err)
	path := filepath.Join(t.TempDir(), "plan.html")
	check(t, os.WriteFile(path, page, 0o666))
	return "file://" + path, len(page)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readFile(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return string(data)
}

// planOf plans a model file, or none if model is empty.
func planOf(t testing.TB, model, planFile string) *plan.Plan {
	t.Helper()
	spec, err := plan.ParseSpec([]byte(planFile))
	check(t, err)
	var prog *program.Program
	if model != "" {
		prog, err = format.ReadFileFor(model, spec)
		check(t, err)
	}
	p, err := plan.New(t.Context(), prog, spec)
	check(t, err)
	return p
}

// llamaConfig writes the config of a Llama of so many layers.
func llamaConfig(t *testing.T, layers int) string {
	t.Helper()
	config := filepath.Join(t.TempDir(), "config.json")
	check(t, os.WriteFile(config, fmt.Appendf(nil, `{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
"num_hidden_layers": %d, "num_attention_heads": 32, "vocab_size": 1024, "torch_dtype": "bfloat16"}`, layers), 0o666))
	return config
}

func llama(t *testing.T, layers int, planFile string) *plan.Plan {
	t.Helper()
	return planOf(t, llamaConfig(t, layers), planFile)
}

// trainedLlama plans the training of a Llama of so many layers, given the plan file's lines for the mesh and batch.
func trainedLlama(t *testing.T, layers int, planFile string) *plan.Plan {
	t.Helper()
	return llama(t, layers, planFile+`
cluster: H100
dims: {seq: 2048}
pipeline: {axis: pp}
optimizer: {kind: adamw, shard: dp}
shard: {"{input_ids,labels}": [dp, _], "*.{q,k,v,gate,up}_proj.weight": [tp, _], "*.{o,down}_proj.weight": [_, tp]}`)
}
