"""A run's checkpoints over time: which one it continues from, and marking and rotating those that it saves."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ascend_recipes.base.console import UserError, count, say
from ascend_recipes.data.batches.sampler import StepSampler, samples_in_a_step, total_steps
from ascend_recipes.runs.folder import checkpoint
from ascend_recipes.runs.folder.best_model import BestModel
from ascend_recipes.runs.folder.identity import EDITS, RunIdentity, refuse_changes
from ascend_recipes.runs.folder.run_folder import ELSEWHERE

_TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "*.jinja")


def choose_checkpoint(
    args: TrainingArguments, identity: RunIdentity, samples: int, total: Callable[[int], int]
) -> str | None:
    """Return the checkpoint to continue from, or None for a new run. All ranks must call this.

    `samples` is the size of the training set, and `total` sums a number over the ranks. Raises `UserError` rather than
    write over a finished run, or continue one that this command did not start.
    """
    folder = Path(args.output_dir)
    whole = checkpoint.whole_in(folder)
    while chosen := candidate(args, identity, samples, whole):
        if not _is_damaged(args, chosen, total):
            break
        whole.remove(chosen)
    if chosen is None:
        return None
    replaced = " The finished run's result will be replaced at the end." if (folder / "summary.json").exists() else ""
    say(f"Continuing from {chosen}.{replaced}")
    if replaced and (folder / "evaluation").exists():
        say(f"{folder / 'evaluation'} is of the earlier result. Evaluate again afterwards.")
    return str(chosen)


def _is_damaged(args: TrainingArguments, chosen: Path, total: Callable[[int], int]) -> bool:
    """Whether a file of the checkpoint has changed. Only the first rank reads them, and it tells the others.

    A damaged checkpoint is set aside or, if the command names it, refused.
    """
    has_others = args.world_size > 1
    if has_others:
        total(0)  # every rank has read the marker, so the checkpoint may now be renamed
    if named_checkpoint(args):
        is_damaged = args.should_save and bool(checkpoint.damaged_file(chosen))
    else:
        is_damaged = args.should_save and checkpoint.set_aside_if_damaged(chosen)
    if has_others:
        is_damaged = bool(total(int(is_damaged)))
    if is_damaged and named_checkpoint(args):
        raise UserError(
            f"{chosen} is damaged: a file has changed since it was saved. Name another checkpoint, or leave out "
            "--resume_from_checkpoint."
        )
    return is_damaged


def named_checkpoint(args: TrainingArguments) -> Path | None:
    """Return the checkpoint that `--resume_from_checkpoint` names, if it names one."""
    wanted = args.resume_from_checkpoint
    return Path(wanted) if wanted and wanted.lower() != "true" else None


def resumed_folder(args: TrainingArguments) -> Path:
    """Return the folder of the run that this one would continue."""
    named = named_checkpoint(args)
    return named.parent if named else Path(args.output_dir)


def candidate(args: TrainingArguments, identity: RunIdentity, samples: int, whole: list[Path]) -> Path | None:
    """Return the named checkpoint, or else the newest of `whole`, if this command may continue it."""
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    chosen = named_checkpoint(args) or (whole[-1] if whole else None)
    is_in_place = chosen is not None and chosen.resolve().parent == folder.resolve()
    steps = _steps(vars(args), args, samples)

    summary = folder / "summary.json"
    if summary.exists():
        earlier_steps = _steps(json.loads(summary.read_bytes())["settings"], args, samples) if is_in_place else 0
        if not (is_in_place and (wanted or steps > earlier_steps)):
            length = "--max_steps" if args.max_steps > 0 else "--num_train_epochs"
            other_way = f"raise {length} to train it further" if whole else "delete it"
            raise UserError(f"{folder} already holds a finished run. {ELSEWHERE}, or {other_way}.")
    if whole and not is_in_place:
        raise UserError(f"{folder} holds the checkpoints of another run. {ELSEWHERE}.")
    if chosen is None:
        return None

    if not (marker := checkpoint.read_marker(chosen)):
        raise UserError(f"{chosen} is not a whole checkpoint. Name one that has {checkpoint.MARKER} and all its files.")
    identity.require_same(chosen, marker["run"] | marker.get("further_settings", {}))
    if checkpoint.step_of(chosen) > steps:
        raise UserError(f"{chosen} is past this command's {count(steps, 'step')}. {ELSEWHERE}, or ask for more.")
    return chosen


def _steps(settings: Mapping[str, Any], args: TrainingArguments, samples: int) -> int:
    """Return the length of a run that has the `max_steps` and `num_train_epochs` of `settings`."""
    epoch = StepSampler(samples, samples_in_a_step(args, args.world_size), drop_last=args.dataloader_drop_last)
    return total_steps(settings["max_steps"], settings["num_train_epochs"], len(epoch))


class Checkpoints(TrainerCallback):
    """Marks each checkpoint as whole once every rank has written its part, and only then removes old ones."""

    def __init__(self, args: TrainingArguments, identity: RunIdentity, best: BestModel) -> None:
        self._folder, self._limit = Path(args.output_dir), args.save_total_limit
        self._identity, self._best = identity, best
        self._further_settings = identity.further_settings

    def record_edits(self, edits: dict[str, Any], resumed: str | None) -> None:
        """Have each checkpoint record what the script has changed. Refuse a `resumed` one that has other edits."""
        self._further_settings = self._identity.further_settings | {EDITS: edits}
        if resumed:
            earlier = checkpoint.read_marker(Path(resumed)).get("further_settings", {}).get(EDITS, edits)
            refuse_changes(Path(resumed), [name for name in earlier | edits if earlier.get(name) != edits.get(name)])

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Only now have the weights come, perhaps from another hub than the config did.
        self._run, self._base = self._identity.describe(), self._identity.model.folder()
        args.save_total_limit = None  # Trainer would remove an old checkpoint before the new one is whole
        args.distributed_state.wait_for_everyone()  # every rank has chosen its checkpoint, and has read its part
        if args.should_save:
            (self._folder / "summary.json").unlink(missing_ok=True)  # the run is unfinished again
            checkpoint.set_aside_all_but(self._folder, state.global_step)
        args.distributed_state.wait_for_everyone()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        args.distributed_state.wait_for_everyone()  # each rank writes its own part
        if args.should_save:
            saved = self._folder / f"checkpoint-{state.global_step}"
            if (saved / "config.json").exists():  # a whole model, which a tokenizer makes fit to be a --model
                self._copy_tokenizer(saved)
            checkpoint.write_marker(saved, self._run, self._further_settings)
            checkpoint.remove_oldest(self._folder, self._limit, self._best.update(state))
        args.distributed_state.wait_for_everyone()

    def _copy_tokenizer(self, saved: Path) -> None:
        for pattern in _TOKENIZER_FILES:
            for path in filter(Path.is_file, self._base.glob(pattern)):
                shutil.copyfile(path, saved / path.name)
