"""Using a library's private names so that a rename there is an error, and not a feature that silently stops.

`tests/project/test_upstream.py` holds each such use against the installed library.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ascend_recipes.base.commands import SET_UP
from ascend_recipes.base.console import UserError


def require(owner: Any, *names: str) -> None:
    """Raise unless the module, class or object has all these attributes."""
    for name in names:
        if not hasattr(owner, name):
            title = getattr(owner, "__name__", type(owner).__name__)
            raise UserError(
                f"The installed {title} has no {name}, which Ascend Recipes relies on. To get the versions that were "
                f"tested, {SET_UP}."
            )


def replace(owner: Any, name: str, value: Any) -> None:
    """Assign to an attribute that must exist already."""
    require(owner, name)
    setattr(owner, name, value)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Assign to an attribute that must exist already, for the length of the block."""
    earlier = getattr(owner, name, None)
    replace(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)
