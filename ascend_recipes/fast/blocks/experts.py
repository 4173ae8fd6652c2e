"""Routed experts as grouped products: tokens are sorted by expert, and each group meets its own matrix.

Every rank runs the same operators on all the experts' weights, whichever its tokens chose, so no collective is missed.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from transformers import PreTrainedModel

from ascend_recipes.base import patches
from ascend_recipes.devices.selfcheck import Check
from ascend_recipes.fast import model_parts, products
from ascend_recipes.fast.cards.operators import TOKENS, Operator

# Takes rows [n, k], matrices [experts, k, m] and each expert's number of rows, and gives [n, m]. For a weight's
# gradient it takes [k, n] and [n, m] instead, and gives [experts, k, m].
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
# The fewest weights in an expert's matrix for which oneDNN is used. It takes about half a millisecond to prepare for
# each new number of rows, which is longer than a small product takes.
_LARGE_MATRIX = 2**20


def one_by_one(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    sizes = counts.tolist()
    if right.dim() == 3:
        multiply = products.product if right.shape[1:].numel() >= _LARGE_MATRIX else torch.matmul
        groups = enumerate(left.split(sizes))
        return torch.cat([multiply(rows, right[expert]) for expert, rows in groups if len(rows)])
    return torch.stack([columns @ rows for columns, rows in zip(left.split(sizes, 1), right.split(sizes), strict=True)])


def in_torch(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    return torch._grouped_mm(left, right, counts.cumsum(0, dtype=torch.int32))


def on_ascend(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    split_item, group_type = (2, 0) if right.dim() == 3 else (3, 2)
    return importlib.import_module("torch_npu").npu_grouped_matmul(
        [left], [right], group_list=counts, split_item=split_item, group_type=group_type, group_list_type=1
    )[0]


class Product(torch.autograd.Function):
    """A grouped product with a backward of its own.

    Ascend's operator has no gradient. And autograd would keep views of the weights, which ZeRO-3 could not free.
    """

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Multiply each expert's rows by its `weights` [experts, outputs, inputs]. Frozen ones don't keep `rows`."""
        ctx.kernel, rows = kernel, rows.contiguous()
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, weights, counts)
        return kernel(rows, weights.mT, counts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None, None]:
        (rows, weights, counts), gradient = ctx.saved_tensors, gradient.contiguous()
        of_rows = ctx.kernel(gradient, weights, counts) if ctx.needs_input_grad[1] else None
        return None, of_rows, None if rows is None else ctx.kernel(gradient.T, rows, counts), None


def use(model: PreTrainedModel, kernel: Kernel) -> None:
    """Make every block of routed experts compute its products with `kernel`."""
    forward = functools.partial(_forward, product=functools.partial(Product.apply, kernel))
    for block in blocks_of(model):
        patches.replace_forward(block, forward)


def have_a_kernel(model: PreTrainedModel) -> bool:
    """Whether `use` has served this model."""
    return all(getattr(patches.forward_function(block), "func", None) is _forward for block in blocks_of(model))


def blocks_of(model: PreTrainedModel) -> list[Any]:
    return [layer.mlp.experts for layer in model_parts.of(model).layers if hasattr(layer.mlp, "experts")]


def _unwrapped(block: Any) -> tuple[Any, dict[str, ParamWrapper]]:
    """Return the stock experts, and PEFT's wrapper for each of their weights that has LoRA."""
    wrappers = {}
    while isinstance(block, ParamWrapper):
        wrappers[block.parameter_name], block = block, block.base_layer
    return block, wrappers


def _forward(block: Any, x: Tensor, chosen: Tensor, shares: Tensor, product: Callable[..., Tensor]) -> Tensor:
    """Run each token through its experts. `chosen` and `shares` are the router's, [tokens, experts for each]."""
    (stock, wrappers), (tokens, each) = _unwrapped(block), chosen.shape
    is_cast = torch.is_autocast_enabled(x.device.type)  # as fp32 weights are, in full tuning without DeepSpeed
    dtype = torch.get_autocast_dtype(x.device.type) if is_cast else stock.down_proj.dtype
    numbers = chosen.flatten().float()  # an NPU sorts integers on its slow AI CPU
    order = numbers.sort(stable=True).indices
    counts = (numbers.unsqueeze(1) == torch.arange(stock.num_experts, device=x.device).float()).sum(0)

    def project(rows: Tensor, name: str) -> Tensor:
        result, lora = product(rows, getattr(stock, name).to(dtype), counts), wrappers.get(name)
        if lora is None or lora.disable_adapters or lora.merged:
            return result
        for adapter in lora.active_adapters:
            up, down, scaling = lora.get_delta_factors(adapter)  # PEFT would add them to a copy of every expert
            narrow = product(rows, down.to(dtype), counts) * scaling
            result = result + product(narrow, up.to(dtype).contiguous(), counts)
        return result

    gate, up = project(x.to(dtype).index_select(0, order.int() // each), "gate_up_proj").chunk(2, -1)
    inner = stock.act_fn(gate) * up * shares.flatten().index_select(0, order).unsqueeze(1).to(dtype)
    results = project(inner, "down_proj").index_select(0, order.float().sort().indices)
    return results.view(tokens, each, -1).sum(1).to(x.dtype)


def _checks(kernel: Kernel, model: PreTrainedModel) -> list[Check]:
    """Return checks at the model's own sizes, with an expert that no token chose."""
    config, (stock, wrappers) = model_parts.config_of(model), _unwrapped(blocks_of(model)[0])
    hidden, inner, counts = config.hidden_size, config.moe_intermediate_size, torch.tensor([30, 0, 1, TOKENS - 31])

    def plain(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Not `one_by_one`, whose products autograd may not follow."""
        groups = zip(rows.split(counts.tolist()), weights, strict=True)
        return torch.cat([group @ matrix.T for group, matrix in groups if len(group)])

    def check(outputs: int, inputs: int, is_trained: bool) -> Check:
        def run(product: Any, rows: Tensor, weights: Tensor) -> Tensor:
            result = product(rows, weights if is_trained else weights.detach(), counts.to(rows.device))
            return result if is_trained else result + weights[0, :, 0]  # `Check` wants a gradient for each input

        shapes: list[tuple[int, ...]] = [(TOKENS, inputs), (len(counts), outputs, inputs)]
        return Check(
            functools.partial(run, functools.partial(Product.apply, kernel)), functools.partial(run, plain), shapes
        )

    are_trained = stock.down_proj.requires_grad
    checks = [check(2 * inner, hidden, are_trained), check(hidden, inner, are_trained)]
    for lora in wrappers.values():
        rank = sum(lora.r.values())
        checks += [check(rank, lora.in_features, True), check(lora.out_features, rank, True)]
    return checks


def _operator(kernel: Kernel) -> Operator:
    return Operator(functools.partial(_checks, kernel), lambda model: use(model, kernel))


OPERATORS = {"npu": {"npu_grouped_matmul": _operator(on_ascend)}, "cuda": {"grouped_mm": _operator(in_torch)}}
