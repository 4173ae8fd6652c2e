"""The training loop. Trainer's callbacks need no torch, so they decide when to log, evaluate and save here too."""

import contextlib
import math
import resource
import sys
from argparse import Namespace
from dataclasses import replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint
from tensorboard.summary import Writer
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState

from ascend_recipes.base.signals import StopRequest, say_stopped
from ascend_recipes.data.batches.assignment import SplitStep, split_step
from ascend_recipes.data.batches.packing import pack
from ascend_recipes.data.batches.sampler import StepSampler, shuffling_seed, total_steps
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.runs.folder import best_model, outputs
from ascend_recipes.runs.folder.opening import OpenFolder
from ascend_recipes.runs.watching.bad_steps import Skips, require_finite
from ascend_recipes.runs.watching.progress import Meter, Progress, bar

from cluster import Cluster
from model import Qwen3
from optimizer import AdamW

_STATE = "trainer_state.json"


class _TensorBoard(TrainerCallback):
    """Writes each log to TensorBoard, if --report_to asks for it."""

    def on_log(self, args: Namespace, state: TrainerState, control: Any, logs: dict[str, float], **_: Any) -> None:
        if args.should_save and "tensorboard" in args.report_to:
            self._writer = getattr(self, "_writer", None) or Writer(str(Path(args.output_dir, "runs", "mindspore")))
            for name, value in logs.items():
                tag = name.replace("eval_", "eval/") if "eval_" in name else f"train/{name}"
                self._writer.add_scalar(tag, value, state.global_step)
            self._writer.flush()


