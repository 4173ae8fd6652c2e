"""A command-line parser whose errors are short. It needs only the standard library."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import functools
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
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
        self.twins: Mapping[str, str] = {}  # other programs' names that are accepted, each with our flag's name
        self.advice: Mapping[str, str] = {}  # their names that are refused, each with what to use

    def group(self, title: str) -> Any:
        """Return the part of the help that has this title, and begin it if there is none."""
        return next((one for one in self._action_groups if one.title == title), None) or self.add_argument_group(title)

    def explain_anew(self, flag: str, text: str) -> None:
        """Replace the help of a shared flag that means something narrower here."""
        self._option_string_actions[flag].help = text

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help lists the flags.")

    def read(self, argv: Sequence[str] | None = None) -> argparse.Namespace:
        """Parse the command line. Refuse all unknown flags at once, each with what to use instead."""
        words = [self._under_our_name(word) for word in (sys.argv[1:] if argv is None else argv)]
        try:
            flags, left_over = self.parse_known_args(words)
        except UserError:  # an unknown flag may be why, as when --dataset stands for the required --data
            self._refuse_unknown(words)
            raise
        self._refuse_unknown(left_over)
        if left_over:
            self.error(f"No flag takes {left_over[0]}")
        return flags

    def _under_our_name(self, word: str) -> str:
        """Return a word of the command line, with our flag in place of its twin."""
        flag, equals, value = word.partition("=")
        if not flag.startswith("--") or self._has(flag) or _name_of(flag) not in self.twins:
            return word
        ours = f"--{self.twins[_name_of(flag)]}"
        return ours + equals + value if self._has(ours) else word

    def _has(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def _refuse_unknown(self, words: Iterable[str]) -> None:
        flags = dict.fromkeys(word.partition("=")[0] for word in words)
        unknown = [flag for flag in flags if re.fullmatch(r"--?[A-Za-z][\w-]*", flag) and not self._has(flag)]
        lines = [flag + self.hint_for(flag) for flag in unknown]
        if len(lines) == 1:
            self.error(f"Unknown flag {lines[0]}")
        if lines:
            raise UserError("\n  ".join(["Unknown flags:", *lines]) + "\n--help lists the flags.")

    def hint_for(self, flag: str) -> str:
        """Return what to use in place of an unknown flag, as a clause that follows its name, or "" if we can't tell."""
        name = _name_of(flag)
        advice = f"--{self.twins[name]}" if name in self.twins else self.advice.get(name)
        if not advice:
            close = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.7)
            return f"; the closest is {close[0]}" if close else ""
        ours = re.match(r"--\w+", advice)
        if ours and not self._has(ours[0]):
            return f"; we call it {ours[0]}, but this recipe lacks it"
        return f"; use {advice}"


def _name_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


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


class Remembered(dict):  # not dict[str, str], which the doctor's oldest Python can't read
    """The `--columns` of an earlier run. They apply to a file that has those columns, and are no fault in another."""
