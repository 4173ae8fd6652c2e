"""transformers' Trainer, with each optimizer step run in pieces."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import torch
from peft import PeftModel
from transformers import EarlyStoppingCallback, PrinterCallback, ProgressCallback, TrainerCallback, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ascend_recipes.answers.judging.generated_scores import GeneratedScores
from ascend_recipes.data.batches.packing import Sample
from ascend_recipes.data.batches.sampler import StepSampler, sampler_for, samples_in_a_step, shuffling_seed
from ascend_recipes.data.batches.schedule import Action
from ascend_recipes.devices import collectives, hardware
from ascend_recipes.fast.fast_path import FastPath
from ascend_recipes.fast.walk import Walk
from ascend_recipes.runs.folder import best_model
from ascend_recipes.runs.watching.bad_steps import require_finite
from ascend_recipes.runs.watching.progress import Progress, bar
from common.objectives import NextToken, Objective, ScoredTargets
from common.training import edits
from common.training.safe_trainer import SafeTrainer
from common.training.scoring import PassLoss, Scorer, mean_metrics, own_loss
from common.training.steps import Step, StepBuilder, StepLoader, TreeSteps


class PackedTrainer(SafeTrainer):
    """A step's loss is the objective's sum over its denominator, however the step is spread over pieces and ranks.

    The data sets are lists of samples. `fast` is what `fast_path.enable` returned for this model. `run_callbacks` keep
    the run's folder, and `callbacks` are the script's own. A step has
    `tokens_per_step`, or else the samples that it would have on `step_cards`.
    """

    train_dataset: Any
    eval_dataset: Any
    seconds_before_the_steps = 0.0  # of work on all samples that comes once, such as scoring a reference
    largest_step: int | None = None  # in a trial, the step that should take the most memory

    def __init__(
        self,
        *,
        args: TrainingArguments,
        fast: FastPath,
        micro_batch_tokens: int,
        builder: type[StepBuilder] = TreeSteps,
        objective: Objective | None = None,
        generated_scores: GeneratedScores | None = None,
        held_tokens: int = 0,
        step_cards: int | None = None,
        tokens_per_step: int | None = None,
        run_callbacks: Sequence[TrainerCallback] = (),
        callbacks: Sequence[TrainerCallback] | None = None,
        **kwargs: Any,
    ) -> None:
        edits.refuse_unhonoured(kwargs)
        edits.refuse_unsupported(args)
        self.step_size = samples_in_a_step(args, step_cards or args.world_size)
        self.tokens_per_step = tokens_per_step
        self.objective = objective or NextToken()
        ranks = args.process_index, args.world_size, bool(args.deepspeed)
        self.builder = builder(fast, micro_batch_tokens, *ranks, objective=self.objective, held_tokens=held_tokens)
        self._unlogged_sums, self._unlogged_denominator = dict[str, torch.Tensor](), 0.0
        self._generated_scores = generated_scores
        args = copy.copy(args)
        args.gradient_accumulation_steps = 1  # one item of our loader is a whole step
        args.use_cache = getattr(kwargs["model"].config, "use_cache", False)  # Trainer writes it into the saved config
        super().__init__(args=args, callbacks=[*run_callbacks, *(callbacks or ())], **kwargs)
        self.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
        self.add_callback(Progress())

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: Any) -> TrainOutput:
        """Train. The first evaluation is of the untrained weights, and the last is of those that are delivered."""
        edits.refuse_unhonoured(vars(self) | {"data_collator": None})  # Trainer has set one of its own
        edits.refuse_unsupported(self.args)
        stops_early = any(isinstance(one, EarlyStoppingCallback) for one in self.callback_handler.callbacks)
        if stops_early and not self.args.metric_for_best_model:
            self.args.metric_for_best_model, self.args.greater_is_better = "loss", False
        self.args.eval_on_start = self._evaluates_first(resume_from_checkpoint)
        output = super().train(resume_from_checkpoint, **kwargs)
        delivered = self.args.load_best_model_at_end and self.state.best_model_checkpoint
        if self.eval_dataset and (delivered or not best_model.is_last_step_evaluated(self.state)):
            self.evaluate()
        return output

    def try_steps(self, steps: list[list[Sample]]) -> None:
        """Train on just these steps, in order, and evaluate nothing. The last should take the most memory.

        This is `--trial`, which takes the place of `train`.
        """
        self.train_dataset, self.eval_dataset = [sample for step in steps for sample in step], None
        self.step_size, self.tokens_per_step, self.largest_step = len(steps[0]), None, len(steps)
        self.args.max_steps, self.args.train_sampling_strategy = len(steps), "sequential"
        self.skips.is_the_whole_run = False
        self.train()

    def _evaluates_first(self, resumed: str | None) -> bool:
        return bool(self.eval_dataset) and not resumed

    def get_train_dataloader(self, skip: int = 0) -> StepLoader:
        order = {"seed": shuffling_seed(self.args), "drop_last": self.args.dataloader_drop_last, "skip": skip}
        sampler = sampler_for(self.train_dataset, self.step_size, self.tokens_per_step, **order)
        return self._loader(self.train_dataset, sampler)

    def get_resumed_dataloader(self, dataloader: StepLoader, num_batches: int) -> StepLoader:
        return self.get_train_dataloader(skip=num_batches)

    def get_eval_dataloader(self, eval_dataset: Sized | None = None) -> StepLoader:
        samples = self.eval_dataset if eval_dataset is None else eval_dataset
        group = self.args.per_device_eval_batch_size * self.args.world_size
        return self._loader(samples, StepSampler(len(samples), group))

    def _loader(self, samples: Any, sampler: StepSampler) -> StepLoader:
        # Not prepared by accelerate, which would give whole steps to ranks and repeat samples to fill them.
        return StepLoader(
            samples,
            batch_sampler=sampler,
            collate_fn=functools.partial(_as_an_item, self._collator()),
            generator=torch.Generator(),  # or starting an epoch would use up a number meant for dropout
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            persistent_workers=self.args.dataloader_persistent_workers,
            multiprocessing_context=self.args.dataloader_multiprocessing_context,
            pin_memory=self.args.dataloader_pin_memory,
        )

    def _collator(self) -> Callable[[list[Sample]], Any]:
        """Return the function that the loader applies to a step's samples, perhaps in another process."""
        return self.builder

    def _step_from(self, loaded: Any) -> Step:
        """Return the step for what the loader has made. A trainer that needs the model for that runs it here."""
        return loaded

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        return self.train_on(model, self._step_from(inputs["step"]))

    def train_on(self, model: Any, step: Step) -> torch.Tensor:
        """Run the forward and the backward pass of each piece of a step, and return this rank's share of its loss."""
        walk = step.walk.on(self.args.device)
        scale = self.args.world_size / step.denominator  # the ranks' gradients are averaged, not summed
        # ZeRO sends gradients after each piece, so that no card holds them whole. An adapter's are small, and wait.
        held_back = self.is_deepspeed_enabled and isinstance(self.model, PeftModel)
        with walk.freeing_its_store():
            losses = self._pass_losses(step, walk)
            with model.coalesce_grad_reduction() if held_back else contextlib.nullcontext():
                total = self._visit_all(model, walk, losses, scale, syncs=not held_back)
        if held_back:
            model.set_gradient_accumulation_boundary(True)
            model.step()
        self._unlogged_denominator += step.denominator
        self.meter.add(step.counts)
        return total

    def _visit_all(self, model: Any, walk: Walk, losses: list[PassLoss], scale: float, syncs: bool) -> torch.Tensor:
        """Make each visit of the walk, and return the sum of the weighted losses. With `syncs`, the last one syncs."""
        total = torch.zeros((), device=self.args.device)
        for number, visit in enumerate(walk.visits, 1):
            one, is_filler = walk.pass_for(visit), visit.piece is None
            with hardware.same_random_numbers(self.args.device) if is_filler else contextlib.nullcontext():
                if visit.action is Action.STORE:
                    with torch.no_grad(), self.accelerator.autocast():
                        self._training_model()(**one.inputs)
                elif visit.action is Action.HOLD and visit.piece is not None:
                    loss = losses[visit.piece](self._training_model(), walk.passes[visit.piece].inputs)
                    losses[visit.piece] = functools.partial(_computed_already, loss)
                else:
                    loss_of = own_loss if visit.piece is None else losses[visit.piece]
                    with self._syncing_gradients(model, syncs and number == len(walk.visits)):
                        weighted = {**one.inputs, "weight": one.supervised * scale, "loss_of": loss_of}
                        total += super().training_step(model, weighted)
        return total

    def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
        """Return one piece's share of the step's loss: its mean loss for a target, times its weight."""
        weight, loss_of = inputs.pop("weight"), inputs.pop("loss_of")
        loss = loss_of(model, inputs)
        # 0 x inf is NaN, so an infinite loss gives a NaN gradient, and the gradient check skips the step.
        return loss * (weight + 0 * loss.detach())

    @contextlib.contextmanager
    def _syncing_gradients(self, model: Any, syncs: bool) -> Iterator[None]:
        self.accelerator.gradient_state._set_sync_gradients(syncs)
        with contextlib.nullcontext() if syncs or self.is_deepspeed_enabled else self.accelerator.no_sync(model):
            yield

    def _pass_losses(self, step: Step, walk: Walk) -> list[PassLoss]:
        """Return the function that gives the loss of each of the walk's passes."""
        scorer = Scorer(step.objective, self._unlogged_sums)
        if not step.needs_joint_scoring:
            return [scorer.pass_loss(one.targets) for one in walk.passes]
        self.meter.add({"forward_only_tokens": step.counts["computed_tokens"]})
        # With the same random numbers as the passes that follow, so that dropout drops the same.
        with hardware.same_random_numbers(self.args.device), self.accelerator.autocast():
            return scorer.replayed_losses(self._training_model(), walk.passes)

    def _training_model(self) -> Any:
        """Return the model without DDP, in the mode in which the stock `training_step` would put it."""
        model = self._model_without_ddp()
        model.train()  # DeepSpeed's returns nothing
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free one has other weights for training
            self.optimizer.train()
        return model

    def _model_without_ddp(self) -> Any:
        """Return the model for passes without gradients, of which the ranks may make different numbers."""
        return self.deepspeed or self.model

    @torch.no_grad()
    def _score(self, samples: list[Sample], is_training: bool) -> ScoredTargets | None:
        """Score this rank's share of the samples, without gradients or dropout. Training passes are counted."""
        model, step = self._model_without_ddp(), self.builder(samples)
        model.eval()
        walk = step.walk.on(self.args.device)
        if is_training:
            self.meter.add({"forward_only_tokens": step.counts["computed_tokens"]})
        with walk.freeing_its_store(), self.accelerator.autocast():
            return Scorer(self.objective, {}).score_without_gradients(model, walk.passes)

    @torch.no_grad()
    def evaluation_loop(self, dataloader: StepLoader, metric_key_prefix: str = "eval", **_: Any) -> EvalLoopOutput:
        """Return the loss of all held-out samples as one step's. The stock loop gives a mean of batch means."""
        metrics = self._heldout_metrics(dataloader)
        require_finite(metrics["loss"], self.args, self.state.global_step)
        if generated := self._generated_scores:
            piece_tokens, plain = self.builder.max_tokens, not self.builder.fast.chunked_loss
            with self.accelerator.autocast():
                metrics |= generated.measure(self.model, self.args, self.state.global_step, piece_tokens, plain)
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return EvalLoopOutput(None, None, named, dataloader.batch_sampler.samples)

    def _heldout_metrics(self, dataloader: StepLoader) -> dict[str, float]:
        model, sums = self._model_without_ddp(), dict[str, torch.Tensor]()
        model.eval()
        total, denominator = torch.zeros((), device=self.args.device), 0.0
        for item in bar(self.args, "Evaluating", iterable=dataloader, leave=False, delay=2):
            denominator += item["step"].denominator
            with self.accelerator.autocast():
                total += self._heldout_loss_sum(model, item["step"], sums)
        loss = collectives.all_reduce(total).item() / denominator
        return {"loss": loss, **mean_metrics(self.objective, sums, denominator, self.args.device)}

    def _heldout_loss_sum(self, model: Any, step: Step, sums: dict[str, torch.Tensor]) -> torch.Tensor | float:
        walk, scorer = step.walk.on(self.args.device), Scorer(step.objective, sums)
        with walk.freeing_its_store():
            if step.needs_joint_scoring:
                scored = scorer.score_without_gradients(model, walk.passes)
                return scorer.loss_sum(scored) if scored else 0.0
            return sum(scorer.pass_loss(one.targets)(model, one.inputs) * one.supervised for one in walk.passes)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= mean_metrics(self.objective, self._unlogged_sums, self._unlogged_denominator, self.args.device)
            logs["tokens_per_second"] = self.meter.recent_speed()
            self._unlogged_sums, self._unlogged_denominator = {}, 0.0
        super().log(logs, start_time)


def _as_an_item(collate: Callable[[list[Sample]], Any], samples: list[Sample]) -> dict[str, Any]:
    return {"step": collate(samples)}  # Trainer looks into each item of its loader as into a dict


def _computed_already(loss: torch.Tensor, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    return loss
