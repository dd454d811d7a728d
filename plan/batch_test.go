package plan_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/distattr/distattrd/plan"
)

func TestDecodingFindsTheLargestBatch(t *testing.T) {
	spec := func(batch int64) string {
		return fmt.Sprintf("mesh: dp=2\nmodel: decode\ncluster: H100\nmemory: 200MiB\nshard: {input_ids: [dp, _]}\n"+
			"dims: {batch: %d, seq: 512}", batch)
	}
	predicted := planConfig(t, smallLlama, spec(4)).Summary().Prediction
	largest := predicted.GetLargestBatch()
	expect(t, largest%2, 0, predicted.Tokens, 4, predicted.TokenSeconds > 0, true, predicted.Framework, "cuda-graphs",
		planConfig(t, smallLlama, spec(largest)).Summary().Fits, "yes", planConfig(t, smallLlama, spec(largest+2)).Summary().Fits, "no")
	none := planConfig(t, smallLlama, strings.Replace(spec(4), "200MiB", "1MiB", 1)).Summary().Prediction
	expect(t, none.LargestBatch != nil, true, none.GetLargestBatch(), 0)
}

func TestEachMicrobatchHasItsOwnCache(t *testing.T) {
	const caches = 8 * 4 * 512 * 32 * 2 // of one sequence
	for layout, stages := range map[string]int64{"mesh: pp=1": 1, "mesh: pp=2\npipeline: {axis: pp, split_before: '*.layers.2.*'}": 2} {
		summary := func(batch string) *plan.Summary {
			return planConfig(t, smallLlama, layout+"\nmodel: decode\ncluster: H100\nmemory: 200MiB\n"+batch).Summary()
		}
		whole, cut := summary("dims: {seq: 512}\nglobal_batch: 32"), summary("dims: {seq: 512, batch: 8}\nglobal_batch: 32")
		expect(t, whole.Microbatches, 0, cut.Microbatches, 4, whole.Stages[1%stages].StateBytes, 32*caches/stages,
			cut.Stages[1%stages].StateBytes/1000, 32*caches/stages/1000)
		largest := cut.Prediction.GetLargestBatch()
		expect(t, largest*caches/stages < 200<<20, true,
			summary(fmt.Sprintf("dims: {seq: 512}\nmicrobatches: 4\nglobal_batch: %d", largest)).Fits, "yes",
			summary(fmt.Sprintf("dims: {seq: 512}\nmicrobatches: 4\nglobal_batch: %d", largest+4)).Fits, "no")
	}
}

func TestTheLargestBatchKeepsAStatedMicrobatch(t *testing.T) {
	summary := func(global int64) *plan.Summary {
		return planConfig(t, smallLlama, "mesh: dp=2\nmodel: decode\ncluster: H100\nmemory: 200MiB\nshard: {input_ids: [dp, _]}\n"+
			fmt.Sprintf("dims: {seq: 512, batch: 6}\nglobal_batch: %d", global)).Summary()
	}
	largest := summary(6).Prediction.GetLargestBatch()
	expect(t, largest%6, 0, summary(largest).Fits, "yes", summary(largest+6).Fits, "no",
		summary(largest+6).Prediction.GetLargestBatch(), largest, summary(60_000).Prediction.GetLargestBatch(), largest)
}

func TestACacheThatIsAnInputCountsOnceForEachMicrobatch(t *testing.T) {
	g := newGraph().input("x", 1, 1000).input("past0", 25000, 1000).input("past1", 25000, 1000).
		weight("w0", 1000, 1000).weight("w1", 1000, 1000).
		op("a = MatMul x w0").op("s0 = Gemm a past0", "transB", int64(1)).op("b = MatMul s0 past0").
		op("c = MatMul b w1").op("s1 = Gemm c past1", "transB", int64(1)).op("y = MatMul s1 past1")
	for _, schedule := range []string{"1f1b", "gpipe"} {
		spec := "mesh: pp=2\nmodel: decode\nmicrobatches: 4\npipeline: {axis: pp, split_before: w1, schedule: " + schedule + "}"
		stages := complete(t, g.Program, spec).Summary().Stages
		// Four caches of 100 MB, and a weight of 4.
		expect(t, stages[0].PeakBytes/1e6, 404, stages[1].PeakBytes/1e6, 404)
	}
}

