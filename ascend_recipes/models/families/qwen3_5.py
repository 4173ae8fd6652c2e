"""Dense Qwen3.5, in which three of every four layers have linear attention. For text, its tower is not loaded."""

import functools
import importlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load, save_file
from torch import Tensor
from transformers import PreTrainedModel

from ascend_recipes.base import patches
from ascend_recipes.data.batches.padding import MOST_PADDING
from ascend_recipes.devices.hardware import Device
from ascend_recipes.devices.selfcheck import Check
from ascend_recipes.fast import model_parts
from ascend_recipes.fast.blocks import delta_rule
from ascend_recipes.fast.cards import npu
from ascend_recipes.fast.cards.operators import TOKENS, Operator
from ascend_recipes.memory.formulas import Layer, MemoryFormula, Setup
from ascend_recipes.memory.workload import PassSize
from ascend_recipes.models import weight_names
from ascend_recipes.models.families.family import Family


class Qwen35Memory(MemoryFormula):
    families = ("qwen3_5_text",)

    def largest_pass(self, setup: Setup) -> PassSize:
        most, alone = self.workload.per_card_max, min(self.workload.longest, setup.max_length)
        piece = 0 if setup.plain else setup.micro_batch_tokens
        computed = max(alone, min(piece, int(most.keys / (1 - MOST_PADDING))))
        return PassSize(computed, computed, min(most.supervised, most.supervised * computed // most.keys))

    def layer(self, setup: Setup) -> Layer:
        """Return the mean of both kinds of layer. The delta rule works in fp32, with a state for each 64 tokens."""
        config, usual, width = self.shape.config, super().layer(setup), self.device.dtype.itemsize
        heads, key, value = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
        convolved = 2 * config.linear_num_key_heads * key + heads * value
        # Fitted to traced steps: transformers' own rule keeps more than ours.
        rule = 4 * heads * ((5 * key + 2 * value + 8 * 64) * (1.4 if setup.plain else 1) + key * value / 64)
        tokens, (_, query, keys, _) = self.largest_pass(setup).computed, self.shape.widths
        linear = tokens * (rule + 2 * width * convolved + 16 * heads * value)
        full = tokens * (width * 2 * (query + keys) + 4 * (query + keys)) + self.score_bytes(setup)[0]
        more = config.layer_types.count("linear_attention") / self.shape.layers * (linear - full)
        return replace(usual, kept=usual.kept + more, spare=usual.spare + linear / (2 if setup.plain else 4))


class Qwen35(Family):
    name = "Qwen3.5, dense"
    model_types: tuple[str, ...] = Qwen35Memory.families
    memory: type[MemoryFormula] = Qwen35Memory
    pads_pieces = True

    def operators(self, model: PreTrainedModel, device: Device) -> Mapping[str, Operator]:
        own = delta_rule.operators_for(device)
        if device.type == "npu":  # SDPA with no mask is the fused attention already
            own |= {"npu_rms_norm": Operator(_norm_checks, _install_norm), "npu_swiglu": npu.OPERATORS["npu_swiglu"]}
        return own

    def prepare_blocks(self, model: PreTrainedModel, plain: bool, device: Device | None) -> None:
        if device and device.type == "npu":
            delta_rule.keep_unchecked_kernels_out(model)

    def prepare_saving(self, model: PeftModel, base_folder: str) -> None:
        if weight_names.is_beside_a_tower(base_folder) and not weight_names.has_a_tower(model):
            patches.bind(model, "save_pretrained", _save_beside_a_tower)


def _save_beside_a_tower(model: PeftModel, folder: str, **options: Any) -> None:
    """Save the adapter under the names that the base's checkpoint has. A server skips weights that it can't place."""
    type(model).save_pretrained(model, folder, **options)
    if options.get("is_main_process", True):
        path = Path(folder, "adapter_model.safetensors")
        renamed = {weight_names.beside_a_tower(name): weight for name, weight in load(path.read_bytes()).items()}
        save_file(renamed, path, {"format": "pt"})


def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Apply Qwen3.5's norm, which scales by one plus the weight. That sum stays in fp32, as bf16 would round it."""
    return importlib.import_module("torch_npu").npu_rms_norm(x, 1 + weight.float(), epsilon)[0]


def _norm_checks(model: PreTrainedModel) -> list[Check]:
    config = model_parts.config_of(model)
    stock = type(model_parts.of(model).decoder.norm)(1, config.rms_norm_eps)

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return torch.func.functional_call(stock, {"weight": weight}, x)

    shapes = [(2, TOKENS, config.hidden_size), (2, TOKENS, config.num_attention_heads, config.head_dim)]
    return [Check(functools.partial(_norm, epsilon=stock.eps), plain, [shape, shape[-1:]]) for shape in shapes]


def _install_norm(model: PreTrainedModel) -> None:
    norm_class = type(model_parts.of(model).decoder.norm)
    for module in model.modules():
        if type(module) is norm_class:
            patches.replace_forward(module, lambda norm, x: _norm(x, norm.weight, norm.eps))
