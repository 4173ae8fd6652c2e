"""How much of the disk a run takes, and refusing one that would fill it."""

import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from ascend_recipes.base.console import UserError, count, size, some
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.runs.folder import checkpoint, run_folder
from ascend_recipes.runs.options.automatic import AUTO


@dataclass(frozen=True)
class SaveOptions:
    """What decides which files a run writes. Each field is the flag of that name."""

    save_strategy: str = "steps"
    save_total_limit: int | str | None = None
    trial: bool = False
    save_only_model: bool = False

    @property
    def keeps_one_state(self) -> bool:
        """Whether only the newest checkpoint has the optimizer's state, and the best one just its weights."""
        return self.save_total_limit == AUTO

    @property
    def limit(self) -> int | None:
        return 1 if isinstance(self.save_total_limit, str) else self.save_total_limit


@dataclass(frozen=True)
class DiskUse:
    """The files of a run, in bytes."""

    result: int
    weights: int  # in one checkpoint
    state: int  # of the optimizer, in one checkpoint
    at_once: int  # the most checkpoints that there are at any moment
    with_state: int  # how many of those have the state
    is_sharded: bool = False

    @property
    def checkpoints(self) -> int:
        return self.at_once * self.weights + self.with_state * self.state

    def on_a_machine(self, share_of_the_ranks: float, is_the_first: bool) -> "DiskUse":
        """Return the part of one machine's own folder. Another than the first needs room for what it is sent."""
        if self.is_sharded:
            own = replace(self, state=int(self.state * share_of_the_ranks))
            return own if is_the_first else replace(own, result=0, weights=0)
        return self if is_the_first else replace(self, result=0, at_once=min(self.at_once, 1), with_state=1)


def estimate(options: SaveOptions, trained: int, is_16_bit: bool, zero_stage: int | None, has_heldout: bool) -> DiskUse:
    """Estimate the files of a run that trains that many weights. `zero_stage` is None without DeepSpeed."""
    width = 2 if zero_stage is not None and is_16_bit else 4
    state = 8  # AdamW's two moments
    if zero_stage is not None:
        state += 4 if zero_stage >= 2 else 4 + width  # the fp32 masters and, in the lower stages, its own copy
    kept = max(options.limit or 2, 2 if has_heldout else 1)  # the newest and the best always stay
    at_once = 0 if options.save_strategy == "no" else kept + 1  # an old one goes only once the new one is whole
    with_state = min(at_once, 2) if options.keeps_one_state else at_once
    result = 0 if options.trial else trained * width
    state = 0 if options.save_only_model else trained * state
    return DiskUse(result, trained * width, state, at_once, with_state, is_sharded=bool(zero_stage))


def require_room(use: DiskUse, folder: Path | None, model: ModelSource, weights: int) -> None:
    """Refuse a run with no room for the rest of its download, of that many weights, or for its files in `folder`.

    `folder` is None on a rank that writes nothing there.
    """
    needs = {model.folder(): model.bytes_to_fetch(2 * weights)}
    remedy = (
        f"It holds up to {count(use.at_once, 'checkpoint')}, of {size(use.checkpoints)} in all. Free some space, move "
        "--output_dir or the models' cache (HF_HOME, MODELSCOPE_CACHE), or pass --save_only_model or "
        "--save_strategy no, with which the run can't be resumed."
    )
    if folder:
        whole = checkpoint.whole_in(folder)
        # On another machine than the first, each is only a part. Nothing there has a marker.
        in_use = whole if use.result or whole else list(folder.glob("checkpoint-*"))
        written = sum(sum(run_folder.sizes(path).values()) for path in in_use)
        next_one = use.weights + use.state if use.at_once else 0
        needs[folder] = use.result + max(use.checkpoints - written, next_one)
        if unused := [path for path in folder.glob("*checkpoint-*") if path not in in_use]:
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
