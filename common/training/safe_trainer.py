"""transformers' Trainer, made to survive: bad numbers are skipped, a signal saves, and a resume is exact."""

import atexit
import contextlib
import functools
import math
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import PeftModel
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerState, TrainingArguments
from transformers.integrations import TensorBoardCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput

from ascend_recipes.base import upstream
from ascend_recipes.base.signals import StopRequest, say_stopped
from ascend_recipes.devices import collectives, roll_call, zero_checkpoints
from ascend_recipes.models import saved_weights
from ascend_recipes.runs.folder import best_model, checkpoint
from ascend_recipes.runs.folder.peers import Peers
from ascend_recipes.runs.watching.bad_steps import Skips
from ascend_recipes.runs.watching.progress import Meter
from ascend_recipes.runs.watching.stalls import Stage, StallWatch

PRIVATE_OVERRIDES = (
    "_load_optimizer_and_scheduler",
    "_run_epoch",
    "_get_grad_norm",
    "_maybe_log_save_evaluate",
    "_save_checkpoint",
    "_load_from_checkpoint",
    "_load_best_model",
)


def require_private_methods() -> None:
    """Raise unless Trainer has each private method that we override. After a rename, ours would never be called."""
    upstream.require(Trainer, *PRIVATE_OVERRIDES)


def peers_of(args: TrainingArguments) -> Peers:
    total = functools.partial(collectives.total, device=args.device)
    broadcast = functools.partial(collectives.broadcast, device=args.device)
    return Peers(args.process_index, args.world_size, total, broadcast)


