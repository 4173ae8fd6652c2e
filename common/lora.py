"""A LoRA layer that adds its update straight into the base layer's product.

PEFT builds the update at full width, scales it and adds it: three passes over a large tensor, and as many backward.
The weights, and so the saved adapter, are PEFT's own.
"""

import functools
from typing import Any

import torch
from peft.tuners.lora import Linear

_LINEAR = ("Linear", "Linear4bit", "Linear8bitLt")  # naming the quantised two would import bitsandbytes


def fuse(model: torch.nn.Module) -> bool:
    """Whether the model has any layer to fuse."""
    layers = [layer for layer in model.modules() if _is_plain_lora(layer)]
    for layer in layers:
        layer.forward = functools.partial(_forward, layer)
    return bool(layers)


def _is_plain_lora(layer: Linear) -> bool:
    is_linear = type(layer).__module__.startswith("peft.tuners.lora.") and type(layer).__name__ in _LINEAR
    return is_linear and not layer.lora_variant and not any(layer.lora_bias.values())


def _forward(layer: Linear, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    name, *others = layer.active_adapters
    if args or kwargs or others or layer.disable_adapters or layer.merged or list(layer.lora_A) != [name]:
        return type(layer).forward(layer, x, *args, **kwargs)
    down, up, rows = layer.lora_A[name], layer.lora_B[name], x.flatten(0, -2)
    result = layer.base_layer(rows)
    # Autocast would round the input back to 16 bits, so it is widened only where there is none.
    wide = rows if torch.is_autocast_enabled(x.device.type) else rows.to(down.weight.dtype)
    narrow = down(layer.lora_dropout[name](wide)) * layer.scaling[name]
    result.addmm_(narrow.to(result.dtype), up.weight.to(result.dtype).T)
    return result.unflatten(0, x.shape[:-1])
