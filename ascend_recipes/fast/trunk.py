"""Carrying a trunk's keys and values forward to the pieces that continue it, and their gradients back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_recipes.devices import hardware


class TrunkStore:
    """The keys and values of the path that a step is on, by position, and the gradients that have gathered on them.

    A piece writes its own keys behind the trunk's, so attention reads both without a copy.
    """

    def __init__(self, longest_trunk: int, most_keys: int) -> None:
        self._longest_trunk, self._most_keys = longest_trunk, most_keys
        self._states: dict[tuple[int, str], Tensor] = {}
        self._gradients: dict[tuple[int, str], Tensor] = {}
        self.random_states: dict[int, Any] = {}  # by the start of a trunk's piece, as its first pass found them

    def states(self, name: tuple[int, str], like: Tensor) -> Tensor:
        """Return the buffer for one layer's keys or values, as a tensor that autograd has not seen before.

        Autograd would take a later write to any position for a change to the positions that it has saved.
        """
        if name not in self._states:
            self._states[name] = like.new_empty(self._most_keys, *like.shape[1:])
        return self._states[name].data

    def gradients(self, name: tuple[int, str], like: Tensor) -> Tensor:
        """Return the sums for one layer's keys or values. They are in fp32, since many pieces add to them."""
        if name not in self._gradients:
            self._gradients[name] = like.new_zeros(self._longest_trunk, *like.shape[1:], dtype=torch.float32)
        return self._gradients[name]

    def clear(self) -> None:
        self._states, self._gradients, self.random_states = {}, {}, {}


def writes_behind(stored: int, tokens: int, is_trunk: bool) -> bool:
    """Whether a piece writes its keys into the store. Leaves copy a shorter trunk instead, which keeps it small."""
    return is_trunk or tokens <= stored


class Past:
    """A piece's place behind the stored tokens. `TreePiece` says what the fields mean."""

    def __init__(self, store: TrunkStore, stored: int, pasts: list[int], is_trunk: bool) -> None:
        self.store, self.stored, self.pasts, self.is_trunk = store, stored, pasts, is_trunk

    def join(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the stored keys and values, each followed by the piece's own. All are [tokens, heads, size]."""
        return _Joined.apply(key, self, (layer, "key")), _Joined.apply(value, self, (layer, "value"))

    def paths(self, key_lengths: list[int], key_index: Tensor) -> tuple[list[int], Tensor]:
        """Turn the segments' paths through the piece into their paths through what `join` returns."""
        trunk = torch.arange(self.stored, device=key_index.device)
        pairs = zip(self.pasts, (key_index + self.stored).split(key_lengths), strict=True)
        index = torch.cat([part for past, own in pairs for part in (trunk[:past], own) if len(part)])
        return [past + own for past, own in zip(self.pasts, key_lengths, strict=True)], index

    @contextlib.contextmanager
    def repeating_dropout(self, device: torch.device, runs_again: bool) -> Iterator[None]:
        """Wrap a forward pass, so that a trunk's second pass draws the random numbers of its first."""
        if runs_again:
            self.store.random_states[self.stored] = hardware.random_state(device)
        if runs_again or self.stored not in self.store.random_states:
            yield
            return
        with hardware.same_random_numbers(device):
            hardware.set_random_state(device, self.store.random_states.pop(self.stored))
            yield


class _Joined(torch.autograd.Function):
    """Appends a piece's keys or values to the stored ones.

    On the way back, the gradient of the stored ones is kept, and a trunk's own get what later pieces have left for
    them. That has fp16's loss scale already.
    """

    @staticmethod
    def forward(ctx: Any, own: Tensor, past: Past, name: tuple[int, str]) -> Tensor:
        ctx.past, ctx.buffer_name = past, name
        joined = past.store.states(name, own)[: past.stored + len(own)]
        if not writes_behind(past.stored, len(own), past.is_trunk):
            return torch.cat([joined[: past.stored], own])
        joined[past.stored :] = own
        return joined.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        stored, sums = ctx.past.stored, ctx.past.store.gradients(ctx.buffer_name, gradient)
        if stored:
            sums[:stored].add_(gradient[:stored])
        if not ctx.past.is_trunk:
            return gradient[stored:], None, None
        from_later_pieces = sums[stored : len(gradient)]
        of_own = (from_later_pieces + gradient[stored:]).to(gradient.dtype)
        from_later_pieces.zero_()  # for the next trunk at these positions
        return of_own, None, None