func TestABatchThatCannotBePlannedLeavesTheLargestOpen(t *testing.T) {
	p := planConfig(t, smallLlama, "mesh: dp=65536\nmodel: decode\ncluster: H100\nmemory: 1000PB\nshard: {input_ids: [dp, _]}\n"+
		"dims: {batch: 65536, seq: 65536}")
	expect(t, p.Summary().Prediction.LargestBatch == nil, true)
	expect(t, strings.Contains(fmt.Sprint(p.Warnings()), "largest batch was not found"), true)
}

func TestAHugeGlobalBatchIsNeverOneTensor(t *testing.T) {
	p := planConfig(t, smallLlama, "mesh: dp=65536\nshard: {input_ids: [dp, _]}\ndims: {seq: 8192}\nglobal_batch: 65_536_000_000")
	expect(t, p.Summary().Microbatches, 1_000_000)
}

func TestWritingACacheDoesNotCopyIt(t *testing.T) {
	stage := planConfig(t, smallLlama, "mesh: x=1\nmodel: decode\ndims: {batch: 4, seq: 4096}").Summary().Stages[0]
	const oneCache = 4 * 4 * 4096 * 32 * 2
	expect(t, stage.StateBytes, 8*oneCache, stage.GraphRegionBytes < oneCache/16, true)
}

func TestGlobalBatchSetsWhatIsLeftOut(t *testing.T) {
	const layout = "mesh: dp=4\noptimizer: sgd\nshard: {'{input_ids,labels}': [dp, _]}\nglobal_batch: 24\n"
	for spec, want := range map[string][2]int{
		"dims: {seq: 8}": {4, 6}, "dims: {seq: 8, batch: 8}": {8, 3}, "dims: {seq: 8}\nmicrobatches: 2": {12, 2},
		"dims: {seq: 8, batch: 12}\nmicrobatches: 2": {12, 2}, "shapes: {'{input_ids,labels}': [8, 8]}": {8, 3},
	} {
		p := planConfig(t, smallLlama, layout+spec)
		restored := must(plan.FromParts(must(p.Parts()), p.Graph()))
		expect(t, must(p.Tensor("input_ids")).Shape[0], want[0], p.Summary().Microbatches, want[1],
			must(restored.Lower(0)).Microbatches, want[1])
	}
	expect(t, complete(t, chain(1), "mesh: x=1\nglobal_batch: 1500").Summary().Microbatches, 3)
	fixed := complete(t, chain(1), "mesh: x=1\nglobal_batch: 500\nmicrobatches: 2")
	expect(t, fixed.Warnings(), `[global_batch: a microbatch should have 250 sequences, but input "x" has 500; `+
		`the figures are for 2 microbatches of those]`)
}

func TestAGlobalBatchThatDoesNotDivideNamesThoseThatDo(t *testing.T) {
	const layout = "mesh: dp=8\nshard: {input_ids: [dp, _]}\n"
	for spec, texts := range map[string][]string{
		"global_batch: 100\ndims: {seq: 8}":                           {"line 3", "each of which has 8", "use 96 or 104"},
		"global_batch: 100\ndims: {seq: 8, batch: 16}":                {"use 96 or 112"},
		"global_batch: 96\ndims: {seq: 8, batch: 12}":                 {"8 ranks", "for the batch, use 8 or 16"},
		"global_batch: 100\ndims: {seq: 8, batch: 20}":                {"8 ranks", "use 96 or 104"},
		"global_batch: 100\ndims: {seq: 8}\nmicrobatches: 3":          {"3 microbatches", "use 99 or 102"},
		"global_batch: 100\ndims: {seq: 8}\nmicrobatches: 5":          {"8 ranks", "use 80 or 120"},
		"global_batch: 64\ndims: {seq: 8, batch: 8}\nmicrobatches: 3": {"leave one of the three out"},
		"global_batch: 0\ndims: {seq: 8}":                             {"from 1"},
		"global_batch: 8000000000000\ndims: {seq: 8, batch: 8}":       {"over the limit"},
	} {
		refused(t, fromConfig(t, smallLlama, "mesh: x=1"), layout+spec, texts...)
	}
}
