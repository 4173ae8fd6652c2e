"""Fine-tune Qwen models on Ascend NPUs, CUDA cards or a CPU.

ascend-recipes list                name the recipes
ascend-recipes copy RECIPE DIR     copy one out; then: bash DIR/run.sh --data chats.xlsx
ascend-recipes TOOL ...            run a tool; `ascend-recipes TOOL --help` lists its flags
"""

import ast
import difflib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection
from pathlib import Path

from ascend_recipes.base import console
from ascend_recipes.base.console import UserError
from ascend_recipes.base.parser import Parser
from common import FOLDER, HOME

_SAMPLES = {"read_preferences(": "pairs_en.csv", "read_prompts(": "stock_en.csv"}  # by how a recipe reads its data
_IN_A_CHECKOUT = '# shellcheck source=common/env.sh\nsource "$here/../../common/env.sh"\n'
_INSTALLED = """installed={python} # the Python that made this copy
[ -x "$installed" ] || installed=python3
export PYTHON=${{PYTHON:-$installed}}
if ! common=$("$PYTHON" -Pc 'import common; print(common.FOLDER)' 2>/dev/null); then
  echo "Error: $PYTHON lacks ascend-recipes. Install it there, or set PYTHON to one that has it." >&2
  exit 1
fi
source "$common/env.sh"
"""


def main() -> None:
    console.run(_dispatch)


def _dispatch() -> None:
    command, *words = sys.argv[1:] or ["--help"]
    tools = {path.stem: path for path in sorted(HOME.glob("tools/[a-z]*.py"))}
    recipes = {path.parent.name: path for path in sorted(HOME.glob("recipes/*/train.py"))}
    if command in ("-h", "--help"):
        print(f"{__doc__}\n{_table(tools)}\n\nThe manual is in {HOME / 'docs'}.")
    elif command == "list":
        Parser("Name the recipes.").read(words)
        print(_table(recipes))
    elif command == "copy":
        parser = Parser("Copy a recipe out, with the DeepSpeed configs and the sample files.")
        parser.add_argument("recipe", metavar="RECIPE", help="as `ascend-recipes list` names it")
        parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
        options = parser.read(words)
        copy(recipes[_known(options.recipe, recipes, "recipe")].parent, Path(options.folder).expanduser())
    else:
        tool = tools[_known(command, [*tools, "list", "copy"], "command")]
        start = 'source "$0" && source_cann && tune_for_ascend && exec "$@"'  # CANN comes before Python
        os.execvp("bash", ["bash", "-c", start, str(FOLDER / "env.sh"), sys.executable, str(tool), *words])


def _known(name: str, names: Collection[str], kind: str) -> str:
    if name not in names:
        close = "".join(f" The closest is {one}." for one in difflib.get_close_matches(name, names, 1))
        raise UserError(f"There is no {kind} {name}.{close} There are: {', '.join(names)}.")
    return name


def _table(scripts: dict[str, Path]) -> str:
    """List each script with the first sentence of its docstring, which is read without running it."""
    summaries = {name: ast.get_docstring(ast.parse(path.read_bytes())) or "" for name, path in scripts.items()}
    sentences = {name: re.split(r"(?<=\.)\s", text)[0] for name, text in summaries.items()}
    return "\n".join(f"  {name:<{max(map(len, scripts))}}  {text}" for name, text in sentences.items())


def copy(recipe: Path, folder: Path) -> None:
    """Copy a recipe into a new folder. The copy uses the installed `common`, from any folder."""
    try:
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} exists, and is no empty folder. Nothing is overwritten: name a new one.")
        folder.mkdir(parents=True, exist_ok=True)
        for path in (path for path in recipe.iterdir() if path.suffix in (".py", ".sh", ".md")):
            (folder / path.name).write_text(_with_its_own_output(_outside_a_checkout(path), recipe, folder), "utf-8")
        (folder / "run.sh").chmod(folder.stat().st_mode & 0o777)
        for name in ("ds_configs", "data_samples"):
            shutil.copytree(HOME / name, folder / name, copy_function=shutil.copyfile)
        readme = (recipe / "README.md").read_text(encoding="utf-8")
        if named := re.findall(r"requirements-\w+\.txt", readme):  # the recipe has an environment of its own
            for name in (*named, "requirements.txt"):
                shutil.copyfile(HOME / name, folder / name)
    except OSError as error:
        raise UserError(f"{folder} can't be written: {error.strerror}. Name another folder.") from None
    source = (recipe / "train.py").read_text(encoding="utf-8")
    rows = next((name for call, name in _SAMPLES.items() if call in source), "tickets_en.jsonl")
    script, sample = (shlex.quote(str(folder / name)) for name in ("run.sh", f"data_samples/{rows}"))
    print(f"The recipe is in {folder}; its README.md says more. To try it:\n  bash {script} --data {sample}")
    print("That downloads the recipe's own model. --model names another, such as a small one for a CPU.")


def _with_its_own_output(text: str, recipe: Path, folder: Path) -> str:
    """Name the default output folder after the copy, so that its runs don't meet the original's."""
    name = re.sub(r"[^\w.-]", "-", folder.resolve().name)
    return text.replace(f"output/{recipe.name}", f"output/{name}")


def _outside_a_checkout(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text.replace("](../../", f"]({HOME}/").replace("](../", f"]({HOME}/recipes/")
    if path.suffix == ".sh":
        return text.replace(_IN_A_CHECKOUT, _INSTALLED.format(python=shlex.quote(sys.executable)))
    return re.sub(r"(?m)^sys\.path\.insert.*in a checkout\n\n", "", text)
