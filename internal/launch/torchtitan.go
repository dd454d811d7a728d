package launch

import "slices"

// torchtitan writes arguments that override a job's TOML file. Such a file may set any degree, so all are given.
func torchtitan(c *command) {
	shard := c.titanData()
	c.add("--parallelism.tensor_parallel_degree %d", c.Tensor)
	c.add("--parallelism.context_parallel_degree %d", c.Context)
	if c.Tensor > 1 && !c.Sequence {
		c.note("its tensor parallelism always has sequence parallelism, and this plan has none")
	}
	if c.Tensor > 1 && c.WholeVocabulary {
		c.note("it cuts the embedding and the head by vocabulary, which this plan does not")
	}
	if divisor := 2 * c.Tensor * c.Context; c.Seq%int64(divisor) != 0 {
		c.refuse("it needs a sequence length that is a multiple of %d", divisor)
	}
	c.titanExperts(shard)
	c.titanPipeline()
	// A pipeline cuts the local batch into microbatches. Without one, local batches are accumulated.
	local := c.Microbatch
	if c.Stages > 1 {
		local *= c.microbatches()
	}
	c.add("--training.local_batch_size %d", local)
	c.add("--training.global_batch_size %d", c.GlobalBatch)
	c.add("--training.seq_len %d", c.Seq)
	c.titanRecomputation()
}

// titanData returns the data-parallel ranks over which parameters are cut. The context-parallel ranks always cut them.
func (c *command) titanData() (shard int) {
	keepsGathered := c.FSDP == 1 && c.ZeRO > 0 && c.Data*c.Context > 1
	switch {
	case keepsGathered:
		shard = c.Data
		c.note("it has no ZeRO-%d; the nearest is FSDP that keeps the weights gathered until the backward pass", c.ZeRO)
	case c.FSDP%c.Context == 0:
		shard = c.FSDP / c.Context
	case c.Data%c.FSDP == 0:
		shard = c.FSDP
		c.note("it also cuts the parameters over the context-parallel ranks")
	default:
		c.refuse("it cuts the parameters over all the context-parallel ranks, not some")
		return 1
	}
	if shard*c.Context == 1 && c.Data > 1 && c.Tensor*c.Stages*c.Expert > 1 {
		c.refuse("it combines data parallelism with other kinds only as FSDP")
	}
	if c.FSDP > 1 && c.ZeRO > 0 && shard < c.Data {
		c.note("it does not cut the optimiser's state over the replicas, and so needs more memory")
	}
	c.add("--parallelism.data_parallel_replicate_degree %d", c.Data/shard)
	c.add("--parallelism.data_parallel_shard_degree %d", shard)
	switch {
	case keepsGathered:
		c.add("--parallelism.fsdp_reshard_after_forward never")
	case c.FSDP > 1 && c.Stages > 1:
		c.add("--parallelism.fsdp_reshard_after_forward always")
	}
	return shard
}

func (c *command) titanExperts(shard int) {
	if c.Expert == 1 {
		return
	}
	c.add("--parallelism.expert_parallel_degree %d", c.Expert)
	c.add("--parallelism.expert_tensor_parallel_degree %d", c.ExpertTensor)
	// Experts take all the context-parallel ranks, the tensor-parallel ones that do not cut them, and some of FSDP's.
	least := c.Context * c.Tensor / c.ExpertTensor
	switch {
	case c.Expert%least != 0 || shard*least%c.Expert != 0:
		c.refuse("its expert degree must here be a multiple of %d that divides %d, not %d",
			least, shard*least, c.Expert)
	case least > 1:
		c.note("it deals the experts to neighbouring ranks, tensor-parallel and context-parallel ones included")
	}
}

