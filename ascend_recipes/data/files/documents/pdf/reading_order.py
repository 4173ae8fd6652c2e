"""The order in which a person reads the lines and tables of a page."""

import heapq
import statistics
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import TypeVar

import numpy as np

from ascend_recipes.data.files.documents.pdf.drawing import Box
from ascend_recipes.data.files.documents.pdf.lines import LARGER, NEAR, Line
from ascend_recipes.data.files.documents.pdf.tables.table import PdfTable

_STRIP = 5  # points: the width of the strips in which it is seen what stands above what

Item = TypeVar("Item", bound=Line | PdfTable)


def in_order(items: list[Item], rules: list[Box]) -> Iterator[Item]:
    """Yield the items in their order of drawing, which as a rule follows the columns, but none before one above it.

    What is above one of the level `rules` comes before what is below it.
    """
    boxes = [box_of(item) for item in items]
    from_the_top = sorted(range(len(items)), key=lambda place: boxes[place].top)
    has_columns = any(boxes[other].top < boxes[one].bottom for one, other in pairwise(from_the_top))
    if not has_columns:
        yield from (items[place] for place in from_the_top)
        return
    sizes = [item.size if isinstance(item, Line) else 0 for item in items]
    orders = [item.order for item in items] + [-2] * len(rules)
    drawn_next = dict(pairwise(sorted(range(len(items)), key=orders.__getitem__)))
    for place, other in drawn_next.items():  # a heading waits for all that its text has to wait for
        is_close = 0 < boxes[other].top - boxes[place].bottom < sizes[place]
        if is_close and sizes[place] > LARGER * sizes[other] and abs(boxes[other].left - boxes[place].left) < NEAR:
            boxes[place] = boxes[place]._replace(right=max(boxes[place].right, boxes[other].right))
    widened = _with_wide_openings(boxes, rules)
    below = _next_below(widened)
    above = Counter(place for places in below for place in places)
    ready = sorted((order, place) for place, order in enumerate(orders) if not above[place])
    while ready:
        _, place = heapq.heappop(ready)
        if place < len(items):
            yield items[place]
        above.subtract(below[place])
        for other in (other for other in below[place] if not above[other]):
            # A paragraph goes on before a caption beside it, and a column before the heading of the next.
            goes_on = other == drawn_next.get(place) and (
                widened[place] == boxes[place] or sizes[other] == sizes[place]
            )
            if ready and max(place, other, ready[0][1]) < len(items):
                is_close = sizes[other] > 0 and boxes[other].top - boxes[place].bottom < 3 * sizes[place]
                goes_on |= is_close and sizes[ready[0][1]] > LARGER * max(sizes[place], sizes[other])
            heapq.heappush(ready, (-1 if goes_on else orders[other], other))


def _with_wide_openings(boxes: list[Box], rules: list[Box]) -> list[Box]:
    """Return the boxes and the rules, where what opens a section and has nothing beside it takes the whole width.

    That is what stands at the page's top or below a rule, and large type that crosses the middle.
    """
    both, usual_height = boxes + rules, statistics.median(box.height for box in boxes)
    reach = edge = max(box.right for box in boxes)
    middle, foot = (min(box.left for box in boxes) + edge) / 2, -np.inf
    paragraph: list[int] = []  # so far. It takes the whole width only if none of its lines has anything beside it
    for place, following in pairwise(sorted(range(len(both)), key=lambda place: both[place].top)):
        box = both[place]
        if place < len(boxes) and paragraph and box.top - boxes[paragraph[-1]].bottom > 0.6 * box.height:
            paragraph = []
        if place >= len(boxes):
            reach = box.right
        elif box.top < foot or (following < len(boxes) and both[following].top < box.bottom):
            for earlier in paragraph:
                both[earlier] = boxes[earlier]
            reach, paragraph = 0, []
        else:
            if box.left < middle < box.right and box.height > 1.5 * usual_height:
                reach = edge
            both[place] = box._replace(right=max(box.right, reach))
            paragraph += [place] if box.height < 1.3 * usual_height else []
        foot = max(foot, box.bottom)
    return both


def _next_below(boxes: list[Box]) -> list[list[int]]:
    """Return for each box the places of those that stand right below it."""
    below: list[list[int]] = [[] for _ in boxes]
    lowest: dict[int, int] = {}  # so far, in each strip
    for place in sorted(range(len(boxes)), key=lambda place: boxes[place].top):
        strips = range(int(boxes[place].left // _STRIP), int(boxes[place].right // _STRIP) + 1)
        for other in {lowest[strip] for strip in strips if strip in lowest}:
            below[other].append(place)
        lowest |= dict.fromkeys(strips, place)
    return below


def box_of(item: Line | PdfTable) -> Box:
    if isinstance(item, PdfTable):
        return Box(item.columns[0][0], item.top, item.columns[-1][1], item.bottom)
    return Box(item.left, item.baseline - 0.7 * item.size, item.right, item.baseline + 0.2 * item.size)
