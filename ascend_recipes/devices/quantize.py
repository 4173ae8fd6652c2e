"""A frozen base in bitsandbytes' formats. On an NPU, its kernels are ours; elsewhere they are its own.

bitsandbytes' general kernels shift and mask bytes, which Ascend chips do on their slow AI CPU. Ours use only casts,
comparisons, products and a table look-up, all of which run on the AI Core.
"""

import functools
import importlib.util
import logging
import math
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, pad
from transformers.modeling_layers import GradientCheckpointingLayer

from ascend_recipes.base import patches, upstream
from ascend_recipes.base.commands import missing_extra, tool
from ascend_recipes.base.console import UserError, first_line
from ascend_recipes.devices.selfcheck import Check, draw, passes_self_check

_BLOCK = 64  # weights for each scale, as transformers loads them
# Holds our NF4 kernels once they are registered. torch has one dispatcher for the whole process, and drops a library's
# kernels when the library is freed.
_registered: list[torch.library.Library] = []


def import_without_the_hub() -> None:
    """Import bitsandbytes before PEFT does. On recent CPUs, it would fetch code from Hugging Face, or wait for it."""
    if "bitsandbytes" in sys.modules or not importlib.util.find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with mock.patch("kernels.get_kernel", side_effect=ImportError):  # that code serves only inference
        importlib.import_module("bitsandbytes")


def choose_kernels(kind: str, device: torch.device, dtype: torch.dtype, plain: bool = False) -> None:
    """Choose this process's kernels, and try one quantised layer forward and backward. Call it before the load."""
    if kind == "none":
        return
    _require_bitsandbytes(kind)
    import_without_the_hub()
    wants_our_kernels = kind == "nf4" and device.type == "npu" and not plain
    if wants_our_kernels and not _registered and passes_self_check("npu_nf4", NF4_CHECKS, device, dtype):
        library = torch.library.Library("bitsandbytes", "IMPL")
        library.impl("quantize_4bit", _quantize_4bit, "PrivateUse1")
        library.impl("dequantize_4bit", _dequantize_4bit, "PrivateUse1")
        _registered.append(library)
    if fault := layer_fault(kind, device, dtype):
        raise UserError(
            f"--quantize {kind} does not work on this device: a trial layer {fault}. Run {tool('doctor', '--full')}, "
            "or train unquantised, with --quantize none and, on several cards, --deepspeed zero3."
        )


def _require_bitsandbytes(kind: str) -> None:
    if missing := missing_extra("quantize", "bitsandbytes"):
        raise UserError(f"--quantize {kind} {missing}")


def require_readable(model: torch.nn.Module, kind: str, device: torch.device) -> None:
    """Refuse a model that can't be quantised here, or would then be misread. It need not have its weights yet."""
    if kind != "none":
        _require_bitsandbytes(kind)
    if kind != "nf4":
        return
    for block in model.modules():
        if isinstance(block, GradientCheckpointingLayer):
            for name, layer in block.named_modules():
                if isinstance(layer, torch.nn.Linear) and "lora_" not in name:
                    _require_readable_width(layer.in_features, device)


def _require_readable_width(width: int, device: torch.device) -> None:
    """Refuse a 4-bit layer whose rows end inside a block, where bitsandbytes' AVX-512 kernel would unpack it."""
    if width % _BLOCK and device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        raise UserError(
            f"This model has layers of width {width}, and on this CPU bitsandbytes misreads 4-bit layers whose width "
            f"is no multiple of {_BLOCK}. Use a card, or pass --quantize none."
        )


def adapt(model: torch.nn.Module, plain: bool = False) -> tuple[str, ...]:
    """Make a loaded model's quantised layers fit to train. Returns the names of our kernels that they use."""
    used = set()
    # PEFT's wrappers around these layers have the same class names.
    layers: list[Any] = [layer for layer in model.modules() if type(layer).__module__.startswith("bitsandbytes.")]
    for layer in layers:
        if type(layer).__name__ == "Linear4bit":
            _require_readable_width(layer.in_features, layer.weight.device)
            # On recent CPUs, evaluation would repack the weights into a form that passes no gradient.
            upstream.replace(layer, "support_avx512bf16_for_cpu", False)
            if _registered:
                used.add("npu_nf4")
        elif type(layer).__name__ == "Linear8bitLt" and layer.weight.device.type == "npu" and not plain:
            patches.bind(layer, "forward", _int8_forward)
            used.add("npu_int8")
    if _registered and not plain:
        _unpack_once_where_recomputed(model)
    return tuple(used)


