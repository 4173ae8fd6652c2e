"""Which samples make up each optimizer step."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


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
        order = list(range(self.samples))
        if self.seed is not None:
            random.Random(f"{self.seed}/{self.epoch}").shuffle(order)
        for step in range(self.skip, self.skip + len(self)):
            yield order[step * self.step_size : (step + 1) * self.step_size]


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
