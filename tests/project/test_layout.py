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


def docstring_of(path):
    return ast.get_docstring(ast.parse(path.read_text()))


def test_no_folder_has_more_than_fifteen_modules():
    folders = {
        path.parent
        for top in ("ascend_recipes", "common", "tools", "tests", "recipes")
        for path in (ROOT / top).rglob("*.py")
    }
    assert [folder for folder in folders if len(modules(folder)) > 15] == []


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_a_package_names_its_modules_and_each_says_what_it_does(package):
    named = set(re.findall(r"(?m)(?:`|^ +)([a-z_0-9]+)(?:`|  )", docstring_of(package / "__init__.py")))
    if package.name == "kinds":  # `known.py` is their list, so that a new kind needs one line and not two
        named |= {type(kind).__module__.rpartition(".")[2] for kind in known.KINDS.values()}
    subpackages = {path.parent.name for path in package.glob("*/__init__.py")}
    assert named - subpackages - {"common"} == modules(package)
    assert [name for name in modules(package) if not docstring_of(package / f"{name}.py")] == []


def test_common_stays_thin():
    files = [path for suffix in ("py", "sh") for path in (ROOT / "common").rglob(f"*.{suffix}")]
    assert sum(len(path.read_text().splitlines()) for path in files) < 4_000


def test_no_two_classes_have_one_name():
    paths = [path for top in ("ascend_recipes", "common", "tools", "recipes") for path in (ROOT / top).rglob("*.py")]
    names = Counter(name for path in paths for name in re.findall(r"(?m)^class ([A-Z]\w*)", path.read_text()))
    assert [name for name, times in names.items() if times > 1] == []
