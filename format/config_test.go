package format_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// config returns a small one. Of keys that are repeated, the last counts.
func config(modelType string, keys ...string) []byte {
	return fmt.Appendf(nil, `{
  "model_type": %q, "dtype": "bfloat16", "vocab_size": 100, "hidden_size": 256, "intermediate_size": 512,
  "num_hidden_layers": 2, "num_attention_heads": 4%s
}`, modelType, strings.Join(append([]string{""}, keys...), ", "))
}

func quantised(modelType, settings string) []byte {
	return config(modelType, `"num_key_value_heads": 4, "num_experts": 4, "quantization_config": {`+settings+`}`)
}

// tensorsOf lists the parameters of a module as "name dtype[shape]".
func tensorsOf(p *program.Program, module string) string {
	var list []string
	for _, v := range p.Vars {
		if name, ok := strings.CutPrefix(v.Name, module+"."); ok && v.Role == program.Parameter {
			list = append(list, fmt.Sprintf("%s %s%v", name, v.DType, v.Shape))
		}
	}
	return strings.Join(list, ", ")
}

func TestAConfigReadsTheSameHoweverItIsSaved(t *testing.T) {
	plain := string(config("llama"))
	want := read(t, []byte(plain))
	for name, data := range map[string][]byte{
		"BOM and CRLF":  []byte("\ufeff" + strings.ReplaceAll(plain, "\n", "\r\n")),
		"floats":        []byte(strings.NewReplacer("256", "256.0", "512", "5.12e2").Replace(plain)),
		"older dtype":   []byte(strings.Replace(plain, `"dtype": "`, `"torch_dtype": "torch.`, 1)),
		"non-finite":    []byte(`{"limit": [NaN, Infinity, -Infinity], "note": "\"NaN", ` + plain[1:]),
		"nulls":         config("llama", `"head_dim": null, "num_key_value_heads": null, "quantization_config": null`),
		"UTF-16":        []byte("\xff\xfe" + strings.Join(strings.Split(plain, ""), "\x00") + "\x00"),
		"harmless keys": config("llama", `"pretraining_tp": 2, "use_cache": false, "auto_map": {}, "sliding_window": null`),
		"gzipped":       gzipped([]byte(plain)),
	} {
		same(t, name, want, read(t, data))
	}
}

func TestNullDiffersFromAbsent(t *testing.T) {
	window := func(keys ...string) any {
		for _, op := range read(t, config("mistral", append(keys, `"num_key_value_heads": 2`)...)).Ops {
			if strings.HasSuffix(op.Scope, ".core") {
				return op.Attrs["window"]
			}
		}
		return "no attention"
	}
	same(t, "windows", []any{int64(4096), nil}, []any{window(), window(`"sliding_window": null`)})
	keys := read(t, config("qwen3", `"num_key_value_heads": null`)).Var("model.layers.0.self_attn.k_proj.weight")
	same(t, "keys", []int64{4 * 128, 256}, keys.Shape)
}

func TestAFolderIsAConfigUnlessItHoldsSafetensors(t *testing.T) {
	dir, blobs := t.TempDir(), t.TempDir()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	// A hub's snapshot is a folder of links.
	add := func(name string, data []byte) {
		blob := filepath.Join(blobs, name+".blob")
		check(os.WriteFile(blob, data, 0o600))
		check(os.Symlink(blob, filepath.Join(dir, name)))
	}
	first := func(path string) string {
		p, err := format.ReadFile(path)
		check(err)
		return tensorsOf(p, "model.layers.0.mlp.up_proj")
	}
	add("config.json", config("llama"))
	add("model.safetensors.index.json", []byte(`{"weight_map": {"a": "model.safetensors"}}`))
	same(t, "with an index", "weight bfloat16[512 256]", first(dir))
	add("quantize_config.json", []byte(`{"per_channel": true}`))
	same(t, "with an ONNX exporter's file", "weight bfloat16[512 256]", first(dir))
	add("quant_config.json", []byte(`{"w_bit": 4, "q_group_size": 64, "version": "GEMM"}`))
	same(t, "with AutoAWQ's file", "qweight int32[256 64], scales float16[4 512], qzeros int32[4 64]", first(dir))
	check(os.WriteFile(filepath.Join(dir, "quantize_config.json"), []byte(`{"bits": 8, "group_size": -1, "desc_act": false}`), 0o600))
	same(t, "with AutoGPTQ's file", "qweight int32[64 512], scales float16[1 512], qzeros int32[1 128], g_idx int32[256]", first(dir))
	add("other.json", config("llama"))
	same(t, "another config in the folder", "weight bfloat16[512 256]", first(filepath.Join(dir, "other.json")))
	add("hf_quant_config.json", []byte(`{"quantization": {"quant_algo": "FP8"}}`))
	const fp8 = "weight float8_e4m3fn[512 256], weight_scale float32[], input_scale float32[]"
	same(t, "with ModelOpt's file", fp8, first(dir))
	check(os.Remove(filepath.Join(dir, "model.safetensors.index.json")))
	add("model.safetensors", safetensors(twoTensors, 11))
	p, err := format.ReadFile(dir)
	check(err)
	same(t, "the checkpoint's tensors and ops", []int{2, 0}, []int{len(p.Vars), len(p.Ops)})
	same(t, "the config by name", fp8, first(filepath.Join(dir, "config.json")))
	add("model.safetensors.index.json", []byte(`{"weight_map": {"a": "unfetched.safetensors"}}`))
	_, err = format.ReadFile(dir)
	same(t, "a broken checkpoint", true, strings.HasSuffix(fmt.Sprint(err), "name "+filepath.Join(dir, "config.json")))
}

