"""The trainer whose every step samples answers, has them rewarded, and makes one update from them."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerState
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ascend_recipes.answers.generation.decoding import NotANumber
from ascend_recipes.answers.judging import reward_code
from ascend_recipes.answers.judging.reward_prompts import Prompt
from ascend_recipes.answers.rollouts import groups, log
from ascend_recipes.answers.rollouts.groups import Group, Rollout
from ascend_recipes.answers.rollouts.sampling import Draw, InProcess, RolloutOptions, Sampler
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.parser import pick
from ascend_recipes.data.batches.packing import Sample
from ascend_recipes.data.batches.sampler import StepSampler
from ascend_recipes.data.samples.vocabulary import stop_ids
from ascend_recipes.devices import collectives
from ascend_recipes.models import saved_weights
from ascend_recipes.runs.folder import best_model
from ascend_recipes.runs.folder.rewards import ChangeOfReward
from ascend_recipes.runs.watching.progress import bar
from common.objectives import MISMATCH, PolicyGradient
from common.recipe import Ready
from common.training.steps import Step, StepLoader
from common.training.trainer import PackedTrainer

_HELD_OUT_AT_ONCE = 256  # prompts, for each rank
_LARGE_MISMATCH = 0.2  # nats for a token


class _StepFailed(UserError):
    """Sampling or a reward has failed. Every rank raises it, so they can still save together."""


class RewardTrainer(PackedTrainer):
    """Trains toward a `PolicyGradient`. Its rollouts come from `server`, or else from the model in this process."""

    objective: PolicyGradient

    def __init__(self, ready: Ready, server: Sampler | None = None, **trainer_arguments: Any) -> None:
        inputs = ready.run.inputs
        if not (isinstance(inputs.objective, PolicyGradient) and inputs.rewards):
            raise UserError("RewardTrainer needs what `recipe.read_prompts` returns. Correct that in train.py.")
        files = [Path(path) for hashes in inputs.rewards.code.values() for path in hashes]
        self._change = ChangeOfReward(inputs.rewards.code_versions(), files)
        # It comes first, since the others read the log that it may change.
        options = dict(ready.trainer_options)
        options["run_callbacks"] = [self._change, *options["run_callbacks"]]
        super().__init__(**options, **trainer_arguments)
        self._rewards = inputs.rewards
        self._options, self._is_served = pick(RolloutOptions, inputs.settings), server is not None
        self._sampler = server or InProcess(stop_ids(inputs.tokenizer), self.builder.max_tokens, inputs.settings.plain)
        if is_deepspeed_zero3_enabled() and not server:
            say("Under ZeRO-3, each sampled token gathers all weights. A --rollout_endpoint samples faster.")
        self._warnings, self._unlogged = log.Warnings(self._options), list[dict[str, float]]()
        self._is_log_cut = self._has_warned_of_a_mismatch = False
        # No checkpoint is loaded yet, so these are the weights of step 0 in a resumed run too.
        self._trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._start = [weight.detach().clone() for weight in self._trained] if self.objective.needs_reference else []

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: Any) -> TrainOutput:
        """Train. If the server or a reward fails, save the steps so far."""
        for flag, hashes in self._rewards.code.items():
            reward_code.remember(flag, hashes)
        if resume_from_checkpoint:
            self._change.compare_with(Path(resume_from_checkpoint, TRAINER_STATE_NAME))
        try:
            return super().train(resume_from_checkpoint, **kwargs)
        except _StepFailed as failure:
            if not self.state.global_step or self.args.save_strategy == "no":
                raise
            if self.is_in_train:  # afterwards, the last step has been saved
                self.save_checkpoint_now()
            raise UserError(f"{failure}\nThe steps so far are saved: the same command goes on from there.") from None

    def activity(self) -> str:
        return f"the reward {self._rewards.running}" if self._rewards.running else ""

    def _collator(self) -> Callable[[list[Sample]], Any]:
        return _as_prompts

    def _step_from(self, loaded: list[Prompt]) -> Step:
        """Return the step that trains on the model's answers to these prompts, which are drawn and rewarded now."""
        step, started = self.state.global_step + 1, time.perf_counter()
        with self._sampling(step):
            drawn = self._draw(loaded, step, self._options)
        seconds = time.perf_counter() - started
        advantages = [self.objective.advantages(group.rewards) for group in drawn]
        self._record(step, drawn, advantages)

        samples = [self._sample_of(*pair) for pair in zip(drawn, advantages, strict=True)]
        # What is left out has no gradient, but its tokens still count in the denominator.
        kept = [list(filter(self.objective.has_gradient, sample)) for sample in samples]
        kept = self._at_full_length(drawn) if step == self.largest_step else list(filter(None, kept))
        built = self.builder(self._with_reference(kept) if self.objective.needs_reference else kept)
        generated = sum(len(rollout.ids) for group in drawn for rollout in group.rollouts)
        tokens = generated + sum(len(group.prompt.ids) * len(group.rollouts) for group in drawn)
        counts = {**built.counts, "samples": len(drawn), "tokens": tokens}
        self.meter.add({"generated_tokens": generated, "generating_seconds": seconds})
        return replace(built, denominator=self.objective.denominator(samples), counts=counts)

    @contextlib.contextmanager
    def _sampling(self, step: int) -> Iterator[None]:
        """Let the sampler use today's weights. An error in the block is one that all ranks have agreed on."""
        for_the_server = saved_weights.gathered(self._trained, self.deepspeed if self._is_served else None)
        try:
            with for_the_server, self._sampler.using(self.model, step):
                yield
        except NotANumber:  # weights that give this are not worth saving
            raise
        except UserError as error:
            raise _StepFailed(str(error)) from None

    def _draw(self, prompts: list[Prompt], step: int, options: RolloutOptions) -> list[Group]:
        """Return every prompt's group, on all ranks. Each rank samples and rewards its share."""
        rank, ranks = self.args.process_index, self.args.world_size
        own: list[list[Rollout]] | UserError
        try:
            own = self._rollouts_of(Draw.for_a_step(prompts, self.args.seed, step)[rank::ranks], options)
        except UserError as error:
            own = error
        by_rank = []
        for result in collectives.gather(own):
            if isinstance(result, UserError):
                raise result
            by_rank.append(result)
        return [Group(prompt, by_rank[index % ranks][index // ranks]) for index, prompt in enumerate(prompts)]

    def _rollouts_of(self, draws: list[Draw], options: RolloutOptions) -> list[list[Rollout]]:
        with self.accelerator.autocast():
            written = self._sampler.sample(draws, options)
        asked = [draw.prompt for draw in draws for _ in range(options.num_generations)]
        answers = [completion.sampled_ids for group in written for completion in group]
        rewarded = iter(self._rewards.score(asked, answers, self.state))
        return [[Rollout(completion, next(rewarded)) for completion in group] for group in written]

    def _record(self, step: int, drawn: list[Group], advantages: list[list[float]]) -> None:
        self._unlogged.append(groups.describe(drawn))
        self._warnings.consider(drawn, step, is_the_last=step == self.state.max_steps)
        if self.args.should_save:
            if not self._is_log_cut:
                log.forget_after(Path(self.args.output_dir), step - 1)
                self._is_log_cut = True
            log.append(Path(self.args.output_dir), step, drawn, advantages)

    def _sample_of(self, group: Group, advantages: list[float]) -> Sample:
        sample = []
        for rollout, advantage in zip(group.rollouts, advantages, strict=True):
            if rollout.completion.stopped or not self.objective.mask_truncated:
                of_the_server = {"sampler_logprobs": rollout.completion.logprobs} if self._is_served else {}
                sample.append(group.sequence(rollout.ids, advantage=advantage, **of_the_server))
        return sample

    def _at_full_length(self, drawn: list[Group]) -> list[Sample]:
        """Return the largest step that these prompts could give, for a trial: each answer differs, and is cut off."""
        answers = [[token] * self._options.max_new_tokens for token in range(self._options.num_generations)]
        return [[group.sequence(ids, advantage=0.0) for ids in answers] for group in drawn]

    def _with_reference(self, samples: list[Sample]) -> list[Sample]:
        """Return the samples with each target's log-probability under the weights that the run started with."""
        with self._as_it_started():
            scored = self._score(samples, is_training=True)
        # A rank trains the very sequences that it has scored, so the others' need no values here.
        by_place = scored.by_sequence() if scored else {}
        return [
            [
                replace(sequence, extras={**sequence.extras, "reference_logprobs": by_place.get((number, within))})
                for within, sequence in enumerate(sample)
            ]
            for number, sample in enumerate(samples)
        ]

    @contextlib.contextmanager
    def _as_it_started(self) -> Iterator[None]:
        now = self._exchange_weights(self._start)
        try:
            yield
        finally:
            self._exchange_weights(now)

    @torch.no_grad()
    def _exchange_weights(self, others: list[torch.Tensor]) -> list[torch.Tensor]:
        """Give the adapter these weights, and return those that it had. They are copied, since ZeRO owns the memory."""
        with saved_weights.gathered(self._trained, self.deepspeed):
            earlier = [weight.detach().clone() for weight in self._trained]
            for weight, other in zip(self._trained, others, strict=True):
                weight.data.copy_(other)
        return earlier

    @torch.no_grad()
    def evaluation_loop(self, dataloader: StepLoader, metric_key_prefix: str = "eval", **_: Any) -> EvalLoopOutput:
        """Return the reward of each held-out prompt's likeliest answer."""
        heldout: Any = dataloader.dataset
        step, greedy = self.state.global_step, replace(self._options, num_generations=1, temperature=0.0)
        batches = StepSampler(len(heldout), _HELD_OUT_AT_ONCE * self.args.world_size)
        draw, drawn = functools.partial(self._draw, step=step, options=greedy), []
        with self._sampling(step):
            for batch in bar(self.args, "Answering", iterable=batches, leave=False, delay=2):
                drawn += draw([Prompt.of(heldout[index]) for index in batch])
        metrics = groups.describe(drawn)
        if "reward" not in metrics:
            if not any("eval_reward" in entry for entry in self.state.log_history):
                raise UserError("No reward applies to any held-out answer. Return 0 for a bad answer, and not None.")
            say(f"At step {step}, no reward applies to any held-out answer.")
            metrics["reward"] = math.nan  # Trainer needs a number; the run's files have null
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return EvalLoopOutput(None, None, named, len(heldout))

    def _evaluates_first(self, resumed: str | None) -> bool:
        """A resumed run does if its reward has changed, or if it was saved because an evaluation failed."""
        if self._change.changed:
            return bool(self.eval_dataset)
        if not (resumed and self.eval_dataset and self.args.eval_strategy == "steps"):
            return super()._evaluates_first(resumed)
        saved = TrainerState.load_from_json(str(Path(resumed, TRAINER_STATE_NAME)))
        return saved.global_step % saved.eval_steps == 0 and not best_model.is_last_step_evaluated(saved)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            steps, self._unlogged = self._unlogged, []
            for name in (name for step in steps for name in step):  # a user's `log_metric` replaces none of Trainer's
                logs.setdefault(name, fmean(step[name] for step in steps if name in step))
        super().log(logs, start_time)
        if logs.get(MISMATCH, 0) > _LARGE_MISMATCH and not self._has_warned_of_a_mismatch:
            self._has_warned_of_a_mismatch = True
            say(
                f"Warning: the server's log-probabilities differ from this model's by {logs[MISMATCH]:.2f} for each "
                "token. Check that it serves this run's --model, and was started with the command above."
            )


def _as_prompts(samples: list[Sample]) -> list[Prompt]:
    return [Prompt.of(sample) for sample in samples]
