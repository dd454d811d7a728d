package plan_test

import (
	"fmt"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/plan"
)

// wideVocabulary has its parameters at the ends, so a split by them is not the split by FLOPs.
const wideVocabulary = `{"model_type": "llama", "dtype": "bfloat16", "vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 2816,
	"num_hidden_layers": 6, "num_attention_heads": 16, "num_key_value_heads": 4}`

func TestAnOpenSplitIsNoSlowerThanAStatedOne(t *testing.T) {
	seconds := func(balance string) float64 {
		job := "cluster: H100\ndims: {seq: 1024}\nglobal_batch: 48\noptimizer: adamw\nmesh: pp=2,dp=2\nmemory: 1100MiB\n" +
			"pipeline: {axis: pp" + balance + "}"
		return searchConfig(t, wideVocabulary, job, plan.SearchOptions{}).Candidates[0].Summary.StepSeconds
	}
	open, byParameters, byFLOPs := seconds(""), seconds(", balance: parameters"), seconds(", balance: flops")
	if open != byParameters || byFLOPs < 1.1*open {
		t.Errorf("left open it takes %v, by parameters %v, and by FLOPs %v", open, byParameters, byFLOPs)
	}
}

func TestThePlanFileAsItIsKeepsItsSplit(t *testing.T) {
	for _, pipeline := range []string{"", "pipeline: {axis: pp}\n"} {
		job := trainingJob + pipeline + "mesh: pp=2,dp=2\nshard: {input_ids: [dp, _]}"
		result := searchConfig(t, wideVocabulary, job, plan.SearchOptions{})
		got, want := result.Alternatives[0], must(plan.ParseSpec([]byte(job)))
		if got.Name != "the plan file as it is" || !proto.Equal(got.Candidate.Spec.Pipeline, want.Pipeline) {
			t.Errorf("with %q, the first alternative is %v", pipeline, got)
		}
	}
}

func TestTheFewestDevicesSuitStatedChunks(t *testing.T) {
	job := "cluster: H100\ndims: {seq: 1024}\nglobal_batch: 48\noptimizer: adamw\nmemory: 1GiB\n" +
		"pipeline: {axis: pp, chunks: 2, split_before: ['model.layers.{1..5}.*']}"
	if result := searchConfig(t, wideVocabulary, job, plan.SearchOptions{Devices: 3}); result.FewestDevices != 6 {
		t.Errorf("got %d devices, with the warnings %q", result.FewestDevices, result.Warnings)
	}
}

func TestOnePatternMayListTheSplits(t *testing.T) {
	const spec = "mesh: pp=4\ndims: {batch: 1, seq: 8}\npipeline: {axis: pp, split_before: [%s]}"
	listed := planConfig(t, searchedLlama, fmt.Sprintf(spec, "'*.layers.{1..5..2}.*'"))
	each := planConfig(t, searchedLlama, fmt.Sprintf(spec, "'*.layers.1.*', '*.layers.3.*', '*.layers.5.*'"))
	expect(t, proto.Equal(listed.Summary(), each.Summary()), true)
	refused(t, fromConfig(t, searchedLlama, "{}"), fmt.Sprintf(spec, "'*.layers.{1,2}.*'"), "has 1 patterns", "need 3")
}

func TestTheFewestDevicesSuitAStatedSplit(t *testing.T) {
	job := trainingJob + "memory: 1.5GB\npipeline: {axis: pp, chunks: 1, split_before: ['*.layers.{2,4}.*']}"
	fewest := int(searchConfig(t, searchedLlama, job, plan.SearchOptions{Devices: 3}).FewestDevices)
	if fewest == 0 || fewest%3 != 0 {
		t.Fatalf("the fewest devices for three stages are %d", fewest)
	}
	expect(t, searchConfig(t, searchedLlama, job, plan.SearchOptions{Devices: fewest}).Candidates[0].Rejected, "")
}
