"""The code of the user's reward functions: telling that it has changed, and whether this user has trained with it.

A run's summary names its reward files, and may come from anyone. So what this user has trained with is recorded outside
the run, in a private folder.
"""

import ast
import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from ascend_recipes import LIBRARY
from ascend_recipes.base import private
from ascend_recipes.data.samples import cache

Hashes = dict[str, str]  # of files' contents, by their paths


def hashes_of(file: Path) -> Hashes:
    """Return the hashes of a reward's file, and of the modules beside it that it imports, directly or not."""
    found: Hashes = {}
    waiting = [file]
    while waiting:
        path = waiting.pop()
        if str(path) not in found:
            found[str(path)] = _hash_of_file(path)
            for name in _imported_by(path):
                waiting += file.parent.glob(f"{name}.py")
                if file.parent / name not in (LIBRARY, LIBRARY.with_name("common")):  # which are ours
                    waiting += file.parent.glob(f"{name}/**/*.py")
    return found


def _imported_by(path: Path) -> Iterator[str]:
    """Yield the top-level name in each of a file's absolute imports."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # then Python can't import it either
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def version_of(hashes: Hashes) -> str:
    """Return one hash for the contents of these files, wherever they lie."""
    return _hash(" ".join(sorted(hashes.values())))


def remember(flag: str, hashes: Hashes) -> None:
    """Record that this user trains with that value of `--reward`, whose files have these hashes."""
    with contextlib.suppress(OSError):  # the evaluation will then ask for --reward
        private.make_folder(_folder())
        (_folder() / f"{_hash(flag)}-{version_of(hashes)}").touch(mode=0o600)


def trained_versions(flag: str) -> list[str]:
    """Return each version of that `--reward` with which this user has trained."""
    with contextlib.suppress(OSError):
        if _folder().lstat().st_uid == os.getuid():  # several users may share a cache
            return [path.name.partition("-")[2] for path in _folder().glob(f"{_hash(flag)}-*")]
    return []


def _folder() -> Path:
    return cache.root().with_name(f"ascend-recipes-rewards-{os.getuid()}")


def _hash_of_file(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
