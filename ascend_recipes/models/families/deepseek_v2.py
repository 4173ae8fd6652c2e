"""DeepSeek-V2: shared experts, a dense first layer, and latent attention with rotary positions of its own."""

import sys
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ascend_recipes.devices.hardware import Device
from ascend_recipes.devices.selfcheck import Check
from ascend_recipes.fast import kernels
from ascend_recipes.fast.cards import npu
from ascend_recipes.fast.cards.operators import TOKENS, Operator
from ascend_recipes.models.families.with_experts import ExpertMemory, WithExperts


class DeepSeekV2Memory(ExpertMemory):
    families = ("deepseek_v2",)

    def attention_widths(self) -> tuple[int, int, int]:
        config = self.shape.config
        heads = config.num_attention_heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
        return heads, heads, config.kv_lora_rank


class DeepSeekV2(WithExperts):
    name = "DeepSeek-V2"
    model_types = DeepSeekV2Memory.families
    memory = DeepSeekV2Memory
    lora_blocks = ("self_attn", "shared_experts")
    npu_operators = ("npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul", "npu_swiglu")

    def operators(self, model: PreTrainedModel, device: Device) -> Mapping[str, Operator]:
        usual = super().operators(model, device)
        return {**usual, "npu_rotary_mul": _ROTARY} if device.type == "npu" else usual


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
