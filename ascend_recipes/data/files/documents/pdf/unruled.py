"""Lines that have wide gaps: they cross columns of running text, or are the rows of a table without lines."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from ascend_recipes.data.files.documents.pdf.lines import (
    IS_WIDE,
    NUMBER,
    SENTENCE_ENDS,
    Letter,
    Line,
    Part,
    line_of,
    rows_of,
)
from ascend_recipes.data.files.documents.pdf.tables import YEAR, PdfCell, PdfTable, header_of, text_of

_SLACK = 20  # points, by which the text of a column may move from one part of a table to the next
_GUTTER = 0.9  # sizes of the type: the least gap between two columns of text
_LARGER = 1.12  # times the size of the text: the type of a heading
_TALLEST_ROW = 20  # sizes of the type. Taller cells are columns of text
_NARROWEST_COLUMN = 8  # sizes of the type


def lines_in_columns(letters: list[Letter]) -> list[Line]:
    """Return the lines of these letters. Columns of text that are drawn row by row are parted, and put in order."""
    rows = rows_of(letters)
    lines = [line_of(row) for row in rows]
    parted, taken = _rows_drawn_cell_by_cell(lines)
    from_the_top = sorted(set(range(len(lines))) - taken, key=lambda place: (lines[place].baseline, place))
    gutters = _gutters([lines[place] for place in from_the_top])
    for place, its_gutters in sorted(zip(from_the_top, gutters, strict=True)):
        if not its_gutters:
            parted.append(lines[place])
            continue
        middles = sorted(its_gutters)
        visible = [letter for letter in rows[place] if not letter.text.isspace()]
        columns = defaultdict[int, list[Letter]](list)
        for letter in rows[place]:
            columns[bisect_right(middles, letter.left)].append(letter)
        for column in sorted({bisect_right(middles, letter.left) for letter in visible}):
            parted.append(line_of(columns[column]))
            if column:
                parted[-1].order = max(its_gutters.values()) + column / 100
    return parted


def _rows_drawn_cell_by_cell(lines: list[Line]) -> tuple[list[Line], set[int]]:
    """Return one line for each row of the tables whose wrapped cells are drawn whole, and the places of their lines."""
    runs: list[list[tuple[range, Line]]] = []
    for places in _side_by_side(lines):
        if row := _as_one_row([lines[place] for place in places]):
            if not runs or not _is_the_next_row(row, places, *runs[-1][-1], lines):
                runs.append([])
            runs[-1].append((places, row))
    found = []
    for run in runs:
        steps = (pairwise(lines[places.start : places.stop]) for places, _ in run)
        wrapped = sum(any(_goes_up_to_the_right(*pair) for pair in its_steps) for its_steps in steps)
        if wrapped and (len(run) > 2 or len(run) > wrapped):  # two rows of paragraphs may as well be four cards
            found += run
    return [row for _, row in found], {place for places, _ in found for place in places}


def _goes_up_to_the_right(last: Line, line: Line) -> bool:
    return line.baseline < last.baseline - 0.3 * line.size and line.left > last.right


def _side_by_side(lines: list[Line]) -> list[range]:
    """Group the places of lines, in their order of drawing, so that the cells of a row are together."""
    starts, second_cell = list[int](), math.inf
    for place, line in enumerate(lines):
        last = lines[place - 1]
        if place and _goes_up_to_the_right(last, line):
            while len(starts) > 1 and _is_beside(lines[starts[-1] - 1], lines[starts[-1]], line):
                starts.pop()
            second_cell = line.left
        elif line.left < second_cell - 2 * line.size or not 0 < line.baseline - last.baseline < 2.2 * line.size:
            starts.append(place)
            second_cell = line.cells[1][0] if line.cells else math.inf
    return [range(start, end) for start, end in pairwise([*starts, len(lines)])]


def _is_beside(line: Line, below: Line, cell: Line) -> bool:
    """Whether a line is in the row of a cell to its right. That may start lower, in the middle of the row's height."""
    if line.baseline > cell.baseline - 0.3 * cell.size:
        return line.left < cell.left
    is_in_one_cell = abs(line.left - below.left) < 1 and 0 < below.baseline - line.baseline < 1.7 * line.size
    return is_in_one_cell and line.right < cell.left and line.is_bold == below.is_bold


