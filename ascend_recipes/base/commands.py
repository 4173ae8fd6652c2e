"""The commands that messages name, which differ between a checkout and an installed package."""

from __future__ import annotations  # the doctor may run under an old Python

import contextlib
import importlib.util
import os
import re
import shlex
import sys
from pathlib import Path

from ascend_recipes import HOME, LIBRARY

IS_INSTALLED = LIBRARY.parent != HOME
SET_UP = f"install the packages as {HOME / 'docs/setup.md'} says" if IS_INSTALLED else "run `make setup`"


def tool(name: str, *words: str) -> str:
    """Return the command that runs one of our tools, in backticks, ready to paste into the shell that started us."""
    launcher = Path(sys.executable).with_name("ascend-recipes")
    if IS_INSTALLED:
        start = f"ascend-recipes {name}"
    elif os.environ.get("ASCEND_HOME_PATH") and launcher.exists():  # it sources CANN, which that shell may not have
        start = f"{_as_typed(launcher)} {name}"
    else:
        start = f"{_as_typed(Path(sys.executable))} {_as_typed(HOME / 'tools' / f'{name}.py')}"
    return "`" + " ".join([start, *words]) + "`"


def recipe(name: str, *words: str) -> str:
    """Return the command that runs a recipe, as `tool` does. An installed recipe is copied out first."""
    if IS_INSTALLED:
        return f"`ascend-recipes copy {name} DIR` once, and then `{' '.join(['bash DIR/run.sh', *words])}`"
    return "`" + " ".join(["bash", _as_typed(HOME / "recipes" / name / "run.sh"), *words]) + "`"


def this_recipe_again(flag: str, value: object, *more: str) -> str:
    """Return the command that started the running recipe, as `tool` does, with another value for one flag.

    The words `more` follow, and so override any earlier ones.
    """
    script, words = Path(sys.argv[0]).resolve(), []
    given = iter(sys.argv[1:])
    for word in given:
        if word == flag:
            next(given, None)
        elif not word.startswith(f"{flag}="):
            words.append(quoted(word))
    names = ["NPROC"] if os.environ.get("NNODES", "1") == "1" else ["NPROC", "NNODES", "NODE_RANK", "MASTER_ADDR"]
    start = [f"{name}={quoted(os.environ[name])}" for name in names if name in os.environ]
    if script.with_name("run.sh").is_file():
        start += ["bash", _as_typed(script.with_name("run.sh"))]
    else:
        start += [_as_typed(Path(sys.executable)), _as_typed(script)]
    return "`" + " ".join([*start, *words, flag, quoted(value), *map(quoted, more)]) + "`"


def quoted(word: object) -> str:
    """Return a word as a shell must get it. Unlike `shlex.quote`, it leaves Chinese names bare."""
    return str(word) if re.fullmatch(r"[\w@%+=:,./-]+", str(word)) else shlex.quote(str(word))


def _as_typed(path: Path) -> str:
    """Return a path from the current folder if it lies below that, and otherwise whole."""
    with contextlib.suppress(ValueError, OSError):
        return quoted(path.relative_to(Path.cwd()) if path.parent != Path.cwd() else path)
    return quoted(path)


def requirements_of(extra: str) -> list[str]:
    """Return an extra's packages, each with the versions that we tested."""
    import tomllib  # here, since an old Python lacks it

    project = tomllib.loads((HOME / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return project["optional-dependencies"][extra]


def pip_install(extra: str) -> str:
    """Return the command that installs an extra into the running Python.

    It names the extra's packages. We are not on PyPI, so `ascend-recipes[extra]` could fetch a stranger's package.
    """
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements_of(extra)])


def missing_extra(extra: str, *modules: str) -> str:
    """Return a phrase that names the missing modules and the command that installs them, or "" if none is."""
    missing = [module for module in modules if not importlib.util.find_spec(module)]
    return f"needs {' and '.join(missing)}. Run: {pip_install(extra)}" if missing else ""
