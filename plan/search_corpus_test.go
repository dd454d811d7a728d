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

// writtenFor gives, by how a plan file's name starts, how the names of its graphs do.
var writtenFor = map[string][]string{
	"bert": {"bert"}, "gpt2": {"gpt2"}, "llama": {"llama", "tiny-llama"}, "mixtral": {"mixtral"}, "resnet": {"resnet"},
	"decode.": {"qwen3.decode"}, "dsv3.": {"dsv3"}, "lora.": {"lora"}, "moe.": {"qwen3moe", "dsv3"}, "phi3.": {"phi3"},
	"qwen3.": {"qwen3.fwd", "qwen3.joint", "qwen3amp", "qwen3l4"}, "qwen3-8b.": {"qwen3-8b"}, "qwen3dyn.": {"qwen3dyn"},
	"qwen3moe.": {"qwen3moe"},
}

func isWrittenFor(planFile, graph string) bool {
	for start, graphs := range writtenFor {
		if strings.HasPrefix(planFile, start) {
			return slices.ContainsFunc(graphs, func(start string) bool { return strings.HasPrefix(graph, start) })
		}
	}
	panic("no graphs are listed for " + planFile)
}

// sampledModels are searched in every run, and all the others under DISTATTR_SEARCH=all.
var sampledModels = []string{"resnet-50.onnx", "gpt2.opt.onnx", "qwen3.decode.json.gz", "phi3.fwd.json.gz", "lora.joint.json.gz"}

func TestSearchIsNeverSlowerThanAHandWrittenPlan(t *testing.T) {
	isAll := os.Getenv("DISTATTR_SEARCH") == "all"
	eachGraph(t, func(t *testing.T, path string, specs map[string]*plan.Spec) {
		name := filepath.Base(path)
		if !isAll && !slices.Contains(sampledModels, name) {
			t.Skip("set DISTATTR_SEARCH=all")
		}
		maps.DeleteFunc(specs, func(planFile string, _ *plan.Spec) bool { return !isWrittenFor(planFile, name) })
		comparisons := searchAgainst(t, path, specs)
		if len(comparisons) == 0 {
			t.Error("no plan file suits it")
		}
		for _, c := range comparisons {
			if c.ratio > 1+1e-9 || c.result.Bound == nil || c.result.Bound.Gap > 0.01 {
				t.Errorf("%s: it takes %.4f of the time, with the bound %v", c.planFile, c.ratio, c.result.Bound)
			}
		}
	})
}

// These are odd jobs, such as training on a decoding graph, or 8 sequences on 64 GPUs. Their gaps are only logged.
func TestSearchKeepsUpWithPlansForOtherGraphs(t *testing.T) {
	if os.Getenv("DISTATTR_SEARCH") != "all" {
		t.Skip("set DISTATTR_SEARCH=all")
	}
	eachGraph(t, func(t *testing.T, path string, specs map[string]*plan.Spec) {
		maps.DeleteFunc(specs, func(planFile string, _ *plan.Spec) bool { return isWrittenFor(planFile, filepath.Base(path)) })
		for _, c := range searchAgainst(t, path, specs) {
			if c.ratio > 1.01 {
				t.Errorf("%s: it takes %.4f of the time", c.planFile, c.ratio)
			}
		}
	})
}

// eachGraph runs a subtest for each of the corpus's, with the plan files that are kept with it.
func eachGraph(t *testing.T, test func(t *testing.T, path string, specs map[string]*plan.Spec)) {
	for folder, plans := range map[string]string{"models": "specs", "torch": "torch"} {
		for _, path := range must(filepath.Glob(filepath.Join(corpus.Path(t, folder), "*"))) {
			if name := filepath.Base(path); strings.Contains(name, ".onnx") || strings.HasSuffix(name, ".json.gz") {
				t.Run(name, func(t *testing.T) { test(t, path, handWritten(t, plans)) })
			}
		}
	}
}

type comparison struct {
	planFile string
	result   *plan.SearchResult
	// ratio is the best candidate's time over the plan file's.
	ratio float64
}

// searchAgainst searches on the mesh of each plan file that a graph takes.
func searchAgainst(t *testing.T, path string, specs map[string]*plan.Spec) (comparisons []comparison) {
	g, found := must(plan.Prepare(must(format.ReadFile(path)))), map[string]*plan.SearchResult{}
	for _, name := range slices.Sorted(maps.Keys(specs)) {
		byHand, err := g.Plan(t.Context(), specs[name])
		if err != nil {
			continue
		}
		bare, theirs := onlyTheMesh(specs[name]), byHand.Summary()
		if theirs.Fits == "no" {
			bare.Memory = fmt.Sprint(theirs.PeakBytes>>30+1, "GiB")
		}
		key := planfile.Format(bare)
		if found[key] == nil {
			found[key] = must(g.Search(t.Context(), bare, plan.SearchOptions{}))
		}
		best := found[key].Candidates[0]
		c := comparison{name, found[key], best.Summary.StepSeconds / theirs.StepSeconds}
		gap := "none"
		if c.result.Bound != nil {
			gap = fmt.Sprintf("%.3f%%", 100*c.result.Bound.Gap)
		}
		t.Logf("%s: %.4f of its time, gap %s, %d patterns: %s", name, c.ratio, gap, len(best.Spec.Shard), best.Description)
		if best.Rejected != "" {
			t.Errorf("%s: the search's plan %s", name, best.Rejected)
		}
		comparisons = append(comparisons, c)
	}
	return comparisons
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
