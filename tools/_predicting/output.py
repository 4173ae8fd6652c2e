"""The input's rows with their answers, as a workbook, CSV or JSONL. One row is held at a time."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from common.generation.answers import Answer
from common.judging.task import fields_of, parse_json
from common.readers import json_rows
from common.readers.rows import BadRow, Row, Shown
from common.readers.shapes.values import json_text

from _predicting.questions import cells_of
from _shared import cells

ROWS_IN_A_SHEET = 1_048_575  # below the header
CUT = "the answer was cut at --max_new_tokens"
_MOST_FIELDS = 100  # where the keys of JSON answers are data themselves, there is no end of them

Place = tuple[str, str]  # a row's file and sheet


class Table:
    """The output's columns: the input's, `prediction`, `confidence`, and those that some answer calls for."""

    def __init__(self, columns: dict[Place, dict[str, None]], answers: Iterable[Answer]) -> None:
        self.inputs = columns
        self.reasons, fields = Counter[str](), Counter[str]()
        for answer in answers:
            fields.update(_fields(answer).keys())
            self.reasons.update(filter(None, [_reason(answer)]))
        commonest = {name for name, _ in fields.most_common(_MOST_FIELDS)}
        added = ["prediction", "confidence", *(f"prediction.{name}" for name in fields if name in commonest)]
        added += ["reason"] if self.reasons else []
        added += ["source"] if len(columns) > 1 else []
        self.all_inputs = list(dict.fromkeys(name for names in columns.values() for name in names))
        self.added: dict[str, str] = {}  # and what each is called, since the input may have that name
        for name in added:
            self.added[name] = cells.free_name(name, [*self.all_inputs, *self.added.values()])

    def lines(self, rows: Iterable[Row], answers: Iterable[Answer]) -> Iterator[tuple[Place, dict[str, Any]]]:
        """Yield each row's place, and its cells with the added ones."""
        for row, answer in zip(rows, answers, strict=True):
            values = {f"prediction.{name}": value for name, value in _fields(answer).items()}
            confidence = None if answer.confidence is None else float(f"{answer.confidence:.6g}")
            values |= {"prediction": str(answer), "confidence": confidence, "reason": _reason(answer)}
            values["source"] = Path(row.file).name
            yield (row.file, row.sheet), cells_of(row) | {shown: values.get(name) for name, shown in self.added.items()}


Lines = Iterable[tuple[Place, dict[str, Any]]]


def _write_jsonl(path: Path, table: Table, lines: Lines) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as out:  # half an emoji stays an escape
        out.writelines(_as_json(line) + "\n" for _, line in lines)


def _write_csv(path: Path, table: Table, lines: Lines) -> None:
    names = [*table.all_inputs, *table.added.values()]
    # Without a BOM, Excel guesses a local code page.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as out:
        writer = csv.writer(out)
        writer.writerow(map(cells.without_formula, names))
        writer.writerows([cells.without_formula(_as_text(line.get(name))) for name in names] for _, line in lines)


def _write_workbook(path: Path, table: Table, lines: Lines) -> None:
    """Write a sheet for each of the input's files or sheets."""
    book, sheets = Workbook(write_only=True), dict[Place, tuple[Any, list[str]]]()
    added = [shown for name, shown in table.added.items() if name != "source"]
    for (file, title), names in table.inputs.items():
        plain = re.sub(r"[\\/*?:\[\]\x00-\x1f]", " ", title or Path(file).stem).strip("' ")
        sheet = book.create_sheet((title or plain[:28]) or None)  # openpyxl numbers a name that is taken
        sheet.freeze_panes = "A2"
        sheet.append([_cell(sheet, name) for name in (*names, *added)])
        sheets[file, title] = sheet, [*names, *added]
    for place, line in lines:
        sheet, header = sheets[place]
        sheet.append([_cell(sheet, line.get(name)) for name in header])
    book.save(path)


WRITERS: dict[str, Callable[[Path, Table, Lines], None]] = {
    ".xlsx": _write_workbook,
    ".csv": _write_csv,
    ".jsonl": _write_jsonl,
}


def _cell(sheet: Any, value: Any) -> Any:
    """Return a cell of text, unless the value is a number or a date that Excel will show as it was typed."""
    if isinstance(value, Shown) and not _is_a_long_id(value.value):
        cell = WriteOnlyCell(sheet, value.value)
        cell.number_format = value.number_format
        return cell
    if type(value) in (int, float) and not _is_a_long_id(value):
        return value
    return cells.text_cell(sheet, text) if (text := _as_text(value)) else None


def _is_a_long_id(value: Any) -> bool:
    """Excel shows a whole number of twelve digits as 1.2E+11, and keeps only fifteen."""
    return isinstance(value, int) and abs(value) >= 10**11


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return _as_json(value) if isinstance(value, dict | list | bool) else str(value)


def _as_json(value: Any) -> str:
    """Write a value with its numbers as they were typed. What JSON lacks, such as a Parquet file's bytes, is text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json_text(str(key))}: {_as_json(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return json_text(None if value != value else str(value) if isinstance(value, bytes) else value)


def _fields(answer: Answer) -> dict[str, Any]:
    """Return the fields of a JSON answer, with numbers as the model wrote them."""
    try:
        return fields_of(json_rows.loads(answer.text, "it")) if parse_json(answer.text) else {}
    except BadRow:
        return {}


def _reason(answer: Answer) -> str:
    return answer.problem or ("" if answer.stopped else CUT)
