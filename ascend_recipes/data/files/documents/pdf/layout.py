"""Putting a page's letters into ruled tables and lines."""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from ascend_recipes.data.files.documents.pdf.drawing import Box, Drawing, Glyph
from ascend_recipes.data.files.documents.pdf.lines import (
    LARGER,
    NEAR,
    NUMBER,
    Letter,
    Line,
    letter_of,
    line_of,
    lines_of,
    upright,
)
from ascend_recipes.data.files.documents.pdf.reading_order import box_of, in_order
from ascend_recipes.data.files.documents.pdf.tables.grids import RuledGrid, grids_of, merged
from ascend_recipes.data.files.documents.pdf.tables.table import PdfCell, PdfTable
from ascend_recipes.data.files.documents.pdf.text_columns import lines_in_columns


@dataclass
class PageContent:
    """What one page holds."""

    number: int
    heights: tuple[float, float]  # for text that is upright, and for text that is sideways
    items: list[Line | PdfTable]

    @property
    def lines(self) -> list[Line]:
        """The lines that are in no table."""
        return [item for item in self.items if isinstance(item, Line)]


def lines_and_tables(glyphs: list[Glyph], drawing: Drawing) -> list[Line | PdfTable]:
    """Return a page's text in the order of reading. What is turned another way than most of it comes last."""
    if not glyphs:
        return []
    letters = [letter_of(glyph, drawing) for glyph in glyphs]
    middles = np.array([glyph.box.middle for glyph in glyphs])
    _level_turned_words(letters, middles)
    is_free, tables = np.ones(len(letters), bool), list[PdfTable]()
    for grid in sorted(grids_of(drawing.rules), key=lambda grid: grid.xs[-1] - grid.xs[0]):  # inner ones first
        if grid.is_a_diagram:
            drawing.has_a_diagram = True
            continue
        x, y = middles.T
        inside = is_free & (grid.xs[0] <= x) & (x < grid.xs[-1]) & (grid.ys[0] <= y) & (y < grid.ys[-1])
        places = [int(place) for place in np.flatnonzero(inside)]
        if any(not letters[place].text.isspace() for place in places):
            numbers = grid.cells[np.digitize(y[inside], grid.ys) - 1, np.digitize(x[inside], grid.xs) - 1]
            tables += _separate_tables(_table(grid, [letters[place] for place in places], numbers.tolist(), drawing))
            is_free &= ~inside
    free = [letter for place, letter in enumerate(letters) if is_free[place]]
    items: list[Line | PdfTable] = []
    for turn, _ in Counter(letter.turn for letter in letters).most_common():
        lines = _lines_with_badges([letter for letter in free if letter.turn == turn], drawing)
        _add_drawn_bullets(lines, turn, drawing)
        its_tables = [table for table in tables if table.turn == turn]
        _put_cards_after_the_text_beside(its_tables, lines)
        items += in_order([*lines, *its_tables], _dividers(turn, drawing))
    return items


def _put_cards_after_the_text_beside(tables: list[PdfTable], lines: list[Line]) -> None:
    """Let a frame with a heading follow the text beside it that has none, which would else stand under the frame's."""
    from_the_top = sorted(lines, key=lambda line: line.baseline)
    for card in (table for table in tables if table.lines and not table.holds_data):
        box, title = box_of(card), card.lines[0]
        rest = [line for line in from_the_top if line.baseline > box.top]
        if not rest or rest[0].is_bold or not (title.is_bold or title.size > LARGER * rest[0].size):
            continue
        heading = next((place for place, line in enumerate(rest) if line.size > LARGER * rest[0].size), len(rest))
        text = rest[:heading]
        is_left, is_right = all(line.right < box.left for line in text), all(line.left > box.right for line in text)
        ends_its_column = all(line.baseline > box.bottom for line in rest[heading:])
        if text[-1].baseline < box.bottom and (is_left or (is_right and ends_its_column)):
            card.order = max(card.order, *(line.order + 0.5 for line in text))


def _dividers(turn: int, drawing: Drawing) -> list[Box]:
    """Return the level lines, and the upper edges of boxes, that cross more than half of the page."""
    boxes = [*drawing.rules, *(shape.box for shape in drawing.shapes if shape.is_closed)]
    edges = {box._replace(bottom=box.top) for box in (upright(box, turn, drawing) for box in boxes)}
    width = drawing.height if turn % 2 else drawing.width
    return [line for line in merged(edges) if width / 2 < line.width <= width]


