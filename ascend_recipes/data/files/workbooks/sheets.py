"""The rows of a workbook: which of its sheets are read."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import BinaryIO

from ascend_recipes.base.console import UserError
from ascend_recipes.data.files import limits, tables
from ascend_recipes.data.files.rows import Notify, Row
from ascend_recipes.data.files.tables import picture_columns, table_rows
from ascend_recipes.data.files.tables.omissions import Omissions
from ascend_recipes.data.files.wanted import Wanted
from ascend_recipes.data.files.workbooks.grid import Sheet

OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # a container of named streams, which tell what it holds
_PROTECTED = "a password-protected Office file. Save it as .xlsx or .docx, without a password"
_OTHER_OFFICE = "an old-style Office file that is damaged, or holds no workbook. Save it as .xlsx or .txt"
_OFFICE_STREAMS = {
    "Workbook": None,
    "Book": None,
    "EncryptedPackage": _PROTECTED,
    "WordDocument": "an old-style Word document. Save it as .docx",
    "PowerPoint Document": "an old-style PowerPoint presentation. Save it as a PDF",
}


def is_xlsx(stream: BinaryIO) -> bool:
    """Whether a file is a whole .xlsx workbook. It reads only the list of the parts, of which pictures may be large."""
    try:
        with zipfile.ZipFile(stream) as archive:
            return any(name.startswith("xl/workbook") for name in archive.namelist())
    except Exception:  # whoever reads the file next says what is wrong with it
        return False


def xlsx_rows(name: str, file: BinaryIO, expansion: limits.Expansion, columns: Wanted, notify: Notify) -> Iterator[Row]:
    from ascend_recipes.data.files.workbooks import excel

    expansion.check_package(file, limits.SHEETS)
    yield from _workbook(name, list(excel.sheets(file)), expansion, columns, notify)


def xls_rows(name: str, data: bytes, expansion: limits.Expansion, columns: Wanted, notify: Notify) -> Iterator[Row]:
    from ascend_recipes.data.files.workbooks import old_excel

    if verdict := why_not_a_workbook(data):
        raise UserError(f"{name} is {verdict}.")
    try:
        sheets = list(old_excel.sheets(data))
    except old_excel.PasswordError:
        raise UserError(f"{name} is {_PROTECTED}.") from None
    yield from _workbook(name, sheets, expansion, columns, notify)


def why_not_a_workbook(data: bytes) -> str | None:
    """Return what an old-style Office file is, with the remedy, or None if it is a workbook.

    The first known stream decides, because those of an embedded document come later.
    """
    names = b"|".join(f"{stream}\0".encode("utf-16-le") for stream in _OFFICE_STREAMS)
    for found in re.finditer(names, data):
        if found.start() % 128 == 0:  # the start of an entry in the list of streams
            return _OFFICE_STREAMS[found[0].decode("utf-16-le").rstrip("\0")]
    return _OTHER_OFFICE


def _workbook(
    name: str, sheets: list[Sheet], expansion: limits.Expansion, columns: Wanted, notify: Notify
) -> Iterator[Row]:
    refusals, left_out = [], Omissions(name)
    has_a_table = has_a_row = False
    for title, is_hidden, grid in sheets:
        if columns.takes_pictures:
            grid.fill_the_cells_under_pictures()
        lines = expansion.checked_lines(iter(grid))
        place, left_out.sheet = (f"{name} [{title}]", title) if len(sheets) > 1 else (name, "")
        head = list(islice(lines, tables.HEADER_WITHIN))
        head = picture_columns.with_a_heading(head, grid.marks) if columns.takes_pictures else head
        if not head or (columns.takes_pictures and not any(any(cells) for _, cells, _ in head)):
            if not is_hidden and (grid.marks.pictures or grid.marks.drawings):
                notify(f"{place} has only pictures or drawings, and was left out.")
        elif is_hidden:
            notify(f"{place} is hidden, and was left out.")
        elif header := tables.find_header(head, columns, grid.marks):
            has_a_table = True
            for row in table_rows.Table(place, header, grid.marks, left_out).rows(head, lines):
                has_a_row = True
                yield replace(row, sheet=title)
        else:
            refusals.append((place, tables.unknown_header(place, head, columns, grid.marks)))
    if refusals and not has_a_table:
        raise refusals[0][1]
    if left_out.hides_rows() and not has_a_row:
        raise UserError(f"{name} shows no row of data. {' '.join(left_out.notices())}")
    for place, _ in refusals:
        notify(f"{place} has no known columns, and was left out.")
    for notice in left_out.notices():
        notify(notice)
