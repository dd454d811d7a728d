package hf

import (
	"maps"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/program"
)

// This file reads a quantization_config.

// A quantisation says which weights are stored in which scheme.
type quantisation struct {
	// The first group that takes a module decides.
	groups []group
	exempt *modulePatterns
	// head says that the output projection is like any other.
	head bool
	// onlyExperts says that none but routed experts are quantised.
	onlyExperts bool
	// cacheScales is where the scales of an 8-bit cache are, or nil.
	cacheScales []string
}

// A group has a scheme for its targets. nil targets are all modules.
type group struct {
	targets *modulePatterns
	scheme  *scheme
}

var methods = map[string]func(reader, *quantisation){
	"fp8": readFP8, "fbgemm_fp8": readFBGEMM, "compressed-tensors": readCompressed, "gptq": readGPTQ, "awq": readAWQ,
	"mxfp4": readMXFP4, "modelopt": readModelOpt, "bitsandbytes": readBitsAndBytes,
}

// readQuantisation looks in the text model's config, in the one around it, and in ModelOpt's own file.
func (r reader) readQuantisation(outer settings) {
	var s settings
	var method string
	switch {
	case r.isSet("quantization_config"):
		s = r.object("quantization_config")
	case outer.isSet("quantization_config"):
		s = outer.object("quantization_config")
	case outer.isSet("compression_config"):
		s = outer.object("compression_config")
	case r.options.ModelOpt != nil:
		s, method = settings{report: r.report, path: "hf_quant_config.json: ", values: r.options.ModelOpt}, "modelopt"
	default:
		return
	}
	if !r.options.Quantised {
		if r.options.Task == planfile.TaskTrain {
			r.note("its weights are quantised, but are trained unquantised; model: {quantised: true} would freeze them")
		}
		return
	}
	switch {
	case method != "":
	case s.isSet("load_in_4bit") || s.isSet("load_in_8bit"):
		method = "bitsandbytes"
	case !s.has("quant_method") && (s.has("quant_algo") || s.has("quantization")):
		method = "modelopt"
	default:
		method = strings.ToLower(s.text("quant_method"))
	}
	read := methods[method]
	if read == nil {
		s.refuseScheme("quant_method", "a method other than "+strings.Join(slices.Sorted(maps.Keys(methods)), ", "))
		return
	}
	if r.transposed {
		s.refuseScheme("quant_method", "quantising weights that are stored as [in, out]")
	}
	r.quantisation = &quantisation{}
	r.settings = s
	read(r, r.quantisation)
}

func (s settings) refuseScheme(key, feature string) {
	s.fail("%s, but %s is not modelled; %s", s.describe(key), feature, planUnquantised)
}

const planUnquantised = "to plan the unquantised model, add model: {quantised: false} to the plan file"

// only refuses a key that has a value, and none of the given ones.
func (s settings) only(key string, values ...string) {
	if s.has(key) && !slices.Contains(values, strings.ToLower(s.text(key))) {
		s.refuseScheme(key, "any but "+strings.Join(values, " or "))
	}
}

// bits returns a width, which must be among some.
func (s settings) bits(key string, widths ...int64) int64 {
	n := s.size(key)
	if !slices.Contains(widths, n) {
		s.refuseScheme(key, "that width")
		return widths[0]
	}
	return n
}

// block returns the outputs and inputs that share a scale.
func (s settings) block(key string) (outputs, inputs int64) {
	sizes := listOf[float64](s, key, "two sizes")
	if len(sizes) != 2 {
		s.expect(key, "a list of two sizes")
		return 1, 1
	}
	pair := settings{report: s.report, path: s.path + key, values: Object{"[0]": sizes[0], "[1]": sizes[1]}}
	return pair.size("[0]"), pair.size("[1]")
}

// groupSize returns how many inputs share a scale, or all.
func (s settings) groupSize(otherwise int64) int64 {
	if s.get("group_size") == -1.0 {
		return all
	}
	return s.sizeOr("group_size", otherwise)
}

// use gives every module one scheme, but for those that some keys list.
func (r reader) use(q *quantisation, s *scheme, exemptKeys ...string) {
	q.groups, q.exempt = []group{{scheme: s}}, r.readPatterns(exemptKeys...)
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
		s.scalars = []string{inputScale}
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
	s := &scheme{layout: gptqLayout, bits: r.bits("bits", 2, 3, 4, 8), inputs: r.groupSize(128)}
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
	r.use(q, &scheme{layout: awqLayout, bits: r.bits("bits", 4), inputs: r.groupSize(128)}, "modules_to_not_convert")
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
		q.cacheScales = []string{"k_proj.k_scale", "v_proj.v_scale"}
	}
	s := &scheme{scaleName: "_scale", scalars: []string{"input_scale"}}
	switch strings.ToUpper(r.text("quant_algo")) {
	case "FP8":
		s.layout, s.codes, s.scale = bytesLayout, program.Float8E4M3FN, program.Float32
	case "NVFP4":
		s.layout, s.bits, s.scale, s.inputs = float4Layout, 4, program.Float8E4M3FN, r.sizeOr("group_size", 16)
		s.scalars = append(s.scalars, "weight_scale_2")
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
}

func readCompressed(r reader, q *quantisation) {
	r.object("sparsity_config").only("format", "dense")
	if r.isSet("transform_config") {
		r.refuseScheme("transform_config", "transforming the activations")
	}
	r.only("quantization_status", "compressed", "frozen")
	q.exempt, q.head = r.readPatterns("ignore"), true
	if r.hasByteCache() {
		q.cacheScales = []string{"k_scale", "v_scale"}
	}
	groups := r.object("config_groups")
	for _, name := range slices.Sorted(maps.Keys(groups.values)) {
		one := r
		one.settings = groups.object(name)
		if !one.has("weights") {
			continue
		}
		g := group{scheme: one.readCompressedScheme(r.settings)}
		targets := listOf[string](one.settings, "targets", "texts")
		if slices.Contains(targets, "Embedding") {
			one.refuseScheme("targets", "quantising an embedding")
		}
		// Targets by name outrank those by class.
		if slices.Contains(targets, "Linear") {
			q.groups = append(q.groups, g)
			continue
		}
		g.targets = one.readPatterns("targets")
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
		s.layout, s.bits, s.scale, s.scalars = float4Layout, 4, program.Float8E4M3FN, []string{"weight_global_scale"}
		if r.has("input_activations") {
			s.scalars = append(s.scalars, "input_global_scale")
		}
		return s
	case "mxfp4-pack-quantized":
		s.layout, s.bits, s.scale = float4Layout, 4, program.Uint8
	default:
		outer.refuseScheme("format", "that format")
	}
	if r.has("input_activations") && !inputs.isSet("dynamic") {
		s.scalars = []string{"input_scale"}
	}
	return s
}
