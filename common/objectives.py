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
from typing import Any

import torch
from torch import Tensor

from ascend_recipes.data.batches.packing import Sample, Sequence, Side
from ascend_recipes.data.batches.targets import Targets

MISMATCH = "sampling/sampling_logp_difference/mean"  # logged: how far a server's log-probabilities are from ours


@dataclass(frozen=True)
class ScoredTargets:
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

    def by_sequence(self) -> dict[tuple[int, int], list[float]]:
        """Return the log-probabilities of each sequence's targets, in order, by the sequence's `place`."""
        found: dict[tuple[int, int], list[float]] = {sequence.place: [] for sequence in self.sequences}
        targets = zip(self.targets.offsets, self.targets.owners, self.logprobs.tolist(), strict=True)
        for _, owner, logprob in sorted(targets):
            found[self.sequences[owner].place].append(logprob)
        return found

    def for_each_target(self, name: str) -> Tensor:
        """Return an entry of the sequences' `extras` for each target.

        The entry is one number for the whole sequence, or a list with a number for each of its last tokens.
        """
        values = []
        for owner, offset in zip(self.targets.owners, self.targets.offsets, strict=True):
            sequence = self.sequences[owner]
            value = sequence.extras[name]
            values.append(value[offset - len(sequence)] if isinstance(value, list) else value)
        return self.logprobs.new_tensor(values)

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

    def settings(self) -> dict[str, Any]:
        """Return the values, by flag, that a run must keep if it is resumed."""
        return {}

    def logged(self, means: dict[str, float]) -> dict[str, float]:
        """Return what is logged, given each of `metrics` over the denominator."""
        return means

    @abc.abstractmethod
    def denominator(self, samples: list[Sample]) -> float:
        """Return what the loss of a whole step, over all ranks, is divided by."""

    @abc.abstractmethod
    def loss_sum(self, scored: ScoredTargets) -> LossSum:
        """Return the loss of some of a step's sequences. The results for all of them are added up."""


class NextToken(Objective):
    """Supervised tuning: cross-entropy, as the mean over all targets of a step."""

    name = "next_token"
    sums_over_targets = True

    def denominator(self, samples: list[Sample]) -> float:
        return sum(sequence.supervised for sample in samples for sequence in sample)

    def loss_sum(self, scored: ScoredTargets) -> LossSum:
        return LossSum(-scored.logprobs.sum())


class PolicyGradient(Objective):
    """An objective on a model's own answers. Its loss is the mean over all answer tokens of a step.

    It is for `recipe.read_prompts` and `RewardTrainer`. A sample is one prompt's answers, and each has among its
    `extras` the `advantage`, its `sampler_logprobs` if a server drew it, and its `reference_logprobs` if needed.
    """

    sums_over_targets = True
    mask_truncated = False  # with it, an answer that was cut off is neither trained nor counted

    @abc.abstractmethod
    def advantages(self, rewards: list[float | None]) -> list[float]:
        """Return how much better each answer of one group is than the others. None is an answer with no reward."""

    @property
    def needs_reference(self) -> bool:
        """Whether each step's answers are also scored with the weights that the run started with."""
        return False

    def has_gradient(self, sequence: Sequence) -> bool:
        """Whether an answer is worth a training pass."""
        return True

    def denominator(self, samples: list[Sample]) -> float:
        return max(1, sum(sequence.supervised for sample in samples for sequence in sample))


@dataclass(frozen=True)
class AnswerLogprobs:
    """Some whole answers. Each tensor has one value for each of them."""

    logprob: Tensor  # the sum over its tokens, with the one that ends it
    tokens: Tensor
    reference: Tensor  # its `logprob` as the run started, or 0 if the objective needs none

    @property
    def mean_logprob(self) -> Tensor:
        return self.logprob / self.tokens

    @property
    def gain(self) -> Tensor:
        """How far its log-probability has risen since the run started."""
        return self.logprob - self.reference


@dataclass(frozen=True, kw_only=True)
class Preference(Objective):
    """An objective on pairs or on rated answers. Its loss is the mean over a step's rows.

    It is for `recipe.read_preferences` and `PreferenceTrainer`.
    """

    couples_sequences = True
    needs_reference = False  # with it, every answer is scored once before the first step
    needs_baseline = False
    # With that, the trainer sets this for each step: the mean gain of answers that are put behind the wrong prompts.
    baseline: Tensor | float = 0.0

    @abc.abstractmethod
    def compare(self, preferred: AnswerLogprobs, dispreferred: AnswerLogprobs) -> LossSum:
        """Return the loss of some rows: the chosen and rejected answers of pairs, in step, or the good and bad ones."""

    def denominator(self, samples: list[Sample]) -> float:
        return len(samples)

    def loss_sum(self, scored: ScoredTargets) -> LossSum:
        sums = scored.sequence_sums()
        return self.compare(_answers(scored, sums, Side.PREFERRED), _answers(scored, sums, Side.DISPREFERRED))


def _answers(scored: ScoredTargets, sequence_sums: Tensor, side: Side) -> AnswerLogprobs:
    """Return that side's answer of each sample that has one. An answer of several turns may be several sequences."""
    sequences = scored.sequences
    by_sample = ([index for index in sample if sequences[index].extras["side"] == side] for sample in scored.samples())
    answers = [indices for indices in by_sample if indices]
    belongs = torch.zeros(len(answers), len(sequences))
    for number, indices in enumerate(answers):
        belongs[number, indices] = 1
    tokens = [sum(sequences[index].supervised for index in indices) for indices in answers]
    reference = [sequences[indices[0]].extras.get("reference", 0.0) for indices in answers]
    logprob = (belongs.to(sequence_sums.device) * sequence_sums).sum(1)
    return AnswerLogprobs(logprob, *logprob.new_tensor([tokens, reference]))