def _level_turned_words(letters: list[Letter], middles: np.ndarray) -> None:
    """Make each turned word that fills a gap in an upright line a part of that line."""
    runs = [list(run) for _, run in groupby(range(len(letters)), lambda place: letters[place].turn)]
    for run in runs[1:-1]:
        before, after, (x, y) = letters[run[0] - 1], letters[run[-1] + 1], middles[run[0]]
        is_one_line = before.turn == after.turn == 0 and abs(before.baseline - after.baseline) < 1
        is_in_the_gap = before.right < x < after.left < before.right + 3 * before.size
        if is_one_line and is_in_the_gap and abs(y - before.baseline) < 3 * before.size:
            left, right = before.right + 0.2 * before.size, after.left
            for place, (start, end) in zip(run, pairwise(np.linspace(left, right, len(run) + 1)), strict=True):
                letters[place] = replace(before, text=letters[place].text, left=start, right=end, follows_a_gap=False)


def _lines_with_badges(letters: list[Letter], drawing: Drawing) -> list[Line]:
    """Return the lines. A number in a circle starts the line to its right, or follows the paragraph to its left."""
    badges = _badges(letters, drawing)
    taken = {id(letter) for badge in badges for letter in badge}
    lines = lines_in_columns([letter for letter in letters if id(letter) not in taken])
    from_the_top, alone = sorted(lines, key=lambda line: line.baseline), dict[float, Line]()
    for badge in sorted(map(line_of, badges), key=lambda badge: badge.left):
        beside = [line for line in from_the_top if abs(line.baseline - badge.baseline) < badge.size]
        if any(line.cells for line in beside):  # they are values in a table
            return lines_in_columns(letters)
        if labelled := next((line for line in beside if 0 < line.left - badge.right < 2.5 * badge.size), None):
            labelled.text = f"{badge.text} {labelled.text}"
            continue
        if last := max((line for line in beside if line.left < badge.left), key=lambda line: line.left, default=None):
            for line in from_the_top:
                if 0 < line.baseline - last.baseline < 1.6 * last.size and abs(line.left - last.left) < last.size:
                    last = line
            badge = replace(last, text=badge.text, right=last.left, baseline=last.baseline + last.size, size=badge.size)
        if (first := alone.setdefault(badge.order, badge)) is not badge:
            first.text += f" {badge.text}"
    return lines + list(alone.values())


def _badges(letters: list[Letter], drawing: Drawing) -> list[list[Letter]]:
    """Return the digits of each number that stands alone in a circle, which is too large to be a part of a line."""
    circles = {
        box
        for box, points, _ in drawing.shapes
        if len(points) > 6 and 12 < box.width < 50 and abs(box.width - box.height) < 1
    }
    if not circles:
        return []
    visible = [letter for letter in letters if not letter.text.isspace() and not letter.turn]
    x, y = np.array([(letter.left, letter.baseline) for letter in visible]).reshape(-1, 2).T
    badges = {}
    for box in circles:
        places = np.flatnonzero((box.left < x) & (x < box.right) & (box.top < y) & (y < box.bottom))
        held = [visible[place] for place in places]
        if 0 < len(held) < 3 and all(letter.text.isdigit() and box.width > 1.6 * letter.size for letter in held):
            badges[places[0]] = held
    return list(badges.values())


def _add_drawn_bullets(lines: list[Line], turn: int, drawing: Drawing) -> None:
    """Give a bullet to each line that has a small dot or square before it, which is how browsers print a list."""
    dots = defaultdict[int, list[Box]](list)  # by their height on the page
    for box, _, is_closed in drawing.shapes:
        if is_closed and 2 <= box.width < 10 and abs(box.width - box.height) < 1:
            dot = upright(box, turn, drawing)
            dots[round(dot.middle[1])].append(dot)
    for line in lines:
        heights = range(round(line.baseline - 0.6 * line.size), round(line.baseline))
        beside = [dot for height in heights for dot in dots.get(height, ()) if dot.width < 0.55 * line.size]
        has_a_dot = any(0 < line.left - dot.right < 1.5 * line.size for dot in beside)
        if has_a_dot and not line.cells:
            line.text = f"• {line.text.removeprefix('•').lstrip()}"


