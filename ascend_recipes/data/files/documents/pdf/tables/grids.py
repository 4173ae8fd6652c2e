"""The grids that a page's ruled lines form, with their merged cells."""

import statistics
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ascend_recipes.data.files.documents.pdf.drawing import Box
from ascend_recipes.data.files.documents.pdf.lines import NEAR


@dataclass
class RuledGrid:
    xs: list[float]
    ys: list[float]
    cells: np.ndarray  # for each row and column, a number that the parts of a merged cell share
    is_a_diagram: bool  # many of the spaces between its lines are no rectangles


def grids_of(rules: list[Box]) -> Iterator[RuledGrid]:
    """Yield a grid for each group of lines that meet."""
    level = merged({rule for rule in rules if rule.top == rule.bottom})
    plumb = [_mirrored(line) for line in merged({_mirrored(rule) for rule in rules if rule.top != rule.bottom})]
    if not level or not plumb:
        return
    left, top, right, _ = np.array(level).T
    groups = np.arange(len(level))
    met: list[tuple[Box, int]] = []
    for box in plumb:
        meets = (left - NEAR <= box.left) & (box.left <= right + NEAR)
        meets &= (box.top - NEAR <= top) & (top <= box.bottom + NEAR)
        if meets.any():
            groups[np.isin(groups, groups[meets])] = groups[meets].min()
            met.append((box, int(meets.argmax())))
    sides = defaultdict[int, list[Box]](list)
    for box, number in met:
        sides[int(groups[number])].append(box)
    for group, its_sides in sides.items():
        its_level = [level[number] for number in np.flatnonzero(groups == group)]
        if links := _links(its_level):
            yield from grids_of([line for line in its_level if line not in links] + its_sides)
            continue
        grid = _grid(its_level, its_sides)
        if grid.cells.size and grid.cells.max() > 0:
            yield grid


def _links(level: list[Box]) -> set[Box]:
    """Return the lines that only link boxes side by side: no other line is above or below them."""
    lines, links, reach = sorted(level), set[Box](), -np.inf
    for before, line, after in zip(lines, lines[1:], lines[2:], strict=False):
        reach = max(reach, before.right)
        if reach - NEAR <= line.left and line.right <= after.left + NEAR:
            links.add(line)
    return links


def merged(level: set[Box]) -> list[Box]:
    """Return level lines, where those that are almost in line and touch each other have become one."""
    heights: list[list[Box]] = []
    for line in sorted(level, key=lambda line: line.top):
        if not heights or line.top > heights[-1][-1].top + NEAR:
            heights.append([])
        heights[-1].append(line)
    lines = []
    for pieces in heights:
        y = round(statistics.fmean(piece.top for piece in pieces), 2)
        spans: list[list[float]] = []
        for piece in sorted(pieces):
            if not spans or piece.left > spans[-1][1] + NEAR:
                spans.append([piece.left, piece.right])
            spans[-1][1] = max(spans[-1][1], piece.right)
        lines += [Box(round(left, 2), y, round(right, 2), y) for left, right in spans if right - left > 2 * NEAR]
    return lines


def _mirrored(box: Box) -> Box:
    """Swap across and down, which makes an upright line a level one."""
    return Box(box.top, box.left, box.bottom, box.right)


def _grid(level: list[Box], plumb: list[Box]) -> RuledGrid:
    xs = _borders({box.left for box in plumb}, min(box.left for box in level), max(box.right for box in level))
    ys = _borders({box.top for box in level}, min(box.top for box in plumb), max(box.bottom for box in plumb))
    across, down = ([(one + other) / 2 for one, other in pairwise(borders)] for borders in (xs, ys))
    has_left, has_top = (np.zeros((len(ys), len(xs)), bool) for _ in range(2))
    for box in plumb:
        has_left[bisect_left(down, box.top) : bisect_right(down, box.bottom), bisect_left(xs, box.left)] = True
    for box in level:
        has_top[bisect_left(ys, box.top), bisect_left(across, box.left) : bisect_right(across, box.right)] = True
    cells, irregular = np.full((len(down), len(across)), -1), 0
    for number, (row, column) in enumerate(np.ndindex(cells.shape)):
        if cells[row, column] < 0:
            right, bottom = column + 1, row + 1
            while right < len(across) and not has_left[row, right] and cells[row, right] < 0:
                right += 1
            while bottom < len(down) and not has_top[bottom, column:right].any():
                bottom += 1
            cells[row:bottom, column:right] = number
            irregular += (row > 0 and not has_top[row, column:right].all()) or (
                column > 0 and not has_left[row:bottom, column].all()
            )
    return RuledGrid(xs, ys, cells, is_a_diagram=irregular > max(1, 0.1 * len(np.unique(cells))))


def _borders(drawn: set[float], first: float, last: float) -> list[float]:
    """Return the places of the lines, and of the outer borders where a table is drawn without them."""
    before = [first] if first < min(drawn) - 2 * NEAR else []
    after = [last] if last > max(drawn) + 2 * NEAR else []
    return [*before, *sorted(drawn), *after]
