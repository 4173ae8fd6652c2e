"""Where answers that cost time or money are kept between evaluations."""

import contextlib
from pathlib import Path
from typing import Any

from ascend_recipes.answers.generation import journal
from ascend_recipes.base import private
from ascend_recipes.data.samples import cache

_MOST_KEPT = 100  # files


def path_for(conditions: dict[str, Any], format_version: int = 1) -> Path:
    """Return the file for answers that were given under these conditions, and remove the oldest of the others."""
    folder = cache.root().with_name("ascend-recipes-answers")
    with contextlib.suppress(OSError):
        private.make_folder(folder)
        for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)[:-_MOST_KEPT]:
            path.unlink()
    return folder / journal.name_for(conditions, format_version)
