"""The cache of prepared data, which is kept within a bound.

An entry is a prepared folder, or the features of pictures, named by a hash. Whoever opens, builds or removes it first
takes the lock file beside it. For as long as a process uses it, that process also holds a shared lock on its manifest,
whose time is that of the last use. The system frees both locks when a process dies.
"""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
from filelock import FileLock

from ascend_recipes import LIBRARY
from ascend_recipes.base import private
from ascend_recipes.base.console import say, size
from ascend_recipes.data.files.sources import MANIFEST

MAX_BYTES = 20 * 2**30
MAX_ENTRIES = 200

_KEY = re.compile(r"[0-9a-f]{32}")  # whatever has another name is not ours, and is left alone
# The libraries that decide a file's text or its tokens.
_LIBRARIES = """charset-normalizer cssselect2 jinja2 openpyxl pillow pyarrow pypdfium2 selectolax
    tinycss2 tokenizers transformers xlrd"""


def root() -> Path:
    """Return the folder that holds the entries."""
    return Path(datasets.config.HF_DATASETS_CACHE) / "ascend-recipes"


def lock(entry: Path, timeout: float = -1) -> FileLock:
    """Return the lock for opening, building or removing an entry."""
    return FileLock(f"{entry}.lock", timeout=timeout)


def hold(entry: Path, user: object) -> None:
    """Mark an entry as just used, and keep it from removal while `user` lives. The caller has the entry's lock."""
    descriptor = os.open(entry / MANIFEST, os.O_RDONLY)
    weakref.finalize(user, os.close, descriptor)
    with contextlib.suppress(OSError):  # whoever can't lock or write here can't remove anything either
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)


def open_for_files(entry: Path, user: object) -> None:
    """Make an entry that `user` adds files to, if need be, and keep it from removal while that lives."""
    private.make_folder(root())
    with lock(entry):
        private.make_folder(entry)
        (entry / MANIFEST).touch()
        # At exit, the last to be registered runs first: the entry is let go of, and then goes if it is too large.
        weakref.finalize(user, _trim_if_possible)
        hold(entry, user)


def _trim_if_possible() -> None:
    with contextlib.suppress(OSError):
        trim()


def remove_leftovers() -> None:
    """Remove what killed builds have left, and the lock files of entries that are gone."""
    for entry in _entries():
        with contextlib.suppress(OSError):  # it is being built, or is another user's
            if not (entry / MANIFEST).exists():
                with lock(entry, timeout=0):
                    if not (entry / MANIFEST).exists():  # its build may have just ended
                        _remove(entry)


def trim() -> None:
    """Remove the least recently used entries until the cache is within its bounds. Those in use stay."""
    found = sorted(_complete_entries())
    total_bytes, entries, freed = sum(entry_bytes for _, entry_bytes, _ in found), len(found), 0
    for _, entry_bytes, entry in found:
        if total_bytes - freed <= MAX_BYTES and entries <= MAX_ENTRIES:
            break
        with contextlib.suppress(OSError), lock(entry, timeout=0):  # it is in use, or is another user's
            with (entry / MANIFEST).open("r+b") as manifest:
                fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (entry / MANIFEST).unlink()  # first, so that a kill leaves nothing that looks complete
            _remove(entry)
            entries, freed = entries - 1, freed + entry_bytes
    if freed:
        say(
            f"Removed {size(freed)} of the least recently used tokens from {root()}, which keeps up to "
            f"{size(MAX_BYTES)} and {MAX_ENTRIES} entries."
        )


def _entries() -> set[Path]:
    """Return the path of each entry that has a folder or a lock file."""
    paths = {path.with_name(path.name.removesuffix(".lock")) for path in root().iterdir()}
    return {path for path in paths if _KEY.fullmatch(path.name) and not path.is_symlink()}


def _complete_entries() -> Iterator[tuple[int, int, Path]]:
    """Yield the time of last use, the bytes and the path of each entry that has been built."""
    for entry in _entries():
        with contextlib.suppress(OSError):  # it has no manifest, or is being removed
            yield (entry / MANIFEST).stat().st_mtime_ns, sum(file.lstat().st_size for file in entry.rglob("*")), entry


def _remove(entry: Path) -> None:
    """Remove an entry and its lock file, which the caller holds. A waiting `FileLock` notices, and makes a new one."""
    shutil.rmtree(entry, ignore_errors=True)
    Path(f"{entry}.lock").unlink(missing_ok=True)


def key(paths: list[Path], manifest: dict[str, Any], encoders_folder: Path) -> str:
    """Return a hash of the files, the settings and the code, so that a mended reader serves no old result."""
    names = [str(path.resolve()) for path in paths]
    digest = hashlib.sha256(json.dumps([{**manifest, "model": None}, names, _library_versions()]).encode())
    code = [*(LIBRARY / "data").rglob("*.py"), *encoders_folder.rglob("*.py")]
    for path in [*sorted(code), *paths]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def hash_of_the_code(*folders: Path) -> str:
    sources = sorted(path for folder in folders for path in folder.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # it belongs to an extra
            versions[name] = importlib.metadata.version(name)
    return versions
