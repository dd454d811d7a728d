package hf

import (
	"maps"
	"slices"

	"github.com/distattr/distattrd/program"
)

// This file reads the keys of compressed-tensors, which has a scheme for each group of modules.

func readCompressed(r reader, q *quantisation) {
	r.object("sparsity_config").only("format", "dense")
	if r.isSet("transform_config") {
		r.refuseScheme("transform_config", "transforming the activations")
	}
	r.only("quantization_status", "compressed", "frozen")
	q.exempt, q.head = r.readPatterns("ignore"), true
	if r.hasByteCache() {
		q.cacheScales = []scalar{listOfOne("k_scale", r.dtype), listOfOne("v_scale", r.dtype)}
	}
	groups := r.object("config_groups")
	if !r.isSet("config_groups") && q.cacheScales == nil && !r.isSet("sparsity_config") {
		r.expect("config_groups", "an object with a scheme for each group of modules")
	}
	for _, name := range slices.Sorted(maps.Keys(groups.values)) {
		one := r
		one.settings = groups.object(name)
		if !one.has("weights") {
			continue
		}
		g := group{scheme: one.readCompressedScheme(r.settings)}
		targets := listOf[string](one.settings, "targets", "texts")
		if len(targets) == 0 {
			one.expect("targets", `a list of modules, such as ["Linear"]`)
		}
		named, embedding := one.readPatterns("targets"), checkpointPaths(r.root+"."+r.embedding)
		if (slices.Contains(targets, "Embedding") || named.match(embedding)) && !q.exempt.match(embedding) {
			one.refuseScheme("targets", "quantising an embedding")
		}
		// Targets by name outrank those by class.
		if slices.Contains(targets, "Linear") {
			q.groups = append(q.groups, g)
			continue
		}
		g.targets = named
		q.groups = slices.Insert(q.groups, 0, g)
	}
}

// readCompressedScheme reads one of config_groups. outer has the format, unless the group has its own.
func (r reader) readCompressedScheme(outer settings) *scheme {
	w, inputs := r.object("weights"), r.object("input_activations")
	w.defaults = Object{"num_bits": 8, "symmetric": true, "type": "int"}
	s := &scheme{scale: r.dtype, scaleName: "_scale", packedName: true, listed: true, zeros: !w.flag("symmetric")}
	s.reordered = w.get("actorder") == true || w.get("actorder") == "group" || w.get("actorder") == "dynamic"
	switch w.text("strategy") {
	case "tensor":
	case "channel":
		s.outputs = 1
	case "group", "tensor_group":
		s.outputs, s.inputs = 1, w.size("group_size")
	case "block":
		s.outputs, s.inputs = w.block("block_structure")
	default:
		w.refuseScheme("strategy", "any but tensor, channel, group or block")
	}
	if w.has("scale_dtype") {
		s.scale = w.dtypeOf("scale_dtype")
	}
	if r.has("format") {
		outer = r.settings
	}
	switch outer.text("format") {
	case "float-quantized", "int-quantized", "naive-quantized":
		w.bits("num_bits", 8)
		s.layout, s.codes, s.packedName = bytesLayout, program.Int8, false
		if w.text("type") == "float" {
			s.codes = program.Float8E4M3FN
		}
	case "pack-quantized":
		s.layout, s.bits = packedLayout, w.bits("num_bits", 2, 4, 8)
	case "nvfp4-pack-quantized":
		s.layout, s.bits, s.scale = float4Layout, 4, program.Float8E4M3FN
		s.scalars = []scalar{listOfOne("weight_global_scale", program.Float32)}
		if r.has("input_activations") {
			s.scalars = append(s.scalars, listOfOne("input_global_scale", program.Float32))
		}
		return s
	case "mxfp4-pack-quantized":
		s.layout, s.bits, s.scale = float4Layout, 4, program.Uint8
	default:
		outer.refuseScheme("format", "that format")
	}
	if r.has("input_activations") && !inputs.isSet("dynamic") {
		s.scalars = []scalar{listOfOne("input_scale", r.dtype)}
		if inputs.get("symmetric") == false {
			s.scalars = append(s.scalars, listOfOne("input_zero_point", program.Int8))
		}
	}
	return s
}
