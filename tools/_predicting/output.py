"""Writing the rows with their answers as a workbook, CSV or JSONL. One row is held at a time."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from openpyxl.utils.cell import get_column_letter

from ascend_recipes.base.console import UserError, some
from ascend_recipes.data.files.rows import Role
from ascend_recipes.data.files.writing import cells, text_files, workbooks

from _predicting import values, workbook_copy
from _predicting.questions import AskedRows, InputSheet
from _predicting.sheet_extension import NewCells, NewColumns
from _predicting.table import MOST_FIELDS, InputRow, OutputTable
from _predicting.workbook_parts import LAST_COLUMN, Package

ROWS_IN_A_SHEET = 1_048_576
_MOST_ADDED = MOST_FIELDS + len(["prediction", "confidence", "reason", "row"])


def require_room(questions: AskedRows, suffix: str) -> None:
    """Refuse an input that a workbook could not hold with its answers, before any is asked for."""
    for sheet in questions.sheets.values() if suffix == ".xlsx" else ():
        if sheet.rows + (0 if sheet.header_row else 1) > ROWS_IN_A_SHEET:
            raise UserError(f"A sheet can't hold {sheet.rows:,} rows. Give --output a .csv or .jsonl file.")
        _require_columns(sheet, len(sheet.columns) + _MOST_ADDED)


def _require_columns(sheet: InputSheet, needed: int) -> None:
    if needed > LAST_COLUMN:
        raise UserError(
            f"{sheet.name} has cells so far to the right that no columns are left for the answers. Clear those cells, "
            "or give --output a .csv or .jsonl file."
        )


def _write_jsonl(path: Path, table: OutputTable) -> None:
    table.add_links()
    text_files.write_lines(path, (_json_line(line, table) for line in table.lines() if line.role is not Role.HEADER))


def _json_line(line: InputRow, table: OutputTable) -> str:
    added = line.added | {"source": line.sheet.name, "row": line.number}
    return values.as_json(_with_every_column(line) | {shown: added.get(name) for name, shown in table.added.items()})


def _with_every_column(line: InputRow) -> dict[str, Any]:
    """Return a row's own cells. In a table it has all columns, and a workbook's empty cell has no value."""
    if not line.sheet.header_row:
        return line.own
    texts = {name: line.own.get(name, "") for name in line.sheet.columns}
    return {name: cell if values.as_text(cell) else None for name, cell in texts.items()} if line.sheet.title else texts


def _write_csv(path: Path, table: OutputTable) -> None:
    table.add_links()
    grid = _grid(table.sheets, table.lines(), table.own_columns, table.added)
    text_files.write_csv(path, (_csv_cells(sheet, own, added) for sheet, own, added in grid))
    table.notes.append("Excel would drop the leading zeros of ids in a CSV file. For Excel, write .xlsx.")


def _csv_cells(sheet: InputSheet | None, own: list[Any], added: list[Any]) -> list[str]:
    guard = cells.as_it_was if sheet and sheet.is_csv else cells.without_formula
    ours = [cells.without_formula(values.as_text(value)) for value in added]
    return [*(guard(values.as_text(value)) for value in own), *ours]


def _write_workbook(path: Path, table: OutputTable) -> None:
    """Write a copy of the input if that is one .xlsx file, and otherwise a new workbook."""
    first, *others = table.questions.copy.paths
    if not others and (package := table.questions.package(first)):
        for title in workbook_copy.write(path, package, _extensions(table, package)):
            table.notes.append(
                f'On the sheet "{title}", the answers could not join an Excel table. Extend it over them before you '
                "sort it, or they will stand beside other rows."
            )
    else:
        _write_new_workbook(path, table)


def _extensions(table: OutputTable, package: Package) -> Iterator[tuple[str, NewColumns, Iterator[NewCells]]]:
    added = _added_to_a_sheet(table)
    for sheet, lines in groupby(table.lines(), lambda line: line.sheet):
        first = package.first_free_column(sheet.title, sheet.header_row)
        columns = NewColumns(sheet.header_row, first, list(added.values()))
        _require_columns(sheet, columns.last)
        table.notes.append(f'On the sheet "{sheet.title}", the answers start in column {get_column_letter(first)}.')
        filled = (line for line in lines if line.role is not Role.NO_DATA)
        rows = ((line.number, [*map(values.as_number_or_text, _added_cells(line, added))]) for line in filled)
        yield sheet.title, columns, rows
    asked = {sheet.title for sheet in table.sheets}
    if others := [title for title in package.sheet_parts if title not in asked]:
        table.notes.append(f"The sheets that were not asked are copied as they are, even if hidden: {some(others)}.")


def _write_new_workbook(path: Path, table: OutputTable) -> None:
    """Write a sheet for each of the input's files or sheets."""
    table.add_links()
    with workbooks.new(path) as book:
        for sheet, lines in groupby(table.lines(), lambda line: line.sheet):
            plain = re.sub(r"[\\/*?:\[\]\x00-\x1f]", " ", sheet.title or sheet.path.stem).strip("' ")
            is_free = sheet.title and sheet.title not in book.sheetnames
            page = book.create_sheet((sheet.title if is_free else plain[:28]) or None)  # openpyxl numbers a taken name
            page.freeze_panes = f"A{(sheet.header_row or 1) + 1}"
            for _, own, added in _grid([sheet], lines, list(sheet.columns), _added_to_a_sheet(table)):
                page.append([values.as_cell(page, value) for value in (*own, *added)])


WRITERS: dict[str, Callable[[Path, OutputTable], None]] = {
    ".xlsx": _write_workbook,
    ".csv": _write_csv,
    ".jsonl": _write_jsonl,
}


def _grid(
    sheets: list[InputSheet], lines: Iterable[InputRow], own_columns: list[str], added: dict[str, str]
) -> Iterator[tuple[InputSheet | None, list[Any], list[Any]]]:
    """Yield the rows of one table: the sheet that each is from, the user's cells, and ours.

    A single table keeps its header where it is. Several, or rows that have none, get one at the top.
    """
    keeps_its_header = len(sheets) == 1 and sheets[0].header_row
    if not keeps_its_header:
        yield None, list(own_columns), list(added.values())
    for line in lines:
        if keeps_its_header or line.role is not Role.HEADER:
            yield line.sheet, [line.own.get(name) for name in own_columns], _added_cells(line, added)


def _added_cells(line: InputRow, added: dict[str, str]) -> list[Any]:
    """Return our cells of a row. In a header of several rows, our names stand in the last."""
    if line.role is Role.HEADER and line.number == line.sheet.header_row:
        return list(added.values())
    return [line.added.get(name) for name in added]


def _added_to_a_sheet(table: OutputTable) -> dict[str, str]:
    """Return the added columns without `source`, which a sheet's title tells."""
    return {name: shown for name, shown in table.added.items() if name != "source"}
