"""Writing users' and models' text into a table, where it must stay text."""

import re
import unicodedata
from collections.abc import Collection
from typing import Any

from openpyxl.cell import WriteOnlyCell

from common.base.console import printable

_IN_A_CELL = 32_000  # UTF-16 units; Excel takes 32,767


def fitted(text: str) -> str:
    """Return as much of the text as a cell of Excel takes."""
    if 2 * len(text) > _IN_A_CELL and len(units := text.encode("utf-16-le", "surrogatepass")) > 2 * _IN_A_CELL:
        return units[: 2 * _IN_A_CELL].decode("utf-16-le", "ignore") + " [cut: too long for a cell]"
    return text


def text_cell(sheet: Any, text: str) -> Any:
    """Return a workbook's cell that holds this text, and is no formula even when someone edits it."""
    # XML has no control characters. The format spells them _x001B_, and so must escape that spelling too.
    text = re.sub("_(?=x[0-9A-Fa-f]{4}_)|[\x00-\x08\x0b-\x1f\ufffe\uffff]", _escape, fitted(text))
    cell = WriteOnlyCell(sheet, text.encode(errors="backslashreplace").decode())
    cell.data_type, cell.number_format = "s", "@"
    return cell


def _escape(found: re.Match[str]) -> str:
    return f"_x{ord(found[0]):04X}_"


def without_formula(text: str) -> str:
    """Put an apostrophe before a CSV cell that a spreadsheet would run. A signed number is no formula."""
    bare = unicodedata.normalize("NFKC", text).strip()
    is_formula = bare.startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+]?[\d.,]*%?", text)
    return "'" + text if is_formula or text.startswith("\t") else text


def for_excel(text: str) -> str:
    """Return a CSV cell that Excel keeps as text: it would also turn some into a date or another number."""
    text = fitted(printable(text.replace("\r\n", "\n")))
    bare = unicodedata.normalize("NFKC", text).strip()
    is_changed = re.fullmatch(r"[\d\s.,:/%()$¥Ee+年月日-]+", bare) and not re.fullmatch(r"0|[1-9]\d{0,10}", text)
    if bare.startswith(("+", "-")) or (is_changed and re.search(r"\d", bare)):
        return "'" + text
    return without_formula(text)


def free_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, or else `name_2`, `name_3`, ..., whichever no other column has."""
    candidates = (f"{name}_{number}" if number > 1 else name for number in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)
