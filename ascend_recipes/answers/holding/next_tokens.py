"""The log-probabilities of chosen tokens, behind prompts and the starts of answers."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ascend_recipes.answers.generation.decoding import Decoder, require_finite
from ascend_recipes.data.pictures.tokens import positions_of, step_of

Ids = tuple[int, ...]

_TOKENS_IN_A_PASS = 512  # which also bounds the logits that are held at once
_PADDED_TOKENS_IN_A_PASS = 4_096
_NO_TOKEN = -1


@dataclass(frozen=True)
class Lookup:
    """Asks how likely some tokens are. Each of `wanted` is how many tokens of `answer` come before it, and its id."""

    prompt: Ids
    answer: Ids
    wanted: list[tuple[int, int]]


class NextTokens(Protocol):
    def logprobs(self, lookups: list[Lookup]) -> list[list[float]]:
        """Return the log-probability of each wanted token of each lookup."""


class SharedPrefixes:
    """Reads each distinct prefix once, and keeps its keys and values for later lookups.

    All tokens lie in one row of the cache, in the order in which they came. A mask lets each see only its own prefix.
    """

    def __init__(self, decoder: Decoder, most_tokens: int) -> None:
        self._decoder, self._most_tokens, self._cache = decoder, most_tokens, decoder.new_cache()
        # By place in the cache:
        self._ids, self._positions, self._parents = list[int](), list[int](), list[int]()
        self._stretch_starts: list[int] = []  # from there up to this place, each token is the next one's parent
        self._children: dict[tuple[int, int], int] = {}  # by a place and a token's id, the place of that token
        self._prompt_ends: dict[Ids, int] = {}  # the place of each prompt's last token but one

    def keep_only(self, prefix: Ids) -> None:
        """Forget all but the first tokens of the cache, as far as they spell the start of `prefix`."""
        kept, most = 0, min(len(prefix), len(self._ids))
        while kept < most and self._ids[kept] == prefix[kept] and self._parents[kept] == kept - 1:
            kept += 1
        if not kept:
            self._cache = self._decoder.new_cache()
        elif kept < len(self._ids):
            self._cache.crop(kept - len(self._ids))
        for by_place in (self._ids, self._positions, self._parents, self._stretch_starts):
            del by_place[kept:]
        self._children = {(place - 1, self._ids[place]): place for place in range(kept)}
        self._prompt_ends.clear()

    def logprobs(self, lookups: list[Lookup]) -> list[list[float]]:
        found: list[float] = []
        first_new, wanted = len(self._ids), list[tuple[int, int]]()
        for lookup in lookups:
            if len(self._ids) > self._most_tokens + len(lookup.prompt):  # what is forgotten is simply read again
                found += self._read(first_new, wanted)
                self.keep_only(lookup.prompt)
                first_new, wanted = len(self._ids), []
            wanted += self._add(lookup, first_new)
        return _by_lookup(found + self._read(first_new, wanted), lookups)

    def _add(self, lookup: Lookup, first_new: int) -> list[tuple[int, int]]:
        """Give the lookup's tokens their places. Return, for each wanted token, the place before it and its id."""
        if lookup.prompt not in self._prompt_ends:
            place = _NO_TOKEN
            for token in lookup.prompt[:-1]:
                place = self._place_of(token, place)
            self._prompt_ends[lookup.prompt] = place
        first_read = min(before for before, _ in lookup.wanted)
        places = [self._prompt_ends[lookup.prompt]]
        for before, token in enumerate((lookup.prompt[-1], *lookup.answer)):
            # Logits are not kept, so a token whose logits are wanted must be in the coming pass.
            places.append(self._place_of(token, places[-1], lowest=first_new if before >= first_read else 0))
        return [(places[before + 1], token) for before, token in lookup.wanted]

    def _place_of(self, token: int, parent: int, lowest: int = 0) -> int:
        """Return the place of the token behind `parent`. It gets a new one unless it has one from `lowest` on."""
        place = self._children.get((parent, token), _NO_TOKEN)
        if place >= lowest:
            return place
        place = self._children[parent, token] = len(self._ids)
        continues_a_stretch = parent != _NO_TOKEN and parent == place - 1
        self._ids.append(token)
        self._parents.append(parent)
        self._positions.append(0 if parent == _NO_TOKEN else self._positions[parent] + step_of(self._ids[parent]))
        self._stretch_starts.append(self._stretch_starts[parent] if continues_a_stretch else place)
        return place

    def _read(self, first_new: int, wanted: list[tuple[int, int]]) -> list[float]:
        """Run the model on the places from `first_new` on, and return the log-probabilities of the wanted tokens."""
        found: dict[tuple[int, int], float] = {}
        for start in range(first_new, len(self._ids), _TOKENS_IN_A_PASS):
            end = min(start + _TOKENS_IN_A_PASS, len(self._ids))
            own = [(place, token) for place, token in wanted if start <= place < end]
            read = sorted({place for place, _ in own}) or [start]
            logits = self._decoder.logits(
                [self._ids[start:end]],
                [self._positions[start:end]],
                attention_mask=self._mask(start, end),
                logits_to_keep=[place - start for place in read],
                cache=self._cache,
            )
            rows = {place: row for row, place in enumerate(read)}
            found |= zip(own, _logprobs_at(logits[0], [(rows[place], token) for place, token in own]), strict=True)
        return [found[pair] for pair in wanted]

    def _mask(self, start: int, end: int) -> np.ndarray:
        """Return which places each of these sees, as [1, 1, queries, keys]."""
        keys = self._cache.layers[0].get_mask_sizes(end - start)[0]  # on an NPU, it may have spare room
        mask = np.zeros((end - start, keys), bool)
        for row, place in zip(mask, range(start, end), strict=True):
            seen = place
            while seen != _NO_TOKEN:
                row[self._stretch_starts[seen] : seen + 1] = True
                seen = self._parents[self._stretch_starts[seen]]
        return mask[None, None]


