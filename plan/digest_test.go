package plan_test

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// The digests pin every byte of many plans, so that a change which should alter
// no plan can show that it does not. One that should alter some rewrites them.
var (
	rewriteDigests = flag.Bool("rewrite", false, "record the digests of plans instead of comparing them")
	digestSeeds    = flag.Int("seeds", 600, "how many random plans to digest")
)

// checkDigests compares lines with those of a file in testdata.
func checkDigests(t *testing.T, file string, lines []string) {
	t.Helper()
	path := filepath.Join("testdata", file)
	text := strings.Join(lines, "\n") + "\n"
	if *rewriteDigests {
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
		return
	}
	recorded := strings.Split(strings.TrimSpace(string(must(os.ReadFile(path)))), "\n")
	if diff := cmp.Diff(recorded, lines); diff != "" {
		t.Errorf("plans differ from %s; if they should, run this test with -rewrite:\n%s", path, diff)
	}
}

func digest(data []byte) string { return fmt.Sprintf("%.8x", sha256.Sum256(data)) }

// storedDigest covers the stored plan, without the program beside it.
func storedDigest(p *plan.Plan) string { return digest(must(p.Parts())[1]) }

func appendMessages[M proto.Message](data []byte, messages ...M) []byte {
	for _, m := range messages {
		data = must(proto.MarshalOptions{Deterministic: true}.MarshalAppend(data, m))
	}
	return data
}

// reportsDigest covers what a plan answers from its stored form.
func reportsDigest(p *plan.Plan) string {
	tensors := slices.Concat(p.Tensors(), p.Activations())
	collectives := p.Collectives()
	data := appendMessages(nil, tensors...)
	data = appendMessages(data, collectives...)
	ranks := p.Ranks()
	data = appendMessages(data, must(p.Rank(ranks[0])), must(p.Rank(ranks[len(ranks)-1])))
	for stage := range p.Summary().Stages {
		data = appendMessages(data, must(p.Buffers(stage))...)
	}
	const samples = 8
	for i := 0; i < len(tensors); i += 1 + len(tensors)/samples {
		data = appendMessages(data, must(p.Tensor(tensors[i].Name)))
		data = appendMessages(data, must(p.Explain(tensors[i].Name)))
	}
	for i := 0; i < len(collectives); i += 1 + len(collectives)/samples {
		data = appendMessages(data, must(p.ExplainCollective(i)))
		if op := collectives[i].OpIndex; op >= 0 {
			data = appendMessages(data, must(p.Op(fmt.Sprint(op))))
		}
	}
	return digest(data)
}

// outcome digests a plan or its refusal, and checks that a restored plan is the same plan.
func outcome(t *testing.T, p *plan.Plan, err error) string {
	t.Helper()
	if err != nil {
		return "refused " + digest([]byte(err.Error()))
	}
	got := storedDigest(p) + " " + reportsDigest(p)
	restored := must(plan.FromParts(must(p.Parts()), p.Graph()))
	if again := storedDigest(restored) + " " + reportsDigest(restored); again != got {
		t.Errorf("with %v, the plan has digests %s, and %s once it is restored", p.Spec(), got, again)
	}
	return got
}

func tinyModels() (models []*program.Program) {
	for _, name := range []string{"onnx", "opt.onnx", "opset23.onnx", "joint.json"} {
		models = append(models, must(format.ReadFile("../testdata/tiny-llama."+name+".gz")))
	}
	return models
}

func TestDigestsOfRandomPlans(t *testing.T) {
	models := tinyModels()
	var lines []string
	for seed := range *digestSeeds {
		d := newDrawer(seed)
		g, spec := d.job(t, models)
		build := g.Plan
		if d.oneIn(8) {
			build = g.AsStated
		}
		p, err := build(t.Context(), spec)
		line := fmt.Sprint(seed, " ", outcome(t, p, err))
		if err == nil && d.oneIn(3) {
			// Every op of a completed program has an attribute, which an edit may contradict.
			line += " " + d.planAgain(t, p)
		}
		lines = append(lines, line)
	}
	checkDigests(t, "random.digests", lines)
}

// A corpusSet is the paths of some models, and of the plan files to try on each.
type corpusSet struct{ models, specs []string }

func corpusSets(t *testing.T) []corpusSet {
	glob := func(folder string, patterns ...string) (paths []string) {
		for _, pattern := range patterns {
			paths = append(paths, must(filepath.Glob(corpus.Path(t, folder, pattern)))...)
		}
		return paths
	}
	return []corpusSet{
		{glob("models", "*.onnx*", "*.json.gz", "*.pt2", "*.safetensors"), glob("specs", "*.yaml")},
		{glob("torch", "*.json.gz"), glob("torch", "*.yaml")},
		{glob("others", "*.onnx", "*inference.json", "*.pdmodel"), glob("others", "*.plan.json")},
		{glob("paddle", "*.pdmodel", "ifelse.json", "*_rec.json"), nil},
	}
}

// TestDigestsOfTheCorpus tries every plan file on every model of its folder.
func TestDigestsOfTheCorpus(t *testing.T) {
	var lines []string
	for _, set := range corpusSets(t) {
		for _, path := range set.models {
			lines = append(lines, digestModel(t, path, set.specs)...)
		}
	}
	checkDigests(t, "corpus.digests", lines)
}

// digestModel gives a line for each plan file that suits a model, and one for all the refusals of the others.
func digestModel(t *testing.T, path string, specs []string) (lines []string) {
	model := must(format.ReadFile(path))
	g := must(plan.Prepare(model))
	var refusals []byte
	try := func(name string, spec *plan.Spec) {
		p, err := g.Plan(t.Context(), spec)
		if err != nil {
			refusals = append(refusals, err.Error()...)
			return
		}
		lines = append(lines, fmt.Sprint(filepath.Base(path), " ", name, " ", storedDigest(p)))
	}
	for _, spec := range specs {
		try(filepath.Base(spec), must(plan.ReadSpec(spec)))
	}
	try("by-batch", byBatch(model))
	return append(lines, fmt.Sprint(filepath.Base(path), " refusals ", digest(refusals)))
}

// byBatch returns a plan file that suits any model: it cuts the first dim of each input, and trains.
func byBatch(model *program.Program) *plan.Spec {
	spec := &plan.Spec{Mesh: "dp=4", Optimizer: &plan.Optimizer{Kind: "adam", Shard: []string{"dp"}}}
	for _, v := range model.Vars {
		if v.Role != program.Input || len(v.Shape) == 0 {
			continue
		}
		shape := slices.Clone(v.Shape)
		for i, size := range shape {
			if size < 0 {
				shape[i] = 64
			}
		}
		spec.Shapes = append(spec.Shapes, &plan.InputShape{Name: v.Name, Shape: shape})
		spec.Shard = append(spec.Shard, &plan.ShardPattern{Match: v.Name, Sharding: "P('dp')"})
	}
	return spec
}