def _as_one_row(lines: list[Line]) -> Line | None:
    """Return lines as one that has cells, if they stand in several low columns, of which none has a heading."""
    if len(lines) == 1:
        return lines[0] if lines[0].cells else None
    columns, sizes = _columns(lines, [line.cells for line in lines]), [line.size for line in lines]
    top, foot = min(line.baseline for line in lines), max(line.baseline for line in lines)
    if len(columns) < 2 or foot - top > _TALLEST_ROW * min(sizes) or max(sizes) > 1.4 * min(sizes):
        return None
    start, end = columns[-1][0], columns[-1][-1]
    has_a_heading = (start.is_bold and not end.is_bold) or (start.size > _LARGER * end.size and not start.cells)
    is_a_formula = any(part.text.endswith("=") for part in columns[0])  # whose fraction looks like a wrapped cell
    if has_a_heading or is_a_formula:
        return None
    cells = tuple(map(_as_one_part, columns))
    pieces = tuple(map(_as_one_part, _columns(lines, [line.pieces for line in lines])))
    text = " ".join(words for _, _, words in cells)
    return replace(lines[0], text=text, left=cells[0][0], right=cells[-1][1], baseline=top, cells=cells, pieces=pieces)


def _columns(lines: list[Line], parts: list[tuple[Part, ...]]) -> list[list[Line]]:
    """Return these parts of the lines as lines, in groups that stand above each other."""
    apart = (
        replace(line, left=left, right=right, text=words)
        for line, its_parts in zip(lines, parts, strict=True)
        for left, right, words in its_parts or [(line.left, line.right, line.text)]
    )
    columns, reach = list[list[Line]](), -math.inf
    for part in sorted(apart, key=lambda part: part.left):
        if part.left > reach:
            columns.append([])
        columns[-1].append(part)
        reach = max(reach, part.right)
    return [sorted(column, key=lambda part: part.baseline) for column in columns]


def _as_one_part(column: list[Line]) -> Part:
    return min(line.left for line in column), max(line.right for line in column), text_of(PdfCell(column, math.inf))


def _is_the_next_row(row: Line, places: range, earlier: range, above: Line, lines: list[Line]) -> bool:
    """Whether a row is drawn right after another and right below it, with a column of the same start or middle."""
    gap = row.baseline - max(lines[place].baseline for place in earlier)
    shifts = ((one[0] - other[0], one[1] - other[1]) for one in row.cells[1:] for other in above.cells[1:])
    is_in_line = any(abs(left) < 2 or abs(left + right) < 2 for left, right in shifts)
    return places.start == earlier.stop and 0 < gap < 4 * row.size and is_in_line


def _gutters(lines: list[Line]) -> list[dict[float, float]]:
    """Return for each line the middle of each gutter at its height, with the last `order` of the lines along it."""
    phrases = [_phrases(line) for line in lines]
    gutters, tried = [dict[float, float]() for _ in lines], [list[float]() for _ in lines]
    for start, line in enumerate(lines):
        for left, right in pairwise(phrases[start]):
            if any(left[1] <= middle <= right[0] for middle in tried[start]):
                continue
            gap, along = (left[1], right[0]), [start]
            for step in (1, -1):
                place = start + step
                while 0 <= place < len(lines) and _are_close(lines[place], lines[place - step]):
                    free = _free_part(gap, phrases[place])
                    if free[1] - free[0] < _GUTTER * min(line.size, lines[place].size):
                        break
                    gap = free
                    along.append(place)
                    place += step
            middle, last = sum(gap) / 2, max(lines[place].order for place in along)
            beside = [phrase for place in sorted(along) for phrase in phrases[place]]
            columns = ([one for one in beside if one[0] < side[1] and side[0] < one[1]] for side in (left, right))
            with_names = sum(_starts_with_a_name(lines[place], middle) and not gutters[place] for place in along)
            is_a_gutter = with_names < 2 and all(_is_running_text(column, line.size) for column in columns)
            is_a_gutter = is_a_gutter and not _are_drawn_in_pairs([lines[place] for place in along], middle)
            for place in along:
                tried[place].append(middle)
                if is_a_gutter:
                    gutters[place][middle] = last
    return gutters


