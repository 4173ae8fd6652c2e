"""The kernels that one model uses in place of plain PyTorch, and putting them into its modules."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ascend_recipes.base import patches, upstream
from ascend_recipes.fast import model_parts

Kernel = Callable[..., Tensor]


@dataclass
class Kernels:
    """One model's kernels, which all its modules share. None stands for plain PyTorch."""

    attention: Kernel | None = None  # (query, key, value, layout, scale), on [tokens, heads, size]
    rms_norm: Kernel | None = None  # (x, weight, epsilon)
    rotate: Kernel | None = None  # (x, cos, sin), on [tokens, heads, size]
    swiglu: Kernel | None = None  # (gate, up)
    # For layers that run as stock: the name of the rotary function in the model's source file, and its replacement.
    stock_rotary: tuple[str, Callable[..., Any]] | None = None
    joined_swiglu: Kernel | None = None  # (gate and up, side by side)
    adds_in_products: bool = True  # see `products.add_product`


def of(module: Any) -> Kernels:
    """Return the kernels of the model that this module belongs to."""
    return vars(module).get("kernels") or Kernels()


def attach(model: PreTrainedModel) -> Kernels:
    """Return the model's kernels, to change them. Each of its modules can find them from then on."""
    kernels = of(model)
    for module in model.modules():
        module.kernels = kernels
    return kernels


def detach(model: PreTrainedModel) -> None:
    for module in model.modules():
        vars(module).pop("kernels", None)


def use_rms_norm(model: PreTrainedModel, kernel: Kernel) -> None:
    attach(model).rms_norm = kernel
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            patches.replace_forward(module, _norm_forward)


def use_swiglu(model: PreTrainedModel, kernel: Kernel) -> None:
    attach(model).swiglu = kernel
    for module in model.modules():
        if hasattr(module, "gate_proj"):
            patches.replace_forward(module, _mlp_forward)


def use_stock_rotary(model: PreTrainedModel, name: str, function: Callable[..., Any]) -> None:
    """Make this model's stock attention call `function` in place of its source file's function of that name."""
    attach(model).stock_rotary = name, function
    for layer in model_parts.of(model).layers:
        patches.replace_forward(layer.self_attn, _attention_forward)


def _norm_forward(norm: Any, x: Tensor) -> Tensor:
    return norm.kernels.rms_norm(x, norm.weight, norm.variance_epsilon)


def _mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(mlp.kernels.swiglu(mlp.gate_proj(x), mlp.up_proj(x)))


def _attention_forward(attention: Any, *args: Any, **kwargs: Any) -> Any:
    # All models of a family share the source file, so it is changed only while this layer runs.
    with upstream.replaced(sys.modules[type(attention).__module__], *attention.kernels.stock_rotary):
        return patches.earlier_forward(attention)(*args, **kwargs)


FORWARDS = (_norm_forward, _mlp_forward, _attention_forward)  # each is the stock maths on other kernels
