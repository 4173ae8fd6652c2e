"""Sequences as a tree of their prefixes, cut into pieces in which each token of the tree appears once.

A subtree that fits a piece is a *leaf*, and leaves share pieces. The tokens on the way to a larger one's leaves are its
*trunk*. A trunk's pieces come first, and their keys and values are stored for the pieces that follow.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from ascend_recipes.data.batches.packing import MOST_SEGMENTS, Piece, Sequence, in_prefix_order


@dataclass(frozen=True)
class Subtree:
    """The tokens from position `start` on, of sequences that agree before it."""

    members: range  # indices into the tree's sequences
    start: int
    tokens: int


class Tree:
    """A prefix tree, held as its sequences in sorted order and the length that each shares with the one before."""

    def __init__(self, sequences: Iterable[Sequence]) -> None:
        pairs = in_prefix_order(sequences)
        self.sequences = [sequence for sequence, _ in pairs]
        self.shared = [shared for _, shared in pairs]
        self._tokens_before = [0, *accumulate(len(sequence) - 1 - shared for sequence, shared in pairs)]

    @property
    def tokens(self) -> int:
        """The tokens that go through the model, with each shared prefix once."""
        return self._tokens_before[-1]

    def branches(self, members: range, start: int) -> list[Subtree]:
        """Return the subtrees into which these sequences part at position `start`."""
        firsts = [index for index in members if index == members.start or self.shared[index] <= start]
        found = []
        for first, stop in pairwise([*firsts, members.stop]):
            of_the_others = self._tokens_before[stop] - self._tokens_before[first + 1]
            found.append(Subtree(range(first, stop), start, len(self.sequences[first]) - 1 - start + of_the_others))
        return [subtree for subtree in found if subtree.tokens]

    def common_length(self, first: int, last: int) -> int:
        """Return the number of inputs on which the sequences from `first` to `last` all agree."""
        return min(self.shared[first + 1 : last + 1], default=len(self.sequences[first]) - 1)


@dataclass
class TreePiece(Piece):
    """A piece whose segments may continue a trunk. `key_lengths` and `key_index` cover its own tokens only."""

    stored: int = 0  # tokens of trunks whose keys and values are stored while it runs
    pasts: list[int] = field(default_factory=list)  # for each segment, how many of those come before it
    is_trunk: bool = False
    is_held: bool = False  # a trunk whose activations wait for its leaves, so that it need not run twice

    @property
    def path_lengths(self) -> list[int]:
        """The number of keys of each segment, with those of its trunk."""
        return [past + own for past, own in zip(self.pasts, self.key_lengths, strict=True)]

    def add_part(self, sequence: Sequence, start: int, shared: int, end: int) -> None:
        """Append the inputs from `start` to `end`, of which those before `shared` are on the last segment's path."""
        self.add(sequence, shared, start=start, end=end)
        if end > shared:
            self.pasts.append(start)

    def attention_calls(self, most_keys: int) -> list[int]:
        """Return how many segments each call of attention takes, or nothing if one call can take them all.

        Each segment gets a copy of its path's keys and values, unless it is alone and continues the whole trunk.
        """
        lengths = self.path_lengths
        if self.pasts == [self.stored] or (sum(lengths) <= most_keys and len(lengths) <= MOST_SEGMENTS):
            return []
        calls, keys = [0], 0
        for length in lengths:
            if calls[-1] and (keys + length > most_keys or calls[-1] == MOST_SEGMENTS):
                calls.append(0)
                keys = 0
            calls[-1] += 1
            keys += length
        return calls


