"""Packed attention on CUDA, in one call of the FlashAttention kernel that ships with torch."""

import functools

import torch
from torch import Tensor

from ascend_recipes.fast import attention
from ascend_recipes.fast.attention import SegmentLayout
from ascend_recipes.fast.cards import attention_check
from ascend_recipes.fast.cards.operators import Operator


def operators_for(dtype: torch.dtype) -> dict[str, Operator]:
    """Return the operators to try. The kernel needs 16 bits; on a card older than Ampere it fails its check."""
    checks = functools.partial(attention_check.checks, _attention)
    benchmark = functools.partial(attention_check.benchmark, _attention)
    operator = Operator(checks, lambda model: attention.use_kernel(model, _attention), benchmark)
    return {"flash_attention": operator} if dtype.itemsize == 2 else {}


def _attention(query: Tensor, key: Tensor, value: Tensor, layout: SegmentLayout, scale: float) -> Tensor:
    """Call the operator behind `torch.nn.attention.varlen`, which torch 2.9 lacks: causal from the bottom right."""
    tensors = (
        tensor.contiguous() for tensor in (query, layout.paths(key), layout.paths(attention.as_wide_as(key, value)))
    )
    longest = max(layout.query_lengths), max(layout.key_lengths)
    return torch.ops.aten._flash_attention_forward(
        *tensors, *layout.starts, *longest, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale
    )[0][..., : value.shape[-1]]
