"""Rows from CSV, TSV and the sheets of a workbook. Every cell is text."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from common.columns import HOW_TO_NAME, Columns
from common.console import UserError
from common.rows import MAX_CHARACTERS, TOO_LONG, BadRow, Row

HEADER_WITHIN = 30  # rows; a title and notes may stand above it
_DELIMITERS = ",\t;|，"

Line = tuple[int, list[str], BadRow | None]  # a row's number, its cells, and why they can't be trusted


def find_delimiter(head: list[str], columns: Columns, may_be_prose: bool) -> str | None:
    """The delimiter under which one of the first lines is a header. Counting delimiters fails on prose cells."""
    widths = {}
    for delimiter in _DELIMITERS:
        if header := find_header(list(split(head, delimiter)), columns):
            names = [cell.strip() for cell in header[1]]
            # A sentence may well begin "Text, ...", but hardly "question,answer".
            by_chance = any(columns.recognises([name]) for name in names) and not (delimiter == "\t" and names[1:])
            if not (may_be_prose and by_chance and not columns.named):
                widths[delimiter] = len(names)
    return max(widths, key=lambda delimiter: widths[delimiter], default=None)


def widest_split(head: list[str]) -> list[Line]:
    """The likeliest cells of a table whose header is unknown, to show in an error."""
    return max((list(split(head, d)) for d in _DELIMITERS), key=lambda rows: _width(rows[:3]))


def split(lines: Iterable[str], delimiter: str) -> Iterator[Line]:
    """Like `csv.reader`, but a quote that never closes costs one line, and does not swallow those after it."""
    csv.field_size_limit(MAX_CHARACTERS)
    source, again, taken = iter(lines), deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    number = 1
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                yield number, cells, BadRow(TOO_LONG) if sum(map(len, taken)) > MAX_CHARACTERS else None
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            line = taken[0]
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            if len(line) > MAX_CHARACTERS:
                yield number, [line], BadRow(TOO_LONG)
            elif line.count('"') % 2:
                yield number, [line], BadRow('a quote is not closed; inside a quoted cell, write " as ""')
            else:  # typed text that merely starts with a quotation
                yield number, line.split(delimiter), None
            number += 1


def read(name: str, lines: Iterator[Line], columns: Columns, allow_extra_cells: bool = False) -> Iterator[Row]:
    head = list(islice(lines, HEADER_WITHIN))
    header = find_header(head, columns)
    if not header:
        raise unknown_header(name, head)
    names = [cell.strip() for cell in header[1]]
    try:
        columns.parts(names)
    except BadRow as rivals:
        raise UserError(f"In {name}, {rivals.reason}.") from None
    for number, raw, fault in chain(head[head.index(header) + 1 :], lines):
        cells = [cell.strip() for cell in raw]
        if not any(cells) or [cell.lstrip("\ufeff") for cell in cells] == names:  # joined exports repeat the header
            continue
        if not fault and not allow_extra_cells and any(cells[len(names) :]):
            fault = BadRow("more cells than the header has; a cell that holds the separator needs quotes")
        if fault:
            yield Row(name, number, " | ".join(raw), fault)
        else:
            cells += [""] * (len(names) - len(cells))
            yield Row(name, number, {column: cell for column, cell in zip(names, cells, strict=False) if column})


def unknown_header(name: str, head: list[Line]) -> UserError:
    widest = max((cells for _, cells, _ in head), key=lambda cells: sum(map(bool, cells)), default=[])
    shown = ", ".join(cell.strip()[:40] for cell in widest[:30] if cell.strip())
    return UserError(
        f"{name} has no columns that are known to hold training text. Its header seems to be: {shown}. "
        f"If that is data, add a header such as question,answer. Otherwise {HOW_TO_NAME}."
    )


def find_header(head: list[Line], columns: Columns) -> Line | None:
    headers = (line for line in head if not line[2] and columns.recognises(cell.strip() for cell in line[1]))
    # A title such as "Text" or "对话" is a header of one column; the real one below it has more.
    return max(islice(headers, 2), key=lambda line: _width([line]) > 1, default=None)


def _width(lines: list[Line]) -> int:
    return max((sum(bool(cell.strip()) for cell in cells) for _, cells, _ in lines), default=0)
