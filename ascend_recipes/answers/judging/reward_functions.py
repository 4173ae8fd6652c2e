"""What `--reward` names: one of the evaluation's scores, or a function in the user's file."""

import functools
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import Any

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.judging import final_number
from ascend_recipes.answers.judging.metrics import metrics
from ascend_recipes.answers.judging.other_trainers import ms_swift, verl
from ascend_recipes.base.console import UserError, first_line, some
from ascend_recipes.data.answer_sets.json_schema import parse_json
from ascend_recipes.data.samples.labels import are_numbers, count_labels

SCORES = (
    *("exact_match", "accuracy", "final_number", "field_accuracy", "all_fields", "valid_json"),
    *("tool_name", "tool_arguments", "chrf", "stopped"),
)
_OF_TOOLS = ("tool_name", "tool_arguments")
_OF_JSON = ("field_accuracy", "all_fields")  # the first that applies is the default
_MOST_ROWS = 0.9  # the share of the rows to which a default must apply
HOW_TO_NAME = f"Give --reward one of {', '.join(SCORES)}, or your own function as FILE.py:FUNCTION."


@dataclass(frozen=True)
class RewardFunction:
    """One `--reward`. Without a `function`, it is the score of that name."""

    name: str
    weight: float = 1.0
    function: Callable[..., Any] | None = None
    file: Path | None = None
    written_for: str = ""  # the other trainer in whose way `function` calls the user's code

    @property
    def flag(self) -> str:
        """The value of `--reward` that finds it again, from any folder."""
        return f"{self.file}:{self.name}" if self.file else self.name


def load(named: Sequence[str], weights: Sequence[float] | None = None) -> list[RewardFunction]:
    """Return the rewards that the flags name. This runs each named file, as an import does."""
    if weights and len(weights) != len(named):
        raise UserError(f"--reward_weights has {len(weights)} values, and --reward {len(named)}. Give one for each.")
    modules = functools.cache(_import)  # two functions of one file share its state
    found = [_load(text, weight, modules) for text, weight in zip(named, weights or [1.0] * len(named), strict=True)]
    names = [one.name for one in found]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two of --reward are called {twice[0]}. Rename one or, to count it twice, use a weight.")
    return found


def _load(text: str, weight: float, modules: Callable[[Path], ModuleType]) -> RewardFunction:
    if text in SCORES:
        return RewardFunction(text, weight)
    if not (named := re.fullmatch(r"(.+\.py)(?:[:：](.*))?", text)):
        raise UserError(f"There is no reward {text}. {HOW_TO_NAME}")
    file, name = Path(named[1]).expanduser().resolve(), named[2]
    if not file.is_file():
        raise UserError(f"The reward's file {file} is not there. Give its path with --reward FILE.py:FUNCTION.")
    module = modules(file)
    registered = ms_swift.registered(module)
    function = getattr(module, name or "", None) or registered.get(name)
    if not callable(function):
        own = [*registered, *(key for key, value in vars(module).items() if _may_be_a_reward(key, value, module))]
        lacks = f"{file} has no function {name}" if name else f"--reward {text} names no function"
        raise UserError(f"{lacks}. Give {named[1]}:FUNCTION, where the file has {some(own, 10) or 'none yet'}.")
    if inspect.isclass(function):
        try:
            return RewardFunction(name, weight, ms_swift.adapted(function), file, "ms-swift")
        except (Exception, SystemExit) as error:
            raise UserError(f"The reward class {name} raised {describe(error, file)}. Mend its __init__.") from None
    if verl.has_its_signature(function):
        return RewardFunction(name, weight, verl.adapted(function), file, "verl")
    return RewardFunction(name, weight, function, file)


def _may_be_a_reward(name: str, value: Any, module: ModuleType) -> bool:
    is_own_class = inspect.isclass(value) and value.__module__ == module.__name__
    return not name.startswith("_") and (inspect.isfunction(value) or is_own_class)


def _import(file: Path) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(f"reward_file_{file.stem}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # for the modules beside it
    try:
        with ms_swift.importable():
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        remedy = "Mend the file."
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] in ("common", "ascend_recipes"):
            remedy = "Ascend Recipes has a package called common, so give your own module another name."
        elif isinstance(error, ModuleNotFoundError):
            remedy = "Install that package, or put its module beside the file."
        raise UserError(f"{file} can't be imported: {describe(error, file)}. {remedy}") from None
    return module


def describe(error: BaseException, file: Path | None) -> str:
    """Return an error of the user's code in one line, with the last line of `file` that it passed."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    where = f", in line {lines[-1]} of {file}" if lines else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"


def score(name: str, answer: Answer, expected: Answer | None) -> float | None:
    """Return an answer's value on a named score, from 0 to 1, or None if that score does not apply to the row."""
    if name == "stopped":
        return float(answer.stopped)
    if expected is None:
        return float(parse_json(answer.text) is not None) if name == "valid_json" else None
    if name == "tool_arguments" and not expected.calls:  # or a call that nobody asked for would cost nothing
        name = "tool_name"
    value = metrics(answer, expected).get("exact_match" if name == "accuracy" else name)
    return value / 100 if value and name == "chrf" else value


def share_not_scored(name: str, expected: list[Answer | None]) -> float:
    """Return the share of the rows to which a score does not apply. Those of tools need a row that expects a call."""
    if name in _OF_TOOLS and not any(one and one.calls for one in expected):
        return 1.0
    return fmean(score(name, one or Answer(""), one) is None for one in expected)


def default_reward(expected: list[Answer | None]) -> RewardFunction:
    """Return the score that these expected answers call for. Refuse them if none does."""
    texts, enough = [one.text if one else "" for one in expected], _MOST_ROWS * len(expected)
    if sum(bool(one and one.calls) for one in expected) >= enough:
        return RewardFunction("tool_arguments")
    for name in _OF_JSON:
        if sum(score(name, one, one) is not None for one in expected if one) >= enough:
            return RewardFunction(name)
    if count_labels(texts) and not are_numbers(texts):
        return RewardFunction("accuracy")
    if sum(final_number.expected_in(text) is not None for text in texts) >= enough:
        return RewardFunction("final_number")
    if not any(expected):
        raise UserError(
            "The rows have no expected answers, so only your own function can score them. Give --reward "
            "FILE.py:FUNCTION or, if a column holds the answers, --columns response=NAME."
        )
    raise UserError(f"The expected answers are not plainly labels, numbers, JSON or tool calls. {HOW_TO_NAME}")
