"""The self-check of a variable-length attention kernel, with shared prefixes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ascend_recipes.devices.selfcheck import Check
from ascend_recipes.fast import attention, model_parts
from ascend_recipes.fast.attention import SegmentLayout

_Pair = tuple[int, int]


def checks(kernel: Callable[..., Tensor], model: PreTrainedModel) -> list[Check]:
    """Return the kernel's checks at the model's own head sizes, or none if the model has no use for it."""
    config, layer = model_parts.config_of(model), model_parts.of(model).layers[0].self_attn
    if not attention.is_packed(model) or config.attention_dropout:
        return []
    heads, size = _heads_and_size(model)
    branching = [range(40), [*range(25), *range(40, 60)], [60], [*range(10), *range(61, 77)]]
    return [
        _check(kernel, [40, 20, 1, 16], branching, heads, size, layer.scaling),
        # Longer than Ascend's fixed mask. With a sharp softmax, one wrong key among so many still shows.
        _check(kernel, [2304], [range(2304)], (2, 1), size, 4 * layer.scaling),
        # Fewer queries than keys, as behind a long shared prefix.
        _check(kernel, [300, 45], [range(2304), [*range(2100), *range(2304, 2349)]], heads, size, 4 * layer.scaling),
    ]


def benchmark(kernel: Callable[..., Tensor], model: PreTrainedModel, tokens: int) -> Check:
    """Return the kernel beside SDPA, on a piece of four samples that share an eighth of its tokens."""
    (heads, key_heads), (size, value_size) = _heads_and_size(model)
    shared, own = tokens // 8, tokens // 4
    paths = [range(own), *([*range(shared), *range(start, start + own)] for start in range(own, tokens, own))]
    index = torch.tensor([token for path in paths for token in path])
    layout_on = functools.cache(
        lambda device: SegmentLayout([own] * 4, [len(path) for path in paths], index.to(device))
    )

    def with_layout(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda query, key, value: function(query, key, value, layout_on(query.device), size**-0.5)

    shapes: list[tuple[int, ...]] = [(tokens, heads, size), (tokens, key_heads, size), (tokens, key_heads, value_size)]
    return Check(with_layout(kernel), with_layout(attention.by_segments), shapes)


def _heads_and_size(model: PreTrainedModel) -> tuple[_Pair, _Pair]:
    config, layer = model_parts.config_of(model), model_parts.of(model).layers[0].self_attn
    size = (layer.qk_head_dim, layer.v_head_dim) if hasattr(layer, "v_head_dim") else (layer.head_dim,) * 2
    return (config.num_attention_heads, config.num_key_value_heads), size


def _check(kernel: Any, lengths: list[int], paths: list, heads: _Pair, size: _Pair, scale: float) -> Check:
    """Build one check. `heads` are those of queries and of keys, and `size` is that of keys and of values."""

    def fast(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        index = torch.tensor([token for path in paths for token in path], device=query.device)
        return kernel(query, key, value, SegmentLayout(lengths, [len(path) for path in paths], index), scale)

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Not SDPA, which on a card is the very kernel that is being checked.
        results = []
        for queries, path in zip(query.split(lengths), paths, strict=True):
            index = torch.tensor(path, device=query.device)
            keys, values = (t[index].repeat_interleave(heads[0] // heads[1], 1) for t in (key, value))
            hidden = torch.ones(len(queries), len(path)).triu(len(path) - len(queries) + 1).to(query)
            scores = queries.transpose(0, 1) @ keys.permute(1, 2, 0) * scale - 1e4 * hidden
            results.append((scores.softmax(-1) @ values.transpose(0, 1)).transpose(0, 1))
        return torch.cat(results)

    keys = 1 + max(max(path) for path in paths)
    return Check(fast, plain, [(sum(lengths), heads[0], size[0]), (keys, heads[1], size[0]), (keys, heads[1], size[1])])
