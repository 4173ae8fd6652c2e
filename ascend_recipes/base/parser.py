"""A command-line parser whose errors are short. It needs only the standard library."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from ascend_recipes.base.commands import IS_INSTALLED
from ascend_recipes.base.console import UserError

_Options = TypeVar("_Options")


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors name the flag, without pages of usage. It accepts no abbreviated flags."""

    def __init__(self, description: str | None = None) -> None:
        if IS_INSTALLED and description:  # a tool's examples are written for a checkout
            description = re.sub(r"python tools/(\w+)\.py", r"ascend-recipes \1", description)
        formatter: Any = functools.partial(argparse.RawTextHelpFormatter, max_help_position=36, width=120)
        super().__init__(description=description, allow_abbrev=False, formatter_class=formatter)

    def group(self, title: str) -> Any:
        """Return the part of the help that has this title, and begin it if there is none."""
        return next((one for one in self._action_groups if one.title == title), None) or self.add_argument_group(title)

    def explain_anew(self, flag: str, text: str) -> None:
        """Replace the help of a shared flag that means something narrower here."""
        self._option_string_actions[flag].help = text

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help lists the flags.")

    def read(self, argv: Sequence[str] | None = None) -> argparse.Namespace:
        """Parse the command line. Refuse an unknown flag, and suggest the closest known one."""
        flags, unknown = self.parse_known_args(argv)
        if unknown:
            name = unknown[0].split("=")[0]
            close = difflib.get_close_matches(name, self._option_string_actions, n=1, cutoff=0.7)
            hint = f"; the closest is {close[0]}" if close else ""
            self.error(f"Unknown flag {name}{hint}")
        return flags


def pick(kind: type[_Options], flags: argparse.Namespace, **instead: Any) -> _Options:
    """Build the dataclass `kind` from the flags that have its fields' names, so that a layer gets only what it reads.

    A field for which there is no flag keeps its default.
    """
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    values = {name: value for name, value in vars(flags).items() if name in names}
    return kind(**{**values, **instead})


def number(kind: type, lowest: float, highest: float = math.inf) -> Callable[[str], Any]:
    """Return an argparse type that accepts a finite `kind` (int or float) from `lowest` to `highest`."""

    def convert(text: str) -> Any:
        try:
            value = kind(text)
            if lowest <= value <= highest and math.isfinite(value):
                return value
        except ValueError:
            pass
        span = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} {span}")

    return convert


class Remembered(dict[str, str]):
    """The `--columns` of an earlier run. They apply to a file that has those columns, and are no fault in another."""
