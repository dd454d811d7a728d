package plan_test

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/distattr/distattrd/program"
)

// These tests override every figure, so that their times can be worked out by hand. A GPU does 10⁹ FLOPs a second
// in float32, and all else is free unless a test says otherwise.

func idealCluster(overrides ...string) string {
	figures := map[string]string{
		"flops": "2GFLOP/s", "memory_rate": "1000PB/s", "nvlink": "1000PB/s", "network": "1000PB/s",
		"product_efficiency": "1", "attention_efficiency": "1", "memory_efficiency": "1",
		"nvlink_efficiency": "1", "all_reduce_efficiency": "1", "network_efficiency": "1", "congestion": "0", "contention": "0",
		"kernel_latency": "0", "product_ramp": "0", "collective_latency": "0", "nvlink_latency": "0", "network_latency": "0",
	}
	return mapping("cluster", "gpu: H100", figures, overrides)
}

func idealFramework(overrides ...string) string {
	settings := map[string]string{
		"kernel_time": "0", "collective_time": "0", "step_time": "0", "skew": "0", "attention_speed": "1", "memory_speed": "1",
		"fusion": "true", "hiding": "0.5", "overlap": "{gradients: false, weights: false, activations: false, sends: false}",
	}
	return mapping("framework", "name: megatron", settings, overrides)
}

// mapping writes a line of a plan file. Overrides are keys and values in turn.
func mapping(key, text string, values map[string]string, overrides []string) string {
	for i := 0; i < len(overrides); i += 2 {
		values[overrides[i]] = overrides[i+1]
	}
	for name, value := range values {
		text += ", " + name + ": " + value
	}
	return "\n" + key + ": {" + text + "}\n"
}

var ideal = idealCluster() + idealFramework()

// layerSeconds is the time of one product of chain on one GPU.
const layerSeconds = 2 * 500 * 1000 * 1000 / 1e9

// chain multiplies 500 rows by so many matrices of 1000 by 1000. A parameter shifts the input, so every product has two gradients.
func chain(layers int) *program.Program {
	g := newGraph().input("x", 500, 1000).weight("shift", 1000).op("h0 = Add x shift")
	for i := range layers {
		g.weight(fmt.Sprint("w", i), 1000, 1000)
		addOp(&g.Block, fmt.Sprintf("h%d = MatMul h%d w%d", i+1, i, i)).Scope = fmt.Sprint("layers.", i)
	}
	return g.Program
}