class Loop:
    """Trains the adapter, and logs, evaluates and saves when the callbacks say so.

    A step's loss is the mean over all its supervised tokens, however they are spread over pieces and ranks.
    """

    def __init__(
        self,
        model: Qwen3,
        args: Namespace,
        data: Data,
        cluster: Cluster,
        output: OpenFolder,
        base: str,
        step_size: int,
        keeps_the_last: bool,
    ) -> None:
        self._model, self._args, self._data, self._cluster, self._base = model, args, data, cluster, base
        self._sampler = StepSampler(len(data.train), step_size, shuffling_seed(args))
        self._peers = output.machines.peers
        steps = total_steps(args.max_steps, args.num_train_epochs, len(self._sampler))
        self._optimizer, self.state = AdamW(args, steps, model.adapter.weights.shape), TrainerState()
        if output.resume_from:
            model.adapter.load(output.resume_from)
            self._optimizer.load(Path(output.resume_from))
            self.state = TrainerState.load_from_json(str(Path(output.resume_from, _STATE)))
        self.state.max_steps = steps
        self.state.compute_steps(args, steps)
        self.meter, self._control, self._skips, self._stop = Meter(), TrainerControl(), Skips(), StopRequest()
        self._callbacks = [
            DefaultFlowCallback(),
            outputs.Metrics(data),
            *output.callbacks,
            best_model.BestAfterABadEnd(data.heldout, keeps_the_last),
            self.meter,
            Progress(),
            _TensorBoard(),
        ]
        self._unlogged: list[float] = []  # losses

    def train(self) -> None:
        args, state = self._args, self.state
        self._call_callbacks("on_train_begin")
        with contextlib.nullcontext() if args.save_strategy == "no" else self._stop.listening():
            if self._data.heldout and not state.global_step:
                self._evaluate()
            while state.global_step < state.max_steps and not self._control.should_training_stop:
                epoch, skip = divmod(state.global_step, len(self._sampler))
                rest_of_epoch = replace(self._sampler, epoch=epoch, skip=skip)
                for indices in islice(rest_of_epoch, state.max_steps - state.global_step):
                    self._step(indices)
                    if self._control.should_training_stop:
                        break
        self._call_callbacks("on_train_end")
        if best := best_model.announce_delivery(args, state, self._peers):
            if args.should_save:  # the other machines may lack the folder
                self._model.adapter.load(best)
            adapter = self._model.adapter
            adapter.weights = self._cluster.sum(
                adapter.weights if args.should_save else mint.zeros_like(adapter.weights)
            )
        if self._data.heldout and (best or not best_model.is_last_step_evaluated(state)):
            self._evaluate()

    def _split(self, samples: Samples, indices: list[int]) -> SplitStep:
        """Return this rank's pieces of these samples. Each pass gathers the weights, so all ranks get as many."""
        tokens, cluster = 0 if self._args.plain else self._args.micro_batch_tokens, self._cluster
        chosen = [samples[index] for index in indices]
        return split_step(chosen, lambda own: pack(own, tokens), cluster.rank, cluster.ranks, bool(tokens), even=True)

    def _step(self, indices: list[int]) -> None:
        """Run one optimizer step on these samples, and skip the update if the loss or gradient is not finite."""
        state, adapter, optimizer = self.state, self._model.adapter, self._optimizer
        step = self._split(self._data.train, indices)
        tokens, loss, gradient = step.counts["supervised_tokens"], Tensor(0.0, ms.float32), adapter.weights * 0
        for piece, trained in step.own:
            # A piece with nothing to train runs all the same, with a weight of 0: every pass has collectives.
            weight = optimizer.loss_scale / tokens if trained else 0.0
            share = 1 / tokens if trained else 0.0
            summed, part = self._model.run(piece, weight, state.global_step)
            loss, gradient = loss + summed * share, gradient + part
        gradient = self._cluster.sum(gradient) / optimizer.loss_scale
        numbers = self._cluster.sum(mint.cat([loss.reshape(1), Tensor([float(bool(self._stop.signal))], ms.float32)]))
        mean, stops, square = mint.cat([numbers, (gradient * gradient).sum().reshape(1)]).asnumpy().tolist()
        logs = {"grad_norm": math.sqrt(square), "learning_rate": optimizer.learning_rate}
        skipped = not math.isfinite(mean + square)
        if skipped:
            optimizer.skip()
        else:
            adapter.weights = optimizer.update(adapter.weights, gradient, logs["grad_norm"])
        state.global_step += 1
        state.epoch = state.global_step / len(self._sampler)
        self._unlogged.append(mean)
        self.meter.add(step.counts | {"skipped_steps": int(skipped)})
        self._skips.note(skipped, self._args, state.global_step)
        self._after_a_step(logs, bool(stops))

    def _after_a_step(self, logs: dict[str, float], must_stop: bool) -> None:
        """Log, evaluate and save as the callbacks ask, and exit if a signal asked any rank to stop."""
        args, state, control = self._args, self.state, self._control
        self._call_callbacks("on_step_end")
        if state.global_step % len(self._sampler) == 0 or control.should_training_stop:
            self._call_callbacks("on_epoch_end")
        if control.should_log:
            losses, self._unlogged = self._unlogged, []
            self._log({"loss": sum(losses) / len(losses), **logs, "tokens_per_second": self.meter.recent_speed()})
        if control.should_evaluate:
            self._evaluate()
        self._skips.require_passing(args, state)
        if must_stop or (control.should_save and not self._skips.delays_saving(args)):
            self._save()
        if must_stop and not control.should_training_stop:
            self._call_callbacks("on_train_end")
            say_stopped(state.global_step)
            self._cluster.wait_for_everyone()
            sys.exit(128 + (self._stop.signal or 15))

    def _evaluate(self) -> None:
        """Log the mean loss over the supervised tokens of the held-out rows."""
        heldout, total, tokens = self._data.heldout, Tensor([0.0], ms.float32), 0
        groups = StepSampler(len(heldout), self._args.per_device_eval_batch_size * self._cluster.ranks)
        for indices in bar(self._args, "Evaluating", iterable=groups, leave=False, delay=2):
            group = self._split(heldout, indices)
            tokens += group.counts["supervised_tokens"]
            for piece, trained in group.own:
                total = total + self._model.run(piece)[0] * (1.0 if trained else 0.0)
        loss = float(self._cluster.sum(total).asnumpy()[0]) / tokens
        require_finite(loss, self._args, self.state.global_step)
        self._log({"eval_loss": loss})
        self._control.should_evaluate = False
        self._call_callbacks("on_evaluate")

    def _log(self, logs: dict[str, float]) -> None:
        self.state.log_history.append({**logs, "epoch": self.state.epoch, "step": self.state.global_step})
        self._control.should_log = False
        self._call_callbacks("on_log", logs=logs)

    def _save(self) -> None:
        """Write a checkpoint of the current step."""
        if self._args.should_save:
            folder = Path(self._args.output_dir, f"checkpoint-{self.state.global_step}")
            folder.mkdir()
            self._model.adapter.save(folder, self._base)
            self._optimizer.save(folder)
            self.state.stateful_callbacks["Meter"] = self.meter.state()
            self.state.save_to_json(str(folder / _STATE))
        self._control.should_save = False
        self._call_callbacks("on_save")

    def _call_callbacks(self, event: str, **more: Any) -> None:
        """Call the method `event` of every callback."""
        for callback in self._callbacks:
            getattr(callback, event)(self._args, self.state, self._control, **more)


def facts(cluster: Cluster, fast_paths: list[str]) -> dict[str, Any]:
    """Return the summary's entries on the device, its peak memory and the versions. All ranks must call this."""
    is_npu = cluster.device == "npu"
    own = ms.runtime.max_memory_allocated() if is_npu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "device": cluster.device,
        "device_name": cluster.name,
        "dtype": cluster.precision,
        "peak_memory_bytes": int(cluster.join(Tensor([float(own)], ms.float32)).asnumpy().max()),
        "fast_paths": fast_paths,
        "versions": {name: version(name) for name in ("mindspore", "transformers", "datasets")},
    }
