package plan_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
)

const (
	// searchedLlama has 0.47 billion parameters, which take 7.6 GB with their gradients and AdamW's state.
	searchedLlama = `{"model_type": "llama", "dtype": "bfloat16", "vocab_size": 16384, "hidden_size": 2048, "intermediate_size": 8192,
		"num_hidden_layers": 6, "num_attention_heads": 16, "num_key_value_heads": 4}`
	searchedMixtral = `{"model_type": "mixtral", "dtype": "bfloat16", "vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 8192,
		"num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 4, "num_local_experts": 8, "num_experts_per_tok": 2}`
	trainingJob = "cluster: H100\ndims: {seq: 2048}\nglobal_batch: 32\noptimizer: adamw\n"
	decodingJob = "cluster: H100\ndims: {seq: 2048}\nmodel: decode\n"
)

var searchSeeds = flag.Int("search-seeds", 16, "how many random jobs are searched")

func searchConfig(t *testing.T, config, job string, options plan.SearchOptions) *plan.SearchResult {
	t.Helper()
	g := must(plan.Prepare(fromConfig(t, config, job)))
	result, err := g.Search(t.Context(), must(plan.ParseSpec([]byte(job))), options)
	if err != nil {
		t.Fatal(err)
	}
	checkSearch(t, g, result)
	return result
}

// checkSearch holds a result against plans of its own files.
func checkSearch(t *testing.T, g *plan.Graph, result *plan.SearchResult) {
	t.Helper()
	best := result.Candidates[0]
	if again := must(g.Plan(t.Context(), must(plan.ParseSpec([]byte(result.PlanFile))))); !proto.Equal(again.Summary(), best.Summary) {
		t.Errorf("the plan file\n%s\ngives %v, and not %v", result.PlanFile, again.Summary(), best.Summary)
	}
	for _, other := range result.Alternatives {
		got, want := other.Candidate.Summary, must(g.Plan(t.Context(), other.Candidate.Spec)).Summary()
		if got.StepSeconds != want.StepSeconds || got.PeakBytes != want.PeakBytes || other.Reason == "" {
			t.Errorf("%s is not as planned: %v", other.Name, other)
		}
	}
}

func wantTexts(t *testing.T, text string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if absent, isNegative := strings.CutPrefix(want, "!"); strings.Contains(text, absent) == isNegative {
			t.Errorf("want %q in:\n%s", want, text)
		}
	}
}

func TestSearchFindsMegatronsLayoutFromTheRules(t *testing.T) {
	result := searchConfig(t, searchedLlama, "mesh: tp=4\nframework: {kernel_time: 0, collective_time: 0, skew: 0}\n"+
		"cluster: {gpu: H100, memory_rate: 100GB/s}\ndims: {seq: 2048, batch: 1}\nmodel: decode", plan.SearchOptions{})
	wantTexts(t, result.PlanFile, `"*.{q,k,v,gate,up}_proj.weight": [tp, _]`, `"*.{o,down}_proj.weight": [_, tp]`)
	if result.Bound == nil || result.Bound.Gap > 0.001 || strings.Count(result.PlanFile, "\n") > 10 {
		t.Errorf("the gap is %v, with\n%s", result.Bound, result.PlanFile)
	}
}

func TestSearchIsNoSlowerThanAGridOfUsualPlans(t *testing.T) {
	for _, memory := range []string{"80GB", "3GB"} {
		job := trainingJob + "memory: " + memory + "\n"
		var grid []*plan.Spec
		for _, m := range []struct{ pp, dp, tp int }{{1, 8, 1}, {1, 4, 2}, {1, 2, 4}, {2, 4, 1}, {2, 2, 2}} {
			const fsdp, recompute = "fsdp: [dp]\n", "recompute: ['model.layers.*']\n"
			for _, more := range []string{"", fsdp, recompute, fsdp + recompute} {
				columns, rows := "[tp, _]", "[_, tp]"
				if strings.Contains(more, "fsdp") {
					columns, rows = "[tp/dp, _]", "[dp, tp]"
				}
				grid = append(grid, must(plan.ParseSpec(fmt.Appendf(nil, `%s%smesh: pp=%d,dp=%d,tp=%d
pipeline: {axis: pp, balance: flops}
shard:
  "{input_ids,labels}": [dp, _]
  embedding: [dp, tp, _]
  "*{q_proj,k_proj,v_proj,gate_proj,up_proj,lm_head,embed_tokens}.weight": %s
  "*.{o,down}_proj.weight": %s`, strings.Replace(job, "adamw", "{kind: adamw, shard: dp}", 1), more, m.pp, m.dp, m.tp, columns, rows))))
			}
		}
		best, fitting := searchConfig(t, searchedLlama, job, plan.SearchOptions{Devices: 8}).Candidates[0], 0
		for _, c := range must(must(plan.Prepare(fromConfig(t, searchedLlama, job))).Evaluate(t.Context(), grid...)) {
			if c.Rejected != "" {
				continue
			}
			fitting++
			if best.Rejected != "" || best.Summary.StepSeconds > c.Summary.StepSeconds {
				t.Errorf("in %s, %v is faster than %v", memory, c, best)
			}
		}
		if fitting < 5 || (fitting == len(grid)) != (memory == "80GB") {
			t.Errorf("in %s, %d of %d plans fit", memory, fitting, len(grid))
		}
	}
}