def _unpack_once_where_recomputed(model: torch.nn.Module) -> None:
    """Let a recomputed layer's backward pass use the weights that it has just unpacked.

    bitsandbytes would unpack them a third time, and on an NPU each time moves about 22 bytes for each weight.
    """
    for block in model.modules():
        if isinstance(block, GradientCheckpointingLayer) and block.gradient_checkpointing:
            for layer in block.modules():
                if type(layer).__module__.startswith("bitsandbytes.") and type(layer).__name__ == "Linear4bit":
                    patches.bind(layer, "forward", _unpacked_forward)


def _unpacked_forward(layer: Any, x: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    dtype = layer.compute_dtype or x.dtype
    weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state).to(dtype)
    return linear(x.to(dtype), weight, None if layer.bias is None else layer.bias.to(dtype)).to(x.dtype)


def layer_fault(kind: str, device: torch.device, dtype: torch.dtype) -> str:
    """Return how a quantised layer differs from the unquantised one, forward or backward, or nothing."""
    try:
        from bitsandbytes import nn

        weight, x, of_result = draw([(192, 128), (9, 128), (9, 192)], "cpu", dtype)
        with torch.random.fork_rng(devices=[]):
            if kind == "nf4":
                layer: Any = nn.Linear4bit(128, 192, False, dtype, compress_statistics=False, quant_type="nf4")
            else:
                layer = nn.Linear8bitLt(128, 192, False, has_fp16_weights=False)
        layer.weight.data = weight.clone()
        adapt(layer.to(device))
        rows = x.to(device, copy=True).requires_grad_()
        result = layer(rows)
        (gradient,) = torch.autograd.grad(result, rows, of_result.to(device))
        for got, want in ((result, x.float() @ weight.float().T), (gradient, of_result.float() @ weight.float())):
            if not (got.detach().cpu() - want).norm() < 0.15 * want.norm():  # NF4's own rounding is about 0.09
                return "gave wrong numbers"
    except Exception as error:
        return f"raised {type(error).__name__}: {first_line(error)}"
    return ""


@functools.cache
def _levels(quant_type: str, device: torch.device) -> Tensor:
    """Return, for each byte, the values of its two codes: [256, 2]."""
    from bitsandbytes.functional import get_4bit_type

    levels = get_4bit_type(quant_type, device="cpu")
    return torch.cartesian_prod(levels, levels).to(device)


def _in_blocks(values: Tensor, size: int) -> Tensor:
    spare = -values.numel() % size
    return (pad(values.reshape(-1), (0, spare)) if spare else values).reshape(-1, size)


def _dequantize_4bit(
    packed: Tensor, scales: Tensor, blocksize: int, quant_type: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    values = embedding(packed.view(torch.uint8).reshape(-1).int(), _levels(quant_type, packed.device))
    scaled = _in_blocks(values, blocksize).mul_(scales.view(-1, 1))
    return scaled.view(-1)[: math.prod(shape)].view(shape).to(dtype)


def _quantize_4bit(weight: Tensor, blocksize: int, quant_type: str, storage: torch.dtype) -> tuple[Tensor, Tensor]:
    if quant_type != "nf4" or storage != torch.uint8 or weight.numel() % blocksize:  # rare enough for the host
        packed, scales = torch.ops.bitsandbytes.quantize_4bit(weight.cpu(), blocksize, quant_type, storage)
        return packed.to(weight.device), scales.to(weight.device)
    blocks = weight.reshape(-1, blocksize).float()
    scales = blocks.abs().amax(1)
    blocks = blocks * scales.clamp(min=1e-38).reciprocal().view(-1, 1)
    levels = _levels("nf4", torch.device("cpu"))[:16, 1]
    codes = torch.zeros_like(blocks, dtype=torch.int32)
    for border in ((levels[:-1] + levels[1:]) / 2).tolist():  # a weight's code is the number of borders below it
        codes += (blocks > border).int()
    high, low = codes.view(-1, 2).unbind(1)
    return (high * 16 + low).to(torch.uint8).view(-1, 1), scales


def _round_trip(weight: Tensor) -> Tensor:
    packed, scales = _quantize_4bit(weight, _BLOCK, "nf4", torch.uint8)
    return _dequantize_4bit(packed, scales, _BLOCK, "nf4", weight.shape, weight.dtype)


def _round_trip_on_host(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight.cpu(), blocksize=_BLOCK, quant_type="nf4"))


NF4_CHECKS = [Check(_round_trip, _round_trip_on_host, [(1024, 1024)], differentiable=False)]


class _Int8Product(torch.autograd.Function):
    """A product in which only the weights are rounded.

    bitsandbytes also rounds the input, and asks the host about its outliers.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = lambda dtype: codes.to(dtype).mul_(scales.view(-1, 1) * (1 / 127))
        return linear(x, ctx.weight(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient @ ctx.weight(gradient.dtype), None, None, None


def _int8_forward(layer: Any, x: Tensor) -> Tensor:
    return _Int8Product.apply(x, layer.weight.data, layer.weight.SCB, layer.bias)
