package launch

import (
	"fmt"
	"slices"
	"strings"
)

// megatron writes the arguments of pretrain_gpt.py. The ranks that the degrees leave over are data-parallel.
func megatron(c *command) {
	c.megatronTensor()
	c.megatronPipeline()
	if c.Context > 1 {
		c.add("--context-parallel-size %d", c.Context)
		if c.Seq%int64(2*c.Context) != 0 {
			c.refuse("it needs a sequence length that is a multiple of %d, twice the context degree", 2*c.Context)
		}
	}
	c.megatronExperts()
	c.megatronData()
	c.add("--micro-batch-size %d", c.Microbatch)
	c.add("--global-batch-size %d", c.GlobalBatch)
	c.add("--seq-length %d", c.Seq)
	c.megatronRecomputation()
}

func (c *command) megatronTensor() {
	c.add("--tensor-model-parallel-size %d", c.Tensor)
	if c.Tensor == 1 {
		return
	}
	if c.Sequence || c.Expert > 1 {
		c.add("--sequence-parallel")
	}
	if !c.Sequence && c.Expert > 1 {
		c.note("it needs sequence parallelism where experts meet tensor parallelism, and this plan has none")
	}
	if c.WholeVocabulary {
		c.note("it cuts the embedding and the head by vocabulary, which this plan does not")
	}
}

func (c *command) megatronPipeline() {
	c.add("--pipeline-model-parallel-size %d", c.Stages)
	if c.Stages == 1 {
		return
	}
	switch {
	case slices.Min(c.LayersPerPart) != slices.Max(c.LayersPerPart):
		c.add("--pipeline-model-parallel-layout '%s'", layoutText(c.LayersPerPart))
	case c.Chunks > 1:
		c.add("--num-virtual-stages-per-pipeline-rank %d", c.Chunks)
	}
	if c.Chunks > 1 && c.microbatches()%int64(c.Stages) != 0 {
		c.refuse("it interleaves microbatches in groups of %d, one for each stage, and this plan has %d",
			c.Stages, c.microbatches())
	}
	switch {
	case !c.StagesInner || c.Data == 1:
	case c.Context > 1 || c.Expert > 1:
		c.note("with context or expert parallelism it puts the stages outermost, so other traffic crosses nodes")
	default:
		c.add("--use-tp-pp-dp-mapping")
	}
}

// layoutText writes the parts as in Et*3|(t*4|)*2,t*3L: E is the embedding, t a layer and L the head with the loss.
func layoutText(parts []int) string {
	layers := func(n int) string {
		if n < 2 {
			return strings.Repeat("t", n)
		}
		return fmt.Sprintf("t*%d", n)
	}
	text := "E" + layers(parts[0]) + "|"
	for middle := parts[1 : len(parts)-1]; len(middle) > 0; {
		run := 1
		for run < len(middle) && middle[run] == middle[0] {
			run++
		}
		if run == 1 {
			text += layers(middle[0]) + "|"
		} else {
			text += fmt.Sprintf("(%s|)*%d,", layers(middle[0]), run)
		}
		middle = middle[run:]
	}
	return text + layers(parts[len(parts)-1]) + "L"
}

func (c *command) megatronExperts() {
	if c.Expert == 1 {
		return
	}
	c.add("--expert-model-parallel-size %d", c.Expert)
	c.add("--expert-tensor-parallel-size %d", c.ExpertTensor)
	if c.ExpertTensor < c.Tensor || c.Context > 1 {
		c.note("it deals the experts to neighbouring ranks, tensor-parallel and context-parallel ones included")
	}
}

func (c *command) megatronData() {
	// Context-parallel ranks hold the same weights, so they are in every group that shares state.
	ranks := c.Data * c.Context
	usesFSDP := ranks > 1 && (c.FSDP > 1 || c.ZeRO == 2)
	if usesFSDP {
		strategy := "optim_grads"
		if c.FSDP > 1 {
			strategy = "optim_grads_params"
		}
		c.add("--use-megatron-fsdp")
		c.add("--data-parallel-sharding-strategy %s", strategy)
		c.add("--ckpt-format fsdp_dtensor")
	}
	if c.FSDP > 1 && c.FSDP < ranks {
		c.add("--num-distributed-optimizer-instances %d", ranks/c.FSDP)
		if c.ZeRO > 0 {
			c.add("--outer-dp-sharding-strategy optim")
		}
	}
	if ranks > 1 && (c.FSDP > 1 || c.ZeRO > 0) {
		c.add("--use-distributed-optimizer")
		c.add("--overlap-param-gather")
	}
	if ranks > 1 {
		c.add("--overlap-grad-reduce")
	}
	switch {
	case usesFSDP:
		c.note("its FSDP needs CUDA_DEVICE_MAX_CONNECTIONS unset, or above 1")
	case c.Tensor > 1 || c.Context > 1:
		c.note("before Blackwell it needs CUDA_DEVICE_MAX_CONNECTIONS=1")
	}
}

func (c *command) megatronRecomputation() {
	if c.recomputed() == 0 {
		if c.RecomputesAttention {
			c.add("--recompute-granularity selective")
		}
		return
	}
	c.add("--recompute-granularity full")
	if c.recomputed() >= c.Layers {
		c.add("--recompute-method uniform")
		c.add("--recompute-num-layers 1")
		return
	}
	// It recomputes the first so many layers of every part. Taking the plan's most, no part needs more memory.
	each := slices.Max(c.RecomputedPerPart)
	total := 0
	for _, layers := range c.LayersPerPart {
		total += min(layers, each)
	}
	c.add("--recompute-method block")
	c.add("--recompute-num-layers %d", each)
	if total != c.recomputed() {
		c.note("it recomputes alike on every stage, and so %d layers in place of %d", total, c.recomputed())
	}
	if c.RecomputesAttention {
		c.note("it cannot also recompute the other layers' attention, and so needs more memory")
	}
}
