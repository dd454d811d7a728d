package plan_test

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/plan"
)

// onlyTheMesh returns a plan file less its layout.
func onlyTheMesh(spec *plan.Spec) *plan.Spec {
	spec = proto.CloneOf(spec)
	spec.Shard, spec.Fsdp, spec.Lines = nil, nil, nil
	if spec.Optimizer != nil {
		spec.Optimizer = &plan.Optimizer{Kind: spec.Optimizer.Kind}
	}
	return spec
}

// handWritten returns a folder's plan files on H100s, each for inference and for training.
func handWritten(t *testing.T, folder string) map[string]*plan.Spec {
	specs := map[string]*plan.Spec{}
	for _, path := range must(filepath.Glob(filepath.Join(corpus.Path(t, folder), "*.yaml"))) {
		spec := must(plan.ReadSpec(path))
		spec.Cluster = &plan.Cluster{Gpu: "H100"}
		trained := proto.CloneOf(spec)
		if spec.Optimizer == nil {
			trained.Optimizer = &plan.Optimizer{Kind: "adamw"}
		}
		spec.Optimizer = nil
		name := strings.TrimSuffix(filepath.Base(path), ".yaml")
		specs[name], specs[name+" trained"] = spec, trained
	}
	return specs
}

// sampledModels are searched in every run. DISTATTR_SEARCH=all takes every model, under every plan file that suits it.
var sampledModels = []string{"resnet-50.onnx", "gpt2.opt.onnx", "qwen3.decode.json.gz", "phi3.fwd.json.gz", "lora.joint.json.gz"}

func TestSearchIsNeverSlowerThanAHandWrittenPlan(t *testing.T) {
	for folder, plans := range map[string]string{"models": "specs", "torch": "torch"} {
		specs := handWritten(t, plans)
		for _, path := range must(filepath.Glob(filepath.Join(corpus.Path(t, folder), "*"))) {
			name := filepath.Base(path)
			isGraph := strings.Contains(name, ".onnx") || strings.HasSuffix(name, ".json.gz")
			if isGraph && (os.Getenv("DISTATTR_SEARCH") == "all" || slices.Contains(sampledModels, name)) {
				t.Run(name, func(t *testing.T) { searchAgainst(t, must(plan.Prepare(must(format.ReadFile(path)))), specs) })
			}
		}
	}
}

func searchAgainst(t *testing.T, g *plan.Graph, specs map[string]*plan.Spec) {
	found, compared := map[string]*plan.SearchResult{}, 0
	for _, name := range slices.Sorted(maps.Keys(specs)) {
		byHand, err := g.Plan(t.Context(), specs[name])
		if err != nil || byHand.Summary().Fits == "no" {
			continue // it is for another model, or for larger devices
		}
		compared++
		bare := onlyTheMesh(specs[name])
		key := planfile.Format(bare)
		if found[key] == nil {
			found[key] = must(g.Search(t.Context(), bare, plan.SearchOptions{}))
		}
		result, theirs := found[key], byHand.Summary()
		best := result.Candidates[0]
		line := fmt.Sprintf("%s: %.4f of its time, gap %.3f%%, %d patterns: %s", name, best.Summary.StepSeconds/theirs.StepSeconds,
			100*result.Bound.GetGap(), len(best.Spec.Shard), best.Description)
		t.Log(line)
		if best.Rejected != "" || best.Summary.StepSeconds > theirs.StepSeconds*(1+1e-9) {
			t.Errorf("%s is faster than the search's plan. %s", name, best.Rejected)
		}
		if result.Bound == nil || result.Bound.Gap > 0.01 {
			t.Errorf("%s: the gap is not proved within 1%%: %v", name, result.Bound)
		}
	}
	if compared == 0 {
		t.Skip("no plan file suits it")
	}
}

// In this export, taking back a statement can leave a tensor cut through its heads.
func TestChoosingAMeshIsAsGoodAsStatingIt(t *testing.T) {
	g := must(plan.Prepare(corpusModel(t, "llama-3-8b.named.onnx.gz")))
	chosen := must(g.Search(t.Context(), nil, plan.SearchOptions{Devices: 7})).Candidates[0]
	stated := must(g.Search(t.Context(), &plan.Spec{Mesh: "tp=7"}, plan.SearchOptions{})).Candidates[0]
	if chosen.Summary.StepSeconds > 1.02*stated.Summary.StepSeconds {
		t.Errorf("it chooses %v, and on the stated mesh finds %v", chosen, stated)
	}
}
