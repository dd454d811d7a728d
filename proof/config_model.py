"""A config's graph for the simulator, with the weights and the answers of transformers' own model."""

import json

import kernels  # noqa: F401  It registers the ops.
import ml_dtypes
import numpy as np
import torch
import transformers
from aten_model import AtenModel, to_array, to_tensor

SMALL = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SMALL | {"num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LONG = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 4.0]}
LATENT = SMALL | {"num_key_value_heads": 4, "kv_lora_rank": 8, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
ROUTED = {"first_k_dense_replace": 1, "moe_intermediate_size": 8, "n_routed_experts": 8, "num_experts_per_tok": 2}
# A name starts with its model_type.
CONFIGS = {
    "llama": GROUPED | {"attention_bias": True, "mlp_bias": True, "head_dim": 8, "rope_scaling": YARN, "pad_token_id": 3},
    "llama tied": SMALL | {"tie_word_embeddings": True, "hidden_act": "gelu", "num_key_value_heads": 1, "rms_norm_eps": 0.1},
    "mistral": GROUPED | {"sliding_window": 3},
    "mistral by layer": GROUPED | {"sliding_window": 3, "head_dim": 4, "layer_types": ["full_attention", "sliding_attention"]},
    "qwen2": GROUPED | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": GROUPED | {"head_dim": 8, "attention_bias": True, "sliding_window": 2},
    "gemma2": GROUPED | {"head_dim": 6, "sliding_window": 3, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GROUPED | {"head_dim": 6, "sliding_window": 3, "sliding_window_pattern": 2, "rope_scaling": YARN},
    "phi3": GROUPED | {"hidden_size": 32, "partial_rotary_factor": 0.75, "rope_scaling": LONG, "sliding_window": 5, "pad_token_id": 0}
    | {"max_position_embeddings": 64, "original_max_position_embeddings": 16},
    "gpt2": {"vocab_size": 47, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 12, "scale_attn_by_inverse_layer_idx": True}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": SMALL | {"hidden_size": 48, "rotary_pct": 0.25},
    "gpt_neox serial": SMALL | {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0, "hidden_act": "relu"},
    "mixtral": GROUPED | {"num_local_experts": 4, "sliding_window": 5},
    "qwen3_moe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
    "deepseek_v3": LATENT | ROUTED | {"q_lora_rank": 12, "n_group": 4, "topk_group": 2, "attention_bias": True, "rms_norm_eps": 0.1}
    | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}, "n_shared_experts": 2},
    "deepseek_v3 plain": LATENT | ROUTED | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_interleave": False}
    | {"norm_topk_prob": False},
    "gpt_oss": GROUPED | {"head_dim": 8, "sliding_window": 3, "num_local_experts": 4, "num_experts_per_tok": 2},
}  # fmt: skip


def config_of(name, **changes):
    return {"model_type": name.split()[0], "dtype": "float32", **CONFIGS[name], **changes}


def build(config, folder, **options):
    """transformers' model of a config, read from a file as a download would be."""
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if key != "quantization_config"}))
    read = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    return transformers.AutoModelForCausalLM.from_config(read, attn_implementation="eager", **options).eval()


class ConfigModel(AtenModel):
    """Its one result is `answer`, whatever the graph calls it."""

    def __init__(self, config, folder):
        self.file = json.dumps(config).encode()
        torch.manual_seed(0)
        self.module = build(config, folder, **({"experts_implementation": "eager"} if "num_experts_per_tok" in config else {}))
        for name, tensor in self.module.state_dict().items():
            tensor.normal_(0, 2 if name.endswith("experts.gate_up_proj_bias") else 0.5)
        self.ids = torch.randint(0, config["vocab_size"], (4, 8))
        self.stored, self.history, self.written = {}, {}, {}

    @staticmethod
    def array(tensor):
        return tensor.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn) if tensor.dtype == torch.float8_e4m3fn else to_array(tensor)

    @staticmethod
    def tensor(array):
        return torch.tensor(array.view(np.uint8)).view(torch.float8_e4m3fn) if array.dtype == ml_dtypes.float8_e4m3fn else to_tensor(array)

    def run(self, local, inputs):
        if local["op"]["type"] == "aten.histc.default":  # On a CPU it takes only floats.
            return [super().run(local, [inputs[0].float()])[0].int()]
        return super().run(local, inputs)

    @torch.no_grad()
    def prepare(self, task):
        tensors, self.written = {"input_ids": self.ids}, {}
        if task == "forward":
            answer = self.module(self.ids).logits
        elif task == "train":
            tensors["labels"] = self.ids.flip(0).masked_fill(self.ids % 5 == 0, -100)
            answer = self.module(self.ids, labels=tensors["labels"]).loss
        else:
            answer, tensors = self.decode()
        tensors |= dict(self.module.named_buffers()) | self.module.state_dict() | self.stored
        self.given, self.answer = {name: self.array(tensor) for name, tensor in tensors.items()}, to_array(answer)

    def decode(self):
        """The last token but one, against a cache with room for all. What is not yet written holds rubbish."""
        length = self.ids.shape[1]
        position = length - 2
        cache = transformers.DynamicCache()
        self.module(self.ids[:, :position], past_key_values=cache)
        token = self.ids[:, position : position + 1]
        logits = self.module(token, past_key_values=cache).logits
        tensors = {"input_ids": token, "cache_position": torch.tensor([position])}
        modules = [name for name, _ in self.module.named_modules() if name.endswith((".self_attn", ".attn", ".attention"))]
        for module, layer, window in zip(modules, cache.layers, windows(self.module.config), strict=True):
            held = {"key_cache": layer.keys, "value_cache": layer.values}
            if self.module.config.model_type == "deepseek_v3":
                held = {"latent_cache": torch.cat([layer.keys, layer.values], -1)}
            for name, entries in held.items():
                ring = torch.randn(*entries.shape[:2], min(window or length, length), entries.shape[3])
                for place in range(position + 1):
                    tensors[f"{module}.{name}"] = ring.clone()
                    ring[:, :, place % ring.shape[2]] = entries[:, :, place]
                self.written[f"{module}.{name}"] = to_array(ring)
        return logits, tensors


def windows(config):
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [(getattr(config, "sliding_window", None) or 0) if kind == "sliding_attention" else 0 for kind in kinds]
