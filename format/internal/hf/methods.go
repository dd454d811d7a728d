package hf

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/program"
)

// This file reads the keys of each quant_method but compressed-tensors.

var methods = map[string]func(reader, *quantisation){
	"fp8": readFP8, "fbgemm_fp8": readFBGEMM, "compressed-tensors": readCompressed, "gptq": readGPTQ, "awq": readAWQ,
	"mxfp4": readMXFP4, "modelopt": readModelOpt, "bitsandbytes": readBitsAndBytes,
}

func readFP8(r reader, q *quantisation) {
	r.only("fmt", "e4m3")
	r.only("activation_scheme", "dynamic", "static")
	if r.isSet("modules_to_convert") {
		r.refuseScheme("modules_to_convert", "quantising other modules than projections")
	}
	s := &scheme{layout: bytesLayout, codes: program.Float8E4M3FN, scale: program.Float32, scaleName: "_scale_inv"}
	// transformers writes null for one scale. Tools that leave the key out use other names.
	inputScale := "activation_scale"
	if _, named := r.values["weight_block_size"]; !named {
		s.scaleName, inputScale = "_scale", "input_scale"
	}
	if r.has("weight_block_size") {
		s.outputs, s.inputs = r.block("weight_block_size")
	}
	if r.text("activation_scheme") == "static" {
		s.scalars = floats(inputScale)
	}
	r.only("kv_cache_scheme", "static")
	if r.has("kv_cache_scheme") {
		q.cacheScales = floats("k_scale", "v_scale")
	}
	if r.has("scale_fmt") && r.text("scale_fmt") != "float" {
		r.note("%s, but the scales are taken to be stored as float32", r.describe("scale_fmt"))
	}
	r.use(q, s, "modules_to_not_convert", "ignored_layers")
}

func readFBGEMM(r reader, q *quantisation) {
	s := &scheme{layout: bytesLayout, codes: program.Float8E4M3FN, scale: program.Float32, scaleName: "_scale"}
	s.outputs = 1
	r.use(q, s, "modules_to_not_convert")
}

func readGPTQ(r reader, q *quantisation) {
	r.only("checkpoint_format", "gptq", "gptq_v2")
	r.only("format", "gptq", "gptq_v2")
	r.only("pack_dtype", "int32")
	for _, key := range []string{"dynamic", "is_marlin_format"} {
		if r.isSet(key) {
			r.refuseScheme(key, "that form of GPTQ")
		}
	}
	s := &scheme{layout: gptqLayout, bits: r.bits("bits", 2, 3, 4, 8), inputs: r.groupSize()}
	s.reordered = r.flag("desc_act")
	r.use(q, s, "modules_to_not_convert")
	q.head = r.flag("lm_head")
	if r.isSet("modules_in_block_to_quantize") {
		const key = "modules_in_block_to_quantize"
		r.values = Object{key: slices.Concat(listOf[[]any](r.settings, key, "lists")...)}
		q.groups[0].targets = r.readPatterns(key)
	}
}

func readAWQ(r reader, q *quantisation) {
	r.only("version", "gemm")
	r.only("format", "gemm")
	r.defaults = Object{"bits": 4, "zero_point": true}
	if !r.flag("zero_point") {
		r.refuseScheme("zero_point", "AWQ without zero points")
	}
	bits := r.bits(r.spelling("w_bit", "bits"), 4)
	r.use(q, &scheme{layout: awqLayout, bits: bits, inputs: r.groupSize()}, "modules_to_not_convert")
}

func readMXFP4(r reader, q *quantisation) {
	if !r.experts.clamped {
		r.refuseScheme("quant_method", "mxfp4 outside gpt_oss")
	}
	r.use(q, &scheme{layout: blocksLayout, bits: 4, inputs: 32}, "modules_to_not_convert")
	q.onlyExperts = true
}

func readModelOpt(r reader, q *quantisation) {
	if r.has("quantization") {
		r.settings = r.object("quantization")
	}
	r.only("kv_cache_quant_algo", "fp8")
	if r.has("kv_cache_quant_algo") || r.hasByteCache() {
		q.cacheScales = floats("k_proj.k_scale", "v_proj.v_scale")
	}
	s := &scheme{scaleName: "_scale", scalars: floats("input_scale")}
	switch strings.ToUpper(r.text("quant_algo")) {
	case "FP8":
		s.layout, s.codes, s.scale = bytesLayout, program.Float8E4M3FN, program.Float32
	case "NVFP4":
		s.layout, s.bits, s.scale, s.inputs = float4Layout, 4, program.Float8E4M3FN, r.sizeOr("group_size", 16)
		s.scalars = floats("input_scale", "weight_scale_2")
	default:
		r.refuseScheme("quant_algo", "any but FP8 or NVFP4")
	}
	r.use(q, s, "exclude_modules", "ignore")
	// Files that list nothing leave the head alone.
	q.head = r.isSet("exclude_modules") || r.isSet("ignore")
}

// hasByteCache reads kv_cache_scheme.
func (r reader) hasByteCache() bool {
	if !r.isSet("kv_cache_scheme") {
		return false
	}
	s := r.object("kv_cache_scheme")
	s.bits("num_bits", 8)
	s.only("type", "float")
	s.only("strategy", "tensor")
	return true
}

func readBitsAndBytes(r reader, q *quantisation) {
	if r.experts.count > 0 {
		r.refuseScheme("quant_method", "bitsandbytes for routed experts")
	}
	s := &scheme{layout: rowsLayout}
	if r.flag(r.spelling("load_in_4bit", "_load_in_4bit")) {
		r.only("bnb_4bit_quant_storage", "uint8")
		s = &scheme{layout: flatLayout, bits: 4, nested: r.flag("bnb_4bit_use_double_quant")}
	} else if !r.flag(r.spelling("load_in_8bit", "_load_in_8bit")) || r.flag("llm_int8_has_fp16_weight") {
		r.refuseScheme("load_in_8bit", "bitsandbytes with weights of neither 4 nor 8 bits")
	}
	r.use(q, s, "llm_int8_skip_modules")
	// The list, even an empty one, replaces transformers' own, which has the head.
	q.head = r.has("llm_int8_skip_modules")
}