func (c *command) titanPipeline() {
	c.add("--parallelism.pipeline_parallel_degree %d", c.Stages)
	if c.Stages == 1 {
		return
	}
	schedule := "1F1B"
	if c.Chunks > 1 {
		schedule = "Interleaved1F1B"
	}
	c.add("--parallelism.pipeline_parallel_schedule %s", schedule)
	c.add("--parallelism.pipeline_parallel_microbatch_size %d", c.Microbatch)
	if c.microbatches() < int64(c.Stages) {
		c.refuse("its schedules need a microbatch for each of the %d stages, and this plan has %d",
			c.Stages, c.microbatches())
	}
	if rounds := max(c.microbatches()/int64(c.Stages), 1); c.Chunks > 1 && c.microbatches()%rounds != 0 {
		c.refuse("its interleaved schedule needs equal rounds, and %d microbatches make %d", c.microbatches(), rounds)
	}
	if c.StagesInner && c.Data > 1 {
		c.note("it puts the stages outermost, so other traffic crosses nodes")
	}
	split, ok := c.nearestSplit()
	if !ok {
		c.refuse("no arguments give it %d parts; list their modules in parallelism.module_fqns_per_model_part",
			len(c.LayersPerPart))
		return
	}
	c.add("--parallelism.pipeline_parallel_first_stage_less_layers %d", split.first)
	c.add("--parallelism.pipeline_parallel_last_stage_less_layers %d", split.last)
	if c.Chunks > 2 {
		c.add("--parallelism.pipeline_parallel_layers_per_stage %d", split.most)
	}
	if !slices.Equal(split.parts, c.LayersPerPart) {
		c.note("its parts have %v layers, not %v, unless parallelism.module_fqns_per_model_part lists them",
			split.parts, c.LayersPerPart)
	}
}

// A titanSplit is how torchtitan cuts a model if the embedding counts as first layers, and the head as last.
type titanSplit struct {
	first, last int
	// most is the largest part, with those counted.
	most  int
	parts []int
}

// maxEndLayers is the most layers that the embedding or the head is tried as.
const maxEndLayers = 16

// nearestSplit returns the split that moves the fewest of the plan's layers.
func (l Layout) nearestSplit() (best titanSplit, ok bool) {
	least := 0
	for first := range maxEndLayers + 1 {
		for last := range maxEndLayers + 1 {
			split, valid := l.splitWith(first, last)
			moved := 0
			for i, layers := range split.parts {
				moved += max(layers-l.LayersPerPart[i], 0)
			}
			if valid && (!ok || moved < least) {
				best, least, ok = split, moved, true
			}
		}
	}
	return best, ok
}

// splitWith shares the layers evenly, and gives those left over to the first parts.
func (l Layout) splitWith(first, last int) (_ titanSplit, ok bool) {
	count, total := len(l.LayersPerPart), l.Layers+first+last
	each, most := total/count, (total+count-1)/count
	// One or two chunks are its defaults. More follow only from the size of a part.
	if each < max(first, last, 1) || l.Chunks > 2 && (total+most-1)/most != count {
		return titanSplit{}, false
	}
	parts := slices.Repeat([]int{each}, count)
	for i := range total % count {
		parts[i]++
	}
	parts[0] -= first
	parts[count-1] -= last
	return titanSplit{first, last, most, parts}, true
}

func (c *command) titanRecomputation() {
	switch {
	case c.recomputed() == 0 && c.RecomputesAttention:
		c.add("--activation_checkpoint.mode selective")
		c.add("--activation_checkpoint.selective_ac_option op")
		c.note("it cannot recompute attention alone; its choice by op keeps attention's result and recomputes others")
	case c.recomputed() == 0:
		c.add("--activation_checkpoint.mode none")
	case 2*c.recomputed() > c.Layers:
		c.add("--activation_checkpoint.mode full")
		if c.recomputed() < c.Layers {
			c.note("it recomputes all %d layers in place of %d", c.Layers, c.recomputed())
		}
	default:
		every := c.Layers / c.recomputed()
		c.add("--activation_checkpoint.mode selective")
		c.add("--activation_checkpoint.selective_ac_option %d", every)
		c.note("it recomputes one layer in every %d, in place of the plan's %d", every, c.recomputed())
	}
}
