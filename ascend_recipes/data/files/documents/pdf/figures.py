"""Finding diagrams and charts. Their labels mean little without the drawing, and as a table they say what is false.

Shapes that touch form a group. A group is a figure if it has boxes that lines link, the bars or the curve of a chart,
or a figure's caption below it. A group that holds a table or paragraphs is none.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ascend_recipes.data.files.documents.pdf.drawing import Box, Drawing, DrawnShape, Glyph, Point, around
from ascend_recipes.data.files.documents.pdf.lines import NUMBER, SENTENCE_ENDS, Line, upright
from ascend_recipes.data.files.documents.pdf.reading_order import box_of
from ascend_recipes.data.files.documents.pdf.tables.table import PdfTable, lines_in

_CAPTION = re.compile(r"(附?图|圖|figure|fig\.) ?[A-Z]?[\d.-]*\d(?=$|[\s.:：、])", re.IGNORECASE)
_TOUCH = 3  # points. Shapes that are no further apart touch
_SMALLEST_BOX = 8  # points. A smaller shape is a line, a dot or an arrow's head
_REACH = 35  # points, by which a figure's parts and its labels may stand apart
_MOST_BOXES = 300  # of a group, that are each compared with all its others
_LONGEST_LABEL = 22  # in sizes of its type


@dataclass
class _Group:
    box: Box
    shapes: list[DrawnShape]


def labels(glyphs: list[Glyph], items: list[Line | PdfTable], drawing: Drawing) -> set[int]:
    """Return the places in `glyphs` of the letters that belong to a page's figures. `items` has the page's text."""
    if not items or len(drawing.shapes) < 3:
        return set()
    turn = items[0].turn
    items = [item for item in items if item.turn == turn]
    lines = [line for item in items for line in (lines_in(item)) if line.turn == turn]
    prose = [line for line in lines if _is_prose(line)]
    tables = [box_of(item) for item in items if isinstance(item, PdfTable) and _is_full(item)]
    groups, obstacles = [], [*map(box_of, prose), *(upright(box, turn, drawing) for box in drawing.pictures)]
    for group in _groups(_upright_shapes(drawing, turn)):
        is_a_table = any(group.box.holds(table.middle) and _area(table) > 0.6 * _area(group.box) for table in tables)
        if is_a_table or sum(group.box.holds(box_of(line).middle) for line in prose) > 2:
            obstacles.append(group.box)
        elif min(group.box.width, group.box.height) > _SMALLEST_BOX:
            groups.append(group)
    captions = [box_of(line) for line in lines if _CAPTION.match(line.text)]
    loose = [line for line in lines if not _is_prose(line) and not _CAPTION.match(line.text)]
    figures = [group.box for group in groups if _has_linked_boxes(group) or _is_a_chart(group, loose)]
    figures += [box for caption in captions if (box := _above(caption, groups, obstacles + captions))]
    if not figures:
        return set()
    body_size = Counter(line.size for line in prose).most_common(1)[0][0] if prose else 0
    phrases = [line for line in loose if not line.text.endswith(SENTENCE_ENDS)]
    small = [box_of(line) for line in phrases if line.size < 0.95 * body_size or _is_numbers(line)]
    areas = figures + [box for box in small if any(_encloses(figure, box, _REACH) for figure in figures)]
    spared = captions + [box_of(line) for line in prose if not any(_encloses(one, box_of(line)) for one in figures)]
    found = set()
    for place, glyph in enumerate(glyphs):
        middle = upright(glyph.box, turn, drawing).middle
        is_turned = round(glyph.style.angle / 90) % 4 != turn  # as the name of an axis is
        is_inside = any(area.holds(middle, _REACH if is_turned else 1) for area in areas)
        if is_inside and not any(box.holds(middle) for box in spared):
            found.add(place)
    return found


def _area(box: Box) -> float:
    return box.width * box.height


def _around(boxes: Iterable[Box]) -> Box:
    return around(corner for box in boxes for corner in (box[:2], box[2:]))


def _encloses(outer: Box, inner: Box, margin: float = _TOUCH) -> bool:
    return outer.holds(inner[:2], margin) and outer.holds(inner[2:], margin)


def _is_prose(line: Line) -> bool:
    parts = line.cells or [(line.left, line.right, line.text)]
    is_long = any(right - left > _LONGEST_LABEL * line.size for left, right, _ in parts)
    return is_long and sum(map(str.isdigit, line.text)) < 0.4 * len(line.text)  # an axis has numbers, or dates


def _is_numbers(line: Line) -> bool:
    return all(NUMBER.fullmatch(word) for word in line.text.split())


def _is_full(table: PdfTable) -> bool:
    """Whether a grid has too much text to be the bars of a chart, or the lines behind them."""
    cells = {cell for row in table.rows for cell in row}
    filled = sum(bool(cell.lines) for cell in cells)
    is_plain = len(cells) == len(table.rows) * len(table.columns)
    return table.holds_data and filled > 0.3 * len(cells) and (filled > 5 or is_plain)


def _upright_shapes(drawing: Drawing, turn: int) -> Iterator[DrawnShape]:
    """Yield the shapes as the text's reader sees them, without the page's background and frame."""
    for shape in drawing.shapes:
        if _area(shape.box) < drawing.width * drawing.height / 2:
            points = [upright(Box(x, y, x, y), turn, drawing)[:2] for x, y in shape.points] if turn else shape.points
            yield DrawnShape(upright(shape.box, turn, drawing), points, shape.is_closed)


def _groups(shapes: Iterable[DrawnShape]) -> Iterator[_Group]:
    """Yield the groups of shapes that touch, going down the page."""
    growing: list[_Group] = []
    for shape in sorted(shapes, key=lambda shape: shape.box.top):
        box, touched, apart = shape.box, [_Group(shape.box, [shape])], []
        for group in growing:
            if group.box.bottom < box.top - _TOUCH:
                yield group
            elif group.box.left - _TOUCH <= box.right and box.left <= group.box.right + _TOUCH:
                touched.append(group)
            else:
                apart.append(group)
        largest = max(touched, key=lambda group: len(group.shapes))
        largest.shapes += [one for group in touched if group is not largest for one in group.shapes]
        largest.box = _around(group.box for group in touched)
        growing = [*apart, largest]
    yield from growing


def _is_a_box(shape: DrawnShape) -> bool:
    """Whether a shape could hold a label. A thin arrow that bends encloses next to nothing."""
    if not shape.is_closed or min(shape.box.width, shape.box.height) < _SMALLEST_BOX:
        return False
    sides = pairwise([*shape.points, shape.points[0]])
    enclosed = abs(sum(x * next_y - next_x * y for (x, y), (next_x, next_y) in sides)) / 2
    return enclosed > 0.4 * _area(shape.box)


def _has_linked_boxes(group: _Group) -> bool:
    """Whether three boxes have a line that ends at the middle of a side, where no other box adjoins."""
    boxes = {Box(*map(round, shape.box)) for shape in group.shapes if _is_a_box(shape)}
    ends = {_square(point) for shape in group.shapes if not _is_a_box(shape) for point in shape.points}
    if len(boxes) < 3 or not ends:
        return False
    left, top, right, bottom = np.array(list(boxes)).T
    linked = set[Point]()
    for box in sorted(boxes)[:_MOST_BOXES]:
        x, y = box.middle
        for side, across, down in [
            ((box.left, y), -1, 0),
            ((box.right, y), 1, 0),
            ((x, box.top), 0, -1),
            ((x, box.bottom), 0, 1),
        ]:
            column, row = _square(side)
            if any((column + a, row + b) in ends for a in (-1, 0, 1) for b in (-1, 0, 1)):
                beyond_x, beyond_y = side[0] + 2 * _TOUCH * across, side[1] + 2 * _TOUCH * down
                adjoins = (
                    (left - 1 <= beyond_x) & (beyond_x <= right + 1) & (top - 1 <= beyond_y) & (beyond_y <= bottom + 1)
                )
                surrounds = (left < x) & (x < right) & (top < y) & (y < bottom)
                if not (adjoins & ~surrounds).any():
                    linked.add((x // _SMALLEST_BOX, y // _SMALLEST_BOX))
    return len(linked) >= 3


def _square(point: Point) -> tuple[int, int]:
    return round(point[0] / 2), round(point[1] / 2)


def _is_a_chart(group: _Group, lines: list[Line]) -> bool:
    """Whether a group has numbers, and bars of different heights on one level or a line that rises and falls."""
    heights = defaultdict[tuple[int, int], set[int]](set)
    for box in (shape.box for shape in group.shapes if _is_a_box(shape)):
        heights[round(box.bottom), round(box.width)].add(round(box.height))
    has_bars = any(len(one) >= 3 for one in heights.values())
    if not has_bars and not (len(group.shapes) > 2 and any(map(_is_a_curve, group.shapes))):
        return False
    near = [line for line in lines if _encloses(group.box, box_of(line), _REACH)]
    return sum(bool(NUMBER.fullmatch(word)) for line in near for word in line.text.split()) >= 3


def _is_a_curve(shape: DrawnShape) -> bool:
    slanted = sum(abs(x - next_x) for (x, y), (next_x, next_y) in pairwise(shape.points) if abs(y - next_y) > 0.2)
    return not shape.is_closed and len(shape.points) > 2 and slanted > max(2 * _REACH, shape.box.width / 2)


def _above(caption: Box, groups: list[_Group], obstacles: list[Box]) -> Box | None:
    """Return the drawing above a caption, down to the caption. A frame around a listing is too plain to be one."""
    column = [box for box in obstacles if box.left < caption.right and caption.left < box.right]
    ceiling = max((box.bottom for box in column if box.middle[1] < caption.top), default=0)
    beside = [box for box in obstacles if ceiling < box.middle[1] < caption.top]  # as another column of text is
    left = max((box.right for box in beside if box.right <= caption.left), default=-np.inf)
    right = min((box.left for box in beside if box.left >= caption.right), default=np.inf)
    room = Box(left, ceiling, right, caption.top)
    parts, top = list[_Group](), caption.top - _REACH
    for group in sorted(groups, key=lambda group: -group.box.bottom):
        if _encloses(room, group.box) and group.box.bottom > top - _REACH:
            parts.append(group)
            top = min(group.box.top for group in parts)
    shapes = [shape for group in parts for shape in group.shapes]
    lefts = {shape.box.left // (2 * _SMALLEST_BOX) for shape in shapes if _is_a_box(shape)}
    if len(lefts) < 3 and not any(map(_is_a_curve, shapes)):
        return None
    return _around(group.box for group in parts)._replace(bottom=caption.top)
