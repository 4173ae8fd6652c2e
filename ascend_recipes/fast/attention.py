"""Attention over a packed piece: each segment sees its own path, and nothing else."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ascend_recipes.fast import kernels, model_parts
from ascend_recipes.fast.trunk import Past

_NAME = "packed"
CPU_TAKES_GROUPED_HEADS = torch.__version__ >= "2.9"


@dataclass
class SegmentLayout:
    """A piece's segments, as variable-length kernels take them. The lengths stay on the host."""

    query_lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor
    read: Tensor | None = field(default=None, kw_only=True)  # the positions that the loss reads
    past: Past | None = field(default=None, kw_only=True)  # with it, the paths begin among its stored tokens
    calls: list[int] | None = field(default=None, kw_only=True)  # the segments of each call, if one can't take all
    _biases: dict[torch.dtype, list[Tensor | None]] = field(default_factory=dict, init=False)

    def paths(self, tensor: Tensor) -> Tensor:
        """Return the keys or the values of every segment, end to end."""
        shares_nothing = len(self.key_lengths) == 1 or self.key_lengths == self.query_lengths
        if shares_nothing and sum(self.key_lengths) == len(tensor):
            return tensor
        return tensor.index_select(0, self.key_index)

    @functools.cached_property
    def parts(self) -> list["SegmentLayout"]:
        """A layout for each of `calls`."""
        spans = [slice(*ends) for ends in pairwise([0, *accumulate(self.calls or [])])]
        indices = self.key_index.split([sum(self.key_lengths[span]) for span in spans])
        return [
            SegmentLayout(self.query_lengths[span], self.key_lengths[span], index)
            for span, index in zip(spans, indices, strict=True)
        ]

    @functools.cached_property
    def masks(self) -> list[Tensor | None]:
        """Each segment's mask, causal from the bottom right. None is plain causality, where no prefix is shared."""
        return list(self._make_masks())

    def biases(self, dtype: torch.dtype) -> list[Tensor | None]:
        """Return the masks as the CPU's SDPA uses them. Left to itself, it would keep such a copy in every layer."""
        if dtype not in self._biases:
            self._biases[dtype] = [None if mask is None else mask.to(dtype).log_() for mask in self._make_masks()]
        return self._biases[dtype]

    def _make_masks(self) -> Iterator[Tensor | None]:
        positions = torch.arange(max(self.key_lengths), device=self.key_index.device)
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            yield None if queries == keys else positions[keys - queries : keys].view(1, 1, -1, 1) >= positions[:keys]

    @functools.cached_property
    def starts(self) -> tuple[Tensor, ...]:
        """Where each segment's queries begin, and its keys, with the total at the end. Sent once for all layers."""
        rows = [[0, *accumulate(lengths)] for lengths in (self.query_lengths, self.key_lengths)]
        return torch.tensor(rows, dtype=torch.int32, device=self.key_index.device).unbind()


def use_packed_attention(model: PreTrainedModel) -> None:
    """Let the model take a `SegmentLayout`. Without one, as in generation, its attention is transformers' SDPA."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    model_parts.of(model).decoder.set_attn_implementation(_NAME)


def is_packed(model: PreTrainedModel) -> bool:
    return model_parts.config_of(model)._attn_implementation == _NAME


def use_kernel(model: PreTrainedModel, kernel: Callable[..., Tensor]) -> None:
    """Run a piece's segments in one call of `kernel(query, key, value, layout, scale)`, on [tokens, heads, size]."""
    kernels.attach(model).attention = kernel


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    layout: SegmentLayout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(module, query, key, value, layout).unsqueeze(0), None


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, layout: SegmentLayout) -> Tensor:
    """Compute one attention module's result over a piece. Each tensor is [tokens, heads, size]."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary may have widened them
    if layout.past:
        key, value = layout.past.join(module.layer_idx, key, value)
    if not layout.calls:
        return _one_call(module, query, key, value, layout)
    # Each call copies its segments' paths. The backward pass copies them again, so that only one call's are alive.
    queries = query.split([sum(part.query_lengths) for part in layout.parts])
    again = functools.partial(checkpoint, _one_call, module, use_reentrant=False)
    return torch.cat([again(own, key, value, part) for own, part in zip(queries, layout.parts, strict=True)])


def _one_call(module: Any, query: Tensor, key: Tensor, value: Tensor, layout: SegmentLayout) -> Tensor:
    if kernel := kernels.of(module).attention:
        return kernel(query, key, value, layout, module.scaling)
    return by_segments(query, key, value, layout, module.scaling, module.attention_dropout if module.training else 0.0)


def by_segments(
    query: Tensor, key: Tensor, value: Tensor, layout: SegmentLayout, scale: float, dropout: float = 0
) -> Tensor:
    """Attend with torch's SDPA, one segment at a time."""
    keys, values = (layout.paths(tensor).split(layout.key_lengths) for tensor in (key, as_wide_as(key, value)))
    options: dict[str, Any] = {"scale": scale, "dropout_p": dropout}
    masks = layout.biases(query.dtype) if query.is_cpu else layout.masks
    segments = zip(query.split(layout.query_lengths), keys, values, masks, strict=True)
    return torch.cat([_segment(*segment, **options) for segment in segments])[..., : value.shape[-1]]


def as_wide_as(key: Tensor, value: Tensor) -> Tensor:
    """Pad a latent head's smaller value to the key's size, or torch's kernels fall back to a square matrix."""
    return value if value.shape[-1] == key.shape[-1] else functional.pad(value, (0, key.shape[-1] - value.shape[-1]))


def _takes_grouped_heads(device: torch.device) -> bool:
    """Whether SDPA takes fewer key heads than query heads without falling back to a square matrix."""
    if device.type == "cpu":
        return CPU_TAKES_GROUPED_HEADS
    return device.type != "cuda"  # on CUDA only FlashAttention does, and we are here if that can't run


def _segment(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    if not _takes_grouped_heads(query.device):
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    query, key, value = (tensor.unsqueeze(0).transpose(1, 2) for tensor in (query, key, value))
    options |= {"is_causal": mask is None, "enable_gqa": key.shape[1] < query.shape[1]}
    # Looked up at each call, since on an NPU `npu_attention` replaces it.
    return functional.scaled_dot_product_attention(query, key, value, mask, **options).transpose(1, 2).squeeze(0)