func TestSearchSavesMemoryOnAMesh(t *testing.T) {
	const job = "cluster: H100\nmesh: dp=4\ndims: {seq: 2048, batch: 4}\noptimizer: adamw\nmemory: "
	var before *plan.Summary
	for _, memory := range []string{"80GB", "4GB", "2.5GB"} {
		best := searchConfig(t, searchedLlama, job+memory, plan.SearchOptions{}).Candidates[0]
		now := best.Summary
		if best.Rejected != "" || before != nil && (now.PeakBytes >= before.PeakBytes || now.StepSeconds < before.StepSeconds) {
			t.Errorf("in %s it finds %v, and in more %v", memory, best, before)
		}
		before = best.Summary
	}
}

func TestSearchKeepsWhatIsStated(t *testing.T) {
	job := strings.Replace(trainingJob, "adamw", "{kind: sgd, shard: dp, stage: 1}", 1) + `
microbatches: 4
recompute: [model.layers.2]
pipeline: {axis: pp, split_before: ["*.layers.1.*"]}
shard: {"*.layers.3.mlp.up_proj.weight": [_, tp]}`
	result := searchConfig(t, searchedLlama, job, plan.SearchOptions{Devices: 8, Top: 20})
	for _, c := range result.Candidates {
		wantTexts(t, planfile.Format(c.Spec), "mesh: pp=2,", "{kind: sgd, shard: [dp], stage: 1}", "microbatches: 4",
			"recompute: [model.layers.2]\n", `split_before: ["*.layers.1.*"]}`,
			"shard:\n  \"*.layers.3.mlp.up_proj.weight\": [_, tp]\n", "!batch: 8")
	}
}

func TestSearchUsesTheAxesThatThePlanFileDoes(t *testing.T) {
	for stated, want := range map[string]string{
		"shard: {'*.up_proj.weight': [tp, _]}":                           "tp=[248]",
		"pipeline: {axis: pp, chunks: 2}":                                "pp=[24]",
		"pipeline: {axis: pp, chunks: 1, split_before: ['*.{1,3,5}.*']}": "pp=4",
	} {
		result := searchConfig(t, searchedLlama, trainingJob+stated, plan.SearchOptions{Devices: 8})
		if mesh := result.Candidates[0].Spec.Mesh; !regexp.MustCompile(want).MatchString(mesh) || len(result.Warnings) > 0 {
			t.Errorf("with %s the mesh is %s: %q", stated, mesh, result.Warnings)
		}
	}
}

// A dense model has no use for ep.
func TestAnAxisThatCannotBeUsedLeavesTheOthersInUse(t *testing.T) {
	job := trainingJob + "pipeline: {axis: pp}\nshard: {'*.q_proj.weight': [ep, _], '*.up_proj.weight': [tp, _]}"
	best := searchConfig(t, searchedLlama, job, plan.SearchOptions{Devices: 4}).Candidates[0]
	expect(t, best.Spec.Mesh, "pp=2,ep=1,tp=2")
}

