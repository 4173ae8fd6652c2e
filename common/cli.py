"""Fine-tune Qwen models on Ascend NPUs, CUDA cards or a CPU.

ascend-recipes list                name the recipes
ascend-recipes copy RECIPE DIR     copy one out; then: bash DIR/run.sh --data chats.xlsx
ascend-recipes TOOL ...            run a tool; `ascend-recipes TOOL --help` lists its flags
"""

import ast
import difflib
import os
import re
import shutil
import sys
from collections.abc import Collection
from pathlib import Path

from ascend_recipes.base import console
from ascend_recipes.base.commands import quoted
from ascend_recipes.base.console import UserError
from ascend_recipes.base.parser import Parser
from common import FOLDER, HOME

_USUAL_SAMPLE = "tickets_en.jsonl"
_OTHER_SAMPLES = {
    "qwen2.5-7b-dpo": "pairs_en.csv",
    "qwen2.5-1.5b-grpo": "stock_en.csv",
    "qwen3-vl-4b-lora": "receipts_en.xlsx",
}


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
    """Copy a recipe into a new folder, with the DeepSpeed configs and the sample files. No script is changed."""
    try:
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} exists, and is no empty folder. Nothing is overwritten: name a new one.")
        for name in ("ds_configs", "data_samples"):
            shutil.copytree(HOME / name, folder / name, copy_function=shutil.copyfile)
        for script in (*recipe.glob("*.py"), *recipe.glob("*.sh")):
            shutil.copyfile(script, folder / script.name)
        (folder / "run.sh").chmod(folder.stat().st_mode & 0o777)
        if "mindspore" in recipe.name:
            shutil.copyfile(HOME / "requirements-mindspore.txt", folder / "requirements-mindspore.txt")
        readme = (recipe / "README.md").read_text(encoding="utf-8")
        readme = readme.replace("](../../", f"]({HOME}/").replace("](../", f"]({HOME}/recipes/")
        (folder / "README.md").write_text(readme, encoding="utf-8", errors="surrogateescape")
        # By this, run.sh finds our environment even when that is not activated.
        (folder / ".python-bin").write_bytes(os.fsencode(Path(sys.executable).parent))
    except OSError as error:
        raise UserError(f"{folder} can't be written: {error.strerror}. Name another folder.") from None
    sample = folder / "data_samples" / _OTHER_SAMPLES.get(recipe.name, _USUAL_SAMPLE)
    print(f"The recipe is in {folder}; its README.md says more. To try it:")
    print(f"  bash {quoted(folder / 'run.sh')} --data {quoted(sample)}")
    print("That downloads the recipe's own model. --model names another, such as a small one for a CPU.")