func near(t *testing.T, what string, got, want float64) {
	t.Helper()
	if math.Abs(got-want) > 1e-6*max(want, 1e-3) || math.IsNaN(got) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestAnOpTakesTheTimeOfItsShard(t *testing.T) {
	for spec, layers := range map[string]float64{
		"mesh: x=1":                     4,
		"mesh: x=4":                     4, // the ranks repeat each other
		"mesh: x=4\nshard: {x: [x, _]}": 1,
		"mesh: x=4\nshard: {w0: [_, x], w1: [x, _]}":             2.5,
		"mesh: x=3\nshard: {x: [x, _]}":                          4 * 167.0 / 500,
		"mesh: x=1\noptimizer: sgd":                              12,
		"mesh: x=1\noptimizer: sgd\nfrozen: w1":                  11,
		"mesh: x=1\noptimizer: sgd\nrecompute: 'layers.{0,1,2}'": 15,
		"mesh: x=1\noptimizer: sgd\nmicrobatches: 1000000":       12e6,
		"mesh: x=1\nprecision: bfloat16":                         2,
	} {
		near(t, spec, complete(t, chain(4), spec+ideal).Summary().StepSeconds, layers*layerSeconds)
	}
}

func TestFLOPsAreThoseOfTheWholeModel(t *testing.T) {
	const forward = 4 * 2 * 500 * 1000 * 1000
	for spec, want := range map[string]float64{
		"mesh: x=4\nshard: {x: [x, _]}":                    forward,
		"mesh: x=2\noptimizer: sgd\nrecompute: 'layers.*'": 3 * forward,
		"mesh: x=2\noptimizer: sgd\nfrozen: shift":         3*forward - forward/4,
		"mesh: x=2\npipeline: x\nmicrobatches: 5":          5 * forward,
	} {
		summary := complete(t, chain(4), spec).Summary()
		expect(t, summary.Flops, want, summary.StepSeconds, 0, summary.Prediction == nil, true)
	}
}

func TestFLOPsOfEachKindOfProduct(t *testing.T) {
	for want, g := range map[float64]graph{
		2 * 7 * 3 * 4 * 5: newGraph().input("a", 7, 3, 4).input("b", 4, 5).op("y = MatMul a b"),
		2 * 2 * 6 * 2 * 9 * 8 * 8: newGraph().input("a", 2, 4, 10, 10).input("b", 6, 2, 3, 3).
			op("y = Conv a b", "group", int64(2)),
		2 * 2 * 4 * 6 * 9 * 10 * 10: newGraph().input("a", 2, 4, 10, 10).input("b", 4, 6, 3, 3).op("y = ConvTranspose a b"),
		2*3*4*5 + 2*3*5*6: newGraph().input("a", 3, 4).input("b", 4, 5).input("c", 5, 6).
			op("y = Einsum a b c", "equation", "ij,jk,kl->il"),
		2 * 2 * 4 * 5 * 7 * (8 + 16): newGraph().input("q", 2, 4, 5, 8).input("k", 2, 2, 7, 8).input("v", 2, 2, 7, 16).
			op("y = Attention q k v"),
		2 * 2 * 6 * 4 * 9 * 8 * 8: newGraph().input("a", 2, 4, 10, 10).input("b", 6, 4, 3, 3).input("c", 2, 18, 8, 8).
			op("y = DeformConv a b c"),
		0: newGraph().input("a", 3, 4).op("y = Einsum a", "equation", "ij->i"),
	} {
		expect(t, complete(t, g.Program, "mesh: x=1").Summary().Flops, want)
	}
	custom := newGraph().input("a", 3, 4).input("b", 4, 5).op("y = my.mm a b")
	expect(t, complete(t, custom.Program, "mesh: x=1\nrules: {my.mm: 'm k, k n -> m n; sum k'}").Summary().Flops, 2*3*4*5)
}

func TestFLOPsOfPaddlesRecurrentOps(t *testing.T) {
	// 12 tokens go through 2 layers in 2 directions, each with 4 gates of 5. The first layer reads 3 features, and the second 10.
	lstm, op := paddleOp("rnn", "Input", []int64{6, 2, 3}, "Out", "y")
	op.Set("mode", "LSTM").Set("hidden_size", int64(5)).Set("num_layers", int64(2)).Set("is_bidirec", true)
	expect(t, complete(t, lstm, "mesh: x=1").Summary().Flops, 2*12*2*4*5*(3+5+10+5))

	gru, op := paddleOp("gru", "Input", []int64{8, 15}, "Hidden", "y")
	gru.AddVar("w", program.Parameter, program.Float32, 5, 15)
	op.In("Weight", "w")
	expect(t, complete(t, gru, "mesh: x=1").Summary().Flops, 2*8*5*15)
}

func TestElementwiseOpsAreBoundByMemory(t *testing.T) {
	g := newGraph().input("x", 1000, 250).op("a = Relu x").op("b = Sigmoid a").op("y = Add a b")
	const tensorSeconds = 1e6 / 1e9
	spec := "mesh: x=1" + idealCluster("memory_rate", "1GB/s")
	near(t, "fused", complete(t, g.Program, spec+idealFramework()).Summary().StepSeconds, 2*tensorSeconds)
	near(t, "each on its own", complete(t, g.Program, spec+idealFramework("fusion", "false")).Summary().StepSeconds, 7*tensorSeconds)

	lookup := newGraph().weight("table", 100_000, 250).ints("rows", 1, 5).op("y = Gather table rows")
	near(t, "a lookup reads its rows alone", complete(t, lookup.Program, spec+idealFramework()).Summary().StepSeconds*1e6, 2*2*250*4/1e3)
}

func TestASlowHostHoldsUpTheGPU(t *testing.T) {
	// Five launches. The last product starts when it is launched, or when the one before ends.
	for launch, want := range map[string]float64{"100ms": 0.2 + 4*layerSeconds, "3s": 15 + layerSeconds} {
		summary := complete(t, chain(4), "mesh: x=1"+idealCluster()+idealFramework("kernel_time", launch)).Summary()
		near(t, launch, summary.StepSeconds, want)
		near(t, launch+", waiting", summary.Prediction.HostSeconds, want-4*layerSeconds)
		near(t, launch+", idle", summary.Prediction.IdleSeconds, want-4*layerSeconds)
	}
}

func TestTheHostLaunchesTheBackwardPassDuringTheForwardOne(t *testing.T) {
	const spec = "mesh: x=1\noptimizer: sgd"
	summary := complete(t, chain(4), spec+idealCluster()+idealFramework("kernel_time", "100ms")).Summary()
	near(t, "waiting for the first two launches alone", summary.Prediction.HostSeconds, 0.2)
}

func TestOnlyTheLastChunksBackwardPassIsLaunchedAhead(t *testing.T) {
	// Under gpipe no backward pass follows its forward one. Under 1f1b, one for each microbatch does, however many chunks there are.
	saved := func(chunks int) float64 {
		waiting := func(schedule string) float64 {
			pipeline := fmt.Sprintf("pipeline: {axis: pp, balance: flops, chunks: %d, schedule: %s}", chunks, schedule)
			spec := "mesh: pp=2\noptimizer: sgd\nmicrobatches: 4\n" + pipeline
			return complete(t, chain(8), spec+idealCluster()+idealFramework("kernel_time", "100ms")).Summary().Prediction.HostSeconds
		}
		return waiting("gpipe") - waiting("1f1b")
	}
	plain := saved(1)
	if plain < 0.1 {
		t.Errorf("1f1b waits %v s less for the host than gpipe, want at least one launch", plain)
	}
	near(t, "with two chunks", saved(2), plain)
}

func TestSchedulesWithTheSamePassesTakeTheSameTime(t *testing.T) {
	seconds := func(schedule string) float64 {
		spec := "mesh: pp=2\noptimizer: sgd\npipeline: {axis: pp, split_before: w2, schedule: " + schedule + "}"
		return complete(t, chain(4), spec+idealCluster()+idealFramework("kernel_time", "100ms")).Summary().StepSeconds
	}
	near(t, "one microbatch under gpipe", seconds("gpipe"), seconds("1f1b"))
}

func TestWeightsAreGatheredWhileTheGPUWaitsForTheHost(t *testing.T) {
	// The gathers take 8 s. The forward pass has 2 s of kernels, and waits longer than the other 6.
	const spec = "mesh: dp=2\nshard: {x: [dp, _]}\noptimizer: {kind: sgd, shard: dp}\nbandwidth: {dp: 1MB/s}"
	exposed := func(launch string) float64 {
		framework := idealFramework("kernel_time", launch, "overlap", "{weights: true, gradients: false}")
		return complete(t, chain(4), spec+idealCluster()+framework).Summary().Prediction.CommunicationSeconds
	}
	near(t, "what a slow host hides", exposed("0")-exposed("3s"), 6.002)
}

func TestPipelinesTakeTheTimeOfTheirSchedules(t *testing.T) {
	const stages, layers = 4, 8
	const stageSeconds = 3 * layers / stages * layerSeconds
	for _, c := range []struct {
		pipeline     string
		microbatches int
		// idle is in times that a stage takes for a microbatch.
		idle float64
	}{
		{"schedule: 1f1b", 1, 3}, {"schedule: 1f1b", 8, 3}, {"schedule: gpipe", 8, 3}, {"chunks: 2", 8, 1.5},
		{"chunks: 2, schedule: gpipe", 8, 1.5}, {"schedule: 1f1b", 100_001, 3}, {"chunks: 2", 100_000, 1.5},
		{"schedule: gpipe", 100_000, 3}, {"chunks: 2, schedule: gpipe", 100_000, 1.5},
	} {
		spec := fmt.Sprintf("mesh: pp=4\noptimizer: sgd\nmicrobatches: %d\npipeline: {axis: pp, balance: flops, %s}",
			c.microbatches, c.pipeline)
		summary := complete(t, chain(layers), spec+ideal).Summary()
		near(t, spec, summary.Prediction.ComputeSeconds, float64(c.microbatches)*stageSeconds)
		if idle := summary.Prediction.IdleSeconds; math.Abs(idle-c.idle*stageSeconds) > 1e-3 {
			t.Errorf("%s: the stages idle for %v, want %v", spec, idle, c.idle*stageSeconds)
		}
	}
	// The sum of the stages, and the slowest for each further microbatch.
	uneven := "mesh: pp=2\nmicrobatches: 10\npipeline: {axis: pp, split_before: w1}"
	near(t, uneven, complete(t, chain(4), uneven+ideal).Summary().StepSeconds, (4+9*3)*layerSeconds)
}

func TestEveryScheduleRunsEveryPassOnce(t *testing.T) {
	for stages := 1; stages <= 4; stages++ {
		for chunks := 1; chunks <= 3; chunks++ {
			for microbatches := 1; microbatches <= 11; microbatches++ {
				spec := fmt.Sprintf("mesh: pp=%d\noptimizer: sgd\nmicrobatches: %d\npipeline: {axis: pp, balance: flops, chunks: %d}",
					stages, microbatches, chunks)
				summary := complete(t, chain(stages*chunks), spec+ideal).Summary()
				near(t, spec, summary.Prediction.ComputeSeconds, 3*float64(microbatches*chunks)*layerSeconds)
			}
		}
	}
}

func TestWhatOverlaps(t *testing.T) {
	// Between two ranks, a matrix's all-reduce takes 0.4s, its gather 0.2s, and that of a hidden state 0.2s.
	cluster := idealCluster("nvlink", "10MB/s")
	const shift, product = 4000 / 10e6, layerSeconds / 2
	data := "mesh: dp=2\nbucket: 0\noptimizer: sgd\nshard: {x: [dp, _]}"
	fsdp := "mesh: dp=2\nbucket: 0\nfsdp: dp\nshard: {x: [dp, _], 'w*': [dp, _]}"
	tensor := "mesh: tp=2\nshard: {'w{0,2}': [_, tp], 'w{1,3}': [tp, _]}"
	stages := "mesh: pp=2\nmicrobatches: 3\npipeline: {axis: pp, split_before: w2}"
	for _, c := range []struct {
		spec, overlap string
		want          float64
	}{
		{data, "gradients: false", 12*product + 4*0.4 + shift},
		{data + "\nmicrobatches: 3", "gradients: false", 36*product + 4*0.4 + shift},
		{data, "gradients: true", 12*product + 0.4 + shift}, // the first layer's sum has nothing left to hide behind
		{data + "\nmicrobatches: 3", "gradients: true", 36*product + 0.4 + shift},
		{fsdp, "weights: false", 4*product + 4*0.2},
		{fsdp, "weights: true", 4*product + 0.2}, // nor has its gather anything before it
		{tensor, "activations: false", 4*product + 2*0.2},
		{tensor, "activations: true", 4*product + 0.2},
		{stages, "sends: false", 3*(2*layerSeconds+0.2) + 2*layerSeconds},
		{stages, "sends: true", 4*2*layerSeconds + 0.2},
	} {
		summary := complete(t, chain(4), c.spec+cluster+idealFramework("overlap", "{"+c.overlap+"}")).Summary()
		near(t, c.spec+"\n"+c.overlap, summary.StepSeconds, c.want)
	}
	// Gathers that take longer than their products set the pace.
	slow := fsdp + idealCluster("nvlink", "1MB/s") + idealFramework("overlap", "{weights: true}")
	near(t, "slow gathers", complete(t, chain(4), slow).Summary().StepSeconds, 4*2+product)
}

func TestALongStepSumsItsGradientsOnce(t *testing.T) {
	const spec = "mesh: dp=2\nbucket: 0\noptimizer: sgd\nshard: {x: [dp, _]}\nmicrobatches: 100000"
	summary := complete(t, chain(4), spec+idealCluster("nvlink", "10MB/s")+idealFramework("overlap", "{gradients: true}")).Summary()
	const exposed = 0.4 + 4000/10e6
	if got := summary.Prediction.CommunicationSeconds; math.Abs(got-exposed) > 1e-3 {
		t.Errorf("%v seconds are exposed, want %v", got, exposed)
	}
	near(t, "the step", summary.StepSeconds, 100_000*6*layerSeconds+exposed)
}

func TestASlowLinkSetsAPipelinesPace(t *testing.T) {
	// A send takes 20s, and a stage 2s. The sends queue up, whether or not their stage waits for them.
	spec := "mesh: pp=2\npipeline: {axis: pp, split_before: w2}" + idealCluster("nvlink", "100kB/s") +
		idealFramework("overlap", "{sends: true}")
	for _, count := range []int{1, 10, 100_000} {
		summary := complete(t, chain(4), fmt.Sprintf("%smicrobatches: %d", spec, count)).Summary()
		near(t, fmt.Sprint(count, " microbatches"), summary.StepSeconds, 4*layerSeconds+20*float64(count))
	}
}

func TestWeightsAndGradientsShareTheirLinks(t *testing.T) {
	// Each matrix is gathered twice and reduced once, in 20s each time. However they overlap, those go in turn.
	const spec = "mesh: dp=2\nbucket: 0\noptimizer: sgd\nfsdp: dp\nshard: {x: [dp, _], 'w*': [dp, _]}"
	seconds := func(overlap string) float64 {
		cluster := idealCluster("nvlink", "100kB/s", "contention", "0.5")
		return complete(t, chain(4), spec+cluster+idealFramework("overlap", overlap)).Summary().StepSeconds
	}
	const links = 4 * 3 * 20
	apart := seconds("{weights: false, gradients: false}")
	near(t, "with no overlap", apart, links+0.04+6*layerSeconds)
	for _, overlap := range []string{"{weights: true, gradients: false}", "{weights: false, gradients: true}", "{weights: true}"} {
		if got := seconds(overlap); got < links || got > apart {
			t.Errorf("%s: got %v, want from %v to %v", overlap, got, links, apart)
		}
	}
}

func TestCommunicationSlowsKernelsOnlyWhileTheyRun(t *testing.T) {
	// The gradients' sums take 160s, and the backward pass 4s.
	spec := "mesh: dp=2\nbucket: 0\noptimizer: sgd\nshard: {x: [dp, _]}" + idealCluster("nvlink", "100kB/s", "contention", "0.5") +
		idealFramework("overlap", "{gradients: true}")
	stage := must(complete(t, chain(4), spec).Timeline(t.Context())).Stages[0]
	backward := stage.Passes[stage.Runs[1].Pass]
	expect(t, backward.Kind, "backward")
	near(t, "the backward pass", backward.Seconds, 1.5*4*layerSeconds)
}

func TestTheOptimizerReadsAndWritesItsState(t *testing.T) {
	const elements = 1000*1000 + 1000
	// The gradient is read twice and zeroed, and the parameter and each moment are read and written.
	for spec, bytes := range map[string]float64{
		"optimizer: sgd": 3*4 + 2*2*4, "optimizer: adam": 3*4 + 3*2*4, "optimizer: {kind: adam, shard: x}": (3*4 + 3*2*4) / 2,
	} {
		p := complete(t, chain(1), "mesh: x=2\n"+spec+idealCluster("memory_rate", "1GB/s")+idealFramework())
		passes := must(p.Timeline(t.Context())).Stages[0].Passes
		last := passes[len(passes)-1]
		expect(t, last.Kind, "optimizer")
		near(t, spec, last.ComputeSeconds, elements*bytes/1e9)
	}
}

func TestBandwidthOverridesAClustersLinks(t *testing.T) {
	const spec = "mesh: tp=2\nshard: {w0: [_, tp], w1: [tp, _]}\nbandwidth: {tp: 1MB/s}"
	near(t, "with a cluster", complete(t, chain(2), spec+ideal).Summary().Prediction.CommunicationSeconds, 2)
	near(t, "without", complete(t, chain(2), spec).Summary().CommSeconds, 2)
}

func TestASmallBandwidthWithNoUnitWarns(t *testing.T) {
	warnings := func(rate string) []string {
		return complete(t, chain(2), "mesh: tp=2\nbandwidth: {tp: "+rate+"}").Warnings()
	}
	expect(t, warnings("400"), `[bandwidth: "400" has no unit, and is read as bytes a second; write it as in 450GB/s or 400Gbit/s]`,
		len(warnings("400B/s")), 0, len(warnings("50000000000")), 0)
}

func TestAClusterSuppliesMemory(t *testing.T) {
	for spec, want := range map[string]int64{
		"cluster: h200": 141e9, "cluster: {gpu: A100, memory: 40GiB}": 40 << 30, "cluster: B200\nmemory: 1GiB": 1 << 30,
	} {
		summary := complete(t, chain(1), "mesh: x=1\n"+spec).Summary()
		expect(t, summary.MemoryBytes, want, summary.Fits, "yes")
	}
}

func TestAFrameworkAddsToThePeak(t *testing.T) {
	const spec = "mesh: x=1\noptimizer: sgd\nprecision: {compute: bfloat16}\ncluster: H100\n"
	plain := complete(t, chain(1), spec).Summary()
	held := complete(t, chain(1), spec+"framework: {gradient_copies: true, slack: 0.5, workspace: 1MiB}").Summary()
	expect(t, held.PeakBytes-plain.PeakBytes, plain.ParameterBytes+plain.ActivationBytes/2+1<<20, plain.Stages[0].FrameworkBytes, 0)
}

func TestBadClustersAreRefused(t *testing.T) {
	for spec, texts := range map[string][]string{
		"cluster: H10":                                          {"line 2", `no GPU "H10"`, `nearest: "H100"`, "A100, H100, H200, B200"},
		"cluster: {network: 1GB/s}":                             {"gpu is missing"},
		"cluster: {gpu: H100, gpus_per_node: 0}":                {"gpus_per_node", "from 1 to 1024"},
		"cluster: {gpu: H100, network: 400}":                    {"network", "has no unit"},
		"cluster: {gpu: H100, network: 4e2}":                    {"network", "has no unit"},
		"cluster: {gpu: H100, memory: 80}":                      {"memory", "80GB or 80GiB"},
		"cluster: {gpu: H100, flops: 989}":                      {"flops", "989TFLOP/s"},
		"cluster: {gpu: H100, memory: 0}":                       {"more than 0 bytes"},
		"cluster: {gpu: H100, product_efficiency: 70}":          {"product_efficiency", "to 1"},
		"cluster: {gpu: H100, memory_efficiency: NaN}":          {"memory_efficiency"},
		"cluster: {gpu: H100, kernel_latency: 5}":               {"kernel_latency", "20us"},
		"cluster: H100\nframework: megatron2":                   {`nearest: "megatron"`},
		"cluster: H100\nframework: {step_time: 1e9s}":           {"step_time", "limit"},
		"pipeline: {axis: x, balance: time}":                    {"parameters or flops"},
		"pipeline: {axis: x, balance: flops, split_before: w0}": {"only one"},
	} {
		refused(t, chain(1), "mesh: x=1\n"+spec, texts...)
	}
}

func TestAClusterWithNoGraphWarns(t *testing.T) {
	p := complete(t, nil, "mesh: x=2\ncluster: H100\ntensors: {w: 'float32[4]'}")
	_, err := p.Timeline(t.Context())
	expect(t, p.Summary().StepSeconds, 0, strings.Contains(fmt.Sprint(p.Warnings()), "no time is predicted"), true, err != nil, true)
}

const smallLlama = `{"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512,
	"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 1000, "torch_dtype": "bfloat16"}`

func TestCausalAttentionSkipsWhatItMasks(t *testing.T) {
	const seq, full = 1024, 4 * 4 * 1024 * 1024 * 256 / 2e9
	for spec, share := range map[string]float64{
		"mesh: x=1": (seq + 1) / 2.0 / seq,
		// The last rank's queries see the most. It has one key head too few to trade the sequence for heads.
		"mesh: x=8\nshard: {input_ids: [_, x]}": (seq - 127/2.0) / seq / 8,
	} {
		config := strings.Replace(smallLlama, `"num_attention_heads": 8, "num_key_value_heads": 4`, `"num_attention_heads": 4`, 1)
		p := planConfig(t, config, spec+"\ndims: {batch: 1, seq: 1024}"+ideal)
		near(t, spec, p.Summary().Prediction.AttentionSeconds, share*full)
	}
}

func TestTokensAndUtilisation(t *testing.T) {
	summary := planConfig(t, smallLlama, "mesh: dp=2\ndims: {seq: 64}\nglobal_batch: 6\nshard: {input_ids: [dp, _]}\n"+
		"model: {attention: unfused}"+ideal).Summary()
	expect(t, summary.Prediction.Tokens, 6*64, summary.Microbatches, 3)
	near(t, "tokens", summary.Prediction.TokensPerGpuSecond, 6*64/2/summary.StepSeconds)
	near(t, "utilisation", summary.Prediction.Utilisation, 1)
}

func TestAMaskHoldsNoTokens(t *testing.T) {
	g := newGraph()
	g.AddVar("attention_mask", program.Input, program.Int64, 4, 100)
	g.AddVar("input_ids", program.Input, program.Int64, 4, 1)
	g.weight("table", 10, 8).op("y = Gather table input_ids")
	expect(t, complete(t, g.Program, "mesh: x=1"+ideal).Summary().Prediction.Tokens, 4)
}

func TestExpertsShareTheirRows(t *testing.T) {
	const config = `{"model_type": "mixtral", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 4096,
		"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 100, "torch_dtype": "bfloat16"}`
	const experts = 8 * 64 * 2 * 2 * 3 * 64 * 4096 / 2e9
	seconds := func(spec string) float64 {
		return planConfig(t, config, spec+"\ndims: {batch: 8, seq: 64}"+ideal).Summary().Prediction.ProductSeconds
	}
	const cut = "mesh: ep=4\nshard: {input_ids: [ep, _], '*.experts.*': [ep, _, _]}"
	near(t, "cut", seconds(cut), seconds("mesh: ep=1")/4)
	near(t, "imbalanced", seconds(cut+"\nimbalance: 1.5"), seconds(cut)+0.5*experts/4)

	// One token reads about two of the eight experts.
	decode := "mesh: ep=1\nmodel: decode\ndims: {batch: 1, seq: 8}" +
		idealCluster("flops", "1000PFLOP/s", "memory_rate", "1GB/s") + idealFramework()
	const expert = 3 * 64 * 4096 * 2 / 1e9
	if got := planConfig(t, config, decode).Summary().Prediction.TokenSeconds / expert; got < 1.8 || got > 2.1 {
		t.Errorf("a token takes the time of reading %v experts", got)
	}
}

func TestBalancingFLOPsCountsTheHeadAndNotTheEmbedding(t *testing.T) {
	// The embedding and the head each have the parameters of two layers.
	config := strings.Replace(smallLlama, "1000", "4608", 1)
	for balance, want := range map[string]string{"parameters": "pp=1@1", "flops": "pp=1"} {
		p := planConfig(t, config, "mesh: pp=2\ndims: {batch: 1, seq: 8}\npipeline: {axis: pp, balance: "+balance+"}")
		expect(t, must(p.Tensor("model.layers.2.mlp.down_proj.weight")).Mesh, want)
	}
}
