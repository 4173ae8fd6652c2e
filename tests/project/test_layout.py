"""The shape of the source. `make lint` holds the order of its layers."""

import ast
import re
from collections import Counter

import pytest

from ascend_recipes.data.kinds import known
from tests.helpers.support import ROOT

PACKAGES = sorted(
    path.parent for top in ("ascend_recipes", "common", "tools") for path in (ROOT / top).rglob("__init__.py")
)


def modules(folder):
    return {path.stem for path in folder.glob("*.py")} - {"__init__"}


def test_no_folder_has_more_than_fifteen_modules():
    folders = {
        path.parent
        for top in ("ascend_recipes", "common", "tools", "tests", "recipes")
        for path in (ROOT / top).rglob("*.py")
    }
    assert [folder for folder in folders if len(modules(folder)) > 15] == []


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_a_packages_docstring_lists_just_its_modules(package):
    if package.name == "kinds":  # `known.py` is its list, so that a new kind needs one line and not two
        listed = {type(kind).__module__.rpartition(".")[2] for kind in known.KINDS.values()}
        assert listed == modules(package) - {"row_kind", "encoded", "known"}
        return
    docstring = ast.get_docstring(ast.parse((package / "__init__.py").read_text()))
    assert set(re.findall(r"(?m)^ +(\w+)  +\S", docstring)) == modules(package)


def test_no_two_classes_have_one_name():
    paths = [path for top in ("ascend_recipes", "common", "tools", "recipes") for path in (ROOT / top).rglob("*.py")]
    names = Counter(name for path in paths for name in re.findall(r"(?m)^class ([A-Z]\w*)", path.read_text()))
    assert [name for name, times in names.items() if times > 1] == []
