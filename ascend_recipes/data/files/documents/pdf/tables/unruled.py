"""Tables that are drawn without lines, whose columns only the gaps in the text tell."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ascend_recipes.data.files.documents.pdf.lines import NUMBER, Line, Part
from ascend_recipes.data.files.documents.pdf.tables.table import YEAR, PdfCell, PdfTable, header_of, lines_in

_SLACK = 20  # points, by which the text of a column may move from one part of a table to the next


def with_tables(items: list[Line | PdfTable]) -> list[Line | PdfTable]:
    """Turn each run of lines that have cells into a table, with the lines that belong to its cells."""
    result: list[Line | PdfTable] = []
    place = 0
    while place < len(items):
        first = items[place]
        if not isinstance(first, Line) or not first.cells:
            result.append(first)
            place += 1
            continue
        lines = [first]
        while (place := place + 1) < len(items) and isinstance(line := items[place], Line) and _is_a_row(line, lines):
            lines.append(line)
        result.append(_unruled_table(lines, result))
    return result


def without_frames(items: list[Line | PdfTable]) -> Iterator[Line | PdfTable]:
    """Yield the items, but the text of each table that is only a frame."""
    for item in items:
        if isinstance(item, Line) or item.holds_data:
            yield item
            continue
        for inner in with_tables(list(item.lines)):
            yield from [inner] if isinstance(inner, Line) or inner.holds_data else inner.lines


def are_aligned(earlier: PdfTable, later: PdfTable) -> bool:
    """Whether two tables without lines have the same columns and the same size of type."""
    pairs = zip(earlier.columns, later.columns, strict=False)
    overlap = all(one[0] < other[1] + _SLACK and other[0] < one[1] + _SLACK for one, other in pairs)
    has_the_same_type = abs(earlier.lines[-1].size - later.lines[0].size) < 0.6
    return overlap and has_the_same_type and len(earlier.columns) == len(later.columns)


def _is_a_row(line: Line, lines: list[Line]) -> bool:
    """Whether a line goes on with a table: it has cells, or is the rest of a cell to the right of the first."""
    last = lines[-1]
    if line.turn != last.turn or line.size > 1.3 * last.size:
        return False
    starts = [left for row in lines[-5:] for left, _, _ in row.cells[1:]]
    is_close = 0 < line.baseline - last.baseline < 1.7 * line.size
    return bool(line.cells) or (is_close and any(abs(line.left - left) < 1 for left in starts))


def _unruled_table(lines: list[Line], before: list[Line | PdfTable]) -> PdfTable:
    """Return the table of these lines. The fullest tell where its columns are. Its headings are taken from `before`."""
    most, first = max(len(line.cells) for line in lines), lines[0]
    parts = zip(*(line.cells for line in lines if len(line.cells) == most), strict=True)
    columns = [(min(part[0] for part in column), max(part[1] for part in column)) for column in parts]
    groups: list[list[Line]] = []
    for line in lines:
        if line.cells:
            groups.append([])
        groups[-1].append(line)
    first_of_data = next((place for place, group in enumerate(groups[:5]) if _has_a_number(group[0])), 0)
    if first_of_data > 1 and len(first.cells) < most:  # the header takes several lines
        groups[:first_of_data] = [[line for group in groups[:first_of_data] for line in group]]
    if len(groups) > 2 and _has_a_number(first) and (headings := _take_headings(before, columns, first)):
        groups.insert(0, sorted(headings, key=lambda line: line.baseline))
    rows = [_row(group, columns) for group in groups]
    lines = [line for group in groups for line in group]
    table = PdfTable(
        rows, columns, lines[0].baseline - first.size, lines[-1].baseline, first.turn, first.order, False, lines
    )
    above = next((item for item in reversed(before[-4:]) if isinstance(item, PdfTable) and not item.is_ruled), None)
    if above and above.holds_data and not header_of(table) and are_aligned(above, table):
        table.header = header_of(above)  # only a line without cells has come between them
    return table


def _has_a_number(line: Line) -> bool:
    return any(NUMBER.fullmatch(words) and not YEAR.fullmatch(words) for _, _, words in line.cells)


def _take_headings(before: list[Line | PdfTable], columns: list[tuple[float, float]], first: Line) -> list[Line]:
    """Remove and return the last lines before a table, if they are its header, drawn one cell after another."""

    def is_a_heading(line: Line) -> bool:
        spans = [sum(start < right and left < end for start, end in columns) for left, right, _ in line.parts]
        return max(spans) < 2 and 0 < first.baseline - line.baseline < 12 * first.size and line.size < 1.3 * first.size

    found: list[list[Line]] = []
    for item in reversed(before):
        lines = lines_in(item)
        if (isinstance(item, PdfTable) and (item.is_ruled or len(lines) > 3)) or not all(map(is_a_heading, lines)):
            break
        found.append(lines)
    while len(found) > 1 and min(one[0].baseline for one in found[:-1]) - found[-1][0].baseline > 2 * first.size:
        found.pop()  # a caption
    headings = [line for lines in reversed(found) for line in lines]
    if len({_column_of(part, columns) for line in headings for part in line.parts}) <= max(1, len(columns) / 2):
        return []
    del before[-len(found) :]
    return headings


def _column_of(part: Part, columns: list[tuple[float, float]]) -> int:
    overlaps = [min(part[1], end) - max(part[0], start) for start, end in columns]
    return overlaps.index(max(overlaps))


def _row(lines: list[Line], columns: list[tuple[float, float]]) -> list[PdfCell]:
    row = [PdfCell([], math.inf) for _ in columns]
    for line in lines:
        is_full = len(line.cells) == len(columns)
        for place, part in enumerate(line.cells if is_full else line.parts):
            cell = row[place if is_full else _column_of(part, columns)]
            cell.lines.append(replace(line, left=part[0], right=part[1], text=part[2], cells=(), pieces=()))
    return row
