"""The attention that takes the place of torch's SDPA in a process that computes on an NPU.

torch-npu's own refuses calls that torch takes, and that transformers makes. Before CANN 9.1, its kernel broadcasts no
mask. With CANN 8.3, whatever does not reach that kernel fails on grouped heads, and on the older chips nothing does.

Replacing the function, and not a model's attention, serves every model however it was loaded, and no config names it.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as stock_attention

from ascend_recipes.base import upstream
from ascend_recipes.devices import selfcheck

NAME = "npu_sdpa"
_LARGEST_HEAD = 512  # that the kernel takes
_HIDDEN = -1e30  # the older chips have no infinity, and a row of padding must stay finite


def install(device: torch.device, dtype: torch.dtype) -> None:
    """Make `attend` this process's SDPA. It uses the card's fused kernel, if there is one that passes its checks."""
    has_kernel = not selfcheck.why_not_offered(NAME, device)
    uses_kernel = has_kernel and selfcheck.passes_self_check(NAME, checks(device), device, dtype)
    upstream.replace(functional, "scaled_dot_product_attention", functools.partial(attend, uses_kernel=uses_kernel))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    uses_kernel: bool = True,
) -> Tensor:
    """Compute SDPA, by the NPU's kernel where every CANN takes the call, and otherwise by plain products.

    Neither repeats the keys of grouped heads. A query that sees no key, as padding does, gets some finite result.
    """
    if query.device.type == "npu":
        if not (uses_kernel and _fits_the_kernel(query, key, value, attn_mask, is_causal)):
            return _by_products(query, key, value, attn_mask, dropout_p, is_causal, scale)
        if attn_mask is not None:
            heads = attn_mask.shape[-3] if attn_mask.dim() > 2 else 1
            attn_mask = attn_mask.expand(len(query), heads, query.shape[2], key.shape[2])
    return stock_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _fits_the_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    if mask is not None and (is_causal or mask.dtype != torch.bool):
        return False
    return query.dim() == 4 and len(query) == len(key) and value.shape[-1] <= key.shape[-1] <= _LARGEST_HEAD


def _by_products(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> Tensor:
    """Compute SDPA in fp32, as torch's own fallback does. It holds the scores of all queries and keys."""
    with torch.autocast(query.device.type, enabled=False):
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = _grouped_product(query.float() * scale, key.float().mT)
        if is_causal:
            queries, keys = (torch.arange(n, dtype=torch.int32, device=query.device) for n in scores.shape[-2:])
            scores = scores.masked_fill(keys > queries[:, None], _HIDDEN)
        if mask is not None and mask.dtype == torch.bool:
            scores = scores.masked_fill(~mask, _HIDDEN)
        elif mask is not None:
            scores = scores + mask.float().clamp(min=_HIDDEN)
        weights = functional.dropout(scores.softmax(-1), dropout) if dropout else scores.softmax(-1)
        return _grouped_product(weights, value.float()).to(value.dtype)


def _grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply each head of `left` by its head of `right`. Heads that share one make a single product."""
    if left.dim() < 3 or left.shape[-3] == right.shape[-3]:
        return left @ right
    product = left.reshape(*left.shape[:-3], right.shape[-3], -1, left.shape[-1]) @ right
    return product.view(*product.shape[:-3], *left.shape[-3:-1], -1)


def check_for_a_tower(head_size: int) -> selfcheck.Check:
    """Return a check of the call that a vision tower makes, in which every patch sees all others."""
    fast, plain = (functools.partial(attend, uses_kernel=uses_kernel) for uses_kernel in (True, False))
    return selfcheck.Check(fast, plain, [(1, 2, 48, head_size)] * 3, differentiable=False)


def checks(device: torch.device) -> list[selfcheck.Check]:
    """Return a check for each kind of call that reading prompts and writing answers makes, with grouped heads."""
    tokens, padding = 40, 7
    is_real = (torch.arange(tokens) >= torch.tensor([[0], [padding]])).view(2, 1, 1, tokens)
    padded = is_real & torch.ones(tokens, tokens, dtype=torch.bool).tril()
    is_read = is_real.mT.to(device)

    def check(heads: int, queries: int, **options: Any) -> selfcheck.Check:
        def run(query: Tensor, key: Tensor, value: Tensor, uses_kernel: bool) -> Tensor:
            result = attend(query, key, value, **options, enable_gqa=True, uses_kernel=uses_kernel)
            return result * is_read[:, :, -queries:]  # padding's result is arbitrary, but a NaN there still shows

        shapes: list[tuple[int, ...]] = [(2, heads, queries, 128), (2, 2, tokens, 128), (2, 2, tokens, 128)]
        fast, plain = (functools.partial(run, uses_kernel=uses_kernel) for uses_kernel in (True, False))
        return selfcheck.Check(fast, plain, shapes)

    return [
        check(6, tokens, is_causal=True),  # a lone prompt
        check(6, 1),  # its next token
        check(6, tokens, attn_mask=padded.to(device)),  # a padded batch
        check(2, 3, attn_mask=is_real.to(device)),  # its next token, for which transformers makes queries of a group
    ]
