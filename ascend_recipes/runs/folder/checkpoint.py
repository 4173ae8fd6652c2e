"""A checkpoint on the disk: a folder that Trainer wrote, and our marker, which says that it is whole."""

import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ascend_recipes.base.console import UserError, say
from ascend_recipes.runs.folder import run_folder

FORMAT_VERSION = 3
MARKER = "complete.json"  # written last: Trainer saves in place, so a folder without it may be half-written
_FILES_AT_ONCE = 8  # that are read for their checksums; under ZeRO, each rank has written one
_NEVER_START_WITH_ZEROS = (".pt", ".pth", ".safetensors", ".json")
_SHARD = re.compile(r"zero_pp_rank_(\d+)_")  # in the name of a file that only that rank writes and reads
# What a run needs in order to go on, beside the weights.
_TRAINING_STATE = ("global_step*", "latest", "zero_to_*.py", "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*")

Listing = dict[str, list[int]]  # by a file's name, its size and its checksum


@dataclass(frozen=True)
class Kind:
    """How a checkpoint differs from one that has all of a run's state in its own folder."""

    elsewhere: Listing = field(default_factory=dict)  # the shards that other machines keep
    weights_only: bool = False
    may_be_reduced: bool = False  # to its weights, once a newer one is whole
    save_total_limit: str = ""  # if that was a number


def step_of(checkpoint: Path) -> int:
    """Return the N of `checkpoint-N`, or -1 for any other name."""
    number = checkpoint.name.removeprefix("checkpoint-")
    return int(number) if number.isdecimal() else -1


def read_marker(checkpoint: Path) -> dict[str, Any]:
    """Return the marker, or nothing unless the checkpoint is whole. Version 1 did not list its files.

    Only the files' sizes are compared, so this is quick. `damaged_file` reads them.
    """
    try:
        marker = json.loads((checkpoint / MARKER).read_bytes())
        if marker["format_version"] > FORMAT_VERSION:
            raise UserError(f"{checkpoint} was written by a newer Ascend Recipes. Upgrade to continue it.")
        intact = all((checkpoint / name).stat().st_size == n for name, n in marker.get("files", {}).items())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
    return marker if intact else {}


def write_marker(
    checkpoint: Path, run: dict[str, Any], further_settings: dict[str, Any], kind: Kind | None = None
) -> None:
    """Mark a checkpoint as whole, once all its files are on the disk.

    `run` and `further_settings` say which run it belongs to. Release 0.1 fails on a key of `run` that it does not know.
    """
    run_folder.require_written(checkpoint)
    files = {name: length for name, length in run_folder.sizes(checkpoint).items() if name != MARKER}
    marker = {
        "format_version": 2,
        "run": run,
        "further_settings": further_settings,
        "files": files,
        "crc32": _checksums(checkpoint, list(files)),
    }
    marker |= {name: value for name, value in vars(kind or Kind()).items() if value}
    _write(checkpoint, marker, after=[*checkpoint.rglob("*"), checkpoint.parent])


def _write(checkpoint: Path, marker: dict[str, Any], after: list[Path]) -> None:
    """Write the marker. It says version 3 only if a reader of version 2 would miss something in the folder."""
    if marker.get("elsewhere") or marker.get("weights_only") or marker["run"].get("ZeRO stage") == 2:
        marker = marker | {"format_version": FORMAT_VERSION}
    run_folder.write_last(checkpoint / MARKER, json.dumps(marker), after)


def can_be_resumed(checkpoint: Path) -> bool:
    return not read_marker(checkpoint).get("weights_only")


def reduce_to_weights(checkpoint: Path) -> None:
    """Remove a checkpoint's training state, if it was saved on that understanding. It stays a whole model."""
    marker = read_marker(checkpoint)
    if not marker.get("may_be_reduced"):
        return
    if not marker.get("weights_only"):  # the marker first, so that a kill leaves it whole
        state = {path.name for pattern in _TRAINING_STATE for path in checkpoint.glob(pattern)}
        kept = [name for name in marker["files"] if Path(name).parts[0] not in state]
        lists = {key: {name: marker[key][name] for name in kept} for key in ("files", "crc32")}
        _write(checkpoint, marker | lists | {"weights_only": True, "elsewhere": {}}, after=[])
    remove_training_state(checkpoint)


