"""The file that a tool writes at the end of a long job. It replaces nothing that the user has not given up."""

import os
import shutil
from collections.abc import Collection
from itertools import count
from pathlib import Path

from ascend_recipes.base.console import UserError
from ascend_recipes.runs.folder import run_folder


class OutputFile:
    """The path of --output, which is checked when the job starts, and again when it ends."""

    def __init__(self, path: Path, suffixes: Collection[str], inputs: list[Path], may_replace: bool) -> None:
        self.path = path = path.expanduser()
        self.suffix = path.suffix.lower()
        if self.suffix not in suffixes or path.is_dir():
            raise UserError(f"--output {path} must be a file whose name ends in {', '.join(suffixes)}.")
        if path.exists() and any(path.samefile(one) for one in inputs):
            raise UserError(f"--output {path} is an input, which is never written over. Give another name.")
        if os.path.lexists(path) and not may_replace:
            raise UserError(f"{path} exists, and may hold someone's corrections. Give another name, or --overwrite.")
        self._at_the_start = _state_of(path)

    def deliver(self, draft: Path) -> Path:
        """Move the finished draft to the output or, if someone has written there meanwhile, to a free name beside it.

        Return where it is. --overwrite gives up only the file that was there at the start, as it was then.
        """
        run_folder.flush(draft)
        if self._at_the_start and _state_of(self.path) == self._at_the_start:
            if self.path.is_file():
                shutil.copymode(self.path, draft)  # a file that the user has made private stays so
            return draft.replace(self.path)
        target, numbers = self.path, count(2)
        while True:
            try:
                target.touch(exist_ok=False)  # takes the name in one step, even on a disk without hard links
            except FileExistsError:
                target = self.path.with_stem(f"{self.path.stem}-{next(numbers)}")
            else:
                return draft.replace(target)

    def require_delivered_as_asked(self, written: Path) -> None:
        """End with an error if the result is not at --output, so that no script goes on with the other file."""
        if written != self.path:
            raise UserError(
                f"Someone wrote {self.path} while this command ran, so that file was left as it is. The whole result "
                f"is in {written}."
            )


def _state_of(path: Path) -> tuple[int, int, int] | None:
    """Return what changes when a file is written or replaced, or None if there is no file."""
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns
