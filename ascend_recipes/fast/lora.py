"""LoRA layers with a backward of their own. The weights, and so the saved adapter, are PEFT's.

PEFT builds each update at full width, scales it and adds it, and under dropout keeps a copy of the input for each
projection. Here the narrow result is scaled, projections that share an input keep it once, and where their frozen
weights lie side by side, they are one product.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor
from torch.nn.functional import linear

from ascend_recipes.base import patches
from ascend_recipes.base.fetching import adapter_config
from ascend_recipes.fast import kernels
from ascend_recipes.fast.products import add_product, product

_LINEAR = ("Linear", "Linear4bit", "Linear8bitLt")  # naming the quantised two would import bitsandbytes
_STOCK_PARTS = (torch.nn.Linear, torch.nn.Dropout, torch.nn.Identity)
_KNOWN_EXTRAS = """use_rslora use_dora rank_pattern alpha_pattern bias lora_bias modules_to_save trainable_token_indices
    target_parameters layer_replication ensure_weight_tying modules_to_tie target_modules_to_tie"""


@dataclass(frozen=True)
class Setting:
    """How one entry of `Projections` runs."""

    scaling: float
    dropout: float
    adds_in_products: bool = True  # see `products.add_product`
    masks: int = 1  # for several layers as one: A has that many equal parts, each with a dropout mask of its own
    rank: int = 0  # of one layer; only layers with equal settings run as one


def fuse(model: torch.nn.Module) -> bool:
    """Give each plain LoRA layer the fused forward, and return whether the model has any."""
    layers = [layer for layer in model.modules() if is_plain_lora(layer)] if knows_every_option(model) else []
    for layer in layers:
        patches.replace_forward(layer, _forward)
    return bool(layers)


def knows_every_option(model: torch.nn.Module) -> bool:
    """Whether each of PEFT's configs on the model sets only what our layers follow, or what `is_plain_lora` sees."""
    configs = getattr(model, "peft_config", {}).values()
    return all(name in _KNOWN_EXTRAS.split() for config in configs for name in adapter_config.extras(vars(config)))


def is_plain_lora(layer: Linear) -> bool:
    return is_lora_linear(layer) and not layer.lora_variant and not any(layer.lora_bias.values())


def is_lora_linear(layer: Linear) -> bool:
    """Whether it is PEFT's LoRA on a linear layer, with the parts that PEFT gives it and no hook on them."""
    if not type(layer).__module__.startswith("peft.tuners.lora.") or type(layer).__name__ not in _LINEAR:
        return False
    parts = [*layer.lora_A.values(), *layer.lora_B.values(), *layer.lora_dropout.values()]
    return all(type(part) in _STOCK_PARTS and not has_hooks(part) for part in parts)


