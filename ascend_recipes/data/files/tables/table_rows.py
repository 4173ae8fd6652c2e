"""The rows of a table, by its header: which of them are data, and which are titles, totals, hidden or blank."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from ascend_recipes.base.console import UserError
from ascend_recipes.data.files.rows import BadRow, Notify, Role, Row
from ascend_recipes.data.files.tables import csv_guards, header_rows, headers, omissions, unknown_headers
from ascend_recipes.data.files.tables.cell_values import CellReader, by_column
from ascend_recipes.data.files.tables.header_rows import Header
from ascend_recipes.data.files.tables.marks import Marks
from ascend_recipes.data.files.tables.omissions import Omission, Omissions
from ascend_recipes.data.files.tables.splitting import Line, trimmed
from ascend_recipes.data.files.tables.totals import Totals, Verdict
from ascend_recipes.data.files.wanted import Wanted

_FENCE = "```"  # text copied from a chat ends with one
_EXTRA_CELLS = "more cells than the header has; a cell that holds the separator needs quotes"


def read(name: str, lines: Iterator[Line], columns: Wanted, is_sheet: bool, notify: Notify) -> Iterator[Row]:
    """Yield the rows below a table's header, each as a dict by column name. Refuse a table with no known header.

    What is no data is left out, with a notice. If `columns.keeps_every_row`, those rows come too, each with its role.
    """
    marks = Marks() if is_sheet else None
    head = list(islice(lines, headers.HEADER_WITHIN))
    header = headers.find_header(head, columns, marks)
    if not header:
        raise unknown_headers.unknown_header(name, head, columns, marks)
    left_out = Omissions(name)
    yield from Table(name, header, marks, left_out).rows(head, lines)
    for notice in left_out.notices():
        notify(notice)


class Table:
    """One table, whose header is known. Only a sheet has `marks`."""

    def __init__(self, file: str, header: Header, marks: Marks | None, left_out: Omissions) -> None:
        self._file, self._header, self._left_out = file, header, left_out
        self._is_sheet, self._marks = marks is not None, marks or Marks()
        self._keeps_every_row = header.columns.keeps_every_row
        self._names = header.names if self._is_sheet else csv_guards.unguarded(header.names, header.names)
        self._cells = CellReader(file, self._names, header.columns, self._marks, left_out)

    def rows(self, head: list[Line], rest: Iterator[Line]) -> Iterator[Row]:
        """Yield the rows of data or, if the columns keep every row, all rows with their roles."""
        below = [line for line in head if line[0] > self._header.last]
        totals = Totals(self._cells.used, [trimmed(self._cells.visible(raw)) for _, raw, _ in below])
        rows = self._with_roles(chain(head, rest), totals, self._explanations(below))
        if self._keeps_every_row:
            yield from self._with_gaps_filled(rows)
        else:
            yield from (row for row in rows if row.role is Role.DATA)
        self._cells.count_what_lies_outside()

    def _explanations(self, below: list[Line]) -> set[int]:
        """Return the numbers of the rows right under the header that only explain it."""
        numbers = set()
        for line, raw, fault in below[:2]:
            cells = trimmed(self._cells.visible(raw))
            if fault or not cells or not header_rows.explains(self._header, cells, self._cells.used):
                break
            numbers.add(line)
        return numbers

    def _with_roles(self, lines: Iterator[Line], totals: Totals, explanations: set[int]) -> Iterator[Row]:
        """Yield a row for each line, in their order."""
        held: list[Row] = []  # from the first row that is no data if the table ends with it
        for position, (line, raw, fault) in enumerate(lines, 1):
            if not self._is_sheet:
                raw = csv_guards.unguarded(self._names, raw)
            number = line if self._is_sheet else position
            stored = by_column(self._names, raw) if self._keeps_every_row else None
            row = Row(self._file, line, None, number=number, stored=stored, role=Role.NO_DATA)
            stored_cells, seen = trimmed(raw), self._cells.visible(raw)
            cells = stored_cells if seen is raw else trimmed(seen)
            if line < self._header.first:
                yield self._no_data(row, omissions.TITLE) if cells and not cells[0].startswith(_FENCE) else row
            elif line <= self._header.last:
                yield replace(row, role=Role.HEADER)
            elif line in explanations:
                yield self._no_data(row, omissions.EXPLANATION)
            elif self._repeats_the_header(line, stored_cells):  # a second export starts
                yield from self._as_footers(held)
                totals.start_again()
                yield row
            else:
                is_hidden = line in self._marks.hidden_rows
                is_judged = cells and cells != [_FENCE] and not fault
                verdict = totals.judge(cells, seen, is_hidden) if is_judged else Verdict.DATA
                if verdict is Verdict.TOTAL or (verdict is Verdict.FOOTER and totals.is_below_a_total):
                    row = self._no_data(row, omissions.TOTAL)
                else:
                    row = self._data(row, seen, cells, fault, verdict)
                if row.role is Role.DATA and verdict is not Verdict.FOOTER:
                    yield from held
                    held.clear()
                    yield row
                elif held or row.role is Role.DATA:
                    held.append(row)
                else:
                    yield row
        yield from self._as_footers(held)

    def _data(self, row: Row, raw: list[str], cells: list[str], fault: BadRow | None, verdict: Verdict) -> Row:
        """Return a row that is no total as data, unless it is blank, a heading, hidden or struck through."""
        if not self._keeps_every_row:
            if row.line in self._marks.hidden_rows:
                return self._no_data(row, omissions.HIDDEN_ROW)
            if self._is_sheet and self._cells.is_struck_out(raw):
                return self._no_data(row, omissions.STRUCK_ROW)
        if self._cells.is_a_heading(row.line, cells):
            return self._no_data(row, omissions.HEADING)
        if verdict is Verdict.DOUBTFUL and not self._keeps_every_row:  # one answer too many does no harm
            raise UserError(
                f"{self._file}:{row.line} reads like a total ({', '.join(filter(None, cells))}), but the rows above it "
                'do not add up to it. If it is a total, delete it. If it is data, add a last column "note", and write '
                '"data" there in this row.'
            )
        if self._is_sheet:
            self._cells.count_changed_cells(row.line, raw)
        # In a sheet, a cell beyond the header is someone's remark: unlike in CSV, it can't be a split answer.
        elif not fault and len(cells) > len(self._names):
            fault = BadRow(_EXTRA_CELLS)
        if cells == [_FENCE] or not (cells or any(position < len(raw) for position in self._cells.used)):
            return row
        fault = fault or self._cells.fault(row.line, raw)
        pictures = {}
        try:
            pictures = self._cells.pictures(row.line, raw)
        except BadRow as unreadable:
            fault = fault or unreadable
        if not (cells or fault or any(pictures.values())):
            return row
        if not fault and verdict is Verdict.DATA and (place := self._cells.overlapping_picture(row.line, pictures)):
            raise UserError(
                f"{self._file}:{row.line} has no picture of its own, but the one in {place} reaches into it, so the "
                "pictures may be a row off. Make the rows taller or the pictures smaller, until each lies in its own."
            )
        is_unread = fault and not self._header.columns.keeps_every_cell
        value = " | ".join(raw) if is_unread else self._cells.by_name(row.line, cells) | pictures
        return Row(self._file, row.line, value, fault, number=row.number, stored=row.stored)

    def _no_data(self, row: Row, kind: Omission) -> Row:
        """Count a row that is left out. One that is written back is not left out."""
        if not self._keeps_every_row:
            self._left_out.add(kind, row.line)
        return replace(row, role=Role.NO_DATA)

    def _as_footers(self, held: list[Row]) -> Iterator[Row]:
        """Yield the rows with which a table ends, as no data."""
        for row in held:
            yield self._no_data(row, omissions.TOTAL) if row.role is Role.DATA else row
        held.clear()

    def _with_gaps_filled(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Add the blank rows, which a sheet does not store."""
        previous = 0
        for row in rows:
            for number in range(previous + 1, row.number):
                yield Row(self._file, number, None, number=number, stored={}, role=Role.NO_DATA)
            previous = row.number
            yield row

    def _repeats_the_header(self, line: int, cells: list[str]) -> bool:
        """Whether a row is the header again. It may lack the columns that were added since, as by `predict.py`.

        Refuse one that has the header's names, with a column that we read in another place.
        """
        first = cells[0].lstrip("\ufeff") if cells else None
        if first not in self._names and all(first != names[0] for names in self._header.rows):
            return False
        cells = [first or "", *cells[1:]]
        for names in (self._names, *self._header.rows):
            if cells == names or (len(cells) > 1 and cells == names[: len(cells)]):
                return True
        has_the_names = sorted(cells) == sorted(self._names)
        if has_the_names and any(cells[position] != self._names[position] for position in self._cells.used):
            raise UserError(
                f"{self._file}:{line} starts a second table, whose columns stand in another order. Give that table "
                "a sheet or a file of its own."
            )
        return False
