"""Optimizer steps: which samples make one, which rank takes which, and the pieces that it runs."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from common.dealing import deal
from common.fast_path import FastPath, model_inputs
from common.packing import Piece, Sample, Sequence, pack


@dataclass
class StepSampler:
    """The indices of each step's samples. Every rank draws the same ones, and the last step may be short."""

    samples: int
    step_size: int
    seed: int | None = None  # None keeps the order
    drop_last: bool = False
    epoch: int = 0
    skip: int = 0  # steps of this epoch that a resumed run has already taken

    def __len__(self) -> int:
        whole, rest = divmod(self.samples, self.step_size)
        return whole + bool(rest and not self.drop_last) - self.skip

    def __iter__(self) -> Iterator[list[int]]:
        order = list(range(self.samples))
        if self.seed is not None:
            random.Random(f"{self.seed}/{self.epoch}").shuffle(order)
        for step in range(self.skip, self.skip + len(self)):
            yield order[step * self.step_size : (step + 1) * self.step_size]


class StepLoader(torch.utils.data.DataLoader):
    """A loader whose every item is one optimizer step."""

    batch_sampler: StepSampler

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.epoch = epoch


def _pairs(one: Piece | Sequence) -> int:
    """Of a query and a key that it sees."""
    segments = zip(one.query_lengths, one.key_lengths, strict=True) if isinstance(one, Piece) else [(len(one),) * 2]
    return sum(queries * (2 * keys - queries + 1) // 2 for queries, keys in segments)


@dataclass(frozen=True)
class StepBuilder:
    """Turns a step's samples into this rank's forward passes."""

    fast: FastPath
    max_tokens: int
    rank: int = 0
    ranks: int = 1
    even: bool = False  # under ZeRO, each pass is a collective, so all ranks must make as many

    def __call__(self, samples: list[Sample]) -> dict[str, Any]:
        """`pieces` pairs each forward pass with the number of tokens it trains. The rest covers all ranks."""
        sequences = [sequence for sample in samples for sequence in sample]
        dealt = [self._passes(hand) for hand in deal(sequences, self.ranks, self.fast.packing)]
        counts = {
            "samples": len(samples),
            "tokens": sum(map(len, sequences)),
            "computed_tokens": sum(len(one.input_ids) for passes in dealt for one in passes),
            "supervised_tokens": sum(sequence.supervised for sequence in sequences),
        }
        mine = [self._inputs(one) for one in dealt[self.rank]]
        # A rank with nothing to do must still join the others: it runs two tokens that count for nothing.
        start = sequences[0].input_ids[:2]
        for _ in range(len(mine), max(map(len, dealt)) if self.even else 1):
            mine.append((self._inputs(self._passes([Sequence(start, start)])[0])[0], 0))
        pairs = sum(_pairs(one) for passes in dealt for one in passes)
        return {"pieces": mine, "counts": counts, "attended_pairs": pairs}

    def _passes(self, hand: list[Sequence]) -> list[Piece] | list[Sequence]:
        return pack(hand, self.max_tokens if self.fast.packing else 0) if self.fast.chunked_loss else hand

    def _inputs(self, one: Piece | Sequence) -> tuple[dict[str, Any], int]:
        if isinstance(one, Piece):
            return model_inputs(one, self.fast.packing), len(one.targets)
        ids, labels = torch.tensor([list(one.input_ids)]), torch.tensor([list(one.labels)])
        return {"input_ids": ids, "labels": labels, "use_cache": False}, one.supervised
