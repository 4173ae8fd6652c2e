"""transformers' cache of keys and values, with spare room, so that a new token does not copy all earlier ones."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, PreTrainedConfig

SPARE_TOKENS = 32  # A `StaticCache` would hold, and attend to, the longest possible answer from the start


def new_cache(config: PreTrainedConfig, device: torch.device) -> DynamicCache:
    """Return an empty cache. Sliding and recurrent layers stay as transformers makes them."""
    is_npu = device.type == "npu"
    cache = _AlwaysMasked(config=config) if is_npu else DynamicCache(config=config)
    with_room = _WholeLayer if is_npu else _LayerWithRoom
    cache.layers = [with_room() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class _LayerWithRoom(DynamicLayer):
    """Its `keys` and `values` are the filled parts of two longer tensors, each [rows, heads, tokens, size]."""

    _stores: list[Tensor]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, added = self.get_seq_length(), (key_states, value_states)
        end = start + key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self._stores = [new[:, :, :0] for new in added]
        if (length := self._length_for(end)) > self._stores[0].shape[2]:
            self._stores = [self._lengthened(store, start, length) for store in self._stores]
        for store, new in zip(self._stores, added, strict=True):
            store[:, :, start:end] = new
        self.keys, self.values = (store[:, :, :end] for store in self._stores)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if filled := self.get_seq_length():
            self._stores = [store.index_select(0, beam_idx.to(store.device)) for store in self._stores]
            self.keys, self.values = (store[:, :, :filled] for store in self._stores)

    def _length_for(self, tokens: int) -> int:
        """Return how long the stores are once they hold so many tokens."""
        length = self._stores[0].shape[2] if self.is_initialized else 0
        return length if tokens <= length else tokens + SPARE_TOKENS

    def _lengthened(self, store: Tensor, filled: int, length: int) -> Tensor:
        longer = store.new_empty(*store.shape[:2], length, store.shape[3])
        longer[:, :, :filled] = store[:, :, :filled]
        return longer


class _WholeLayer(_LayerWithRoom):
    """Gives a single new token the whole stores to attend to, and the mask hides their spare room.

    An NPU's attention copies keys and values that are not contiguous, as the filled parts are not.
    """

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        filled_parts = super().update(key_states, value_states)
        return (self._stores[0], self._stores[1]) if key_states.shape[2] == 1 else filled_parts

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        tokens = self.get_seq_length() + query_length
        return self._length_for(tokens) if query_length == 1 else tokens, 0

    def _lengthened(self, store: Tensor, filled: int, length: int) -> Tensor:
        longer = super()._lengthened(store, filled, length)
        longer[:, :, filled:].zero_()  # a NaN there would spoil the result, even with a weight of 0
        return longer


class _AlwaysMasked(DynamicCache):
    """Makes transformers build a single token's mask, without waiting for the card to tell it whether one is needed."""

    is_compileable = True  # as a `StaticCache` says, which has spare room to hide too
