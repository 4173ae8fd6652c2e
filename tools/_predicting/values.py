"""One value as each kind of output holds it: with its type where that output has one, and otherwise as text."""

import datetime
import math
import re
from decimal import Decimal
from typing import Any

from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ERROR_CODES

from ascend_recipes.data.files.json_rows import JsonNumber
from ascend_recipes.data.files.rows import Shown
from ascend_recipes.data.files.tables.marks import Struck
from ascend_recipes.data.files.writing import cells
from ascend_recipes.data.schemas.shapes.values import json_text

_DIGITS_IN_EXCEL = 15
_SHOWN_IN_FULL = 10**11  # Excel shows a whole number of twelve digits as 1.2E+11
_OF_TIME = datetime.date | datetime.time | datetime.timedelta


def as_text(value: Any) -> str:
    """Return a value as a person would read it in its cell."""
    if isinstance(value, Struck):  # plain text can't be struck through, and the user's words must not be lost
        return str(value.value)
    if isinstance(value, Shown):
        return str(value or value.value)
    if value is None or isinstance(value, str):
        return value if value is not None else ""
    return as_json(value) if isinstance(value, dict | list | bool) else str(value)


def as_json(value: Any) -> str:
    """Write a value with its numbers as they were typed. What JSON lacks, such as a date or bytes, is text."""
    return json_text(value, _with_a_json_type)


def _with_a_json_type(value: Any) -> Any:
    if isinstance(value, Shown):
        is_padded_id = re.fullmatch(r"0\d+", value)  # 7 in the format 000
        value = str(value) if is_padded_id or isinstance(value.value, datetime.timedelta) else value.value
    if isinstance(value, Decimal) and value.is_finite():
        return JsonNumber(str(value))
    if isinstance(value, bytes):
        return str(value)
    return None if value != value else value  # JSON has no NaN


def as_number_or_text(value: Any) -> str | float | None:
    """Return what stands in a cell that has no format of its own. An empty cell is None."""
    if _is_kept_by_excel(value) and abs(value) < _SHOWN_IN_FULL:
        return float(value) if isinstance(value, float) else value
    return as_text(value) or None


def as_cell(sheet: Any, value: Any) -> Any:
    """Return a cell for a new workbook. Only what Excel would change, such as an id of 18 digits, becomes text."""
    number_format = None
    if isinstance(value, Shown):
        if value.value in ERROR_CODES:
            return WriteOnlyCell(sheet, value.value)
        number_format = None if value.number_format == "General" else value.number_format
        value = value.value
    if not (isinstance(value, bool) or _is_a_time_for_excel(value) or _is_kept_by_excel(value)):
        return cells.text_cell(sheet, text) if (text := as_text(value)) else None
    cell = WriteOnlyCell(sheet, value)
    if number_format:
        cell.number_format = number_format
    elif isinstance(value, int) and abs(value) >= _SHOWN_IN_FULL:
        cell.number_format = "0"
    elif isinstance(value, JsonNumber | Decimal) and (typed := re.fullmatch(r"-?\d+\.(\d*0)", str(value))):
        cell.number_format = "0." + "0" * len(typed[1])  # 1.50 keeps its zero
    return cell


def _is_a_time_for_excel(value: Any) -> bool:
    """Whether this is a date or a time that Excel can hold: it has no time zones, and starts in 1900."""
    return isinstance(value, _OF_TIME) and not getattr(value, "tzinfo", None) and getattr(value, "year", 1900) >= 1900


def _is_kept_by_excel(value: Any) -> bool:
    """Whether this is a number of which Excel loses no digit that counts."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, Decimal):
        return value.is_finite() and len(value.normalize().as_tuple().digits) <= _DIGITS_IN_EXCEL
    return type(value) is int and abs(value) < 10**_DIGITS_IN_EXCEL
