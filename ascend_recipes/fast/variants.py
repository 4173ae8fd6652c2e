"""DoRA and trained tokens, computed without the copies of whole weights that PEFT makes. The weights are PEFT's.

In each pass, PEFT's DoRA builds an identity matrix and the updated weight, and its trained tokens copy the embedding
and the head, and take the gradient of all their rows.
"""

from typing import Any

import torch
from peft.tuners.lora.variants import DoraLinearVariant
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor
from torch.nn.functional import embedding, linear

from ascend_recipes.base import patches
from ascend_recipes.fast import lora


def use_lean_forwards(model: torch.nn.Module) -> tuple[str, ...]:
    """Give each such layer the forward below, and return the names of the kinds that the model has."""
    kinds = {"lean_dora": (is_dora, _dora_forward), "lean_new_tokens": (_has_new_tokens, _new_tokens_forward)}
    found = []
    for name, (is_of_the_kind, forward) in kinds.items():
        layers = list(filter(is_of_the_kind, model.modules())) if lora.knows_every_option(model) else []
        for layer in layers:
            patches.replace_forward(layer, forward)
        if layers:
            found.append(name)
    return tuple(found)


def is_dora(layer: Any) -> bool:
    is_lora = lora.is_lora_linear(layer) and not layer.fan_in_fan_out and not any(layer.lora_bias.values())
    return is_lora and [type(variant) for variant in layer.lora_variant.values()] == [DoraLinearVariant]


def _has_new_tokens(layer: Any) -> bool:
    """Whether a plain embedding or head has trained rows, which follow one another."""
    if not isinstance(layer, TrainableTokensLayer) or len(layer.token_indices) != 1:
        return False
    (ids,), base = layer.token_indices.values(), layer.base_layer
    is_plain = type(base) is torch.nn.Embedding or (type(base) is torch.nn.Linear and base.bias is None)
    return is_plain and list(ids) == list(range(ids[0], ids[-1] + 1))


def _dora_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or not lora.is_only_adapter_on(layer, layer.lora_A):
        return patches.earlier_forward(layer)(x, *args, **kwargs)
    (name,), base = layer.lora_A, layer.base_layer
    down, up, dropout = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.lora_dropout[name]
    result = base(x)
    kept = dropout(x)
    update = linear(linear(kept, down.to(x.dtype)) * layer.scaling[name], up.to(x.dtype))
    unscaled = (result if kept is x else base(kept)) + update
    if base.bias is not None:
        unscaled = unscaled - base.bias.to(unscaled.dtype)
    # The factor is near 1, where 16 bits would round most of its effect away. Its distance from 1 keeps its digits.
    change = layer.lora_magnitude_vector[name].weight / _row_norms(base, down, up, layer.scaling[name]) - 1
    return result + update + unscaled * change.to(unscaled.dtype)


@torch.no_grad()
def _row_norms(base: Any, down: Tensor, up: Tensor, scaling: float) -> Tensor:
    """Return the length of each row of W + sBA, from |W|² + 2s W·BA + s² |BA|². DoRA takes it as a constant."""
    with torch.autocast(down.device.type, enabled=False):
        weight, down, up = dequantize_module_weight(base).float(), down.float(), up.float() * scaling
        others = up * (2 * (weight @ down.T) + up @ (down @ down.T))
        return (torch.linalg.vector_norm(weight, dim=1).square() + others.sum(1)).sqrt()


def _new_tokens_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or not lora.is_only_adapter_on(layer, layer.token_indices):
        return patches.earlier_forward(layer)(x, *args, **kwargs)
    ((name, ids),), result = layer.token_indices.items(), layer.base_layer(x)
    rows, first, last = layer.trainable_tokens_delta[name].to(result.dtype), ids[0], ids[-1]
    if isinstance(layer.base_layer, torch.nn.Embedding):
        is_new = (x >= first) & (x <= last)
        return torch.where(is_new[..., None], embedding(x.clamp(first, last) - first, rows), result)
    return torch.cat([result[..., :first], linear(x, rows), result[..., last + 1 :]], -1)
