"""The list of all kinds of row, from which the tools get a flag for each, and find a run's kind by its name."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from ascend_recipes.base.console import UserError, some
from ascend_recipes.data.kinds.row_kind import RowKind

_DEFINED_AT = (
    "ascend_recipes.data.kinds.answers:ANSWERS",
    "ascend_recipes.data.kinds.preferences:PREFERENCES",
    "ascend_recipes.data.kinds.prompts:PROMPTS",
    "ascend_recipes.data.kinds.pictures:PICTURES",
)
KINDS: dict[str, RowKind] = {kind.name: kind for kind in map(pkgutil.resolve_name, _DEFINED_AT)}


def named(name: str) -> RowKind:
    """Return the kind of that name. An unknown one is a slip in a script, or was recorded by a later release."""
    if name not in KINDS:
        raise UserError(f"No kind of row is called {name}. Name one of {some(KINDS)}, or upgrade Ascend Recipes.")
    return KINDS[name]


def kind_in(settings: Mapping[str, Any]) -> RowKind:
    """Return the kind that the `settings` of a prepared folder or a summary name. Older ones don't name answers."""
    return named(settings.get("reads") or "answers")
