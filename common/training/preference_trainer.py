"""The trainer for pairs and rated answers. It scores the reference and each step's baseline, without gradients."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_utils import TrainOutput

from ascend_recipes.answers.judging.ranking import Ranking
from ascend_recipes.base import score_names
from ascend_recipes.data.batches.packing import Sample, Side
from ascend_recipes.devices import collectives
from ascend_recipes.models import reference
from ascend_recipes.models.reference import WithReference
from ascend_recipes.runs.folder.rewards import CollapseWarning
from ascend_recipes.runs.watching.progress import Progress, bar
from common.objectives import AnswerLogprobs, Preference
from common.training.steps import Step, StepBuilder, StepLoader
from common.training.trainer import PackedTrainer

_ROWS_AT_ONCE = 64  # for each rank, in a pass without gradients. They form one tree, which is cut into pieces


class PreferenceTrainer(PackedTrainer):
    """Trains toward a `Preference`. The reference is the model as it is when the first step begins."""

    objective: Preference

    def __init__(self, *, objective: Preference, **kwargs: Any) -> None:
        super().__init__(objective=objective, **kwargs)
        self._parts = dict[str, WithReference]()
        self._mismatched_length = self.train_dataset.source.manifest["settings"]["max_length"]
        progress = self.pop_callback(Progress)  # its bar must not count the reference toward the time left
        for callback in (_AtTheStart(self._score_the_reference), progress, CollapseWarning()):
            self.add_callback(callback)

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: Any) -> TrainOutput:
        length = self._mismatched_length if self.objective.needs_baseline else 0
        self.train_dataset = self._parts["train"] = WithReference(self.train_dataset, length)
        if self.eval_dataset:
            self.eval_dataset = self._parts["heldout"] = WithReference(self.eval_dataset, length)
        if resume_from_checkpoint and self.objective.needs_reference:
            reference.load(Path(resume_from_checkpoint), self._parts)
        return super().train(resume_from_checkpoint, **kwargs)

    def _score_the_reference(self) -> None:
        if self.state.global_step or not self.objective.needs_reference:
            return
        for part in self._parts.values():
            part.logprobs = self._logprobs_of_all(part, "Scoring the reference", is_training=part is self.train_dataset)
            if part is self.train_dataset:
                self.seconds_before_the_steps = self.meter.count_the_time_so_far()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if output_dir and _internal_call and self.args.should_save and self.objective.needs_reference:  # a checkpoint
            reference.save(Path(output_dir), self._parts)

    def _collator(self) -> Callable[[list[Sample]], Any]:
        return functools.partial(_with_the_mismatched_apart, self.builder)

    def _step_from(self, loaded: tuple[Step, list[Sample]]) -> Step:
        """Return the step, toward an objective that knows the baseline of its mismatched answers."""
        step, mismatched = loaded
        if not mismatched:
            return step
        now = collectives.all_reduce(self._logprobs(mismatched, is_training=True))[:, Side.MISMATCHED]
        gains = now - now.new_tensor([sample[0].extras["reference"] for sample in mismatched])
        return replace(step, objective=replace(self.objective, baseline=gains.mean()))

    def _heldout_metrics(self, dataloader: StepLoader) -> dict[str, float]:
        """Return the loss and the metrics of all held-out rows as one step's, and the preference accuracy."""
        part: Any = dataloader.dataset
        logprobs = self._logprobs_of_all(part, "Evaluating")
        tokens = torch.tensor([[_targets(sample, side) for side in Side] for sample in part])
        now, start = torch.from_numpy(logprobs), torch.from_numpy(part.logprobs)
        sides = [AnswerLogprobs(*(table[tokens[:, side] > 0, side] for table in (now, tokens, start))) for side in Side]
        objective = self.objective
        if objective.needs_baseline:
            objective = replace(objective, baseline=sides[Side.MISMATCHED].gain.mean())
        result = objective.compare(sides[Side.PREFERRED], sides[Side.DISPREFERRED])
        means = objective.logged({name: result.metrics[name].item() / len(part) for name in objective.metrics})
        ranking = Ranking.by_likelihood(logprobs[:, :2], tokens[:, :2].numpy())
        accuracy = {score_names.OF_PREFERENCES: ranking.accuracy()} if ranking.is_defined else {}
        return {"loss": result.loss.item() / len(part), **means, **accuracy}

    def _logprobs_of_all(self, part: WithReference, title: str, is_training: bool = False) -> Any:
        """Return `_logprobs` for every sample, over all ranks, as an array."""
        order, size = part.by_prompt(), _ROWS_AT_ONCE * self.args.world_size
        groups, table = [order[start : start + size] for start in range(0, len(order), size)], part.logprobs.copy()
        for group in bar(self.args, title, iterable=groups, leave=False, delay=2):
            table[group] = collectives.all_reduce(self._logprobs([part[i] for i in group], is_training)).cpu().numpy()
        return table

    @torch.no_grad()
    def _logprobs(self, samples: list[Sample], is_training: bool) -> Tensor:
        """Return the log-probabilities of the samples' answers, by `Side`. Those of other ranks are 0 here."""
        scored = self._score(samples, is_training)
        table = torch.zeros(len(samples) * len(Side), device=self.args.device)
        if scored:
            places = [one.place[0] * len(Side) + one.extras["side"] for one in scored.sequences]
            table.index_add_(0, torch.tensor(places, device=table.device), scored.sequence_sums())
        return table.view(len(samples), len(Side))


class _AtTheStart(TrainerCallback):
    """Calls a function once the model is on its card and DeepSpeed has started, before the first evaluation."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._function()


def _with_the_mismatched_apart(build: StepBuilder, samples: list[Sample]) -> tuple[Step, list[Sample]]:
    """Build a step from the rows' own answers, and list the mismatched ones beside it."""
    own = [[one for one in sample if one.extras["side"] != Side.MISMATCHED] for sample in samples]
    mismatched = [[one] for sample in samples for one in sample if one.extras["side"] == Side.MISMATCHED]
    return build(own), mismatched


def _targets(sample: Sample, side: Side) -> int:
    return sum(sequence.supervised for sequence in sample if sequence.extras["side"] == side)
