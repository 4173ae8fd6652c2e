"""Continuing an interrupted run from its newest whole checkpoint, and never writing over a finished one."""

import json
import math
import os
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from common.console import UserError, say
from common.data import Data

FORMAT_VERSION = 1
MARKER = "complete.json"  # written last: Trainer saves in place, so a folder without it may be half-written


class Guard(TrainerCallback):
    """`resume_from` is the checkpoint to continue from, or None for a new run."""

    def __init__(self, flags: Namespace, args: TrainingArguments, data: Data) -> None:
        self._folder = Path(args.output_dir)
        targets = getattr(flags, "lora_targets", None)
        self._run = {
            "model": Path(flags.model).name,
            "data": data.fingerprint(),
            "step size": args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
            "number of processes": args.world_size,
            "seed": [args.seed, args.data_seed],
            "LoRA shape": [getattr(flags, name, None) for name in ("lora_rank", "lora_alpha")]
            + [sorted(targets) if isinstance(targets, list) else targets],
        }
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"{self._folder} can't be made: {error.strerror}. Choose another --output_dir.") from None
        if not os.access(self._folder, os.W_OK):
            raise UserError(f"{self._folder} can't be written to. Choose another --output_dir.")
        for name in flags.data + (flags.eval_data or []):
            if Path(name).resolve() in (self._folder.resolve() / file for file in ("heldout.jsonl", "rejected.jsonl")):
                raise UserError(f"The run would write over {name}. Choose another --output_dir.")
        self.resume_from = self._choose(args.resume_from_checkpoint)

    def _choose(self, wanted: str | None) -> str | None:
        finished = any((self._folder / name).exists() for name in ("summary.json", "config.json"))
        whole = sorted((marker.parent for marker in self._folder.glob(f"checkpoint-*/{MARKER}")), key=_step)
        if not wanted and (finished or (not whole and (self._folder / "adapter_config.json").exists())):
            raise UserError(
                f"{self._folder} already holds a finished run or a model. Choose another --output_dir, or delete it."
            )
        if not wanted and not whole:
            return None
        checkpoint = whole[-1] if whole and (wanted or "true").lower() == "true" else Path(wanted or "")
        try:
            marker = json.loads((checkpoint / MARKER).read_bytes())
        except (OSError, ValueError):
            raise UserError(
                f"{checkpoint} is not a whole checkpoint. Name a checkpoint-N folder that has {MARKER}."
            ) from None
        if marker["format_version"] > FORMAT_VERSION:
            raise UserError(f"{checkpoint} was written by a newer Ascend Recipes. Upgrade to continue it.")
        if changed := [name for name, value in marker["run"].items() if self._run[name] != value]:
            raise UserError(
                f"{checkpoint} belongs to a run with another {' and '.join(changed)}. Repeat that run's command to "
                "continue it, or choose another --output_dir."
            )
        say(f"Continuing from {checkpoint}.")
        return str(checkpoint)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Checkpoints past this point would be mistaken for this run's, or make rotation remove a whole one."""
        for folder in self._folder.glob("checkpoint-*") if args.should_save else ():
            if _step(folder) > state.global_step:
                aside = folder.with_name(f"set-aside-{folder.name}")
                shutil.rmtree(aside, ignore_errors=True)
                folder.rename(aside)
                say(f"{folder} is unfinished, or later than where this run starts. It is now {aside}.")

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        # Under fp16 an infinite gradient is routine: the scaler skips that step.
        for name in ("loss", "eval_loss") if args.fp16 else ("loss", "eval_loss", "grad_norm"):
            if not math.isfinite(logs.get(name, 0)):
                remedy = "Use --dtype bf16 or fp32" if args.fp16 else "Lower --learning_rate"
                raise UserError(f"At step {state.global_step}, {name} is {logs[name]}, so the run stops. {remedy}.")

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        args.distributed_state.wait_for_everyone()  # each rank writes its own random state
        if args.should_save:
            marker = self._folder / f"checkpoint-{state.global_step}" / MARKER
            draft = marker.with_suffix(".tmp")
            draft.write_text(json.dumps({"format_version": FORMAT_VERSION, "run": self._run}), encoding="utf-8")
            draft.replace(marker)


def _step(folder: Path) -> int:
    number = folder.name.removeprefix("checkpoint-")
    return int(number) if number.isdecimal() else -1