class WholeSequences:
    """Reads each lookup's whole prompt anew, which any model can. Padding follows the tokens, so it needs no mask."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def logprobs(self, lookups: list[Lookup]) -> list[list[float]]:
        found: dict[int, list[float]] = {}
        waiting = sorted(range(len(lookups)), key=lambda number: len(lookups[number].prompt))
        while waiting:
            batch = [waiting.pop()]
            while waiting and self._fits([lookups[number] for number in (*batch, waiting[-1])]):
                batch.append(waiting.pop())
            found |= zip(batch, self._read([lookups[number] for number in batch]), strict=True)
        return [found[number] for number in range(len(lookups))]

    def _fits(self, batch: list[Lookup]) -> bool:
        first_read, width = _columns_read(batch)
        return len(batch) * width <= _PADDED_TOKENS_IN_A_PASS and len(batch) * (width - first_read) <= _TOKENS_IN_A_PASS

    def _read(self, batch: list[Lookup]) -> list[list[float]]:
        first_read, width = _columns_read(batch)
        sequences, kept = [[*one.prompt, *one.answer] for one in batch], width - first_read
        padded = [ids + ids[-1:] * (width - len(ids)) for ids in sequences]
        positions = [positions_of(ids)[:-1] for ids in padded]
        logits = self._decoder.logits(padded, positions, logits_to_keep=kept)[:, -kept:]
        wanted = [
            (row * kept + len(one.prompt) - 1 + before - first_read, token)
            for row, one in enumerate(batch)
            for before, token in one.wanted
        ]
        return _by_lookup(_logprobs_at(logits.flatten(0, 1), wanted), batch)


def _columns_read(batch: list[Lookup]) -> tuple[int, int]:
    """Return the first column whose logits any of these lookups needs, and the length of the longest."""
    return min(len(one.prompt) for one in batch) - 1, max(len(one.prompt) + len(one.answer) for one in batch)


def _logprobs_at(logits: Tensor, wanted: list[tuple[int, int]]) -> list[float]:
    """Return the log-probability at each pair of a row of the logits and a token's id."""
    if not wanted:
        return []
    index = torch.tensor([row * logits.shape[1] + token for row, token in wanted], device=logits.device)
    logprobs = logits.float().log_softmax(-1).flatten().index_select(0, index)
    return [require_finite(logprob) for logprob in logprobs.tolist()]


def _by_lookup(logprobs: list[float], lookups: list[Lookup]) -> list[list[float]]:
    remaining = iter(logprobs)
    return [[next(remaining) for _ in lookup.wanted] for lookup in lookups]
