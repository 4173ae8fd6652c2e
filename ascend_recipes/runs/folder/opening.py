"""Opening a run's output folder for training: lock it, check it, and find where to resume."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from transformers import TrainerCallback, TrainingArguments

from ascend_recipes.base import score_names
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.runs.folder import checkpoint, resuming, run_folder
from ascend_recipes.runs.folder.best_model import BestModel
from ascend_recipes.runs.folder.identity import RunIdentity


@dataclass(frozen=True)
class OpenFolder:
    resume_from: str | None  # the checkpoint to continue from, or None for a new run
    callbacks: list[TrainerCallback]  # which keep the checkpoints
    lock: IO[str] | None  # the first rank's; it lasts as long as this object
    checkpoints: resuming.Checkpoints  # the first of `callbacks`


def open_folder(
    args: TrainingArguments,
    identity: RunIdentity,
    samples: int,
    read_paths: list[Path],
    patience: int | None,
    total: Callable[[int], int],
) -> OpenFolder:
    """Open `args.output_dir` for a run on that many training samples. All ranks must call this.

    The run will never write over `read_paths`. `total` sums a number over the ranks.
    """
    folder = Path(args.output_dir)
    lock = run_folder.claim(folder, read_paths, checkpoint.FORMAT_VERSION) if args.should_save else None
    if args.world_size > 1 and args.save_strategy != "no":
        run_folder.require_shared(folder, args, total)
    best = BestModel(folder, patience, score_names.chosen(args.metric_for_best_model))
    checkpoints = resuming.Checkpoints(args, identity, best)
    callbacks = [checkpoints, best]  # a checkpoint is whole before it can be the best
    return OpenFolder(resuming.choose_checkpoint(args, identity, samples, total), callbacks, lock, checkpoints)


def paths_read(model: ModelSource, data: list[str], eval_data: list[str] | None, adapter: str | None) -> list[Path]:
    """Return what a run reads, and so must never write over."""
    names = [*data, *(eval_data or []), model.folder(), adapter]
    return [Path(name).expanduser().resolve() for name in names if name]
