"""Dealing a step's sequences to ranks: about equal work for each, with shared prefixes kept together."""

from bisect import bisect_left
from itertools import pairwise

from common.packing import Sequence, shared_length

_EVEN_ENOUGH = 1.02  # the busiest rank's work, over the mean
_OFFERS = 16  # sequences of a hand that are tried in a trade, which bounds the time for a large step


def deal(sequences: list[Sequence], ranks: int, sharing: bool = True) -> list[list[Sequence]]:
    """Cut the sorted sequences into runs, then let the busiest rank trade. Every rank gets the same answer."""
    ordered = sorted(sequences, key=lambda sequence: sequence.input_ids)
    if ranks == 1:
        return [ordered]
    inputs = [sequence.input_ids[:-1] for sequence in ordered]
    overlaps = [shared_length(*pair) * sharing for pair in pairwise(inputs)]

    def work(hand: list[int]) -> int:
        """In sorted order, two sequences share the least of what the neighbours between them share."""
        return sum(len(inputs[i]) for i in hand) - sum(min(overlaps[i:j]) for i, j in pairwise(hand))

    def runs(limit: int) -> list[list[int]]:
        hands, load = [[0]], len(inputs[0])
        for i in range(1, len(inputs)):
            load += len(inputs[i]) - overlaps[i - 1]
            if load > limit:
                hands.append([])
                load = len(inputs[i])
            hands[-1].append(i)
        return hands

    def trade(busiest: list[int], other: list[int]) -> bool:
        gives, takes = ([{i} for i in hand[:: len(hand) // _OFFERS + 1]] for hand in (busiest, other))
        options = [
            (sorted({*busiest} - give | take), sorted({*other} - take | give))
            for give in gives
            for take in (set(), *takes)
        ]
        best = min(options, key=lambda pair: max(map(work, pair)))
        if helps := max(map(work, best)) < work(busiest):
            busiest[:], other[:] = best
        return helps

    hands = runs(bisect_left(range(sum(map(len, inputs))), True, key=lambda limit: len(runs(limit)) <= ranks))
    hands += [[] for _ in range(ranks - len(hands))]
    for _ in range(4 * ranks):
        *others, busiest = sorted(hands, key=work)
        is_even = work(busiest) <= _EVEN_ENOUGH * sum(map(work, hands)) / ranks
        if is_even or not any(trade(busiest, other) for other in others[:8]):
            break
    return [[ordered[i] for i in hand] for hand in hands]
