"""The order of a step's forward and backward passes.

A trunk's backward pass needs the gradient that its leaves leave on its keys and values, so it comes after theirs.
"""

from collections import deque
from enum import Enum
from typing import Any, NamedTuple

from ascend_recipes.data.batches.tree import TreePiece

_LEAST_COST = 256  # tokens; a shorter pass takes about as long on a card


class Action(Enum):
    TRAIN = "forward and backward"
    STORE = "forward without gradients, to store a trunk's keys and values"
    HOLD = "forward, for a trunk's keys and values; its TRAIN then needs only the backward pass"


class Visit(NamedTuple):
    action: Action
    piece: int | None  # its index among the rank's pieces; None is a filler, which only keeps the ranks in step


def visits(pieces: list[Any]) -> list[Visit]:
    """Return the visits to one rank's pieces: two to a trunk, and one to any other."""
    order, trunks = [], list[int]()
    for number, piece in enumerate(pieces):
        while trunks and pieces[trunks[-1]].stored >= piece.stored:
            order.append(Visit(Action.TRAIN, trunks.pop()))
        if isinstance(piece, TreePiece) and piece.is_trunk:
            trunks.append(number)
            order.append(Visit(Action.HOLD if piece.is_held else Action.STORE, number))
        else:
            order.append(Visit(Action.TRAIN, number))
    return order + [Visit(Action.TRAIN, number) for number in reversed(trunks)]


def in_step(by_rank: list[list[Any]]) -> list[list[Visit]]:
    """Return each rank's visits, with fillers added so that all ranks take the same action at the same time.

    Where the ranks differ, either all that can store go first, or the last action goes on. The quicker way is taken.
    """
    orders = [visits(pieces) for pieces in by_rank]
    options = [_aligned(orders, stores_first) for stores_first in (True, False)]
    return min(options, key=lambda option: _cost(option, by_rank))


def _aligned(orders: list[list[Visit]], stores_first: bool) -> list[list[Visit]]:
    queues, aligned = [deque(order) for order in orders], [list[Visit]() for _ in orders]
    action = Action.STORE
    while wanted := {queue[0].action for queue in queues if queue}:
        if action not in wanted or stores_first:
            action = Action.STORE if Action.STORE in wanted else Action.TRAIN
        for queue, order in zip(queues, aligned, strict=True):
            order.append(queue.popleft() if queue and queue[0].action is action else Visit(action, None))
    return aligned


def _cost(aligned: list[list[Visit]], by_rank: list[list[Any]]) -> int:
    """Estimate the time, in tokens of a forward pass. Each visit lasts as long as its slowest rank's."""
    total = 0
    for together in zip(*aligned, strict=True):
        pairs = zip(together, by_rank, strict=True)
        tokens = max(len(pieces[visit.piece].input_ids) for visit, pieces in pairs if visit.piece is not None)
        total += max(tokens, _LEAST_COST) * (3 if together[0].action is Action.TRAIN else 1)
    return total
