"""Continuing an interrupted run from its newest whole checkpoint, and never writing over a finished one."""

import json
import math
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from common.console import UserError, say, some
from common.data import Data
from common.sources import RUN_MARKER

FORMAT_VERSION = 1
MARKER = "complete.json"  # written last: Trainer saves in place, so a folder without it may be half-written

_WRITTEN = """README.md config.json adapter_* tokenizer* summary.json metrics.jsonl heldout.jsonl rejected.jsonl
    loss.png checkpoint-*"""
_FIXED = """learning_rate lr_scheduler_type warmup_steps optim weight_decay adam_beta1 adam_beta2 adam_epsilon seed
    data_seed train_sampling_strategy dataloader_drop_last bf16 fp16 world_size"""
_ELSEWHERE = "Choose another --output_dir"


class Guard(TrainerCallback):
    """`resume_from` is the checkpoint to continue from, or None for a new run."""

    def __init__(self, flags: Namespace, args: TrainingArguments, data: Data) -> None:
        self._folder = Path(args.output_dir)
        # A checkpoint would overrule a change to these, or no longer fit.
        self._run = {
            "model": Path(flags.model).name,
            "data": data.fingerprint(),
            "step size": args.per_device_train_batch_size * args.gradient_accumulation_steps,
            **{name: getattr(flags, name, None) for name in ("lora_rank", "lora_alpha", "lora_targets")},
            **{name: getattr(args, name) for name in _FIXED.split()},
        }
        self.resume_from = self._choose(args.resume_from_checkpoint)
        self._claim_folder([Path(name).expanduser().resolve() for name in flags.data + (flags.eval_data or [])])

    def _choose(self, wanted: str | None) -> str | None:
        whole = sorted((marker.parent for marker in self._folder.glob(f"checkpoint-*/{MARKER}")), key=_step)
        checkpoint = Path(wanted) if wanted and wanted.lower() != "true" else whole[-1] if whole else None
        in_place = checkpoint is not None and checkpoint.resolve().parent == self._folder.resolve()
        if (self._folder / "summary.json").exists() and not (wanted and in_place):
            raise UserError(f"{self._folder} already holds a finished run. {_ELSEWHERE}, or delete it.")
        if whole and not in_place:
            raise UserError(f"{self._folder} holds the checkpoints of another run. {_ELSEWHERE}.")
        if checkpoint is None:
            return None
        try:
            marker = json.loads((checkpoint / MARKER).read_bytes())
        except (OSError, ValueError):
            raise UserError(f"{checkpoint} is not a whole checkpoint. Name one that has {MARKER}.") from None
        if marker["format_version"] > FORMAT_VERSION:
            raise UserError(f"{checkpoint} was written by a newer Ascend Recipes. Upgrade to continue it.")
        if changed := some(name for name, value in marker["run"].items() if self._run[name] != value):
            raise UserError(f"{checkpoint} is of a run with another {changed}. {_ELSEWHERE}, or repeat its command.")
        say(f"Continuing from {checkpoint}.")
        return str(checkpoint)

    def _claim_folder(self, inputs: list[Path]) -> None:
        folder, ours = self._folder, (self._folder / RUN_MARKER).exists()
        written = [path.resolve() for pattern in _WRITTEN.split() for path in folder.glob(pattern)]
        at_risk = [path for path in inputs if path in (folder.resolve(), *written)] + written * (not ours)
        if at_risk:
            raise UserError(f"The run would write into or over {at_risk[0]}. {_ELSEWHERE}.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / RUN_MARKER).write_text(json.dumps({"format_version": FORMAT_VERSION}), encoding="utf-8")
        except OSError as error:
            raise UserError(f"{folder} can't be written to: {error.strerror}. {_ELSEWHERE}.") from None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Rotation would remove a copy such as checkpoint-best, or a whole checkpoint to keep a later, broken one."""
        if not args.should_save:
            return
        (self._folder / "summary.json").unlink(missing_ok=True)  # the run is unfinished again
        for folder in filter(Path.is_dir, list(self._folder.glob("checkpoint-*"))):
            if not 0 < _step(folder) <= state.global_step:
                aside = folder.rename(tempfile.mkdtemp(prefix=f"set-aside-{folder.name}-", dir=self._folder))
                say(f"{folder} does not lead up to where this run starts. It is now {aside}.")

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        # Under fp16 an infinite gradient is routine: the scaler skips that step.
        for name in ("loss", "eval_loss") if args.fp16 else ("loss", "eval_loss", "grad_norm"):
            if not math.isfinite(logs.get(name, 0)):
                remedy = "--dtype bf16 or fp32" if args.fp16 else "a lower --learning_rate"
                raise UserError(f"At step {state.global_step}, {name} is {logs[name]}. {_ELSEWHERE}, and {remedy}.")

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
