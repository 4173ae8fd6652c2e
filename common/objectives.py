"""What a run minimises.

A step's loss is a sum over its samples, divided by a number that is known before the step is cut into pieces. An
objective says what is summed and what that number is. The trainer does the rest, so that pieces, ranks and shared
prefixes leave the gradient as it is.

To train toward something else, subclass `Objective` beside your recipe, and give it to `recipe.read_inputs`.
"""

import abc
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from common.batching.packing import Sample, Sequence
from common.batching.targets import Targets


@dataclass(frozen=True)
class Scored:
    """The log-probabilities of some targets (tokens that are trained), and whose targets they are."""

    logprobs: Tensor  # [targets], in fp32
    targets: Targets

    @property
    def sequences(self) -> list[Sequence]:
        return self.targets.sequences

    @functools.cached_property
    def owners(self) -> Tensor:
        """For each target, the index of its sequence in `sequences`."""
        return torch.tensor(self.targets.owners, dtype=torch.long, device=self.logprobs.device)

    @functools.cached_property
    def offsets(self) -> Tensor:
        """For each target, its index in its sequence's `input_ids`. The prompt counts, so it is never 0."""
        return torch.tensor(self.targets.offsets, dtype=torch.long, device=self.logprobs.device)

    def sequence_sums(self) -> Tensor:
        """Return the log-probability of each of `sequences`: the sum over its targets."""
        return self.logprobs.new_zeros(len(self.sequences)).index_add(0, self.owners, self.logprobs)

    def samples(self) -> list[list[int]]:
        """Return the indices in `sequences` of each sample's sequences, in the sample's own order."""
        found: dict[int, list[int]] = {}
        for index in sorted(range(len(self.sequences)), key=lambda index: self.sequences[index].place):
            found.setdefault(self.sequences[index].place[0], []).append(index)
        return list(found.values())


@dataclass(frozen=True)
class LossSum:
    """Sums, never means. Each metric is logged over the same denominator as the loss."""

    loss: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)


class Objective(abc.ABC):
    name: str  # a checkpoint records it, so that no run resumes under another objective
    metrics: tuple[str, ...] = ()  # the names in `LossSum.metrics`
    temperature: float = 1.0  # the logits are divided by it
    # Set this if `loss_sum` must see all sequences of a sample together, as a preference pair's does. They then stay
    # on one rank. If they don't fit one piece, the step is scored once more beforehand, without gradients.
    couples_sequences: bool = False
    # Set this if `loss_sum` adds up a term for each target, so that it may see a part of a sequence. Otherwise a step
    # that spreads a sequence's targets over pieces is scored once more beforehand.
    sums_over_targets: bool = False

    @abc.abstractmethod
    def denominator(self, samples: list[Sample]) -> float:
        """Return what the loss of a whole step, over all ranks, is divided by."""

    @abc.abstractmethod
    def loss_sum(self, scored: Scored) -> LossSum:
        """Return the loss of some of a step's sequences. The results for all of them are added up."""


class NextToken(Objective):
    """Supervised tuning: cross-entropy, as the mean over all targets of a step."""

    name = "next_token"
    sums_over_targets = True

    def denominator(self, samples: list[Sample]) -> float:
        return sum(sequence.supervised for sample in samples for sequence in sample)

    def loss_sum(self, scored: Scored) -> LossSum:
        return LossSum(-scored.logprobs.sum())
