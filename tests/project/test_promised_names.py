"""The names that docs/code.md promises exist, and the recipes whose copies outlive an upgrade use no others."""

import ast
import pkgutil
import re

import pytest

from tests.helpers import pictures
from tests.helpers.support import DPO, FULL, GRPO, HYBRID, MOE, QLORA, RECIPE, ROOT


def promised():
    """Each module of the page's table, and each of its names, as dotted paths."""
    found = set()
    for module, names in re.findall(r"(?m)^\| `(common[\w.]*)` \| (.*) \|$", (ROOT / "docs/code.md").read_text()):
        found |= {module, *(f"{module}.{name}" for name in re.findall(r"`(\w+)`", names))}
    return found


def ours_in(source):
    """What a script imports of our packages, and the names that it takes from the modules among those."""
    tree, imported = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    imported = {name: path for name, path in imported.items() if path.startswith(("common", "ascend_recipes"))}
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    owned = [node for node in attributes if ast.unparse(node.value) in imported]
    return {*imported.values(), *(f"{imported[ast.unparse(node.value)]}.{node.attr}" for node in owned)}


def test_each_promised_name_exists():
    assert {"common.FOLDER", "common.recipe.train"} < promised()
    for path in promised():
        assert pkgutil.resolve_name(path) is not None


@pytest.mark.parametrize(
    "recipe", [RECIPE, QLORA, FULL, DPO, GRPO, HYBRID, MOE, pictures.RECIPE], ids=lambda path: path.name
)
def test_a_recipes_folder_uses_only_those(recipe):
    used = set().union(*(ours_in(path.read_text()) for path in recipe.glob("*.py")))
    assert "common.recipe.train" in used
    assert used - promised() == set()


def test_a_name_that_is_not_promised_is_seen():
    source = "from common import recipe\nfrom ascend_recipes.base import console\nrecipe.fit(recipe.Inputs)"
    assert ours_in(source) - promised() == {"common.recipe.fit", "ascend_recipes.base.console"}
