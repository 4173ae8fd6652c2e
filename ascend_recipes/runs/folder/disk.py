"""How much of the disk a run takes, and refusing one that would fill it."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ascend_recipes.base.console import UserError, count, size, some
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.runs.folder import checkpoint


@dataclass(frozen=True)
class SaveOptions:
    """What decides which files a run writes. Each field is the flag of that name."""

    save_strategy: str = "steps"
    save_total_limit: int | None = None
    trial: bool = False


class DiskUse(NamedTuple):
    result: int  # bytes
    checkpoint: int  # bytes of one
    at_once: int  # the most checkpoints that there are at any moment


def estimate(options: SaveOptions, trained: int, is_16_bit: bool, has_deepspeed: bool, has_heldout: bool) -> DiskUse:
    """Estimate the files of a run that trains that many weights."""
    width = 2 if has_deepspeed and is_16_bit else 4
    for_each_weight = width + 8  # and AdamW's two moments
    if has_deepspeed:
        for_each_weight += width + 4  # its own copy, and the fp32 masters
    kept = max(options.save_total_limit or 2, 2 if has_heldout else 1)  # the newest and the best always stay
    at_once = 0 if options.save_strategy == "no" else kept + 1  # an old one goes only once the new one is whole
    return DiskUse(0 if options.trial else trained * width, trained * for_each_weight, at_once)


def require_room(use: DiskUse, folder: Path | None, model: ModelSource, weights: int) -> None:
    """Refuse a run with no room for the rest of its download, of that many weights, or for its files in `folder`.

    `folder` is None on a rank that writes nothing there.
    """
    needs = {model.folder(): model.bytes_to_fetch(2 * weights)}
    remedy = (
        f"It holds up to {count(use.at_once, 'checkpoint')} of {size(use.checkpoint)}. Free some space, move "
        "--output_dir or the models' cache (HF_HOME, MODELSCOPE_CACHE), or pass --save_strategy no."
    )
    if folder:
        whole = checkpoint.whole_in(folder)
        still_to_write = max(use.at_once - len(whole), 1) if use.at_once else 0
        needs[folder] = use.result + use.checkpoint * still_to_write
        if unused := [path for path in folder.glob("*checkpoint-*") if path not in whole]:
            remedy += f" The run will not use {some(unused)}, which you may delete."
    by_disk = Counter[int]()  # the needs of folders on one disk add up
    for path, byte_count in needs.items():
        by_disk[path.stat().st_dev] += byte_count
    for path, byte_count in needs.items():
        needed = by_disk[path.stat().st_dev]
        if byte_count and needed > (free := shutil.disk_usage(path).free):
            raise UserError(
                f"The run needs about {size(needed)} on the disk of {path}, which has {size(free)} free. {remedy}"
            )