def has_hooks(module: torch.nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def merge_in_fp32(decoder_layers: Any) -> None:
    """For inference, add each fused layer's update to its weight, if that is fp32. 16 bits would round much of it away.

    PEFT takes the update out again when the adapter is switched off.
    """
    for layer in decoder_layers.modules():
        if _runs_fused(layer) and _is_plain(layer.base_layer) and layer.base_layer.weight.dtype == torch.float32:
            layer.merge()


def project(x: Tensor, *layers: Any) -> list[Tensor]:
    """Return each layer's result for `x` [tokens, width]. Those that are not fused run as they are."""
    fused = [layer for layer in layers if _runs_fused(layer)]
    results = iter(_project(x, fused) if fused else ())
    return [next(results) if layer in fused else layer(x) for layer in layers]


def join_weights(*layers: Any) -> None:
    """Move the frozen weights of layers that share an input into one tensor, of which each keeps its rows."""
    bases = [getattr(layer, "base_layer", layer) for layer in layers]
    weights = [base.weight for base in bases if _is_plain(base) and not hasattr(base.weight, "ds_id")]
    if len(weights) < len(layers) or len({weight.dtype for weight in weights}) > 1 or _joined(weights) is not None:
        return
    together = torch.cat([weight.data for weight in weights])
    for weight, rows in zip(weights, together.split([len(weight) for weight in weights]), strict=True):
        weight.data = rows


def are_joined(*layers: Any) -> bool:
    """Whether `join_weights` has served these layers."""
    bases = [getattr(layer, "base_layer", layer) for layer in layers]
    return all(map(_is_plain, bases)) and _joined([base.weight for base in bases]) is not None


def project_joined(x: Tensor, *layers: Any) -> Tensor | None:
    """Return the layers' results side by side, from one product, or None if they can't be computed as one."""
    dtype, adapted = _compute_dtype(x), [layer for layer in layers if _runs_fused(layer)]
    bases = [layer.base_layer if layer in adapted else layer for layer in layers]
    settings = {_setting(layer) for layer in adapted}
    if not all(map(_is_plain, bases)) or len(settings) > 1 or len({base.bias is None for base in bases}) > 1:
        return None
    weight = _joined([base.weight for base in bases])
    if weight is None or weight.dtype != dtype:
        return None
    bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
    if not adapted:
        return linear(x, weight, bias)
    matrices = [_matrices(layer) if layer in adapted else layer.out_features for layer in layers]
    return side_by_side(x.to(dtype), settings.pop(), weight, bias, matrices)


def side_by_side(
    x: Tensor, setting: Setting, weight: Tensor, bias: Tensor | None, matrices: list[tuple[Tensor, Tensor] | int]
) -> Tensor:
    """Run several layers as one. `matrices` has each layer's A and B or, if it has no adapter, its width."""
    downs = [pair[0] for pair in matrices if isinstance(pair, tuple)]
    ups = [pair[1] if isinstance(pair, tuple) else downs[0].new_empty(pair, 0) for pair in matrices]
    setting = replace(setting, masks=len(downs) if setting.dropout else 1)
    down, up = torch.cat(downs).to(x.dtype), torch.block_diag(*ups).to(x.dtype)
    return Projections.apply(x, [setting], weight, bias, down, up)[0]


def _joined(weights: list[Tensor]) -> Tensor | None:
    """Return the weights as one matrix, if they lie end to end. A copy or a cast of the model parts them."""
    first, end = weights[0], weights[0].storage_offset()
    if hasattr(first, "ds_id"):  # ZeRO-3 may gather them into one buffer, which it frees before the backward pass
        return None
    for weight in weights:
        is_next = weight.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not (is_next and weight.storage_offset() == end and weight.is_contiguous() and weight.dim() == 2):
            return None
        end += weight.numel()
    return first.detach().as_strided((sum(map(len, weights)), first.shape[1]), first.stride())


def _is_plain(base: Any) -> bool:
    """Whether a layer is a frozen linear one that does nothing but its product."""
    is_frozen = type(base) is torch.nn.Linear and not base.weight.requires_grad
    return is_frozen and "forward" not in vars(base) and not has_hooks(base)


def is_only_adapter_on(layer: Any, names: Collection[str]) -> bool:
    """Whether `names`, which are the layer's adapters, are just one, and that is switched on and not merged."""
    return not layer.disable_adapters and not layer.merged and len(names) == 1 and layer.active_adapters == list(names)


def _runs_fused(layer: Linear) -> bool:
    return patches.forward_function(layer) is _forward and is_only_adapter_on(layer, layer.lora_A)


def _forward(layer: Linear, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if _is_merged_without_bias(layer) and not (args or kwargs or torch.is_grad_enabled()):
        return product(x.flatten(0, -2), layer.base_layer.weight.T).unflatten(0, x.shape[:-1])
    if args or kwargs or not _runs_fused(layer):
        return patches.earlier_forward(layer)(x, *args, **kwargs)
    return _project(x.flatten(0, -2), [layer])[0].unflatten(0, x.shape[:-1])


def _is_merged_without_bias(layer: Linear) -> bool:
    """Whether the layer's update is in its weight, and that is all that it computes."""
    return layer.merged and not layer.disable_adapters and _is_plain(layer.base_layer) and layer.base_layer.bias is None


def _setting(layer: Linear) -> Setting:
    name = layer.active_adapters[0]
    dropout = layer.lora_dropout[name]
    rate = getattr(dropout, "p", 0) if dropout.training else 0
    return Setting(layer.scaling[name], rate, kernels.of(layer).adds_in_products, rank=layer.r[name])


def _matrices(layer: Linear) -> tuple[Tensor, Tensor]:
    name = layer.active_adapters[0]
    return layer.lora_A[name].weight, layer.lora_B[name].weight


def _compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _project(x: Tensor, layers: list[Linear]) -> tuple[Tensor, ...]:
    dtype, tensors = _compute_dtype(x), []
    for layer in layers:
        base = layer.base_layer
        # Any other base, such as a quantised one, makes its own product, which takes the place of the bias.
        tensors += [base.weight, base.bias] if _is_plain(base) and base.weight.dtype == dtype else [None, base(x)]
        tensors += _matrices(layer)
    return Projections.apply(x.to(dtype), [_setting(layer) for layer in layers], *tensors)


class Projections(torch.autograd.Function):
    """Several LoRA layers on one input. `tensors` has each layer's weight, bias, A and B, end to end."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: list[Setting], *tensors: Any) -> tuple[Tensor, ...]:
        results, saved = [], []
        for number, setting in enumerate(settings):
            weight, bias, down, up = tensors[4 * number : 4 * number + 4]
            narrows, masks = [], []
            for part in down.to(x.dtype).chunk(setting.masks):
                kept, mask = torch.native_dropout(x, setting.dropout, True) if setting.dropout else (x, None)
                narrows.append(product(kept, part.T))
                masks.append(mask)
            narrow = _concatenated(narrows, 1).mul_(setting.scaling)
            if weight is None:
                results.append(product(narrow, up.to(x.dtype).T).add_(bias))
            else:
                result = product(x, weight.T) if bias is None else torch.addmm(bias, x, weight.T)
                results.append(add_product(result, narrow, up.to(x.dtype).T, setting.adds_in_products))
            saved += [weight, down, up, narrow, *masks]
        ctx.settings = settings
        ctx.save_for_backward(x, *saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        of_x, of_tensors = None, []
        for number, (gradient, setting) in enumerate(zip(gradients, ctx.settings, strict=True)):
            (weight, down, up, narrow, *masks), saved = saved[: 4 + setting.masks], saved[4 + setting.masks :]
            # A mask is the device's own, and only this operator can read it: an NPU packs it into bits.
            drop = functools.partial(torch.ops.aten.native_dropout_backward, scale=1 / (1 - setting.dropout))
            of_narrows = product(gradient, up.to(x.dtype)).mul_(setting.scaling).chunk(setting.masks, 1)
            of_downs = [
                product(of_narrow.T, drop(x, mask) if setting.dropout else x)
                for of_narrow, mask in zip(of_narrows, masks, strict=True)
            ]
            of_bias = gradient if ctx.needs_input_grad[3 + 4 * number] else None  # autograd sums it to its shape
            of_tensors += [None, of_bias, _concatenated(of_downs, 0), product(narrow.T, gradient).T]
            if not ctx.needs_input_grad[0]:
                continue
            if weight is not None:
                of_x = add_product(of_x, gradient, weight, setting.adds_in_products)
            for of_narrow, part, mask in zip(of_narrows, down.to(x.dtype).chunk(setting.masks), masks, strict=True):
                if setting.dropout:
                    through = drop(of_narrow @ part, mask)
                    of_x = through if of_x is None else of_x.add_(through)
                else:
                    of_x = add_product(of_x, of_narrow, part, setting.adds_in_products)
        return of_x, None, *of_tensors


def _concatenated(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