def remove_training_state(checkpoint: Path) -> None:
    for path in [path for pattern in _TRAINING_STATE for path in checkpoint.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def rank_of_shard(name: str) -> int | None:
    """Return the rank that a file of ZeRO's belongs to, or None for any other file."""
    found = _SHARD.search(name)
    return int(found[1]) if found else None


def cards_of_the_shards(marker: dict[str, Any]) -> int:
    """Return on how many cards a checkpoint was saved under ZeRO, or 0 if it has no shards."""
    names = [*marker.get("files", {}), *marker.get("elsewhere", {})]
    return len({rank_of_shard(name) for name in names} - {None})


def read_back_shards(checkpoint: Path, ranks: Collection[int]) -> Listing:
    """Wait until these ranks' shards are on the disk, and read them for their checksums."""
    shards = {name: length for name, length in run_folder.sizes(checkpoint).items() if rank_of_shard(name) in ranks}
    if not shards:
        return {}
    run_folder.require_written(checkpoint)
    for path in (*checkpoint.rglob("*"), checkpoint, checkpoint.parent):
        run_folder.flush(path)
    return {name: [shards[name], checksum] for name, checksum in _checksums(checkpoint, list(shards)).items()}


def intact_among(checkpoint: Path, files: Listing) -> list[str]:
    """Return those of the listed files that are in this folder, as they were saved."""
    here = run_folder.sizes(checkpoint)
    found = _checksums(checkpoint, [name for name, (length, _) in files.items() if here.get(name) == length])
    return [name for name, checksum in found.items() if checksum == files[name][1]]


def damaged_file(checkpoint: Path, prefix: str = "") -> str:
    """Return the name of a file that has changed since the checkpoint was marked, or nothing.

    It reads every file whose name starts with `prefix`. If the marker has no checksums, it sees only a file that starts
    with zeros, as one does that a power cut has emptied.
    """
    marker = read_marker(checkpoint)
    names = [name for name in marker.get("files", {}) if name.startswith(prefix)]
    try:
        if "crc32" not in marker:
            return next((name for name in names if _is_zeroed(checkpoint / name)), "")
        found = _checksums(checkpoint, names)
    except OSError as error:
        raise UserError(
            f"{checkpoint} can't be read: {error.strerror}. Check its disk and its permissions, or move it out of the "
            "folder to do without it."
        ) from None
    return next((name for name in names if found[name] != marker["crc32"].get(name)), "")


def _checksums(checkpoint: Path, names: list[str]) -> dict[str, int]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return dict(zip(names, pool.map(checksum_of, [checkpoint / name for name in names]), strict=True))


def checksum_of(path: Path, checksum: int = 0) -> int:
    """Return the file's CRC-32, continued from `checksum`. It finds accidents, and is quicker than a secure hash."""
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _is_zeroed(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix in _NEVER_START_WITH_ZEROS and file.read(8) == bytes(8)


def whole_in(folder: Path) -> list[Path]:
    """Return the whole checkpoints of a run's folder, oldest first."""
    whole = (path for path in folder.glob("checkpoint-*") if step_of(path) > 0 and read_marker(path))
    return sorted(whole, key=step_of)


def set_aside_all_but(folder: Path, last_step: int) -> None:
    """Rename each checkpoint that is not whole, or is past `last_step`, so that no run takes it for its own."""
    for path in filter(Path.is_dir, list(folder.glob("checkpoint-*"))):
        is_whole = bool(read_marker(path))
        if not (is_whole and 0 < step_of(path) <= last_step):
            set_aside(path, "does not lead up to where this run starts" if is_whole else "is not whole")


def set_aside_if_damaged(checkpoint: Path) -> bool:
    """Read the checkpoint's files, set it aside if one has changed, and return whether one has."""
    name = damaged_file(checkpoint)
    if name:
        set_aside(checkpoint, f"is not whole: its {name} has changed since it was saved")
    return bool(name)


def set_aside(checkpoint: Path, why: str) -> None:
    """Rename a checkpoint so that no run uses it, and say why."""
    aside = checkpoint.rename(tempfile.mkdtemp(prefix=f"set-aside-{checkpoint.name}-", dir=checkpoint.parent))
    say(f"{checkpoint} {why}. It is now {aside}, which you may delete.")


def remove_oldest(folder: Path, limit: int | None, best: str | None) -> None:
    """Remove checkpoints until `limit` are left. The best, the newest and the newest to resume from all stay."""
    whole = whole_in(folder)
    if not limit or len(whole) <= limit:
        return
    to_resume_from = list(filter(can_be_resumed, whole))[-1:]
    spare = [path for path in whole[:-1] if str(path) != best and path not in to_resume_from]
    for path in spare[: len(whole) - limit]:
        (path / MARKER).unlink()  # first, so that a half-removed one is never taken for whole
        shutil.rmtree(path)
