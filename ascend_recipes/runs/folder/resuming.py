"""Choosing the checkpoint that a run continues from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from ascend_recipes.base.console import UserError, count, say, some
from ascend_recipes.data.batches.sampler import total_steps
from ascend_recipes.runs.folder import checkpoint, run_folder
from ascend_recipes.runs.folder.identity import RunIdentity, starting_from
from ascend_recipes.runs.folder.machines import Machines
from ascend_recipes.runs.folder.run_folder import ELSEWHERE


@dataclass(frozen=True)
class Resumed:
    """The checkpoint that a run continues from."""

    path: Path  # on this machine, which may have only a part of it, or nothing
    marker: dict[str, Any]
    holders: dict[str, list[int]]  # by each file's name, the keepers whose folders have it


def choose_checkpoint(
    args: TrainingArguments, identity: RunIdentity, in_an_epoch: int, machines: Machines
) -> Resumed | None:
    """Return the newest checkpoint that is whole on all machines, or None for a new run. All ranks must call this.

    `in_an_epoch` counts steps. Raises `UserError` rather than write over a finished run, or continue
    one that this command did not start.
    """
    machines.require_the_same_first()
    incomplete: dict[str, str] = {}  # by a checkpoint's name, what it lacks
    while found := machines.peers.from_the_first(lambda: _newest_undamaged(args, identity, in_an_epoch, incomplete)):
        path, marker = named_checkpoint(args) or machines.folder / found["name"], found["marker"]
        of_the_shards = machines.holders_of(path, marker.get("elsewhere", {}))
        if missing := [name for name, keepers in of_the_shards.items() if not keepers]:
            ranks = sorted({checkpoint.rank_of_shard(name) or 0 for name in missing})
            incomplete[found["name"]] = f"the shards of rank {some(ranks, 8)} are missing or damaged"
            continue
        for name, lack in incomplete.items():
            say(f"{name} is passed over: {lack}.")
        _say_continuing(machines.folder, path)
        return Resumed(path, marker, {name: [0] for name in marker["files"]} | of_the_shards)
    return None


def _newest_undamaged(
    args: TrainingArguments, identity: RunIdentity, in_an_epoch: int, incomplete: dict[str, str]
) -> dict[str, Any] | None:
    """On the first machine, describe the next checkpoint to try. A damaged one is set aside or, if named, refused."""
    named, whole = named_checkpoint(args), checkpoint.whole_in(Path(args.output_dir))
    whole = [path for path in whole if path.name not in incomplete]
    while True:
        if incomplete and (named or not any(map(checkpoint.can_be_resumed, whole))):
            _refuse_the_incomplete(named or Path(args.output_dir, next(iter(incomplete))), incomplete)
        if not (chosen := candidate(args, identity, in_an_epoch, whole)):
            return None
        if named and checkpoint.damaged_file(chosen):
            raise UserError(
                f"{chosen} is damaged: a file has changed since it was saved. Name another checkpoint, or leave out "
                "--resume_from_checkpoint."
            )
        if named or not checkpoint.set_aside_if_damaged(chosen):
            marker = checkpoint.read_marker(chosen)
            files = marker.get("files") or run_folder.sizes(chosen)  # version 1 did not list them
            return {"name": chosen.name, "marker": marker | {"files": files}}
        whole.remove(chosen)


def _refuse_the_incomplete(newest: Path, incomplete: dict[str, str]) -> None:
    raise UserError(
        f"{newest} can't be continued: {incomplete[newest.name]}. They were saved on another machine. Start that one "
        f"with the --output_dir that it had, or copy its {newest.name} into that of any machine of the run. Nothing "
        f"was changed. If they are lost, choose another --output_dir. {starting_from(newest)}"
    )


def _say_continuing(folder: Path, chosen: Path) -> None:
    replaced = " The finished run's result will be replaced at the end." if (folder / "summary.json").exists() else ""
    say(f"Continuing from {chosen}.{replaced}")
    if replaced and (folder / "evaluation").exists():
        say(f"{folder / 'evaluation'} is of the earlier result. Evaluate again afterwards.")


def named_checkpoint(args: TrainingArguments) -> Path | None:
    """Return the checkpoint that `--resume_from_checkpoint` names, if it names one."""
    wanted = args.resume_from_checkpoint
    return Path(wanted) if wanted and wanted.lower() != "true" else None


def resumed_folder(args: TrainingArguments) -> Path:
    """Return the folder of the run that this one would continue."""
    named = named_checkpoint(args)
    return named.parent if named else Path(args.output_dir)


def candidate(args: TrainingArguments, identity: RunIdentity, in_an_epoch: int, whole: list[Path]) -> Path | None:
    """Return the named checkpoint, or else the newest of `whole`, if this command may continue it."""
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    resumable = list(filter(checkpoint.can_be_resumed, whole))
    chosen = named_checkpoint(args) or (resumable[-1] if resumable else None)
    is_in_place = chosen is not None and chosen.resolve().parent == folder.resolve()
    steps = _steps(vars(args), in_an_epoch)

    summary = folder / "summary.json"
    if summary.exists():
        earlier_steps = _steps(json.loads(summary.read_bytes())["settings"], in_an_epoch) if is_in_place else 0
        if not (is_in_place and (wanted or steps > earlier_steps)):
            length = "--max_steps" if args.max_steps > 0 else "--num_train_epochs"
            other_way = f"raise {length} to train it further" if resumable else "delete it"
            raise UserError(f"{folder} already holds a finished run. {ELSEWHERE}, or {other_way}.")
    if (chosen and not checkpoint.can_be_resumed(chosen)) or (whole and not chosen):
        newest = chosen or whole[-1]
        raise UserError(
            f"{newest} holds only weights, so the run can't go on from it. {ELSEWHERE}. {starting_from(newest)}"
        )
    if whole and not is_in_place:
        raise UserError(f"{folder} holds the checkpoints of another run. {ELSEWHERE}.")
    if chosen is None:
        return None

    if not (marker := checkpoint.read_marker(chosen)):
        raise UserError(f"{chosen} is not a whole checkpoint. Name one that has {checkpoint.MARKER} and all its files.")
    recorded = marker["run"] | marker.get("further_settings", {})
    if checkpoint.cards_of_the_shards(marker) not in (0, args.world_size) and identity.settings["ZeRO stage"]:
        recorded["ZeRO stage"] = identity.settings["ZeRO stage"]  # other cards may need another, and it is converted
    identity.require_same(chosen, recorded)
    if checkpoint.step_of(chosen) > steps:
        raise UserError(f"{chosen} is past this command's {count(steps, 'step')}. {ELSEWHERE}, or ask for more.")
    return chosen


def _steps(settings: Mapping[str, Any], in_an_epoch: int) -> int:
    """Return the length of a run that has the `max_steps` and `num_train_epochs` of `settings`."""
    return total_steps(settings["max_steps"], settings["num_train_epochs"], in_an_epoch)