func TestSearchWarnsOfWhatItCouldNotUse(t *testing.T) {
	for _, c := range []struct {
		stated  string
		devices int
		want    string
	}{
		{"shard: {'*.up_proj.weight': [tp, _]}", 1, "the axis tp, which has only one rank"},
		{"mesh: dp=2\nfsdp: [dp]", 0, "fsdp has no effect"},
		{"bandwidth: {dp: 1GB/s}", 2, "describe the links under cluster"},
		{"mesh: data=2\nshard: {input_ids: [data, _]}\nmemory: 1GB", 0, "more devices could not be tried"},
	} {
		result := searchConfig(t, searchedLlama, trainingJob+c.stated, plan.SearchOptions{Devices: c.devices})
		wantTexts(t, strings.Join(result.Warnings, "\n"), c.want)
	}
}

func TestSearchCutsDeclaredTensors(t *testing.T) {
	job := trainingJob + "tensors: {average: 'float32[32,1024,1024,1024]', kept: 'float32[8,8]', each: 'int8[batch,7]'}\n" +
		"shard: {kept: [_, _]}\n"
	for mesh, devices := range map[string]int{"mesh: dp=4": 0, "": 4} {
		result := searchConfig(t, searchedLlama, job+mesh, plan.SearchOptions{Devices: devices})
		wantTexts(t, result.PlanFile, "average: [dp, _, _, _]", "each: [dp, _]", "kept: [_, _]", "!kept: [dp")
		expect(t, result.Candidates[0].Rejected, "", result.Candidates[0].Warnings, "[]")
	}
}

// Three ranks do not divide its 16 heads. The strict check would warn of a cut through one, and no framework has such a layout.
func TestSearchKeepsHeadsWhole(t *testing.T) {
	job := "cluster: H100\ndims: {seq: 64}\nglobal_batch: 1\noptimizer: adamw\nmemory: 3GB\n"
	result := searchConfig(t, searchedLlama, job+"mesh: tp=3", plan.SearchOptions{})
	expect(t, result.Candidates[0].Rejected, "", result.Candidates[0].Warnings, "[]")
	result = searchConfig(t, searchedLlama, job+"shard: {'*.down_proj.weight': [_, tp]}", plan.SearchOptions{Devices: 3})
	expect(t, result.Candidates[0].Rejected, "", result.Candidates[0].Warnings, "[]", result.Settings[0].Arguments, "[]")
}

func TestSearchTakesAsManyDevicesAsAMeshCanHave(t *testing.T) {
	model := newGraph().input("x", -1, 16).weight("w", 16, 16).op("y = MatMul x w").Program
	model.Vars[0].DimNames = []string{"batch", ""}
	result := must(must(plan.Prepare(model)).Search(t.Context(), nil, plan.SearchOptions{Devices: mesh.MaxSize}))
	expect(t, result.Candidates[0].Summary.Ranks, mesh.MaxSize)
}

func TestSearchCutsExperts(t *testing.T) {
	result := searchConfig(t, searchedMixtral, trainingJob+"memory: 2500MB", plan.SearchOptions{Devices: 8})
	wantTexts(t, result.PlanFile, "ep=", "experts.")
	wantTexts(t, fmt.Sprint(result.Settings), "--expert-model-parallel-size")
}

func TestSearchGivesTheFrameworksSettings(t *testing.T) {
	job := trainingJob + "mesh: pp=2,dp=2,tp=2\npipeline: {axis: pp, split_before: ['*.layers.4.*']}\nrecompute: ['model.layers.{0,4}']\n" +
		"shard: {'{input_ids,labels}': [dp, _], 'model.layers.*:input': [dp, tp, _], " +
		"'*{lm_head,embed_tokens}.weight': [tp, _], " + tensorCuts + "}"
	megatron := searchConfig(t, searchedLlama, strings.Replace(job, "2048}", "2048, batch: 4}", 1), plan.SearchOptions{}).Settings[0]
	wantTexts(t, strings.Join(megatron.Arguments, " "), "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2",
		"--sequence-parallel", "--micro-batch-size 2", "--global-batch-size 32", "--recompute-method block --recompute-num-layers 1")

	rowsFirst := strings.Replace(job, tensorCuts, "'*_proj.weight': [_, tp]", 1)
	megatron = searchConfig(t, searchedLlama, strings.Replace(rowsFirst, "2048}", "2048, batch: 4}", 1), plan.SearchOptions{}).Settings[0]
	expect(t, megatron.Arguments, "[]", megatron.Notes, "[the plan cuts the model otherwise than its kinds of parallelism do]")
}

