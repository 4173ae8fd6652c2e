"""Laying sequences end to end without padding, so that a prefix which several share is there only once."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ascend_recipes.data.pictures.tokens import positions_of

IGNORE = -100  # the label of a token that is not trained
KEYS_FOR_EACH_TOKEN = 8  # each segment copies its whole path's keys and values, so those need a limit too
MOST_SEGMENTS = 1_000  # that Ascend's fused attention takes in one call


class Side(IntEnum):
    """Which answer of a preference a sequence belongs to. It stands in the sequence's `extras`, as "side"."""

    PREFERRED = 0  # chosen, or rated as good
    DISPREFERRED = 1
    MISMATCHED = 2  # another row's answer, behind this row's prompt


@dataclass(frozen=True)
class Sequence:
    """Tokens that the model reads in one go. Labels are unshifted, as transformers takes them."""

    input_ids: Any  # an array or, for a model that takes pictures, a list, which can hold a `PictureToken`
    labels: array
    # What an objective needs beside the tokens, such as an advantage or a reference's log-probabilities.
    extras: Mapping[str, Any] = field(default_factory=dict, compare=False)
    # Set when a step is built: the number of its sample in the step, and its own number in that sample.
    place: tuple[int, int] = field(default=(0, 0), compare=False)

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def inputs(self) -> Any:
        """The tokens that go through the model. The last one is only ever a target."""
        return self.input_ids[:-1]

    @property
    def supervised(self) -> int:
        """The number of targets: tokens that are trained."""
        return len(self.labels) - 1 - self.labels[1:].count(IGNORE)

    def positions(self, start: int, end: int) -> Iterable[int]:
        """Return the positions of the tokens from `start` to `end`. Those of a picture's grid take fewer."""
        return range(start, end) if isinstance(self.input_ids, array) else positions_of(self.input_ids[:end])[start:end]

    def target_offsets(self) -> list[int]:
        """Return the position of each target. The first token is never one, since nothing comes before it."""
        return [offset for offset, label in enumerate(self.labels) if offset and label != IGNORE]


Sample = list[Sequence]  # of one record: one sequence, two of a pair, or more if the template rewrites earlier turns


@dataclass
class Piece:
    """The tokens of one forward pass.

    Each sequence adds a segment: the tokens that follow what it shares with the sequence before it. A segment's
    tokens are its queries, and the sequence's whole path through the piece is its keys.
    """

    input_ids: list[int] = field(default_factory=list)
    position_ids: list[int] = field(default_factory=list)
    query_lengths: list[int] = field(default_factory=list)
    key_lengths: list[int] = field(default_factory=list)
    key_index: list[int] = field(default_factory=list)  # every segment's path, end to end
    sources: list[int] = field(default_factory=list)  # the token at sources[i] predicts targets[i]
    targets: list[int] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)  # targets[i] belongs to sequences[owners[i]]
    offsets: list[int] = field(default_factory=list)  # and stands there at offsets[i]

    @property
    def supervised(self) -> int:
        return len(self.targets)

    def has_room(self, length: int, shared: int, max_tokens: int) -> bool:
        """Whether a sequence of `length` inputs fits, if the first `shared` of them are here already."""
        tokens, keys = len(self.input_ids) + length - shared, len(self.key_index) + length
        fits = tokens <= max_tokens and keys <= KEYS_FOR_EACH_TOKEN * max_tokens
        return fits and len(self.query_lengths) < MOST_SEGMENTS

    def add(self, sequence: Sequence, shared: int = 0, *, start: int = 0, end: int | None = None) -> None:
        """Append a sequence whose tokens before position `shared` are those of the last segment's path.

        With `start` and `end`, only the inputs between those positions belong to this piece, with their targets.
        """
        end = len(sequence) - 1 if end is None else end
        last_path = self.key_index[-self.key_lengths[-1] :] if shared > start else []
        path = [*last_path[: shared - start], *range(len(self.input_ids), len(self.input_ids) + end - shared)]
        if end > shared:
            self.input_ids += sequence.input_ids[shared:end]
            self.position_ids += sequence.positions(shared, end)
            self.query_lengths.append(end - shared)
            self.key_lengths.append(len(path))
            self.key_index += path
        offsets = [offset for offset in range(start + 1, end + 1) if sequence.labels[offset] != IGNORE]
        self.sources += [path[offset - 1 - start] for offset in offsets]
        self.targets += [sequence.labels[offset] for offset in offsets]
        self.owners += [len(self.sequences)] * len(offsets)
        self.offsets += offsets
        if offsets or end == len(sequence) - 1:
            self.sequences.append(sequence)


def pack(sequences: Iterable[Sequence], max_tokens: int) -> list[Piece]:
    """Fill pieces of at most `max_tokens`. A longer sequence gets a piece of its own."""
    pieces: list[Piece] = []
    for sequence, shared in in_prefix_order(sequences):
        if pieces and pieces[-1].has_room(len(sequence) - 1, shared, max_tokens):
            pieces[-1].add(sequence, shared)
        else:
            pieces.append(Piece())
            pieces[-1].add(sequence)
    return pieces


def in_prefix_order(sequences: Iterable[Sequence]) -> list[tuple[Sequence, int]]:
    """Sort sequences by their tokens, and pair each with the length of the prefix it shares with the one before.

    In this order, a sequence shares at least as much with its neighbour as with any earlier one.
    """
    pairs, previous = [], array("i")
    for sequence in sorted(sequences, key=lambda sequence: sequence.inputs):
        pairs.append((sequence, shared_length(previous, sequence.inputs)))
        previous = sequence.inputs
    return pairs


def shared_length(first: array, second: array) -> int:
    """Return the length of the prefix that both have."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