func compressed(layout, weights string) string {
	return fmt.Sprintf(`"quant_method": "compressed-tensors", "format": %q, "ignore": ["lm_head"],
		"config_groups": {"group_0": {"targets": ["Linear"], "weights": {%s}}}`, layout, weights)
}

var schemes = []struct {
	settings string
	layout   quant.Layout
	tensors  string
}{
	{`"quant_method": "fp8", "weight_block_size": [96, 128]`, quant.Bytes, "weight float8_e4m3fn[512 256], weight_scale_inv float32[6 2]"},
	{`"quant_method": "fp8", "activation_scheme": "static"`, quant.Bytes,
		"weight float8_e4m3fn[512 256], weight_scale float32[], input_scale float32[]"},
	{`"quant_method": "fbgemm_fp8"`, quant.Bytes, "weight float8_e4m3fn[512 256], weight_scale float32[512 1]"},
	{compressed("int-quantized", `"strategy": "tensor"`), quant.Bytes, "weight int8[512 256], weight_scale bfloat16[1]"},
	{compressed("float-quantized", `"type": "float", "strategy": "block", "block_structure": [128, 64]`), quant.Bytes,
		"weight float8_e4m3fn[512 256], weight_scale bfloat16[4 4]"},
	{compressed("pack-quantized", `"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": false, "actorder": "group"`),
		quant.Packed, "weight_packed int32[512 32], weight_scale bfloat16[512 4], weight_zero_point int32[64 4], " +
			"weight_g_idx int32[256], weight_shape int64[2]"},
	{compressed("nvfp4-pack-quantized", `"strategy": "tensor_group", "group_size": 16`), quant.Float4,
		"weight_packed uint8[512 128], weight_scale float8_e4m3fn[512 16], weight_global_scale float32[1]"},
	{compressed("mxfp4-pack-quantized", `"strategy": "group", "group_size": 32`), quant.Float4,
		"weight_packed uint8[512 128], weight_scale uint8[512 8]"},
	{compressed("int-quantized", `"strategy": "channel"}, "input_activations": {"symmetric": false`), quant.Bytes,
		"weight int8[512 256], weight_scale bfloat16[512 1], input_scale bfloat16[1], input_zero_point int8[1]"},
	{compressed("float-quantized", `"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.float32"`), quant.Bytes,
		"weight float8_e4m3fn[512 256], weight_scale float32[512 8]"},
	{`"quant_method": "gptq", "bits": 3, "group_size": -1`, quant.GPTQ,
		"qweight int32[24 512], scales float16[1 512], qzeros int32[1 48], g_idx int32[256]"},
	{`"quant_method": "awq", "version": "GEMM"`, quant.AWQ, "qweight int32[256 64], scales float16[2 512], qzeros int32[2 64]"},
	{`"quant_method": "modelopt", "quant_algo": "NVFP4"`, quant.Float4,
		"weight uint8[512 128], weight_scale float8_e4m3fn[512 16], input_scale float32[], weight_scale_2 float32[]"},
	{`"load_in_4bit": true, "bnb_4bit_use_double_quant": true`, quant.Flat, "weight uint8[65536 1], weight.absmax uint8[2048], " +
		"weight.quant_map float32[16], weight.nested_absmax float32[8], weight.nested_quant_map float32[256]"},
	{`"quant_method": "bitsandbytes", "load_in_8bit": true`, quant.Other, "weight int8[512 256], SCB float32[512], weight_format uint8[]"},
}

