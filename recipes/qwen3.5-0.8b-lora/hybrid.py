"""The fast path for Qwen3.5, whose layers alternate between linear and full attention."""

import functools
import importlib.util
from dataclasses import replace

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ascend_recipes.base import patches
from ascend_recipes.devices.choices import OperatorChoices
from ascend_recipes.devices.hardware import Device
from ascend_recipes.devices.selfcheck import Check
from ascend_recipes.fast import fast_path, model_parts
from ascend_recipes.fast.cards import npu
from ascend_recipes.fast.cards.operators import TOKENS, Operator
from common.recipe import UserError, say

import delta_rule


def require_qwen3_5(config: PreTrainedConfig) -> None:
    if config.model_type != "qwen3_5_text" or "linear_attention" not in config.layer_types:
        raise UserError(
            f"This recipe is for the dense Qwen3.5 models, and --model is a {config.model_type}. Give it to "
            "recipes/qwen2.5-7b-lora."
        )


def enable(
    model: PeftModel, longest: int, plain: bool, device: Device, choices: OperatorChoices | None = None
) -> fast_path.FastPath:
    """Switch the fast path on, with our own delta rule unless a CUDA kernel for it is installed."""
    has_a_kernel = device.type == "cuda" and importlib.util.find_spec("fla")  # which transformers then uses
    own = {} if has_a_kernel else {"delta_rule": delta_rule.OPERATOR}
    if device.type == "npu":  # SDPA with no mask is the fused attention already
        own |= {"npu_rms_norm": Operator(_norm_checks, _install_norm), "npu_swiglu": npu.OPERATORS["npu_swiglu"]}
    fast = fast_path.enable(model, longest, plain, device, choices, own)
    if plain:
        return fast
    say("Samples of like length run together, each in a padded row of its own.")
    return replace(fast, operators=("padded_pieces", *fast.operators))


def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Apply Qwen3.5's norm, which scales by one plus the weight. That sum stays in fp32, as bf16 would round it."""
    return importlib.import_module("torch_npu").npu_rms_norm(x, 1 + weight.float(), epsilon)[0]


def _norm_checks(model: PreTrainedModel) -> list[Check]:
    config, stock = model.config, type(model_parts.of(model).decoder.norm)(1, model.config.rms_norm_eps)

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return torch.func.functional_call(stock, {"weight": weight}, x)

    shapes = [(2, TOKENS, config.hidden_size), (2, TOKENS, config.num_attention_heads, config.head_dim)]
    return [Check(functools.partial(_norm, epsilon=stock.eps), plain, [shape, shape[-1:]]) for shape in shapes]


def _install_norm(model: PreTrainedModel) -> None:
    norm_class = type(model_parts.of(model).decoder.norm)
    for module in model.modules():
        if type(module) is norm_class:
            patches.replace_forward(module, lambda norm, x: _norm(x, norm.weight, norm.eps))
