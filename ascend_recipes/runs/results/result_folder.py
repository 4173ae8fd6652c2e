"""Writing a folder of results that appears whole or not at all."""

import contextlib
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ascend_recipes.base import known_errors
from ascend_recipes.base.console import UserError, first_line, size
from ascend_recipes.runs.folder import run_folder

_DRAFT = ".unfinished"  # inside the folder, which may be a disk of its own. A killed tool leaves only this


def require_empty(folder: Path) -> None:
    """Refuse a file, or a folder that holds anything but an unfinished draft and `lost+found`."""
    has_contents = folder.is_dir() and any(path.name not in (_DRAFT, "lost+found") for path in folder.iterdir())
    if folder.is_file() or has_contents:
        raise UserError(f"{folder} is not an empty folder. Name a new one, or move its contents away.")


def require_room(folder: Path, needed_bytes: int) -> None:
    if needed_bytes > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The result takes {size(needed_bytes)}, and the disk of {folder} has {size(free)} free. Free some space, "
            "or name a folder on another disk."
        )


@contextlib.contextmanager
def draft(folder: Path, needed_bytes: int = 0) -> Iterator[Path]:
    """Yield a folder to write in. Its files move into `folder` if the block ends without an error."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    scratch, lock = folder / _DRAFT, FileLock(folder / _DRAFT / "lock", timeout=0)
    on_term = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        lock.acquire()
        files = scratch / "files"
        shutil.rmtree(files, ignore_errors=True)
        files.mkdir()
        require_room(folder, needed_bytes)
        yield files
        for path in files.rglob("*"):
            run_folder.flush(path)
        for path in sorted(files.iterdir()):
            path.replace(folder / path.name)
    except Timeout:
        raise UserError(f"Another command is writing into {folder}. Wait for it, or name another folder.") from None
    except UserError:
        raise
    except Exception as error:
        if cause := known_errors.out_of_room(error):
            raise UserError(f"{folder} could not be written, and nothing was kept. {cause}") from None
        if isinstance(error, OSError) and str(error.filename).startswith(tuple(map(str, [folder, *made]))):
            raise UserError(f"{folder} can't be written to ({first_line(error)}). Name another folder.") from None
        raise
    finally:
        signal.signal(signal.SIGTERM, on_term)
        if lock.is_locked:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()
        for path in (scratch, *made):
            with contextlib.suppress(OSError):
                path.rmdir()
