"""One cell as Excel shows it: 007, 1.50 and 10^6, not 7, 1.5 and 106."""

import datetime
from typing import NamedTuple

from ascend_recipes.data.files.documents.markup import notation
from ascend_recipes.data.files.rows import Shown
from ascend_recipes.data.files.tables.marks import Blanked, Struck, Unformatted
from ascend_recipes.data.files.workbooks import number_formats
from ascend_recipes.data.files.workbooks.number_formats import GENERAL


class CellStyle(NamedTuple):
    number_format: str = GENERAL
    is_struck: bool = False


class StyledText(NamedTuple):
    """A part of a cell's text that has its own font."""

    text: str
    is_struck: bool | None = None  # None if it has the cell's font
    position: str = ""  # "superscript" or "subscript"


def without_text(value: str | float) -> Shown:
    """Return a cell that has no text to learn or ask: an error, a picture, or a formula with no stored value."""
    return Shown.of("", value, GENERAL)


def text(content: str | list[StyledText], style: CellStyle) -> str:
    """Return what a cell of text shows, less what is struck through."""
    if isinstance(content, str):
        whole = content.replace("\r\n", "\n")
        kept = "" if style.is_struck else whole
    else:
        standing = [run for run in content if not (style.is_struck if run.is_struck is None else run.is_struck)]
        whole, kept = _joined(content), _joined(standing)
    if kept != whole and whole.strip():
        return Struck.of(kept, whole, GENERAL)
    formatted = number_formats.parse(style.number_format).text(whole)
    return Blanked.of("", whole, GENERAL) if whole and not formatted else formatted


def truth(value: bool, style: CellStyle) -> str:
    return _unless_struck(Shown.of(str(value).upper(), value, GENERAL), style)


def number(value: float, style: CellStyle, epoch: datetime.datetime) -> str:
    """Return what a number shows, which its format may make a date. `epoch` is the workbook's day 0."""
    try:
        typed, formatted = number_formats.parse(style.number_format).number(value, epoch)
    except (OverflowError, ValueError):  # no date has this number, and Excel shows ####
        return without_text(value)
    if formatted is None:
        return _unless_struck(Unformatted.of(number_formats.plain(typed), typed, style.number_format), style)
    return _unless_struck((Shown if formatted else Blanked).of(formatted, typed, style.number_format), style)


def _unless_struck(cell: Shown, style: CellStyle) -> Shown:
    return Struck.of("", cell.value, cell.number_format) if style.is_struck else cell


def _joined(runs: list[StyledText]) -> str:
    parts = (notation.LinePart(run.text, notation.SHIFTS.get(run.position, "")) for run in runs)
    return notation.joined(parts).replace("\r\n", "\n")
