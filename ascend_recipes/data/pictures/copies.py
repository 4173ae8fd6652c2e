"""Copies of kept pictures, in a run's folder or in a prepared one."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from ascend_recipes.base import private
from ascend_recipes.data.pictures import in_messages, store
from ascend_recipes.data.pictures.store import Stored

HELDOUT = "heldout_pictures"  # in a run's folder


def copy(names: Iterable[str], source: Path, folder: Path) -> None:
    """Copy the files of some kept pictures into a private folder, which then needs none of the user's own."""
    for name in names:
        if not (folder / name).exists():
            store.require_unchanged(source / name)
            private.make_folder(folder)
            shutil.copyfile(source / name, folder / f"{name}.tmp").replace(folder / name)


def with_copies_in(run_folder: Path, records: Iterable[str], source: Path) -> Iterator[str]:
    """Yield each record as a row in TRL's shape, whose pictures are copies in the run's folder."""

    def part_for(picture: Stored) -> dict[str, str]:
        copy([picture["digest"]], source, run_folder / HELDOUT)
        return {"type": "image", "image": f"{HELDOUT}/{picture['digest']}#page={picture['page'] + 1}"}

    for record in map(json.loads, records):
        if "messages" in record:
            record["messages"] = in_messages.as_parts(record["messages"], part_for)
        yield json.dumps(record, ensure_ascii=False)