func TestQuantisationGivesTheStoredTensors(t *testing.T) {
	for _, c := range schemes {
		p := read(t, quantised("llama", c.settings))
		same(t, c.settings, c.tensors, tensorsOf(p, "model.layers.1.mlp.up_proj"))
		same(t, c.settings, "weight bfloat16[100 256]", tensorsOf(p, "lm_head"))
		// The code that loads checkpoints must know them too.
		var tensors []quant.Tensor
		for _, v := range p.Vars {
			if v.Role == program.Parameter {
				tensors = append(tensors, quant.Tensor{Name: v.Name, DType: v.DType, Shape: v.Shape, ScaleBlock: v.ScaleBlock})
			}
		}
		weights := quant.Find(tensors)
		same(t, c.settings, []any{14, c.layout}, []any{len(weights), weights[0].Layout})
	}
}

func TestExemptModulesKeepTheirValues(t *testing.T) {
	const fp8 = `"quant_method": "fbgemm_fp8", "modules_to_not_convert": `
	for patterns, want := range map[string]int{
		`["model.layers.1"]`: 7, `["down_proj", "mlp.gate"]`: 12, `["model.layers.*.self_attn"]`: 6, `["re:.*[qk]_proj$"]`: 10,
		`["model.layers.0.mlp*"]`: 11, `["language_model.model.layers.0.mlp.up_proj"]`: 13, `["layers.10", "proj"]`: 14,
		`["model.layers.1."]`: 7, `[".*self_attn.*"]`: 6,
	} {
		same(t, patterns, want, histogram(read(t, quantised("llama", fp8+patterns)).Ops)["distattr.quantized_linear.default"])
	}
	p := read(t, quantised("mixtral", fp8+`["re:model.layers.0.block_sparse_moe.experts.*w[13]"]`))
	same(t, "experts", "gate_up_proj bfloat16[4 1024 256], down_proj float8_e4m3fn[4 256 512], down_proj_scale float32[4 256 1]",
		tensorsOf(p, "model.layers.0.mlp.experts"))
}

func TestBitsAndBytesQuantisesTheHeadIfItsListLacksIt(t *testing.T) {
	for list, want := range map[string]program.DType{`null`: program.BFloat16, `["lm_head"]`: program.BFloat16, `[]`: program.Int8} {
		p := read(t, quantised("llama", `"load_in_8bit": true, "llm_int8_skip_modules": `+list))
		same(t, list, want, p.Var("lm_head.weight").DType)
	}
}

func TestAnEightBitCacheHasItsScales(t *testing.T) {
	spec, _ := plan.ParseSpec([]byte("{mesh: x=1, dims: {batch: 1, seq: 8}, model: decode, precision: float16}"))
	for settings, want := range map[string]string{
		`"quant_method": "fp8", "kv_cache_scheme": "static"`:                       "k_scale float32[], v_scale float32[]",
		`"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}`: "k_scale bfloat16[1], v_scale bfloat16[1]",
	} {
		p, err := format.ReadFor(t.Context(), quantised("llama", settings), spec)
		if err == nil {
			_, err = plan.New(t.Context(), p, spec)
		}
		if err != nil {
			t.Fatal(err)
		}
		const module = "model.layers.0.self_attn"
		same(t, settings, program.Float8E4M3FN, p.Var(module+".key_cache").DType)
		same(t, settings, true, strings.Contains(tensorsOf(p, module), want))
	}
}

func TestAQuantisedConfigTrainsUnquantised(t *testing.T) {
	data := quantised("llama", `"quant_method": "fbgemm_fp8"`)
	for text, want := range map[string]program.DType{
		"optimizer: adam": program.BFloat16, "model: {quantised: false}": program.BFloat16,
		"model: {task: train, quantised: true}": program.Float8E4M3FN,
	} {
		spec, _ := plan.ParseSpec([]byte(text))
		p, err := format.ReadFor(t.Context(), data, spec)
		if err != nil {
			t.Fatal(err)
		}
		v := p.Var("model.layers.0.mlp.up_proj.weight")
		same(t, text, []any{want, want != program.BFloat16}, []any{v.DType, v.Frozen})
		same(t, text, text == "optimizer: adam", strings.Contains(fmt.Sprint(p.Build.Notes), "trained unquantised"))
	}
}

