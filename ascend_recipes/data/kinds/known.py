"""The list of all kinds of row, from which the tools get a flag for each, and find a run's kind by its name."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from ascend_recipes.base.console import UserError
from ascend_recipes.data.kinds.row_kind import RowKind

_DEFINED_AT = (
    "ascend_recipes.data.kinds.answers:ANSWERS",
    "ascend_recipes.data.kinds.preferences:PREFERENCES",
    "ascend_recipes.data.kinds.prompts:PROMPTS",
)
KINDS: dict[str, RowKind] = {kind.name: kind for kind in map(pkgutil.resolve_name, _DEFINED_AT)}


def kind_in(settings: Mapping[str, Any]) -> RowKind:
    """Return the kind that the `settings` of a prepared folder or of a summary name. Answers are not named."""
    name = settings.get("reads") or "answers"
    if name not in KINDS:
        raise UserError(f"These rows were read as {name}, which this Ascend Recipes does not know. Upgrade it.")
    return KINDS[name]