func TestAFrameworkIsGivenTheNearestPlanThatItCanRun(t *testing.T) {
	result := searchConfig(t, searchedLlama, strings.Replace(trainingJob, "32", "16", 1)+"mesh: dp=16", plan.SearchOptions{})
	wantTexts(t, result.Candidates[0].Description, "embedding or head over 16")
	wantTexts(t, fmt.Sprint(result.Settings[0].Notes, result.Settings[0].Arguments), "for another plan", "--use-distributed-optimizer")
}

func TestTheAimsOfDecodingDiffer(t *testing.T) {
	job := decodingJob + "memory: 8GB\n"
	quick := searchConfig(t, searchedLlama, job, plan.SearchOptions{Devices: 4}).Candidates[0].Summary
	many := searchConfig(t, searchedLlama, job, plan.SearchOptions{Devices: 4, Aim: plan.MostThroughput}).Candidates[0].Summary
	if q, m := quick.Prediction, many.Prediction; q.TokenSeconds*2 > m.TokenSeconds || q.TokensPerGpuSecond*10 > m.TokensPerGpuSecond {
		t.Errorf("for time it finds %v, and for throughput %v", quick.Prediction, many.Prediction)
	}
	if many.Fits != "yes" || many.PeakBytes < 7.8e9 {
		t.Errorf("the largest batch leaves room: %v", many)
	}
}

func TestSearchSaysHowManyDevicesWouldDo(t *testing.T) {
	job := trainingJob + "memory: 2GB\n"
	for _, where := range []struct {
		mesh    string
		devices int
	}{{"", 3}, {"mesh: dp=2", 0}} {
		result := searchConfig(t, searchedLlama, job+where.mesh, plan.SearchOptions{Devices: where.devices})
		wantTexts(t, result.Candidates[0].Rejected, "too much")
		if result.FewestDevices < 4 || result.Settings != nil {
			t.Fatalf("%d devices cannot hold 7.6 GB; the settings are %v", result.FewestDevices, result.Settings)
		}
		enough := searchConfig(t, searchedLlama, job, plan.SearchOptions{Devices: int(result.FewestDevices)})
		expect(t, enough.Candidates[0].Rejected, "", result.FewestDevices <= 8, true)
	}
	expect(t, searchConfig(t, searchedLlama, trainingJob+"memory: 1KB", plan.SearchOptions{Devices: 1}).FewestDevices, 0)
}

func TestSearchIsTheSameOnAnyNumberOfCores(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for job, devices := range map[string]int{trainingJob + "memory: 4GB": 4, trainingJob + "mesh: dp=4": 0} {
		var results []*plan.SearchResult
		for _, cores := range []int{1, 7} {
			runtime.GOMAXPROCS(cores)
			results = append(results, searchConfig(t, searchedLlama, job, plan.SearchOptions{Devices: devices}))
		}
		if !proto.Equal(results[0], results[1]) {
			t.Errorf("%v\n%v", results[0], results[1])
		}
	}
}

func TestAStoppedSearchGivesTheBestSoFar(t *testing.T) {
	g, spec := must(plan.Prepare(fromConfig(t, searchedLlama, trainingJob))), must(plan.ParseSpec([]byte(trainingJob)))
	ctx, stop := context.WithCancel(t.Context())
	var shown *plan.Candidate
	result, err := g.Search(ctx, spec, plan.SearchOptions{Devices: 8, Progress: func(_ int, best *plan.Candidate) {
		shown = best
		stop()
	}})
	if !errors.Is(err, context.Canceled) || !result.GetInterrupted() || result.Candidates[0] != shown {
		t.Fatalf("got %v, %v", result, err)
	}
	checkSearch(t, g, result)
	if result, err := g.Search(ctx, spec, plan.SearchOptions{Devices: 8}); result != nil || !errors.Is(err, context.Canceled) {
		t.Errorf("stopped from the start, it gives %v, %v", result, err)
	}
}