class SafeTrainer(Trainer):
    def __init__(self, *, args: TrainingArguments, **kwargs: Any) -> None:
        require_private_methods()
        # Under DeepSpeed, Trainer refuses to go back to weights alone, which `_load_best_model` can.
        with upstream.replaced(args, "save_only_model", False):
            super().__init__(args=args, **kwargs)
        others = roll_call.RollCall(args.device) if args.world_size > 1 else None
        self._stalls = StallWatch(args.ddp_timeout, self.activity, others.exchange if others else None)
        self.add_callback(self._stalls)
        self.meter, self.skips, self._stop = Meter(), Skips(), StopRequest()
        self._agreed_signal, self._saved_step, self._save_is_due = 0, 0, False
        self._is_finite: bool | None = None
        self.add_callback(self.meter)

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: Any) -> TrainOutput:
        self._agreed_signal = self._saved_step = 0
        if isinstance(resume_from_checkpoint, str):
            if self.is_deepspeed_enabled:
                zero_checkpoints.enable_universal_if_converted(
                    Path(resume_from_checkpoint), self.accelerator.state.deepspeed_plugin
                )
            self._continue_tensorboard(Path(resume_from_checkpoint))
            self._resolve_fractional_steps(Path(resume_from_checkpoint, TRAINER_STATE_NAME))
        listening = contextlib.nullcontext() if self.args.save_strategy == "no" else self._stop.listening()
        with listening, self._stalls.watching(), zero_checkpoints.restoring_the_weights():
            return super().train(resume_from_checkpoint, **kwargs)

    def activity(self) -> str:
        """Return which of the user's own code is running, for the notice of a stall. Another thread calls it."""
        return ""

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        self._stalls.begin(Stage.EVALUATION)
        return super().evaluate(*args, **kwargs)

    def end(self) -> None:
        """Leave the process group in step with the other ranks, all of which must call this."""
        if dist.is_initialized() and self.args.world_size > 1:
            self.accelerator.wait_for_everyone()
            # Keep the group until exit. Were DDP its last owner, it would join gloo's threads while it holds the GIL,
            # which they may need to free a tensor: the finished run would hang.
            atexit.register([dist.group.WORLD].clear)
        super().end()

    def _continue_tensorboard(self, resumed: Path) -> None:
        """Go on in the earlier TensorBoard folder, with the steps after the checkpoint struck out."""
        earlier, step = sorted(Path(self.args.output_dir).glob("runs/*/")), resumed.name.rpartition("-")[2]
        for board in self.callback_handler.callbacks:
            if isinstance(board, TensorBoardCallback) and earlier and step.isdecimal() and self.args.should_save:
                board.tb_writer = board._SummaryWriter(str(earlier[-1]), purge_step=int(step) + 1)

    def _resolve_fractional_steps(self, state_file: Path) -> None:
        """Convert fractions such as --save_steps 0.1 to step counts, or Trainer would warn of a changed flag."""
        saved = TrainerState.load_from_json(str(state_file)) if state_file.is_file() else TrainerState()
        for name in ("logging_steps", "eval_steps", "save_steps"):
            if 0 < (share := getattr(self.args, name) or 0) < 1 and saved.max_steps:
                setattr(self.args, name, math.ceil(share * saved.max_steps))

    def _load_optimizer_and_scheduler(self, resumed: str | None) -> None:
        """Load both, then take the rate from today's schedule: a finished run that is made longer saved a zero."""
        super()._load_optimizer_and_scheduler(resumed)
        schedule = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        if resumed and isinstance(schedule, LambdaLR):
            schedule.last_epoch -= 1
            schedule.step()

    def _run_epoch(self, **kwargs: Any) -> None:
        # Resumed from the last step's checkpoint, the stock loop would take one step too many.
        if self.state.global_step < self.state.max_steps and not self.control.should_training_stop:
            super()._run_epoch(**kwargs)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float:
        """Read the norm, and whether any rank must stop. It is a step's only read from the device."""
        norm = super()._get_grad_norm(model, grad_norm)
        stop = collectives.all_reduce(torch.full((), float(self._stop.signal), device=self.args.device), maximum=True)
        if self.is_deepspeed_enabled:  # it has checked, and has made or skipped the update already
            norm, signal = math.nan if self.accelerator.optimizer_step_was_skipped else norm, stop.item()
        else:
            norm, signal = torch.stack([norm.float(), stop]).tolist()
            if not math.isfinite(norm) and not self.accelerator.scaler:  # a scaler skips the update by itself
                model.zero_grad()
        self._agreed_signal, self._is_finite = int(signal), math.isfinite(norm)
        return norm

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kw: Any
    ) -> None:
        """After a step: count it if it was skipped, and save and exit if a signal has come."""
        control = self.control
        if self._is_finite is not None:  # the end of a step, and not of an epoch
            skipped, self._is_finite = not self._is_finite or self.accelerator.optimizer_step_was_skipped, None
            self.skips.note(skipped, self.args, self.state.global_step)
            self.meter.add({"skipped_steps": int(skipped)})
        waits = self.skips.delays_saving(self.args)
        due = control.should_save or self._save_is_due
        control.should_save, self._save_is_due = due and not waits, bool(due and waits)
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kw)
        self.skips.require_passing(self.args, self.state)
        if self._agreed_signal and not self.control.should_training_stop:
            self.save_checkpoint_now()
            self.callback_handler.on_train_end(self.args, self.state, self.control)
            say_stopped(self.state.global_step, can_go_on=not self.args.save_only_model)
            self.end()
            sys.exit(128 + self._agreed_signal)

    def save_checkpoint_now(self) -> None:
        """Save a checkpoint of the last finished step, unless there is one. All ranks must call this."""
        saved = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        if not peers_of(self.args).from_the_first(lambda: bool(checkpoint.read_marker(saved))):
            self._save_checkpoint(self.model_wrapped, None)
            self.callback_handler.on_save(self.args, self.state, self.control)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._saved_step == self.state.global_step:  # writing over it in place would put a whole one at risk
            return
        self._stalls.begin(Stage.CHECKPOINT)
        try:
            with zero_checkpoints.without_a_copy_of_the_weights(self.deepspeed):
                super()._save_checkpoint(model, trial)
        except Exception:  # most often a full disk, which needs the room back
            shutil.rmtree(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}"), ignore_errors=True)
            raise
        self._saved_step = self.state.global_step

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the weights. Below ZeRO-3, the stock method copies the whole model to the host on every rank."""
        if not self.is_deepspeed_enabled or self.args.deepspeed_plugin.zero_stage == 3:
            super().save_model(output_dir, _internal_call)
        elif isinstance(self.model, PeftModel):
            self._save(output_dir)
        elif self.args.should_save:
            super().save_model(output_dir, _internal_call)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        saved_weights.load(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._stalls.begin(Stage.DELIVERY)
        if best := best_model.announce_delivery(self.args, self.state, peers_of(self.args)):
            saved_weights.load_from_the_first_rank(self.model, best, self.deepspeed)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self.is_in_train:
            self._tr_loss.zero_()  # Trainer subtracts it from itself, which would keep a NaN for ever
        super().log(logs, start_time)
