"""The apostrophe that keeps a spreadsheet from running a CSV cell: which cells get one, and how it comes off again."""

import re
import unicodedata
from collections.abc import Callable

_SIGNED_NUMBER = re.compile(r"[-+]?[\d.,]*%?")
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/%()$¥Ee+年月日-]+")
_SHORT_INTEGER = re.compile(r"0|[1-9]\d{0,10}")
_FILE_AND_LINE = re.compile(r".+:\d+")
_COLUMNS_OF_PREDICT = re.compile(r",prediction(_\d+)?,confidence(_\d+)?,")


class Unguarded(str):
    """A cell whose apostrophe was taken off. `written` is the cell as its file has it."""

    @property
    def written(self) -> str:
        return "'" + self


def looks_like_a_formula(text: str) -> bool:
    """Whether a spreadsheet would try to run this cell. A signed number is no formula.

    Apostrophes at the start are looked past. So a text that begins with its own gets one more, and reads back whole.
    """
    text = text.lstrip("'")
    return text.startswith("\t") or (
        _bare(text).startswith(("=", "+", "-", "@")) and not _SIGNED_NUMBER.fullmatch(text)
    )


def is_changed_by_excel(text: str) -> bool:
    """Whether Excel would run this cell, or turn it into a date or another number."""
    text = text.lstrip("'")
    bare = _bare(text)
    has_figures = _NUMBER_OR_DATE.fullmatch(bare) and re.search(r"\d", bare) and not _SHORT_INTEGER.fullmatch(text)
    return bool(has_figures) or bare.startswith(("+", "-")) or looks_like_a_formula(text)


def unguarded(names: list[str], cells: list[str]) -> list[str]:
    """Return a CSV row without the apostrophes that one of our tools put in. Any other file's row stays as it is."""
    if not any(cell.startswith("'") for cell in cells) or not (was_guarded := _rule_of_the_writer(names, cells)):
        return cells
    return [Unguarded(cell[1:]) if cell.startswith("'") and was_guarded(cell) else cell for cell in cells]


def _rule_of_the_writer(names: list[str], cells: list[str]) -> Callable[[str], bool] | None:
    """Return the rule by which the tool that wrote this row guards its cells, or None if the row is not ours.

    The columns tell the tool, since they outlast a person's corrections in a spreadsheet.
    """
    if names[:3] == ["line", "question", "expected"] and "confidence" in names:  # evaluate.py
        return is_changed_by_excel
    if _COLUMNS_OF_PREDICT.search(f",{','.join(names)},"):
        return looks_like_a_formula
    row = dict(zip(names, cells, strict=False))
    # make_pairs.py. Other files have these three columns too, but no quote or line number with the source.
    if {"question", "answer", "source"} <= row.keys() and ("quote" in names or _FILE_AND_LINE.fullmatch(row["source"])):
        return looks_like_a_formula
    return None


def _bare(text: str) -> str:
    """Return the text without spaces around it, and with full-width signs as plain ones."""
    return unicodedata.normalize("NFKC", text).strip()
