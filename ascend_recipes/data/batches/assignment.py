"""Assigning a step's sequences to ranks: about equal work for each, with shared prefixes kept together."""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from ascend_recipes.data.batches.packing import Piece, Sample, Sequence, shared_length
from ascend_recipes.data.batches.tree import Tree, TreePiece

_EVEN_ENOUGH = 1.02  # the busiest rank's work, over the mean
_CANDIDATES = 16  # groups of a rank that are tried in an exchange, which bounds the time for a large step
_PARTNERS = 8  # the least busy ranks, with which the busiest tries to exchange


@dataclass(frozen=True)
class SplitStep:
    """A step, cut into forward passes. All but `own` covers all ranks."""

    own: list[tuple[Any, int]]  # this rank's passes, each with its number of targets, which is 0 for a filler
    by_rank: list[list[Any]]  # without the fillers
    counts: dict[str, int]  # of samples and tokens, as the summary names them
    attended_pairs: int  # of a query and a key that it sees
    splits_samples: bool  # over several passes
    splits_sequences: bool


def split_step(
    samples: list[Sample],
    passes: Callable[[list[Sequence]], list],
    rank: int,
    ranks: int,
    sharing: bool,
    even: bool,
    keep_samples_whole: bool = False,
) -> SplitStep:
    """Cut a step into forward passes for each rank.

    `passes` makes the passes of one rank's sequences. `sharing` says whether those compute a shared prefix once. With
    `even`, all ranks get as many passes, as they must if each pass is a collective.
    """
    placed = [
        [replace(sequence, place=(number, within)) for within, sequence in enumerate(sample)]
        for number, sample in enumerate(samples)
    ]
    sequences = [sequence for sample in placed for sequence in sample]
    groups = placed if keep_samples_whole else [[sequence] for sequence in sequences]
    by_rank = [passes(own) for own in assign_groups(groups, ranks, sharing)]
    all_passes = [one for own in by_rank for one in own]

    pieces = [(one, one.supervised) for one in by_rank[rank]]
    while len(pieces) < (max(map(len, by_rank)) if even else 1):
        pieces.append((passes([filler_for(samples)])[0], 0))
    counts = {
        "samples": len(samples),
        "tokens": sum(map(len, sequences)),
        "computed_tokens": sum(len(one.input_ids) for one in all_passes),
        "supervised_tokens": sum(sequence.supervised for sequence in sequences),
    }
    return SplitStep(
        own=pieces,
        by_rank=by_rank,
        counts=counts,
        attended_pairs=sum(map(_attended_pairs, all_passes)),
        splits_samples=sum(len({s.place[0] for s in _sequences_in(one)}) for one in all_passes) > len(samples),
        splits_sequences=sum(len(_sequences_in(one)) for one in all_passes) > len(sequences),
    )


def filler_for(samples: list[Sample]) -> Sequence:
    """Return two tokens that count for nothing, for a rank that has nothing to do but must join the others."""
    tokens = array("i", [max(0, token) for token in samples[0][0].input_ids[:2]] if samples else [0, 0])
    return Sequence(tokens, tokens)


def _attended_pairs(one: Piece | Sequence) -> int:
    """Count the pairs of a query and a key that it sees."""
    if isinstance(one, Sequence):
        return len(one) * (len(one) + 1) // 2
    segments = zip(one.query_lengths, one.path_lengths if isinstance(one, TreePiece) else one.key_lengths, strict=True)
    return sum(queries * (2 * keys - queries + 1) // 2 for queries, keys in segments)


def _sequences_in(one: Piece | Sequence) -> list[Sequence]:
    return one.sequences if isinstance(one, Piece) else [one]


def assign_groups(groups: list[list[Sequence]], ranks: int, sharing: bool) -> list[list[Sequence]]:
    """Return each rank's sequences, with each group on one rank.

    The groups are sorted by their tokens and cut into consecutive runs. Then the busiest rank exchanges with others.
    """
    ordered = sorted(groups, key=lambda group: group[0].input_ids)
    if ranks == 1 or not ordered:
        shares = [list(range(len(ordered)))] * ranks
    else:
        work = _Work(ordered, sharing)
        shares = work.in_runs(ranks)
        for _ in range(4 * ranks):
            *others, busiest = sorted(shares, key=work.of)
            is_even = work.of(busiest) <= _EVEN_ENOUGH * sum(map(work.of, shares)) / ranks
            if is_even or not any(_exchange(busiest, other, work) for other in others[:_PARTNERS]):
                break
    return [[sequence for index in share for sequence in ordered[index]] for share in shares]


class _Work:
    """Counts the tokens that a rank computes for its share: a sorted list of indices into the sorted groups."""

    def __init__(self, groups: list[list[Sequence]], sharing: bool) -> None:
        if sharing:
            self._tokens = [Tree(group).tokens for group in groups]
            self._overlaps = [shared_length(first[0].inputs, second[0].inputs) for first, second in pairwise(groups)]
        else:
            self._tokens = [sum(len(sequence.inputs) for sequence in group) for group in groups]
            self._overlaps = [0] * (len(groups) - 1)

    def of(self, share: list[int]) -> int:
        # In sorted order, two groups share the least of what the neighbours between them share.
        shared = sum(min(self._overlaps[first:second]) for first, second in pairwise(share))
        return sum(self._tokens[index] for index in share) - shared

    def in_runs(self, ranks: int) -> list[list[int]]:
        """Cut the groups into a run for each rank, with the largest run as small as it can be."""
        limit = bisect_left(range(sum(self._tokens)), True, key=lambda limit: len(self._runs(limit)) <= ranks)
        runs = self._runs(limit)
        return runs + [[] for _ in range(ranks - len(runs))]

    def _runs(self, limit: int) -> list[list[int]]:
        runs, tokens = [[0]], self._tokens[0]
        for index in range(1, len(self._tokens)):
            tokens += self._tokens[index] - self._overlaps[index - 1]
            if tokens > limit:
                runs.append([])
                tokens = self._tokens[index]
            runs[-1].append(index)
        return runs


def _exchange(busiest: list[int], other: list[int], work: _Work) -> bool:
    """Move or swap one group between the two shares, in place, if that lowers the larger. Return whether it did."""

    def candidates(share: list[int]) -> list[set[int]]:
        return [{index} for index in share[:: len(share) // _CANDIDATES + 1]]

    options = [
        (sorted({*busiest} - given | taken), sorted({*other} - taken | given))
        for given in candidates(busiest)
        for taken in (set(), *candidates(other))
    ]
    best = min(options, key=lambda pair: max(map(work.of, pair)))
    if max(map(work.of, best)) >= work.of(busiest):
        return False
    busiest[:], other[:] = best
    return True
