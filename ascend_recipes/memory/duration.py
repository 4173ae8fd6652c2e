"""How long a run will take: by its FLOPs at an assumed utilisation or, once there has been one, by a trial."""

import hashlib
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

from ascend_recipes.base import chips, private
from ascend_recipes.base.console import count
from ascend_recipes.base.fetching.model_files import read_json
from ascend_recipes.data.batches.tree import Tree
from ascend_recipes.data.samples import cache
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.memory import workload
from ascend_recipes.memory.fitting import Fitter
from ascend_recipes.memory.formulas import MemoryFormula, Setup

FORMAT_VERSION = 1  # of a trial's record
_UTILISATION = (0.15, 0.45)  # assumed, for a dense model with nothing recomputed, quantised or spread
_LINK_SPEED = (10e9, 50e9)  # assumed bytes a second into each card, under ZeRO
_SURVEYED = 32  # samples


@dataclass(frozen=True)
class Duration:
    steps: int
    tokens: int  # of the rows, over all epochs. Answers that the model will write are not among them
    hours: tuple[float, float] | None = None
    utilisation: tuple[float, float] | None = None  # behind those hours, unless a trial has measured them

    def describe(self) -> str:
        length = f"Length: {count(self.steps, 'step')}, with {count(self.tokens, 'token')}."
        if not self.hours:
            return f"{length} --trial measures the hours."
        if not self.utilisation:
            return f"{length} At the speed that --trial measured, that takes {in_words(self.hours[0])}."
        shortest, longest = map(in_words, self.hours)
        span = f"about {shortest}" if shortest == longest else f"{shortest} to {longest}"
        low, high = (f"{100 * share:.2g}%" for share in self.utilisation)
        return (
            f"{length} That takes {span}, if the cards reach between {low} and {high} of their peak FLOPs. "
            "That share is assumed; --trial measures it."
        )


def in_words(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else count(max(1, round(60 * hours)), "minute")


@dataclass(frozen=True)
class TrialRecord:
    """The speed that a trial has measured, which is kept beside the cache for the plan of the same job."""

    path: Path

    @classmethod
    def of(cls, formula: MemoryFormula, setup: Setup, *job: object) -> "TrialRecord":
        """Return the record for this model, device and setup. `job` is all else that the speed depends on."""
        key = hashlib.sha256(repr((formula.shape, formula.workload, formula.device, setup, job)).encode()).hexdigest()
        return cls(cache.root().with_name("ascend-recipes-trials") / f"{key[:32]}.json")

    def write(self, seconds_before: float, seconds_an_epoch: float) -> None:
        private.make_folder(self.path.parent)
        seconds = {"seconds_before": seconds_before, "seconds_an_epoch": seconds_an_epoch}
        self.path.write_text(json.dumps({"format_version": FORMAT_VERSION, **seconds}))

    def hours(self, epochs: float) -> float | None:
        """Return the time of so many epochs, or None if there has been no trial."""
        found = read_json(self.path)
        if found.get("format_version") != FORMAT_VERSION:
            return None
        return (found["seconds_before"] + epochs * found["seconds_an_epoch"]) / 3600


def estimate(
    fitter: Fitter,
    setup: Setup,
    samples: Samples,
    steps: int,
    epochs: float,
    trial: TrialRecord,
    peak_tflops: float | None = None,
    keeps_features: bool = False,
) -> Duration:
    """Return the length of a run, without its evaluations and saves."""
    formula, tokens = fitter.formula, samples.tokens().sum()
    duration = Duration(steps, round(tokens * epochs))
    if (measured := trial.hours(epochs)) is not None:
        return replace(duration, hours=(measured, measured))
    if not peak_tflops and formula.device.dtype.itemsize == 2:
        peak_tflops = chips.peak_tflops(formula.device.name)
    if not peak_tflops or samples.kind.model_answers:  # most of whose time goes into generating
        return duration
    if formula.estimate(setup).offloaded:  # the host then sets the pace
        return duration
    forward = tokens * _forward_flops_of_a_token(formula, setup, samples)
    passes = epochs * (2 if formula.shape.frozen else 3)  # a frozen weight needs no gradient
    if samples.kind.ranking_field:  # the reference is scored once
        passes += 1
    work = forward * passes
    if (tower := formula.shape.tower) and (pictures := formula.workload.pictures).different:
        seen = pictures.different if keeps_features else epochs * pictures.in_an_epoch
        work += seen * tower.flops(pictures.tokens / pictures.different)
    at_the_peak = work / (peak_tflops * 1e12 * setup.cards * 3600)
    # Experts and linear attention work in small products.
    is_dense = not formula.shape.experts and (setup.plain or formula.path(setup).packing)
    low, high = (share / (1 + fitter.slowdown(setup)) / (1 if is_dense else 2) for share in _UTILISATION)
    exchanged = steps * _bytes_exchanged_in_a_step(formula, setup, duration.tokens / steps)
    slow_link, fast_link = (exchanged / speed / 3600 for speed in _LINK_SPEED)
    shortest, longest = at_the_peak / high + fast_link, at_the_peak / low + slow_link
    return replace(duration, hours=(shortest, longest), utilisation=(at_the_peak / longest, at_the_peak / shortest))


def _bytes_exchanged_in_a_step(formula: MemoryFormula, setup: Setup, tokens: float) -> float:
    """Return what ZeRO sends to each card in a step of so many tokens. With short rows, it outlasts the products."""
    if not setup.deepspeed:
        return 0
    shape, pieces = formula.shape, math.ceil(tokens / setup.cards / setup.micro_batch_tokens)
    # Stage 3 gathers every weight for each forward and each backward pass. The others send the new weights once.
    is_stage_3 = formula.zero_configs.stage(setup.deepspeed) == 3
    weights = 2 * pieces * (shape.frozen + shape.trained) if is_stage_3 else shape.trained
    gradients = pieces * shape.trained
    return formula.device.dtype.itemsize * (weights + gradients) * (1 - 1 / setup.cards)


def _forward_flops_of_a_token(formula: MemoryFormula, setup: Setup, samples: Samples) -> float:
    """Return the mean over some steps of one card, in which a shared prefix is computed once."""
    shape, config = formula.shape, formula.shape.config
    vocabulary = config.vocab_size * config.hidden_size
    in_layers = shape.frozen + shape.trained - vocabulary * (1 if config.tie_word_embeddings else 2)
    unused = shape.experts * (1 - config.num_experts_per_tok / shape.expert_count) if shape.experts else 0
    size, total, tokens = min(formula.workload.per_card_max.segments, _SURVEYED), 0.0, 0
    for step in workload.usual_steps(samples, size, _SURVEYED // size):
        sequences = [sequence for index in step for sequence in samples[index]]
        own = sum(map(len, sequences))
        computed = Tree(sequences).tokens if formula.path(setup).packing else own
        pairs = sum(len(sequence) ** 2 / 2 for sequence in sequences) * computed / own
        supervised = sum(sequence.supervised for sequence in sequences)
        attention = 2 * pairs * shape.widths[1] * shape.layers
        total += 2 * (computed * (in_layers - unused) + supervised * vocabulary + attention)
        tokens += own
    return total / tokens