func TestAssumptionsAboutAConfigAreNoted(t *testing.T) {
	for key, want := range map[string]string{
		`"dtype": null`:                       "taken to be bfloat16",
		`"sliding_window": 64`:                "sliding_window is 64, which is ignored",
		`"architectures": ["LlamaModel"]`:     "with its head",
		`"use_qk_norm": true, "alibi": false`: "use_qk_norm is true, which is ignored",
		`"quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0"}`:         "stored as float32",
		`"quantization_config": {"quant_method": "fp8", "ignored_layers": ["layers"]}`: "applies to no weight",
	} {
		if notes := read(t, config("llama", key)).Build.Notes; len(notes) != 1 || !strings.Contains(notes[0], want) {
			t.Errorf("%s: got %q, want %q", key, notes, want)
		}
	}
	notes := read(t, config("qwen2", `"num_key_value_heads": 4, "attention_bias": false`)).Build.Notes
	same(t, "qwen2's biases", []string{"config: attention_bias is false, which is ignored, as transformers ignores it for qwen2"}, notes)
	same(t, "qwen3's norms", 0, len(read(t, config("qwen3", `"num_key_value_heads": 4, "use_qk_norm": true`)).Build.Notes))
}

func TestBadConfigs(t *testing.T) {
	const mha = `"num_key_value_heads": 4`
	deepseek := func(keys string) []byte { return config("deepseek_v3", `"first_k_dense_replace": 1`, keys) }
	for _, c := range []struct {
		want string
		data []byte
	}{
		{`model_type is "Llama"; the known`, config("Llama")},
		{"known types are deepseek_v3, gemma2, gemma3, gemma3_text", config("falcon")},
		{"export the model with torch.export.save", config("falcon")},
		{"model_type is missing", []byte(`{"hidden_size": 8}`)},
		{"line 4: invalid character '}'", config("llama", "")},
		{"num_hidden_layers is 1000000000; it must be", config("llama", `"num_hidden_layers": 1e9`)},
		{"from 1 to 4096", config("llama", `"num_hidden_layers": 0`)},
		{`hidden_size is "256"; it must be a whole number`, config("llama", `"hidden_size": "256"`)},
		{"vocab_size is 2.5", config("llama", `"vocab_size": 2.5`)},
		{"intermediate_size is null", config("llama", `"intermediate_size": null`)},
		{`rms_norm_eps is "NaN"`, config("llama", `"rms_norm_eps": NaN`)},
		{`mlp_bias is "false"; it must be true or false`, config("llama", `"mlp_bias": "false"`)},
		{"tie_word_embeddings is null", config("gemma2", `"tie_word_embeddings": null`)},
		{`dtype is "int8"`, config("llama", `"dtype": "int8"`)},
		{"text_config.head_dim is -1", config("gemma3", `"text_config": {"head_dim": -1}`)},
		{"num_attention_heads 4 or 8, or hidden_size 252 or 258", config("llama", `"num_attention_heads": 6`)},
		{"num_key_value_heads 2 or 4, or num_attention_heads 3 or 6", config("llama", `"num_key_value_heads": 3`)},
		{"num_key_value_heads is 32 by default", config("qwen2")},
		{"pairs of elements; the nearest that work are 32 or 34", config("llama", `"head_dim": 33`)},
		{"more than the 8 experts; the nearest that works is 8", config("mixtral", mha, `"num_experts_per_tok": 9`)},
		{"n_group 4 or 8, or n_routed_experts 252 or 258", deepseek(`"n_group": 6`)},
		{"more than the 8 groups", deepseek(`"topk_group": 9`)},
		{"its two best experts", deepseek(`"n_routed_experts": 8`)},
		{`scoring_func is "softmax", but`, deepseek(`"scoring_func": "softmax"`)},
		{"keys to each of the 4 heads", deepseek(`"num_key_value_heads": 2`)},
		{"layer_types has 1 entries, but there are 2 layers", config("gemma2", `"layer_types": ["full_attention"]`)},
		{`layer_types has "linear_attention"`, config("gemma2", `"layer_types": ["full_attention", "linear_attention"]`)},
		{"no sliding_window is in use", config("gemma2", `"sliding_window": null`)},
		{"a window that goes by the layer", config("llama", `"layer_types": ["full_attention", "sliding_attention"]`)},
		{`hidden_act is "xielu", but`, config("llama", `"hidden_act": "xielu"`)},
		{`rope_scaling.type is "mrope"`, config("llama", `"rope_scaling": {"type": "mrope"}`)},
		{"turning part of a head", config("llama", `"partial_rotary_factor": 0.5`)},
		{"short_factor has 1 numbers, but a head has 32 pairs", config("phi3", `"rope_scaling": {"type": "su", "short_factor": [1]}`)},
		{"turns 96 elements of heads that have 64", config("gpt_neox", `"rotary_pct": 1.5`)},
		{"cross-attention is not modelled", config("gpt2", `"add_cross_attention": true`)},
		{"use_bidirectional_attention is true", config("gemma3_text", `"use_bidirectional_attention": true`)},
		{"is_causal is false", config("llama", `"is_causal": false`)},
		{"a shared expert in qwen3_moe", config("qwen3_moe", `"shared_expert_intermediate_size": 64`)},
		{`quant_method is "hqq"`, quantised("llama", `"quant_method": "hqq"`)},
		{"add model: {quantised: false}", quantised("llama", `"quant_method": "awq", "version": "gemv"`)},
		{"quantization.quant_method is missing", config("llama", `"quantization": {"group_size": 64, "bits": 4}`)},
		{"config_groups is missing", quantised("llama", `"quant_method": "compressed-tensors"`)},
		{"targets is null",
			quantised("llama", strings.Replace(compressed("int-quantized", `"strategy": "channel"`), `["Linear"]`, "null", 1))},
		{"quantising an embedding",
			quantised("llama", strings.Replace(compressed("int-quantized", `"strategy": "channel"`), "Linear", "re:.*embed_tokens", 1))},
		{"bits is 5", quantised("llama", `"quant_method": "gptq", "bits": 5`)},
		{"weight_block_size[1] is 0", quantised("llama", `"quant_method": "fp8", "weight_block_size": [1, 0]`)},
		{`format is "marlin-24"`, quantised("llama", compressed("marlin-24", `"strategy": "channel"`))},
		{"has 100 outputs, but its quantisation packs 8", quantised("llama", `"quant_method": "gptq", "bits": 4, "lm_head": true`)},
		{"experts.2.up_proj is not quantised as the first",
			quantised("mixtral", `"quant_method": "fp8", "ignored_layers": ["experts.2.w3"]`)},
	} {
		if _, err := format.Read(c.data); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
	balanced := config("mixtral", mha, `"output_router_logits": true`)
	read(t, balanced)
	_, err := format.ReadFor(t.Context(), balanced, &plan.Spec{Optimizer: &plan.Optimizer{Kind: "sgd"}})
	same(t, "a balancing loss", true, strings.Contains(fmt.Sprint(err), "balances the experts"))
}

// FuzzConfig sets one key of a config to any value. A graph that is built must also plan, with a rule for every op.
func FuzzConfig(f *testing.F) {
	models := strings.Fields("llama mistral qwen2 qwen3 gemma2 gemma3_text phi3 gpt2 gpt_neox mixtral qwen3_moe deepseek_v3 gpt_oss")
	keys := strings.Fields(`hidden_size head_dim num_attention_heads num_key_value_heads intermediate_size vocab_size sliding_window
		num_experts num_experts_per_tok n_shared_experts n_group topk_group q_lora_rank qk_rope_head_dim rotary_pct rope_scaling
		layer_types pad_token_id mlp_only_layers dtype quantization_config`)
	for i := range models {
		f.Add(uint8(i), uint8(i), uint8(i), "2", "")
		f.Add(uint8(i), uint8(i+1), uint8(len(keys)-1), "{"+schemes[i].settings+"}", `"tie_word_embeddings": true`)
	}
	f.Fuzz(func(t *testing.T, model, choices, key uint8, value, more string) {
		text := fmt.Sprintf("{mesh: x=2, dims: {batch: 2, seq: 2}, shard: {input_ids: [x, _]}, model: {attention: %s, quantised: true, %s}",
			[]string{"fused", "unfused"}[choices%2], []string{"task: forward}", "task: decode}", "task: train}, optimizer: sgd"}[choices%3])
		spec, err := plan.ParseSpec([]byte(text))
		if err != nil {
			t.Fatal(err)
		}
		settings := []string{`"num_key_value_heads": 4, "first_k_dense_replace": 1`, fmt.Sprintf("%q: %s", keys[int(key)%len(keys)], value)}
		if json.Valid([]byte("{"+more+"}")) && strings.Contains(more, ":") {
			settings = append(settings, more)
		}
		p, err := format.ReadFor(t.Context(), config(models[int(model)%len(models)], settings...), spec)
		if err != nil || p.Build == nil {
			return
		}
		result, err := plan.New(t.Context(), p, spec)
		switch {
		case err != nil && (strings.Contains(err.Error(), "2^") || strings.Contains(err.Error(), "positions")):
		case err != nil:
			t.Fatal(err)
		case result.Summary().OpsWithoutRule > 0:
			t.Fatal(result.Warnings())
		}
	})
}
