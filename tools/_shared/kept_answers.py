"""The output file of a tool that asks a model, and the answers that it keeps until that file is written."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from common.base.console import UserError, count, first_line, say
from common.generation.journal import Journal


def check_output(out: Path, suffixes: Collection[str], inputs: list[Path], may_replace: bool) -> None:
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise UserError(f"--output {out} must be a file whose name ends in {', '.join(suffixes)}.")
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise UserError(f"--output {out} is an input, which is never written over. Give another name.")
    if os.path.lexists(out) and not may_replace:
        raise UserError(f"{out} exists, and may hold someone's corrections. Give another name, or --overwrite.")


@contextlib.contextmanager
def scratch_beside(out: Path) -> Iterator[Path]:
    """Yield a hidden folder for the answers so far, locked. It stays if the block fails with answers in it."""
    scratch = out.with_name(f".{out.name}.unfinished")
    try:
        with FileLock(scratch / "lock", timeout=0):
            try:
                yield scratch
            except BaseException:
                if any(path.stat().st_size for path in scratch.glob("*.answers")):
                    say("The answers so far are kept. The same command goes on from there.")
                else:
                    shutil.rmtree(scratch, ignore_errors=True)
                raise
            shutil.rmtree(scratch, ignore_errors=True)
    except Timeout:
        raise UserError(f"Another command is writing {out}. Wait for it, or give another --output.") from None
    except OSError as error:
        if not str(error.filename).startswith(str(out.parent)) or isinstance(error, BrokenPipeError):
            raise
        raise UserError(f"{out} can't be written ({first_line(error)}). Give another --output.") from None


def open_journal(path: Path, rows: int, unit: str = "row") -> Journal:
    kept = Journal(path, rows)
    if len(kept):
        say(f"Going on from the {count(len(kept), unit)} that an unfinished command has answered.")
    elif any(other.stat().st_size for other in path.parent.glob("*.answers")):
        say("An unfinished command had other rows, weights or flags, so its answers are not used.")
    return kept
