"""A model's sizes and rotary positions, as llama.cpp names them."""

from typing import Any

import gguf
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ascend_recipes.base.commands import tool
from ascend_recipes.base.console import UserError
from ascend_recipes.runs.serving.limits import GGUF_FAMILIES

_ROPE_SETTINGS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def refusal(what: str) -> UserError:
    return UserError(
        f"This export covers dense Qwen2, Qwen2.5, Qwen3 and Llama models, and not {what}. Merge the run with "
        f"{tool('merge', 'RUN my-model')}, and give the result to llama.cpp's own converter, convert_hf_to_gguf.py."
    )


def require_supported(config: Any) -> None:
    if config.model_type not in GGUF_FAMILIES:
        raise refusal(f"{config.model_type} models")
    if getattr(config, "quantization_config", None):
        raise UserError("This model is quantised already. Give its 16-bit version.")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise refusal("one with a sliding window")
    if config.hidden_act != "silu":
        raise refusal(f"one with {config.hidden_act} in its layers")
    rope = config.rope_parameters
    is_llama3 = rope["rope_type"] == "llama3" and config.model_type == "llama"
    if not is_llama3 and not (rope["rope_type"] in ("default", "linear", "yarn") and rope.keys() <= _ROPE_SETTINGS):
        raise refusal(f"this one's {rope['rope_type']} positions")


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def describe(writer: gguf.GGUFWriter, config: Any, rows: int) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(rows)

    rope = config.rope_parameters
    writer.add_rope_dimension_count(head_size(config))
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(float(rope["factor"]))
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def frequency_divisors(config: Any) -> torch.Tensor | None:
    """Return by how much Llama 3.1 slows each rotary frequency, which GGUF holds as a tensor. Others have none."""
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    exponents = torch.arange(0, head_size(config), 2) / head_size(config)
    return config.rope_parameters["rope_theta"] ** -exponents / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
