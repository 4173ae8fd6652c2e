"""Opening a run's output folder for training: lock it, check it, and find where to resume."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from transformers import TrainerCallback, TrainingArguments

from ascend_recipes.base import score_names
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.base.ranks import this_machine
from ascend_recipes.runs.folder import checkpoint, disk, resuming, run_folder, staging
from ascend_recipes.runs.folder.best_model import BestModel
from ascend_recipes.runs.folder.disk import DiskUse, SaveOptions
from ascend_recipes.runs.folder.identity import RunIdentity
from ascend_recipes.runs.folder.machines import Machines
from ascend_recipes.runs.folder.peers import Peers
from ascend_recipes.runs.folder.saving import Checkpoints


@dataclass(frozen=True)
class OpenFolder:
    resume_from: str | None  # this rank's folder to continue from, or None for a new run
    callbacks: list[TrainerCallback]  # which keep the checkpoints
    lock: IO[str] | None  # of the rank that looks after the folder; it lasts as long as this object
    checkpoints: Checkpoints  # the first of `callbacks`
    machines: Machines

    def require_room(self, use: DiskUse, model: ModelSource, weights: int) -> None:
        """Stop every rank if a machine lacks the disk for its files, or for a download of that many weights."""
        machines, peers = self.machines, self.machines.peers
        own = use.on_a_machine(len(machines.own_ranks) / peers.world_size, is_the_first=peers.rank == 0)
        _on_each_keeper(machines, lambda: disk.require_room(own, machines.folder, model, weights))
        if not machines.is_keeper:
            disk.require_room(own, None, model, weights)


def open_folder(
    args: TrainingArguments,
    options: SaveOptions,
    identity: RunIdentity,
    in_an_epoch: int,
    read_paths: list[Path],
    patience: int | None,
    peers: Peers,
    convert: staging.Convert | None = None,
) -> OpenFolder:
    """Open `args.output_dir` for a run with that many steps in an epoch. All ranks must call this.

    The run will never write over `read_paths`.
    """
    folder, locks = Path(args.output_dir), list[IO[str]]()

    def claim() -> None:
        if not locks:
            locks.append(run_folder.claim(folder, read_paths, checkpoint.FORMAT_VERSION))

    peers.from_the_first(claim)
    machines = Machines.find(folder, peers, args.local_process_index)
    _on_each_keeper(machines, claim)
    if len(machines.keepers) > 1:
        say("The machines share no output folder. Machine 0 holds the checkpoints and the result.")
    staging.clear(machines)
    resumed = resuming.choose_checkpoint(args, identity, in_an_epoch, machines)
    resume_from = str(staging.stage(resumed, machines, convert)) if resumed else None
    best = BestModel(folder, patience, score_names.chosen(args.metric_for_best_model), peers)
    checkpoints = Checkpoints(options, identity, best, machines, resumed)
    callbacks = [checkpoints, best]  # a checkpoint is whole before it can be the best
    return OpenFolder(resume_from, callbacks, locks[0] if locks else None, checkpoints, machines)


def _on_each_keeper(machines: Machines, check: Callable[[], None]) -> None:
    """Make a check in each folder. A refusal stops every rank and, if there are several folders, names the machine."""

    def naming_the_machine() -> None:
        try:
            check()
        except UserError as error:
            raise UserError(f"On {this_machine()}: {error}") from None

    for keeper in machines.keepers:
        machines.peers.from_rank(keeper, naming_the_machine if len(machines.keepers) > 1 else check)


def paths_read(model: ModelSource, data: list[str], eval_data: list[str] | None, adapter: str | None) -> list[Path]:
    """Return what a run reads, and so must never write over."""
    names = [*data, *(eval_data or []), model.folder(), adapter]
    return [Path(name).expanduser().resolve() for name in names if name]