func TestBadSearchesAreRefused(t *testing.T) {
	g := must(plan.Prepare(fromConfig(t, searchedLlama, trainingJob)))
	for _, c := range []struct {
		job     string
		options plan.SearchOptions
		want    string
	}{
		{trainingJob, plan.SearchOptions{}, "give the number of devices, or a mesh"},
		{trainingJob, plan.SearchOptions{Devices: -1}, "not -1"},
		{trainingJob, plan.SearchOptions{Devices: 2, Top: 101}, "1 to 100 candidates"},
		{trainingJob, plan.SearchOptions{Devices: 2, Aim: "cost"}, "use time or throughput"},
		{trainingJob + "mesh: dp=4", plan.SearchOptions{Devices: 8}, "has 4 devices, not 8"},
		{trainingJob + "mesh: dp=x", plan.SearchOptions{}, "line 5"},
		{trainingJob + "shard: {nothing: [dp]}", plan.SearchOptions{Devices: 2}, `line 5: shard: pattern "nothing" matches no tensor`},
		{trainingJob + "shard: {input_ids: [data, _]}", plan.SearchOptions{Devices: 2}, "has only the axes pp, rep, dp"},
		{trainingJob + "pipeline: {axis: stage}", plan.SearchOptions{Devices: 2}, `is called pp, not "stage"`},
		{trainingJob + "pipeline: {axis: pp, split_before: ['*.{1,3}.*']}", plan.SearchOptions{Devices: 8}, "makes 3 parts"},
		{"{dims: {seq: 8}, optimizer: sgd}", plan.SearchOptions{Devices: 2}, "global_batch: 512"},
		{"{global_batch: 8, optimizer: sgd}", plan.SearchOptions{Devices: 2}, "seq"},
	} {
		_, err := g.Search(t.Context(), must(plan.ParseSpec([]byte(c.job))), c.options)
		wantTexts(t, fmt.Sprint(err), c.want)
	}
	_, err := must(plan.Prepare(nil)).Search(t.Context(), &plan.Spec{Mesh: "dp=2"}, plan.SearchOptions{})
	wantTexts(t, fmt.Sprint(err), "needs a model")
}

// The jobs have branches, loops, ops with no rule, pipelines, and uneven or partial statements.
func TestSearchIsNeverWorseThanPropagation(t *testing.T) {
	gains := 0
	seeds := []int{70, 110} // whose stages are better balanced by parameters
	for seed := range *searchSeeds {
		seeds = append(seeds, seed)
	}
	for _, seed := range seeds {
		d := newDrawer(seed)
		g, spec := d.job(t, tinyModels()[:1])
		spec.Cluster = &plan.Cluster{Gpu: "H100", Flops: "1GFLOP/s", MemoryRate: "1GB/s"}
		spec.Framework = &plan.Framework{Name: "cuda-graphs"}
		before, err := g.Plan(t.Context(), spec)
		if err != nil || len(g.Program().Ops) == 0 || len(g.Program().Ops) > 50 {
			continue
		}
		result, err := g.Search(t.Context(), spec, plan.SearchOptions{})
		if err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		checkSearch(t, g, result)
		was, is := before.Summary(), result.Candidates[0].Summary
		if is.OverBytes > was.OverBytes || is.OverBytes == was.OverBytes && float32(is.StepSeconds) > float32(was.StepSeconds) {
			t.Errorf("seed %d: from %v to %v", seed, was, is)
		}
		if is.StepSeconds < was.StepSeconds {
			gains++
		}
		after := must(g.Plan(t.Context(), result.Candidates[0].Spec))
		for _, stated := range spec.Shard {
			isKept := sharding(after, stated.Match) == sharding(before, stated.Match)
			if !isKept && !strings.Contains(stated.Sharding, "auto") {
				t.Errorf("seed %d: %q is now %s", seed, stated.Match, sharding(after, stated.Match))
			}
		}
		isFlaw := func(warning string) bool { return strings.Contains(warning, "cannot be run") }
		if slices.ContainsFunc(after.Warnings(), isFlaw) && !slices.ContainsFunc(before.Warnings(), isFlaw) {
			t.Errorf("seed %d: %q", seed, after.Warnings())
		}
	}
	if gains < *searchSeeds/4 {
		t.Errorf("only %d jobs got faster", gains)
	}
}

// With 24 replicas, a rank's batch can only be a power of two.
func TestSearchTriesTheMicrobatchesThatTheDevicesLeave(t *testing.T) {
	job := "cluster: H100\ndims: {seq: 256}\nglobal_batch: 384\noptimizer: adamw\n"
	chosen := searchConfig(t, searchedLlama, job, plan.SearchOptions{Devices: 24}).Candidates[0]
	stated := searchConfig(t, searchedLlama, job+"mesh: dp=24", plan.SearchOptions{}).Candidates[0]
	if chosen.Summary.StepSeconds > 1.1*stated.Summary.StepSeconds {
		t.Errorf("it chooses %v, and on the stated mesh finds %v", chosen, stated)
	}
}

