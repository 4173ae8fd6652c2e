"""Giving every rank a folder from which Trainer can resume, whichever machines hold the files, and for any cards."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from ascend_recipes.base.console import UserError, count, say, size
from ascend_recipes.runs.folder import checkpoint, run_folder
from ascend_recipes.runs.folder.machines import Machines
from ascend_recipes.runs.folder.resuming import Resumed

# Given DeepSpeed's folder of shards, writes a universal checkpoint to another, which any number of cards can load.
Convert = Callable[[Path, Path], None]

FOLDER = ".resuming"  # in the run's, until the first step is over
_STATE = "trainer_state.json"


def stage(resumed: Resumed, machines: Machines, convert: Convert | None) -> Path:
    """Return this rank's folder to resume from. On one machine with the same cards, it is the checkpoint itself."""
    cards, saved_on = machines.peers.world_size, checkpoint.cards_of_the_shards(resumed.marker)
    needs_converting = saved_on not in (0, cards)
    if len(machines.keepers) == 1 and not needs_converting and not resumed.marker.get("elsewhere"):
        return resumed.path
    holders = resumed.holders
    if saved_on:  # DeepSpeed reads its own files
        holders = {name: keepers for name, keepers in holders.items() if not name.endswith(".safetensors")}
    target = machines.folder / FOLDER / resumed.path.name
    if needs_converting and convert:
        say(f"It was saved on {count(saved_on, 'card')}, so DeepSpeed converts it for {cards}. That takes a while.")
        _stage_converted(resumed, holders, machines, target, convert)
    else:
        _stage_own_files(resumed, holders, machines, target)
    if machines.is_another_keeper:
        _forget_the_best(target / _STATE)
    machines.peers.wait_for_everyone()
    return target


def clear(machines: Machines) -> None:
    if machines.is_keeper:
        shutil.rmtree(machines.folder / FOLDER, ignore_errors=True)


def _stage_own_files(resumed: Resumed, holders: dict[str, list[int]], machines: Machines, target: Path) -> None:
    wanted = [name for name in holders if checkpoint.rank_of_shard(name) in (None, *machines.own_ranks)]
    machines.bring(resumed.path, holders, wanted, target)
    if machines.is_keeper:
        for name in holders.keys() - wanted:  # DeepSpeed wants every shard to be there, and reads only its own
            (target / name).touch()


def _stage_converted(
    resumed: Resumed, holders: dict[str, list[int]], machines: Machines, target: Path, convert: Convert
) -> None:
    """Bring all files to the first machine, convert them there, and send the result to the others."""
    peers, gathered = machines.peers, target.with_name("gathered")
    peers.from_the_first(lambda: _require_room_to_convert(resumed, machines.folder))
    machines.bring(resumed.path, holders, holders if peers.rank == 0 else (), gathered)

    def on_the_first() -> list[str]:
        (shards,) = (path for path in gathered.iterdir() if path.is_dir())
        target.mkdir()
        convert(shards, target / shards.name)
        for path in filter(Path.is_file, list(gathered.iterdir())):
            path.rename(target / path.name)
        shutil.rmtree(gathered)
        return list(run_folder.sizes(target))

    converted = {name: [0] for name in peers.from_the_first(on_the_first)}
    machines.bring(target, converted, converted if peers.rank else (), target)


def _require_room_to_convert(resumed: Resumed, folder: Path) -> None:
    """Refuse a disk without room for the other machines' shards, the converter's fragments and its result."""
    here = sum(length for name, length in resumed.marker["files"].items() if checkpoint.rank_of_shard(name) is not None)
    elsewhere = sum(length for length, _ in resumed.marker.get("elsewhere", {}).values())
    needed, free = elsewhere + 2 * (here + elsewhere), shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"To convert {resumed.path} for another number of cards takes {size(needed)} for a while, and its disk has "
            f"{size(free)} free. Free some space, or resume on as many cards as before."
        )


def _forget_the_best(state_file: Path) -> None:
    """Take the best checkpoint out of a copy of Trainer's state. It would warn that this machine lacks that folder."""
    state = json.loads(state_file.read_bytes()) | {"best_model_checkpoint": None}
    state_file.unlink()  # it may be a link
    state_file.write_text(json.dumps(state), encoding="utf-8")