def cut(sequences: Iterable[Sequence], max_tokens: int, most_held: int = 0, spare: int = 0) -> list[TreePiece]:
    """Cut the sequences' tree into pieces of at most `max_tokens`. Each piece comes after those that it continues.

    A trunk of up to `most_held` tokens is held, if it and any one piece of its leaves fit `max_tokens` together.
    There is room for `spare` held tokens beside a full piece.
    """
    tree = Tree(sequences)
    if not tree.sequences:
        return []
    leaves, waiting = _by_size(tree.branches(range(len(tree.sequences)), 0), max_tokens)
    pieces = _leaf_pieces(tree, leaves, 0, max_tokens)
    while waiting:
        subtree = waiting.pop()
        guide, end, leaves, large = _follow_trunk(tree, subtree, max_tokens)
        trunk, length = _trunk_pieces(tree, subtree, guide, end, max_tokens), end - subtree.start
        room = max_tokens - max(0, length - spare)  # for leaves, while the trunk is held
        is_short = length <= min(max(most_held, spare), max_tokens)
        trunk[0].is_held = is_short and not large and all(leaf.tokens <= room for leaf in leaves)
        pieces += trunk + _leaf_pieces(tree, leaves, end, room if trunk[0].is_held else max_tokens)
        waiting += large
    return pieces


def _by_size(subtrees: list[Subtree], max_tokens: int) -> tuple[list[Subtree], list[Subtree]]:
    """Return the subtrees that fit a piece, and the others."""
    leaves = [subtree for subtree in subtrees if subtree.tokens <= max_tokens]
    return leaves, [subtree for subtree in subtrees if subtree.tokens > max_tokens]


def _follow_trunk(tree: Tree, subtree: Subtree, max_tokens: int) -> tuple[int, int, list[Subtree], list[Subtree]]:
    """Follow a large subtree until what is left fits a piece, or parts into several large subtrees.

    Returns a sequence that runs along the whole trunk, the trunk's end, its leaves, and those subtrees.
    """
    leaves: list[Subtree] = []
    while True:
        members = subtree.members
        end = min(tree.common_length(members[0], members[-1]), subtree.start + subtree.tokens - max_tokens)
        more_leaves, large = _by_size(tree.branches(members, end), max_tokens)
        leaves += more_leaves
        if len(large) != 1:
            return members[0], end, leaves, large
        subtree = large[0]


def _trunk_pieces(tree: Tree, subtree: Subtree, guide: int, end: int, max_tokens: int) -> list[TreePiece]:
    """Return the pieces of a trunk, each with the targets of every sequence that runs along it."""
    along = {index: tree.common_length(*sorted((index, guide))) for index in subtree.members if index != guide}
    pieces = []
    for start in range(subtree.start, end, max_tokens):
        piece, stop = TreePiece(stored=start, is_trunk=True), min(start + max_tokens, end)
        piece.add_part(tree.sequences[guide], start, start, stop)
        for index, length in along.items():
            if length > start:
                piece.add_part(tree.sequences[index], start, min(length, stop), min(length, stop))
        pieces.append(piece)
    return pieces


def _leaf_pieces(tree: Tree, leaves: list[Subtree], stored: int, max_tokens: int) -> list[TreePiece]:
    pieces = []
    for group in _fill(leaves, max_tokens):
        piece = TreePiece(stored=stored)
        for leaf in sorted(group, key=lambda leaf: leaf.members.start):
            for index in leaf.members:
                sequence = tree.sequences[index]
                shared = leaf.start if index == leaf.members.start else tree.shared[index]
                piece.add_part(sequence, leaf.start, shared, len(sequence) - 1)
        pieces.append(piece)
    return pieces


def _fill(leaves: list[Subtree], max_tokens: int) -> list[list[Subtree]]:
    """Put each leaf, from the largest down, into the first group that has room for it."""
    groups: list[list[Subtree]] = []
    rooms: list[int] = []
    for leaf in sorted(leaves, key=lambda leaf: -leaf.tokens):
        number = next((number for number, room in enumerate(rooms) if room >= leaf.tokens), len(rooms))
        if number == len(rooms):
            groups.append([])
            rooms.append(max_tokens)
        groups[number].append(leaf)
        rooms[number] -= leaf.tokens
    return groups
