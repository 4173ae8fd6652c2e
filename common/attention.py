"""Attention over a packed piece: each segment sees its own path, and nothing else."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "packed"


@dataclass
class Layout:
    """A piece's segments, as variable-length kernels take them. The lengths stay on the host."""

    query_lengths: list[int]
    key_lengths: list[int]
    key_index: torch.Tensor

    @functools.cached_property
    def masks(self) -> list[torch.Tensor | None]:
        """Causal from the bottom right, built once for all layers. With no shared prefix that is plain causality."""
        positions = torch.arange(max(self.key_lengths), device=self.key_index.device)
        return [
            None if queries == keys else positions[keys - queries : keys].view(1, 1, -1, 1) >= positions[:keys]
            for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True)
        ]

    def model_inputs(self) -> dict[str, Any]:
        # transformers takes a 4-D mask as final, so an empty one stops it from building a square one over the piece.
        return {"layout": self, "attention_mask": self.key_index.new_empty(1, 1, 0, 0, dtype=torch.bool)}


def use_packed_attention(model: PreTrainedModel) -> None:
    """Let the model take a `Layout`. Without one, as in generation, its attention is stock SDPA."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    model.set_attn_implementation(_NAME)


def is_packed(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == _NAME


def use_kernel(model: PreTrainedModel, kernel: Callable[..., torch.Tensor]) -> None:
    """Run a piece's segments in one call of `kernel(query, key, value, layout, scale)`, on [tokens, heads, size]."""
    for layer in model.model.layers:
        layer.self_attn.packed_kernel = kernel


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    layout: Layout | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if kernel := getattr(module, "packed_kernel", None):
        return kernel(*(t.squeeze(0).transpose(0, 1) for t in (query, key, value)), layout, kwargs["scaling"])[
            None
        ], None
    queries = query.split(layout.query_lengths, dim=2)
    keys, values = (t.index_select(2, layout.key_index).split(layout.key_lengths, dim=2) for t in (key, value))
    segments = zip(queries, keys, values, layout.masks, strict=True)
    return torch.cat([sdpa_attention_forward(module, *segment, **kwargs)[0] for segment in segments], dim=1), None
