"""Parting the lines that cross columns of running text, and joining those that are the cells of one row."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

from ascend_recipes.data.files.documents.pdf.lines import (
    IS_WIDE,
    LARGER,
    SENTENCE_ENDS,
    Letter,
    Line,
    Part,
    line_of,
    rows_of,
)
from ascend_recipes.data.files.documents.pdf.tables.table import PdfCell, text_of

_GUTTER = 0.9  # sizes of the type: the least gap between two columns of text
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
    has_a_heading = (start.is_bold and not end.is_bold) or (start.size > LARGER * end.size and not start.cells)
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
    if any(line.left < gutter < line.right and line.size > LARGER * smallest for line in lines):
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
    phrases = list(line.parts[:1])
    for left, right, words in line.parts[1:]:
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
