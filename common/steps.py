"""Optimizer steps: which samples make one, which rank takes which, and the pieces that it runs."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from common.fast_path import FastPath, model_inputs
from common.packing import Sample, Sequence, pack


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


@dataclass(frozen=True)
class StepBuilder:
    """Turns a step's samples into this rank's forward passes."""

    fast: FastPath
    max_tokens: int
    rank: int = 0
    ranks: int = 1

    def __call__(self, samples: list[Sample]) -> dict[str, Any]:
        """`pieces` pairs each forward pass with the number of tokens it trains. `counts` covers all ranks."""
        sequences = [sequence for sample in samples for sequence in sample]
        dealt = [self._pieces(hand) for hand in _deal(sequences, self.ranks)]
        counts = {
            "samples": len(samples),
            "tokens": sum(map(len, sequences)),
            "computed_tokens": sum(inputs["input_ids"].numel() for pieces in dealt for inputs, _ in pieces),
            "supervised_tokens": sum(sequence.supervised for sequence in sequences),
        }
        # A rank with nothing to do must still join the others' backward pass: it runs a piece that counts for nothing.
        mine = dealt[self.rank] or [(self._pieces([min(sequences, key=len)])[0][0], 0)]
        return {"pieces": mine, "counts": counts}

    def _pieces(self, sequences: list[Sequence]) -> list[tuple[dict[str, Any], int]]:
        if not self.fast.chunked_loss:
            return [(_stock_inputs(sequence), sequence.supervised) for sequence in sequences]
        pieces = pack(sequences, self.max_tokens if self.fast.packing else 0)
        return [(model_inputs(piece, self.fast.packing), len(piece.targets)) for piece in pieces]


def _stock_inputs(sequence: Sequence) -> dict[str, Any]:
    return {"input_ids": torch.tensor([list(sequence.input_ids)]), "labels": torch.tensor([list(sequence.labels)])}


def _deal(sequences: list[Sequence], ranks: int) -> list[list[Sequence]]:
    """Runs of about equal tokens, cut from the sorted sequences so that those which begin alike stay together."""
    hands: list[list[Sequence]] = [[] for _ in range(ranks)]
    total, before = sum(map(len, sequences)), 0
    for sequence in sorted(sequences, key=lambda sequence: sequence.input_ids):
        hands[(before + len(sequence) // 2) * ranks // total].append(sequence)
        before += len(sequence)
    return hands
