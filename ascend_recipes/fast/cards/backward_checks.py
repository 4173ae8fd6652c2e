"""The self-checks of the backward passes that we write ourselves: fused LoRA's, and that of a frozen head's loss."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout, linear
from transformers import PreTrainedModel

from ascend_recipes.base.console import UserError
from ascend_recipes.devices.hardware import same_random_numbers
from ascend_recipes.devices.selfcheck import Check, draw, first_fault, passes_self_check
from ascend_recipes.fast import kernels, lora, loss, model_parts
from ascend_recipes.fast.products import add_product

LORA, LOSS = "fused_lora", "frozen_head_loss"
_TOKENS, _OUTPUTS, _RANK = 77, 96, 16
_SCALING = 2.0


def adding_benchmark(model: PreTrainedModel, tokens: int) -> Check:
    """Return LoRA's update added inside its product, beside a product and then a sum."""

    def adding(in_the_product: bool) -> Callable[..., Tensor]:
        return lambda total, narrow, up: add_product(total, narrow, up.T, in_the_product)

    width = max(layer.out_features for layer in model.modules() if lora.is_plain_lora(layer))
    return Check(adding(True), adding(False), [(tokens, width), (tokens, _RANK), (width, _RANK)], differentiable=False)


def lora_is_sound(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the model has LoRA layers to fuse, and the fused form passes its check on every rank."""
    layers = [layer for layer in model.modules() if lora.is_plain_lora(layer)]
    if not layers:
        return False
    rate = max(getattr(module, "p", 0) for layer in layers for module in layer.lora_dropout.values())
    check = lora_check(layers[0].in_features, rate, dtype, kernels.of(model).adds_in_products)
    if passes_self_check(LORA, [check], device, dtype):
        return True
    # PEFT's layers take over, and their dropout may run on the very kernel that is at fault.
    if rate and (fault := first_fault("dropout", [_dropout_check(rate, dtype)], device, dtype)):
        raise UserError(f"Dropout is wrong on this card: {fault}. Pass --lora_dropout 0, and report it.")
    return False


def loss_is_sound(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the model's head can use the loss's own backward, and that passes its check on every rank."""
    if not loss.has_own_backward(model_parts.of(model).head, dtype):
        return False
    return passes_self_check(LOSS, [loss_check(model_parts.config_of(model).vocab_size, dtype)], device, dtype)


def lora_check(width: int, rate: float, dtype: torch.dtype, adds_in_products: bool = True) -> Check:
    """Check three projections of one input, with dropout at `rate`: plain, with a bias, and quantised.

    The first two then run again as one product, with a layer that has no adapter between them.
    """
    setting = lora.Setting(_SCALING, rate, adds_in_products)

    def frozen(x: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = draw([(_OUTPUTS, width), (_OUTPUTS,)], x.device, dtype, seed=2)
        return (weight / width**0.5).to(x.dtype), bias.to(x.dtype)

    def adapters(downs: Tensor, ups: Tensor) -> list[tuple[Tensor, Tensor]]:
        # In fp32, as trained weights are, and scaled so that they count as much as the frozen weight.
        return list(zip(downs.float() / width**0.5, ups.float() / _RANK**0.5, strict=True))

    def fast(x: Tensor, downs: Tensor, ups: Tensor) -> Tensor:
        weight, bias = frozen(x)
        bases = [(weight, None), (weight, bias), (None, linear(x, weight))]  # a quantised base brings its product
        tensors = [tensor for base, own in zip(bases, adapters(downs, ups), strict=True) for tensor in (*base, *own)]
        with same_random_numbers(x.device), _autocast(x):
            results = lora.Projections.apply(x, [setting] * len(bases), *tensors)
        first, second, _ = adapters(downs, ups)
        biases = torch.cat([torch.zeros_like(bias), bias, bias])
        with same_random_numbers(x.device), _autocast(x):
            joined = lora.side_by_side(x, setting, torch.cat([weight] * 3), biases, [first, _OUTPUTS, second])
        return torch.cat([*results, *joined.chunk(3, 1)])

    def plain(x: Tensor, downs: Tensor, ups: Tensor) -> Tensor:
        weight, bias = frozen(x)
        results = []
        with same_random_numbers(x.device):
            for own_bias, (down, up) in zip((None, bias, None), adapters(downs, ups), strict=True):
                kept = _dropped(x, rate, dtype, lambda ones: torch.native_dropout(ones, rate, True)[0])
                results.append(linear(x, weight, own_bias) + _SCALING * linear(linear(kept, down), up))
        return torch.cat([*results, results[0], linear(x, weight, bias), results[1]])

    return Check(fast, plain, [(_TOKENS, width), (3, _RANK, width), (3, _OUTPUTS, _RANK)])


def loss_check(vocabulary: int, dtype: torch.dtype) -> Check:
    """Check some positions over the whole vocabulary, with a narrow head: a real one takes a gigabyte."""
    positions, width = loss.CHUNK + 5, 32
    targets = torch.linspace(0, vocabulary - 1, positions, dtype=torch.float64).long()

    def head_for(hidden: Tensor) -> torch.nn.Linear:
        head = torch.nn.Linear(width, vocabulary, bias=False, device="meta")
        (weight,) = draw([(vocabulary, width)], hidden.device, dtype, seed=2)
        head.weight = torch.nn.Parameter((weight / 4).to(hidden.dtype), requires_grad=False)
        return head

    def fast(hidden: Tensor) -> Tensor:
        with _autocast(hidden):
            return loss.mean_loss(loss.token_logprobs(head_for(hidden), hidden, targets.to(hidden.device))).to(dtype)

    def plain(hidden: Tensor) -> Tensor:
        return cross_entropy(head_for(hidden)(hidden), targets.to(hidden.device))

    return Check(fast, plain, [(positions, width)])


def _dropout_check(rate: float, dtype: torch.dtype) -> Check:
    """Check that stock dropout drops the same numbers on the way back."""

    def stock(x: Tensor) -> Tensor:
        with same_random_numbers(x.device):
            return dropout(x, rate)

    return Check(stock, lambda x: _dropped(x, rate, dtype, stock), [(_TOKENS, _OUTPUTS)])


def _dropped(x: Tensor, rate: float, dtype: torch.dtype, drop: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply dropout as a plain product. The mask is the device's own, so it is read from what `drop` does to ones."""
    if not rate:
        return x
    return x * drop(torch.ones_like(x, dtype=dtype)).ne(0).to(x.dtype) / (1 - rate)


def _autocast(x: Tensor) -> contextlib.AbstractContextManager:
    """Autocast to the type of `x`, as Trainer does around a forward pass."""
    return contextlib.nullcontext() if x.dtype == torch.float32 else torch.autocast(x.device.type, x.dtype)
