"""The fast path for a mixture of experts, and for DeepSeek's latent attention."""

import sys

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from ascend_recipes.devices.choices import OperatorChoices
from ascend_recipes.devices.hardware import Device
from ascend_recipes.devices.selfcheck import Check
from ascend_recipes.fast import fast_path, kernels, model_parts, piece_forward
from ascend_recipes.fast.cards import npu
from ascend_recipes.fast.cards.operators import TOKENS, Operator
from ascend_recipes.fast.families import WITH_EXPERTS
from common.recipe import Inputs, UserError, say

import experts


def suit_to_experts(inputs: Inputs) -> Inputs:
    """Refuse a model without experts, and switch off what can't go with the flags: ZeRO-3, and the balancing loss."""
    config, flags = inputs.weightless.config, inputs.flags
    if config.model_type not in WITH_EXPERTS:
        raise UserError(
            f"This recipe is for DeepSeek-V2 and Qwen3's mixtures of experts, and --model is a {config.model_type}. "
            "Give it to recipes/qwen2.5-7b-lora."
        )
    if flags.quantize != "none" and flags.deepspeed == "zero3":
        inputs = inputs.with_flags(deepspeed=None)
        say(f"ZeRO-3 is off, since it can't spread a model under --quantize {flags.quantize}: each card holds it all.")
    if getattr(config, "output_router_logits", False):
        config.output_router_logits = False
        say("The router's balancing loss is off: the router is frozen, and that loss depends on how a step is cut.")
    return inputs


def enable(
    model: PeftModel, longest: int, plain: bool, device: Device, choices: OperatorChoices | None = None
) -> fast_path.FastPath:
    """Switch the fast path on, with the experts as grouped products."""
    base = model_parts.base_of(model)
    base.config.output_router_logits = False
    if is_deepspeed_zero3_enabled():  # also under --plain, or ranks that use different experts would hang
        piece_forward.gather_whole(base)
    if not plain:
        experts.use(base, experts.one_by_one)  # until a kernel passes its check
    own = experts.OPERATORS.get(device.type, {})
    if device.type == "npu":
        usual = {name: npu.OPERATORS[name] for name in ("npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul")}
        if base.config.model_type == "deepseek_v2":  # which also has shared experts
            usual |= {"npu_rotary_mul": _ROTARY, "npu_swiglu": npu.OPERATORS["npu_swiglu"]}
        own = usual | own
    return fast_path.enable(model, longest, plain, device, choices, own)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Apply DeepSeek's rotary positions, which turn neighbouring features as complex numbers.

    The result has all real parts, then all imaginary ones. Queries and keys are reordered alike, so their products stay
    as they were.
    """
    cos, sin = (part.repeat(1, 1, 2) for part in torch.view_as_real(angles).unbind(-1))
    return npu.rotary(_in_halves(x), cos, sin)


def _in_halves(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)


def _rotary_checks(model: PreTrainedModel) -> list[Check]:
    size, source = model.config.qk_rope_head_dim, sys.modules[type(model).__module__]
    angles = torch.arange(TOKENS * size / 2).view(1, TOKENS, -1)
    angles = torch.polar(torch.ones_like(angles), angles)

    def plain(x: Tensor) -> Tensor:
        return _in_halves(source.apply_rotary_emb(x.cpu(), x.cpu(), angles)[0]).to(x.device)

    shapes = [(1, heads, TOKENS, size) for heads in (model.config.num_attention_heads, 1)]
    return [Check(lambda x: _rotate(x, angles.to(x.device)), plain, [shape]) for shape in shapes]


def _rotate_both(query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    return _rotate(query, angles), _rotate(key, angles)


_ROTARY = Operator(_rotary_checks, lambda model: kernels.use_stock_rotary(model, "apply_rotary_emb", _rotate_both))