func TestSearchKeepsStatedFSDPOnAChosenMesh(t *testing.T) {
	for _, stated := range []string{"", "shard: {'*.q_proj.weight': [tp, _]}", "shard: {'*.q_proj.weight': [tp/dp, _]}"} {
		result := searchConfig(t, searchedLlama, trainingJob+"fsdp: [dp]\n"+stated, plan.SearchOptions{Devices: 8})
		wantTexts(t, result.Candidates[0].Description, "FSDP over")
		expect(t, result.Candidates[0].Rejected, "", result.Warnings, "[]")
	}
}

// The inputs must then stay whole, though the activations need not.
func TestSearchSharesABatchThatTheMeshDoesNotDivide(t *testing.T) {
	for _, job := range []string{trainingJob + "fsdp: [x]\n", "cluster: H100\ndims: {seq: 2048}\nglobal_batch: 32\nmodel: forward\n"} {
		result := searchConfig(t, searchedLlama, job+"mesh: x=3", plan.SearchOptions{})
		alone := searchConfig(t, searchedLlama, job+"mesh: x=1", plan.SearchOptions{})
		if three, one := result.Candidates[0].Summary.StepSeconds, alone.Candidates[0].Summary.StepSeconds; three > 0.4*one {
			t.Errorf("three devices take %v, and one %v, with\n%s", three, one, result.PlanFile)
		}
		for _, settings := range result.Settings {
			expect(t, settings.Arguments, "[]")
		}
	}
}

// The usual plans miss this memory by a few percent.
func TestSearchSolvesANearMissAgain(t *testing.T) {
	const job = "cluster: H100\ndims: {seq: 2048, batch: 4}\nmemory: 349MB"
	result := searchConfig(t, searchedLlama, job, plan.SearchOptions{Devices: 4})
	if best := result.Candidates[0]; best.Rejected != "" || best.Summary.PeakBytes > 349e6 {
		t.Errorf("the best is %v", best)
	}
}

// Data parallelism takes 1.92 GiB here.
func TestThreeAxesWithExpertsAreSolvedInPairsAndHaveNoBound(t *testing.T) {
	const job = "cluster: H100\nmesh: a=2,b=2,c=2\ndims: {seq: 2048, batch: 32}\nmemory: 1.5GiB"
	result := searchConfig(t, searchedMixtral, job, plan.SearchOptions{})
	if best := result.Candidates[0]; best.Rejected != "" || result.Bound != nil {
		t.Errorf("the best is %v, with the bound %v", best, result.Bound)
	}
}

// PyTorch's export of the model numbers its activations otherwise, and is then planned under the same file.
func TestASearchOfAConfigNamesNoActivationByItsNumber(t *testing.T) {
	const config = `{"model_type": "llama", "dtype": "float32", "vocab_size": 256, "hidden_size": 256, "intermediate_size": 768,
		"num_hidden_layers": 2, "num_attention_heads": 4}`
	for devices, memory := range map[int]string{2: "22MiB", 4: "11MiB"} {
		job := "{cluster: H100, dims: {seq: 64}, global_batch: 64, optimizer: adamw, memory: " + memory + "}"
		for _, c := range searchConfig(t, config, job, plan.SearchOptions{Devices: devices}).Candidates {
			for _, entry := range c.Spec.Shard {
				if !regexp.MustCompile(`weight|input_ids|labels|:input|:output|^embedding$`).MatchString(entry.Match) {
					t.Errorf("a plan on %d devices states %s", devices, entry.Match)
				}
			}
		}
	}
}

func TestASearchOfAConfigNamesNoModuleThatTransformersLacks(t *testing.T) {
	const config = `{"model_type": "gemma2", "dtype": "float32", "vocab_size": 256, "hidden_size": 128, "intermediate_size": 384,
		"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "sliding_window": 16}`
	const job = "{mesh: tp=4, cluster: H100, memory: 5MiB, dims: {seq: 64}, global_batch: 3, optimizer: adamw}"
	if found := searchConfig(t, config, job, plan.SearchOptions{}).PlanFile; strings.Contains(found, ".core") {
		t.Errorf("the plan names the core of attention:\n%s", found)
	}
}
