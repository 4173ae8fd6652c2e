"""What rows ask, as hashes, so that no question is both trained and held out.

A row's question is its user messages. Its answer is no part of that, and as a rule neither is its system prompt. A
conversation also asks each of its beginnings: the first message, the first two, and so on. Pictures are part of a
question, and rows that have one in common are held out together, whatever they ask about it.
"""

import hashlib
import json
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

_ENOUGH_GROUPS = 20  # to hold a twentieth of them out
_SYSTEM_PROMPTS_FOR_A_QUESTION = 3


class Keys(NamedTuple):
    """The hashes of one row."""

    beginnings: list[int]  # with its whole question last
    as_typed: int  # its whole question with the spaces that it has, as release 0.2 hashed it
    system: int
    with_system: int
    pictures: list[int]


def keys_of(record: str) -> Keys:
    """Return a row's hashes. Spaces and line breaks don't make another question."""
    row = json.loads(record)
    messages = [{"role": "user", "content": row["text"]}] if "text" in row else row["messages"]
    typed = [message["content"] for message in messages if message["role"] == "user"] or [""]
    asked = [" ".join(text.split()) for text in typed]
    pictures = []
    if '"pictures"' in record:
        for number, message in enumerate(message for message in messages if message["role"] == "user"):
            names = [f"\2{one['digest']}-{one['page']}" for one in message.get("pictures", ())]
            typed[number] += "".join(names)
            asked[number] += "".join(names)
            pictures += [hash_of(name) for name in names]
    digest, beginnings = hashlib.sha256(), []
    for number, text in enumerate(asked):
        digest.update((f"\0{text}" if number else text).encode())
        beginnings.append(_as_number(digest.digest()))
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    digest.update(f"\1{system}".encode())
    as_typed = beginnings[-1] if typed == asked else hash_of("\0".join(typed))
    return Keys(beginnings, as_typed, hash_of(system), _as_number(digest.digest()), pictures)


def hash_of(text: str) -> int:
    return _as_number(hashlib.sha256(text.encode()).digest())


def _as_number(digest: bytes) -> int:
    return int.from_bytes(digest[:8], signed=True)


@dataclass(frozen=True)
class Questions:
    """The questions of a data set. Each array but those of beginnings and pictures has an entry for each row."""

    beginnings: np.ndarray  # of all rows, end to end
    counts: np.ndarray  # of each row's beginnings
    as_typed: np.ndarray
    system: np.ndarray
    with_system: np.ndarray
    pictures: np.ndarray  # of all rows, end to end
    rows_of_pictures: np.ndarray  # the row that has each of those

    @classmethod
    def of(cls, records: Iterable[str]) -> "Questions":
        beginnings, counts, as_typed, system, with_system, pictures, rows = arrays = [array("q") for _ in range(7)]
        for row, keys in enumerate(map(keys_of, records)):
            pictures.extend(keys.pictures)
            rows.extend([row] * len(keys.pictures))
            beginnings.extend(keys.beginnings)
            counts.append(len(keys.beginnings))
            as_typed.append(keys.as_typed)
            system.append(keys.system)
            with_system.append(keys.with_system)
        return cls(*(np.frombuffer(numbers, np.int64) for numbers in arrays))

    @cached_property
    def whole(self) -> np.ndarray:
        return self.beginnings[self.counts.cumsum() - 1]

    @cached_property
    def are_in_the_system_prompt(self) -> bool:
        """Whether it is the system prompts that tell the rows apart, as a document there with "Sum this up" does."""
        different = _different(self.whole)
        return different < _ENOUGH_GROUPS and _different(self.system) >= _SYSTEM_PROMPTS_FOR_A_QUESTION * different

    @cached_property
    def groups(self) -> np.ndarray:
        """A hash that rows share if they must be held out together: that of their first message.

        Where nearly all rows begin alike, as with one greeting, it is that of as many messages as tell them apart.
        """
        groups = self._groups_by_text().copy()
        if len(self.pictures):
            groups[self.rows_of_pictures] = _linked(self.pictures, self.rows_of_pictures)
        return groups

    def _groups_by_text(self) -> np.ndarray:
        if self.are_in_the_system_prompt:
            return self.with_system
        starts, enough = self.counts.cumsum() - self.counts, min(_ENOUGH_GROUPS, _different(self.whole) / 2)
        for messages in range(1, self.counts.max(initial=1)):
            groups = self.beginnings[starts + np.minimum(messages, self.counts) - 1]
            if _different(groups) >= enough:
                return groups
        return self.whole

    def begin_another_group(self) -> np.ndarray:
        """Return whether each row's whole question is also asked, as a beginning, by a row of another group."""
        if self.are_in_the_system_prompt:
            return np.zeros(len(self.counts), bool)
        owners = np.repeat(self.groups, self.counts)
        # A row that ends before the groups part is a group by itself, whose hash is that of its whole question.
        return (self.groups == self.whole) & np.isin(self.whole, self.beginnings[self.beginnings != owners])

    def are_among(self, trained: np.ndarray) -> np.ndarray:
        """Return whether each row's question is one of `trained`, which is as `to_remember` gives it."""
        found = np.isin(self.whole, trained) | np.isin(self.as_typed, trained) | np.isin(self.with_system, trained)
        found[self.rows_of_pictures[np.isin(self.pictures, trained)]] = True
        return found

    def to_remember(self, rows: np.ndarray) -> np.ndarray:
        """Return the hashes of all that is asked in these rows, which are given by their numbers."""
        pictures = self.pictures[np.isin(self.rows_of_pictures, rows)]
        if self.are_in_the_system_prompt:
            return np.concatenate([self.with_system[rows], pictures])
        is_chosen = np.zeros(len(self.counts), bool)
        is_chosen[rows] = True
        return np.concatenate([self.beginnings[np.repeat(is_chosen, self.counts)], pictures])


def _linked(pictures: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return, for each of `pictures`, the lowest hash of those that rows link it with, however indirectly."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    hashes, numbers = np.unique(pictures, return_inverse=True)
    in_one_row = rows[1:] == rows[:-1]
    links = coo_array(
        (np.ones(in_one_row.sum()), (numbers[1:][in_one_row], numbers[:-1][in_one_row])), (len(hashes),) * 2
    )
    component = csgraph.connected_components(links, directed=False)[1]
    first_of_each = np.unique(component, return_index=True)[1]
    return hashes[first_of_each[component[numbers]]]


def _different(keys: np.ndarray) -> int:
    return len(np.unique(keys))
