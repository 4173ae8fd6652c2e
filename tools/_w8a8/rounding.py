"""Dynamic W8A8 in ModelSlim's form, by vllm-ascend's `quantization/modelslim_config.py` and `methods/w8a8_dynamic.py`.

A weight has one scale for each output, and no offset. The server finds a scale for each token's input as it runs.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ascend_recipes.base.console import UserError
from ascend_recipes.base.progress_bar import ProgressBar
from ascend_recipes.fast import recompute

from _exporting.tuned import TunedWeights
from _exporting.weight_files import EXPERT_PARTS, HEAD

QUANTISED, UNTOUCHED = "W8A8_DYNAMIC", "FLOAT"
_LARGEST = 127
_LEAST_SCALE = 2**-24  # the least that fp16 holds
# The routers, the projections of linear attention and those of latent attention's keys keep their 16 bits.
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def targets_in(model: PreTrainedModel) -> list[str]:
    """Return the weights to quantise, by transformers' names: matrices of linear layers, and stacked experts."""
    layers = recompute.layers(model)
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in layers)
    endings = (*(f".{name}.weight" for name in _PROJECTIONS), *(f".experts.{name}" for name in EXPERT_PARTS))
    return [name for name, _ in model.named_parameters() if name.startswith(prefixes) and name.endswith(endings)]


def in_8_bits(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix as whole numbers, and each row's scale as a column."""
    exact = (weight.float().abs().amax(1, keepdim=True) / _LARGEST).clamp(min=_LEAST_SCALE)
    # A 910B holds the scales in bf16. They are rounded up to that first, so that no weight is off or clipped there.
    scale = (exact * (1 + 2**-8)).bfloat16().float()
    return (weight.float() / scale).round().to(torch.int8), scale


def rounded_by_token(x: Tensor) -> Tensor:
    """Return the inputs of a product as the server rounds them: each token's to 8 bits, by its largest."""
    wide = x.float()
    scale = (wide.abs().amax(-1, keepdim=True) / _LARGEST).clamp(min=_LEAST_SCALE)
    return ((wide / scale).round() * scale).to(x.dtype)


class EightBitWeights:
    """The tensors of the 8-bit model, each made as it is written. `description` is whole once they all have been."""

    def __init__(self, weights: TunedWeights, targets: list[str]) -> None:
        self._weights, files = weights, weights.files
        self._targets = {files.find(name) for name in targets}
        self._targets |= {part for name in targets for parts in files.experts(name) for part in parts}
        self.description = {HEAD: UNTOUCHED}  # which some releases look up even if it is tied to the embedding

    @property
    def bytes(self) -> int:
        weights = self._weights
        quantised = sum(size for name, size in weights.files.sizes.items() if name in self._targets)
        return quantised + (weights.count - quantised) * weights.dtype.itemsize

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for stored in ProgressBar(self._weights.names, "Quantising", unit="tensor"):
            if stored not in self._targets:
                self.description[stored] = UNTOUCHED
                yield stored, self._weights[stored]
                continue
            weight = self._weights.unrounded(stored)
            if not torch.isfinite(weight).all():  # whole numbers would hide that
                raise UserError(f"{stored} is not all numbers, so a file of the run or of its base is damaged.")
            for name, matrix in _matrices_of(stored, weight):
                numbers, scale = in_8_bits(matrix)
                tensors = {name: numbers, f"{name}_scale": scale, f"{name}_offset": torch.zeros_like(scale)}
                self.description |= dict.fromkeys(tensors, QUANTISED)
                yield from tensors.items()


def _matrices_of(name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield a weight as it is or, for stacked experts, each one's matrices. The server takes their scales only so."""
    if weight.dim() == 2:
        yield name, weight
        return
    block, _, stacked = name.rpartition(".")
    for number, expert in enumerate(weight):
        names = [f"{block}.{number}.{part}.weight" for part in EXPERT_PARTS[stacked]]
        yield from zip(names, expert.chunk(len(names)), strict=True)
