package launch

import (
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func dataParallel() Layout {
	return Layout{
		Data: 8, Tensor: 1, Context: 1, Expert: 1, Stages: 1, Chunks: 1, ExpertTensor: 1, FSDP: 1,
		Microbatch: 2, GlobalBatch: 128, Seq: 4096, Layers: 32, Trains: true,
	}
}

func staged(l *Layout, stages int, parts ...int) {
	l.Stages, l.Chunks, l.LayersPerPart, l.FSDP = stages, len(parts)/stages, parts, l.Data
}

func TestAllArgumentsOfALayout(t *testing.T) {
	l := dataParallel()
	l.Tensor, l.Sequence, l.FSDP, l.RecomputedPerPart = 2, true, 8, []int{32}
	want := []string{
		"--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 1 --use-megatron-fsdp " +
			"--data-parallel-sharding-strategy optim_grads_params --ckpt-format fsdp_dtensor --use-distributed-optimizer " +
			"--overlap-param-gather --overlap-grad-reduce --micro-batch-size 2 --global-batch-size 128 --seq-length 4096 " +
			"--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
		"--parallelism.data_parallel_replicate_degree 1 --parallelism.data_parallel_shard_degree 8 " +
			"--parallelism.tensor_parallel_degree 2 --parallelism.context_parallel_degree 1 --parallelism.pipeline_parallel_degree 1 " +
			"--training.local_batch_size 2 --training.global_batch_size 128 --training.seq_len 4096 --activation_checkpoint.mode full",
	}
	for i, s := range Settings(l) {
		if got := strings.Join(s.Arguments, " "); got != want[i] {
			t.Errorf("%s: got\n%s\nwant\n%s", s.Framework, got, want[i])
		}
	}
}

// Each case lists texts that a framework's arguments or notes must have. One after "!" they must lack, and "cannot" means no arguments.
func TestSettings(t *testing.T) {
	for name, c := range map[string]struct {
		change          func(*Layout)
		megatron, titan string
	}{
		"data":      {func(*Layout) {}, "!distributed-optimizer; --overlap-grad-reduce", "replicate_degree 8; shard_degree 1; mode none"},
		"inference": {func(l *Layout) { l.Trains = false }, "cannot; for training", "cannot; for training"},
		"uneven":    {func(l *Layout) { l.GlobalBatch = 100 }, "cannot; whole microbatches", "cannot"},
		"ZeRO-1":    {func(l *Layout) { l.ZeRO = 1 }, "--use-distributed-optimizer; !fsdp", "shard_degree 8; forward never; no ZeRO-1"},
		"ZeRO-2":    {func(l *Layout) { l.ZeRO = 2 }, "--use-megatron-fsdp; strategy optim_grads --", "no ZeRO-2"},
		"HSDP":      {func(l *Layout) { l.FSDP = 4 }, "instances 2; !outer", "replicate_degree 2; shard_degree 4"},
		"tensor":    {func(l *Layout) { l.Tensor = 2 }, "!--sequence-parallel; CONNECTIONS=1", "cannot; only as FSDP"},
		"whole vocabulary": {
			func(l *Layout) { l.Tensor, l.FSDP, l.WholeVocabulary = 2, 8, true }, "by vocabulary", "by vocabulary; always has sequence",
		},
		"context":      {func(l *Layout) { l.Context, l.FSDP = 2, 16 }, "--context-parallel-size 2; !instances", "shard_degree 8; !also"},
		"bare context": {func(l *Layout) { l.Context = 2 }, "!fsdp", "replicate_degree 8; also cuts"},
		"odd sequence": {func(l *Layout) { l.Context, l.Seq = 2, 6 }, "cannot; multiple of 4", "cannot; multiple of 4"},
		"experts": {
			func(l *Layout) { l.Expert, l.FSDP, l.Tensor, l.ExpertTensor = 4, 8, 2, 2 },
			"--expert-model-parallel-size 4; --expert-tensor-parallel-size 2; --sequence-parallel; needs sequence",
			"expert_parallel_degree 4; expert_tensor_parallel_degree 2; !neighbouring",
		},
		"experts beyond FSDP": {func(l *Layout) { l.Expert, l.FSDP = 8, 4 }, "parallel-size 8", "cannot; divides 4, not 8"},
		"even stages": {
			func(l *Layout) { staged(l, 4, 8, 8, 8, 8) }, "--pipeline-model-parallel-size 4; !layout; !virtual",
			"schedule 1F1B; microbatch_size 2; local_batch_size 16; first_stage_less_layers 0; forward always; !its parts",
		},
		"light ends": {
			func(l *Layout) { l.Layers = 30; staged(l, 4, 3, 4, 4, 4, 4, 4, 4, 3) }, "layout 'Et*3|(t*4|)*6,t*3L'; !virtual",
			"Interleaved1F1B; first_stage_less_layers 1; !layers_per_stage; !its parts",
		},
		"four chunks": {
			func(l *Layout) { staged(l, 2, 4, 4, 4, 4, 4, 4, 4, 4) }, "--num-virtual-stages-per-pipeline-rank 4", "layers_per_stage 4",
		},
		"ragged stages":    {func(l *Layout) { staged(l, 4, 9, 6, 9, 8) }, "'Et*9|t*6|t*9|t*8L'", "not [9 6 9 8]"},
		"few microbatches": {func(l *Layout) { l.GlobalBatch = 16; staged(l, 2, 8, 8, 8, 8) }, "cannot; groups of 2", "cannot"},
		"inner stages":     {func(l *Layout) { l.StagesInner = true; staged(l, 2, 16, 16) }, "--use-tp-pp-dp-mapping", "outermost"},
		"inner, with experts": {
			func(l *Layout) { l.StagesInner, l.Expert = true, 2; staged(l, 2, 16, 16) }, "!mapping; outermost", "outermost",
		},
		"attention":   {func(l *Layout) { l.RecomputesAttention = true }, "granularity selective; !method", "option op; alone"},
		"some layers": {func(l *Layout) { l.RecomputedPerPart = []int{10} }, "method block; num-layers 10; !in place", "option 3; every 3"},
		"most layers": {
			func(l *Layout) { l.RecomputedPerPart = []int{16, 4}; staged(l, 2, 16, 16) },
			"num-layers 16; 32 layers in place of 20", "mode full; all 32",
		},
	} {
		l := dataParallel()
		c.change(&l)
		for i, s := range Settings(l) {
			text := strings.Join(slices.Concat(s.Arguments, s.Notes), " ")
			wants := strings.Split([]string{c.megatron, c.titan}[i], "; ")
			if refused := wants[0] == "cannot"; refused != (len(s.Arguments) == 0) || text == "" {
				t.Errorf("%s: %s has %q", name, s.Framework, text)
			}
			for _, want := range wants {
				if part, lacks := strings.CutPrefix(want, "!"); want != "cannot" && strings.Contains(text, part) == lacks {
					t.Errorf("%s: %s has %q, want %q", name, s.Framework, text, want)
				}
			}
		}
	}
}

// Megatron drops the commas, and then unrolls the brackets and the letters.
func TestLayoutTextIsReadBack(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for range 200 {
		parts := make([]int, 2+r.IntN(14))
		for i := range parts {
			parts[i] = []int{0, 1, 2, 12}[r.IntN(4)]
		}
		text := strings.ReplaceAll(layoutText(parts), ",", "")
		for _, repeat := range []*regexp.Regexp{regexp.MustCompile(`\(([^)]+)\)\*(\d+)`), regexp.MustCompile(`(.)\*(\d+)`)} {
			text = repeat.ReplaceAllStringFunc(text, func(match string) string {
				groups := repeat.FindStringSubmatch(match)
				count, _ := strconv.Atoi(groups[2])
				return strings.Repeat(groups[1], count)
			})
		}
		var want []string
		for _, layers := range parts {
			want = append(want, strings.Repeat("t", layers))
		}
		if text != "E"+strings.Join(want, "|")+"L" {
			t.Fatalf("%v is written as %s", parts, layoutText(parts))
		}
	}
}
