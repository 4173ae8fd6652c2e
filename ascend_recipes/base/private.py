"""Folders and files that only their owner can read, for whatever holds the user's rows."""

import contextlib
import os
from pathlib import Path
from typing import IO, Any


def make_folder(path: Path) -> None:
    """Make the folder if need be, and close it to everyone else. The folders above it stay as they are."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # a mounted bucket has no modes, and another's folder is not ours to change
        path.chmod(0o700)


def open_for_writing(path: Path, mode: str = "w", **options: Any) -> IO[Any]:
    """Open a file as `open` does, with text in UTF-8, and close it to everyone else before anything is written."""
    if "b" not in mode:
        options.setdefault("encoding", "utf-8")
    return open(path, mode, opener=_open_privately, **options)  # `Path.open` takes no opener


def _open_privately(path: str, flags: int) -> int:
    descriptor = os.open(path, flags, 0o600)
    with contextlib.suppress(OSError):  # it may have been there already
        os.fchmod(descriptor, 0o600)
    return descriptor