def _are_drawn_in_pairs(lines: list[Line], gutter: float) -> bool:
    """Whether the drawing goes up and across a gutter again and again, as from a table's first cells to its second."""
    smallest = min(line.size for line in lines)
    if any(line.left < gutter < line.right and line.size > _LARGER * smallest for line in lines):
        return False  # each column has its own heading
    steps = pairwise(sorted(lines, key=lambda line: line.order))
    return sum(_goes_up_to_the_right(last, line) and last.right < gutter < line.left for last, line in steps) > 1


def _starts_with_a_name(line: Line, gutter: float) -> bool:
    """Whether a line has a further cell before the column to the left of a gutter, as the row of a table has."""
    return len(line.cells) > 2 and line.cells[1][1] < gutter


def _are_close(line: Line, other: Line) -> bool:
    return abs(line.baseline - other.baseline) < 3.5 * max(line.size, other.size)


def _phrases(line: Line) -> list[Part]:
    """Return a line's parts between gaps that could be gutters. A bullet or a number stays with its item."""
    phrases = list(_parts(line)[:1])
    for left, right, words in _parts(line)[1:]:
        start, end, before = phrases[-1]
        if left - end < (2.5 if end - start < 1.5 * line.size else _GUTTER) * line.size:
            phrases[-1] = (start, right, f"{before} {words}")
        else:
            phrases.append((left, right, words))
    return phrases


def _free_part(gap: tuple[float, float], phrases: list[Part]) -> tuple[float, float]:
    """Return the widest part of a gap that a line leaves free."""
    starts, ends = [gap[0], *(right for _, right, _ in phrases)], [*(left for left, _, _ in phrases), gap[1]]
    parts = ((max(start, gap[0]), min(end, gap[1])) for start, end in zip(starts, ends, strict=True))
    return max(parts, key=lambda part: part[1] - part[0])


def _is_running_text(column: list[Part], size: float) -> bool:
    """Whether a column has sentences, and many of its lines are full and go on in the next."""
    full = max(_NARROWEST_COLUMN * size, 0.6 * max(right - left for left, right, _ in column))
    wrapped = sum(one[1] - one[0] > full and _runs_on(one[2], below[2]) for one, below in pairwise(column))
    return wrapped >= 0.25 * len(column) and any(re.search(r"\w\w[.!?]( |$)|[。！？]", words) for _, _, words in column)


def _runs_on(text: str, following: str) -> bool:
    """Whether a sentence seems to go on from one line's text to the next."""
    return not text.endswith(SENTENCE_ENDS) and (following[0].islower() or bool(IS_WIDE.match(following)))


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
        spans = [sum(start < right and left < end for start, end in columns) for left, right, _ in _parts(line)]
        return max(spans) < 2 and 0 < first.baseline - line.baseline < 12 * first.size and line.size < 1.3 * first.size

    found: list[list[Line]] = []
    for item in reversed(before):
        lines = [item] if isinstance(item, Line) else item.lines
        if (isinstance(item, PdfTable) and (item.is_ruled or len(lines) > 3)) or not all(map(is_a_heading, lines)):
            break
        found.append(lines)
    while len(found) > 1 and min(one[0].baseline for one in found[:-1]) - found[-1][0].baseline > 2 * first.size:
        found.pop()  # a caption
    headings = [line for lines in reversed(found) for line in lines]
    if len({_column_of(part, columns) for line in headings for part in _parts(line)}) <= max(1, len(columns) / 2):
        return []
    del before[-len(found) :]
    return headings


def _parts(line: Line) -> tuple[Part, ...]:
    return line.pieces or ((line.left, line.right, line.text),)


def _column_of(part: Part, columns: list[tuple[float, float]]) -> int:
    overlaps = [min(part[1], end) - max(part[0], start) for start, end in columns]
    return overlaps.index(max(overlaps))


def _row(lines: list[Line], columns: list[tuple[float, float]]) -> list[PdfCell]:
    row = [PdfCell([], math.inf) for _ in columns]
    for line in lines:
        is_full = len(line.cells) == len(columns)
        for place, part in enumerate(line.cells if is_full else _parts(line)):
            cell = row[place if is_full else _column_of(part, columns)]
            cell.lines.append(replace(line, left=part[0], right=part[1], text=part[2], cells=(), pieces=()))
    return row
