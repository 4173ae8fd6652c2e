"""transformers' cache of keys and values, with spare room, so that a new token does not copy all earlier ones."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache, DynamicLayer, PreTrainedConfig

SPARE_TOKENS = 32  # A `StaticCache` would hold, and attend to, the longest possible answer from the start


def new_cache(config: PreTrainedConfig) -> DynamicCache:
    """Return an empty cache. Sliding and recurrent layers stay as transformers makes them."""
    cache = DynamicCache(config=config)
    cache.layers = [_LayerWithRoom() if type(layer) is DynamicLayer else layer for layer in cache.layers]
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
        if end > self._stores[0].shape[2]:
            self._stores = [_lengthened(store, start, end + SPARE_TOKENS) for store in self._stores]
        for store, new in zip(self._stores, added, strict=True):
            store[:, :, start:end] = new
        self.keys, self.values = (store[:, :, :end] for store in self._stores)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if filled := self.get_seq_length():
            self._stores = [store.index_select(0, beam_idx) for store in self._stores]
            self.keys, self.values = (store[:, :, :filled] for store in self._stores)


def _lengthened(store: Tensor, filled: int, length: int) -> Tensor:
    longer = store.new_empty(*store.shape[:2], length, store.shape[3])
    longer[:, :, :filled] = store[:, :, :filled]
    return longer
