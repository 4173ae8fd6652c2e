"""The rows as a workbook for a person to correct, as CSV or as JSONL. One row is held at a time."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from openpyxl.styles import Alignment
from openpyxl.utils import get_column_letter

from ascend_recipes.data.files.writing import cells, text_files, workbooks

Rows = Iterable[dict[str, Any]]
_WIDTHS = {"source": 30}  # in characters; the other columns hold sentences


def _jsonl(path: Path, columns: Sequence[str], rows: Rows) -> None:
    text_files.write_lines(path, (json.dumps(row, ensure_ascii=False) for row in rows))


def _workbook(path: Path, columns: Sequence[str], rows: Rows) -> None:
    wrapped = Alignment(wrap_text=True, vertical="top")
    with workbooks.new(path) as book:
        sheet = book.create_sheet("model-written pairs")
        sheet.freeze_panes = "A2"
        for number, name in enumerate(columns, 1):
            sheet.column_dimensions[get_column_letter(number)].width = _WIDTHS.get(name, 55)
        sheet.append(list(columns))
        for row in rows:
            line = [cells.text_cell(sheet, row.get(name, "")) for name in columns]
            for cell in line:
                cell.alignment = wrapped
            sheet.append(line)


def _csv(path: Path, columns: Sequence[str], rows: Rows) -> None:
    lines = ([cells.without_formula(row.get(name, "")) for name in columns] for row in rows)
    text_files.write_csv(path, chain([columns], lines))


WRITERS: dict[str, Callable[[Path, Sequence[str], Rows], None]] = {".xlsx": _workbook, ".csv": _csv, ".jsonl": _jsonl}