def _table(grid: RuledGrid, letters: list[Letter], numbers: list[int], drawing: Drawing) -> PdfTable:
    """Return the table of a grid. `numbers` has the cell of each letter."""
    turn = Counter(letter.turn for letter in letters).most_common(1)[0][0]
    corners = [upright(Box(x, grid.ys[0], x, grid.ys[0]), turn, drawing) for x in grid.xs]
    corners += [upright(Box(grid.xs[0], y, grid.xs[0], y), turn, drawing) for y in grid.ys]
    xs, ys = sorted({corner.left for corner in corners}), sorted({corner.top for corner in corners})
    layout: list[list[int]] = np.rot90(grid.cells, -turn).tolist()
    held, spans = defaultdict[int, list[Letter]](list), defaultdict[int, set[int]](set)
    for number, letter in zip(numbers, letters, strict=True):
        held[number].append(letter)
    for row in layout:
        for column, number in enumerate(row):
            spans[number].add(column)
    cells = {}
    for number, span in spans.items():
        lines = sorted(lines_of(held[number]), key=lambda line: (line.turn, round(line.baseline / NEAR)))
        cells[number] = PdfCell(lines, xs[max(span) + 1] - xs[min(span)])
    rows = [part for row in layout for part in _unruled_rows([cells[number] for number in row])]
    table = PdfTable(rows, list(pairwise(xs)), ys[0], ys[-1], turn, letters[0].style.order)
    if table.holds_data:
        table.lines = [line for cell in cells.values() for line in cell.lines]
    else:
        table.lines = list(in_order(_lines_with_badges([one for one in letters if one.turn == turn], drawing), []))
        table.lines += lines_of(letter for letter in letters if letter.turn != turn)
    return table


def _separate_tables(table: PdfTable) -> list[PdfTable]:
    """Part a table at each row across its whole width that is the title of a table with other columns."""

    def borders(row: list[PdfCell]) -> list[bool]:
        return [cell is not following for cell, following in pairwise(row)]

    rows, starts = table.rows, [0]
    for place in range(1, len(rows) - 2):
        before, title, after = rows[place - 1 : place + 2]
        is_a_header = all(cell.lines and not NUMBER.fullmatch(cell.lines[0].text) for cell in after)
        has_other_columns = any(borders(before)) and any(borders(after)) and borders(before) != borders(after)
        if title[0].lines and not any(borders(title)) and is_a_header and has_other_columns:
            starts.append(place)
    if len(starts) == 1:
        return [table]
    return [replace(table, rows=rows[start:end], is_certain=True) for start, end in pairwise([*starts, len(rows)])]


def _unruled_rows(row: list[PdfCell]) -> list[list[PdfCell]]:
    """Part a row into several where it holds columns of numbers, which have no lines between them."""
    filled = [cell for cell in dict.fromkeys(row) if cell.lines]
    columns_of_numbers = [cell for cell in filled if _is_a_column_of_numbers(cell)]
    if not columns_of_numbers or len(filled) < 2:
        return [row]
    starts = [line.baseline - line.size / 2 for line in max(columns_of_numbers, key=lambda c: len(c.lines)).lines[1:]]
    if sum(len(cell.lines) > len(starts) for cell in filled) < 2:
        return [row]
    parts: dict[PdfCell, list[PdfCell]] = {}
    for cell in dict.fromkeys(row):
        if len(cell.lines) == 1 and cell is row[0]:  # it names them all
            parts[cell] = [cell] * (len(starts) + 1)
            continue
        parts[cell] = [PdfCell([], cell.width) for _ in range(len(starts) + 1)]
        for line in cell.lines:
            parts[cell][bisect_right(starts, line.baseline)].lines.append(line)
    return [[parts[cell][number] for cell in row] for number in range(len(starts) + 1)]


def _is_a_column_of_numbers(cell: PdfCell) -> bool:
    numbers = [line for line in cell.lines if NUMBER.fullmatch(line.text)]
    is_one_that_wraps = all(cell.is_filled_by(line, "0") for line in cell.lines[:-1]) and len(cell.lines) < 7
    return len(numbers) >= max(2, 0.7 * len(cell.lines)) and not is_one_that_wraps
