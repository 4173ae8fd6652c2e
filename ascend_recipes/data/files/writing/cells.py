"""Writing users' and models' text into a table, where it must stay text."""

import re
import unicodedata
from collections.abc import Collection
from typing import Any

from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.rich_text import CellRichText

from ascend_recipes.base.console import printable
from ascend_recipes.data.files.tables import csv_guards

_IN_A_CELL = 32_767  # UTF-16 units
_CUT = " [cut: too long for a cell]"
_QUOTATION = re.compile(r"'+[^']+'")


def fitted(text: str, units: int = _IN_A_CELL) -> str:
    """Return as much of the text as a cell of Excel takes."""
    if 2 * len(text) > units and len(encoded := text.encode("utf-16-le", "surrogatepass")) > 2 * units:
        return encoded[: 2 * (units - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
    return text


def workbook_text(text: str) -> str:
    """Return a text as a workbook stores it."""
    text = fitted(text.encode(errors="backslashreplace").decode())
    # XML has no control characters. The format spells them _x001B_, and so must escape that spelling too.
    return re.sub("_(?=x[0-9A-Fa-f]{4}_)|[\x00-\x08\x0b-\x1f\ufffe\uffff]", _escape, text)


def _escape(found: re.Match[str]) -> str:
    return f"_x{ord(found[0]):04X}_"


def text_cell(sheet: Any, text: str) -> Any:
    """Return a workbook's cell that holds this text, and is no formula even when someone edits it."""
    text = workbook_text(text)
    # openpyxl would cut a plain text that only its escapes have made too long.
    cell = WriteOnlyCell(sheet, CellRichText(text) if len(text) > _IN_A_CELL else text)
    cell.data_type, cell.number_format = "s", "@"
    return cell


def without_formula(text: str) -> str:
    """Put an apostrophe before a CSV cell that a spreadsheet would run. Our readers take it off again."""
    return "'" + text if csv_guards.looks_like_a_formula(text) else text


def as_it_was(cell: str) -> str:
    """Return a cell of the user's own CSV file for another one: unchanged, unless opening it could do harm.

    A phone number or a bullet is no more of a formula here than in the user's file, since it can't call anything.
    """
    if isinstance(cell, csv_guards.Unguarded):
        return cell.written
    if cell.startswith("'"):  # a guard of the user's own, unless it opens a quotation, which must read back whole
        return without_formula(cell) if _QUOTATION.match(cell) else cell
    bare = unicodedata.normalize("NFKC", cell).strip()
    return without_formula(cell) if bare.startswith("=") or _can_call(bare) else cell


def _can_call(formula: str) -> bool:
    """Whether a formula may call a function or, by the signs |, ! and [, reach another program or file."""
    before_last_bracket = formula.rpartition("(")[0]
    return any(sign in formula for sign in "|![") or any(map(str.isalpha, before_last_bracket))


def for_excel(text: str) -> str:
    """Return a CSV cell that Excel keeps as text: it would also turn some into a date or another number."""
    text = fitted(printable(text.replace("\r\n", "\n")), _IN_A_CELL - len("'"))
    return "'" + text if csv_guards.is_changed_by_excel(text) else text


def free_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, or else `name_2`, `name_3`, ..., whichever no other column has, in any case of letters."""
    folded = {other.casefold() for other in taken}
    candidates = (f"{name}_{number}" if number > 1 else name for number in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate.casefold() not in folded)
