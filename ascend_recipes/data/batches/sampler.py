"""Which samples make up each optimizer step."""

import math
import random
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class StepSampler:
    """Yields the indices of each step's samples. Every rank draws the same ones, and the last step may be short."""

    samples: int
    step_size: int
    seed: int | None = None  # None keeps the order
    drop_last: bool = False
    epoch: int = 0
    skip: int = 0  # steps of this epoch that a resumed run has already taken

    def __len__(self) -> int:
        whole, rest = divmod(self.samples, self.step_size)
        steps = whole + 1 if rest and not self.drop_last else whole
        return steps - self.skip

    def __iter__(self) -> Iterator[list[int]]:
        order = self._order()
        for step in range(self.skip, self.skip + len(self)):
            yield order[step * self.step_size : (step + 1) * self.step_size].tolist()

    def _order(self) -> np.ndarray:
        order = array("q", range(self.samples))  # a list would take five times the memory
        if self.seed is not None:
            random.Random(f"{self.seed}/{self.epoch}").shuffle(order)
        return np.frombuffer(order, np.int64)


@dataclass
class TokenSampler(StepSampler):
    """Cuts each epoch's order into steps of about `step_size` tokens. Every epoch has as many, and none is short."""

    tokens: np.ndarray = field(kw_only=True)  # of each sample

    def __len__(self) -> int:
        steps = round(int(self.tokens.sum()) / self.step_size)
        return min(max(steps, 1), self.samples) - self.skip

    def __iter__(self) -> Iterator[list[int]]:
        order, steps = self._order(), len(self) + self.skip
        middles = np.cumsum(self.tokens[order]) - self.tokens[order] / 2
        ends = np.searchsorted(middles, np.arange(1, steps + 1) * (self.tokens.sum() / steps)).tolist()
        start = 0
        for step, end in enumerate(ends):
            most = self.samples - (steps - step - 1)  # a sample may be longer than a step, and each step needs one
            stop = min(max(end, start + 1), most)
            if step >= self.skip:
                yield order[start:stop].tolist()
            start = stop


def sampler_for(samples: Any, step_size: int, tokens_per_step: int | None, **options: Any) -> StepSampler:
    """Return the sampler of steps of `tokens_per_step` or, without that, of `step_size` samples."""
    if tokens_per_step:
        return TokenSampler(len(samples), tokens_per_step, **options, tokens=samples.tokens())
    return StepSampler(len(samples), step_size, **options)


def steps_in_an_epoch(samples: Any, flags: Any, cards: int) -> int:
    """Return how many steps an epoch has under these flags, on that many cards."""
    step_size, drop_last = samples_in_a_step(flags, cards), flags.dataloader_drop_last
    return len(sampler_for(samples, step_size, flags.tokens_per_step, drop_last=drop_last))


def samples_in_a_step(args: Any, ranks: int = 1) -> int:
    """Return batch size x accumulation x ranks. `args` has the first two under `TrainingArguments`' names."""
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks


def shuffling_seed(args: Any) -> int | None:
    """Return the seed that orders the samples, or None if `args` asks for the files' own order."""
    if args.train_sampling_strategy == "sequential":
        return None
    return args.seed if args.data_seed is None else args.data_seed


def total_steps(max_steps: int, epochs: float, in_an_epoch: int) -> int:
    """Return the length of a run, as Trainer counts it."""
    return max_steps if max_steps > 0 else math.ceil(epochs * in_an_epoch)
