"""Which of a page's letters a person reads: not hidden ones, watermarks, or those whose font hides their meaning."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np
import pypdfium2

from ascend_recipes.data.files.documents.pdf import fonts
from ascend_recipes.data.files.documents.pdf.drawing import UNREAD, Box, Drawing, DrawnShape, Glyph
from ascend_recipes.data.files.documents.pdf.painting import Painting

# What is left out and counted, each as a noun for the notice.
WATERMARK = "letter of a watermark or of slanted text"
MARKED = "letter that the file marks as a watermark, header or footer"
UNKNOWN = "letter whose font hides its meaning"
STRUCK = "struck-out letter"
_PALE = 100  # of 255: large text that differs no more from its background is a watermark
_LARGE = 20  # points
_SHEER = 0.35  # text that is no more opaque is a watermark at any size
_SQUARE = 20  # points: the side of the squares by which letters are looked up
_MOST_SKEW = 6  # degrees, as a scan may have


def readable(page: pypdfium2.PdfPage, drawing: Drawing, left_out: Counter[str]) -> list[Glyph]:
    """Return the letters to read, with their spaces. Count in `left_out` those that are seen and not read."""
    if not drawing.glyphs:
        return []
    painting = Painting(page, drawing)
    printed = [glyph for glyph in drawing.glyphs if not glyph.is_blank]
    for last, glyph, following in zip([None, *printed], printed, [*printed[1:], None], strict=False):
        glyph.text = fonts.as_shown(glyph, last, following)
    for glyph in drawing.glyphs:
        if glyph.is_blank:
            glyph.text = fonts.as_shown_if_inked(glyph)
    seen = list(_without_overprints(_seen(drawing.glyphs, painting)))
    usual_size = statistics.median(glyph.style.size for glyph in seen) if seen else 0
    marks = _large_pieces_across_text(seen, usual_size)
    marks |= {glyph.style.order for glyph in seen if _is_a_watermark(glyph, painting)}
    left_out[WATERMARK] += sum(glyph.style.order in marks and not glyph.is_blank for glyph in seen)
    kept = [glyph for glyph in seen if glyph.style.order not in marks]
    left_out[MARKED] += sum(glyph.style.is_marked_as_margin and glyph.text.isalpha() for glyph in kept)
    kept = [glyph for glyph in kept if not glyph.style.is_marked_as_margin]
    kept = sorted(kept + _text_of_a_scan(drawing, seen, painting), key=lambda glyph: glyph.style.order)

    garbled = fonts.garbled(kept)
    unknown = [
        glyph for glyph in kept if not fonts.is_known(glyph) or (glyph.style.font in garbled and not glyph.is_blank)
    ]
    if len(unknown) > max(0.2 * len(kept), min(20, len(kept) - len(unknown))):  # what is left would be scraps
        left_out[UNKNOWN] += len(kept)
        return []
    left_out[UNKNOWN] += len(unknown)
    for glyph in unknown:
        glyph.text = UNREAD
    struck = _struck_out(kept, drawing.rules)
    left_out[STRUCK] += len(struck)
    return _with_tick_boxes([glyph for place, glyph in enumerate(kept) if place not in struck], drawing)


def _with_tick_boxes(glyphs: list[Glyph], drawing: Drawing) -> list[Glyph]:
    """Add a letter for each box to tick, which browsers draw as two rounded squares and then any tick."""
    shapes = drawing.shapes
    for ground, frame, tick in zip(shapes, shapes[1:], [*shapes[2:], None], strict=False):
        box = frame.box
        if not (glyphs and _is_a_rounded_square(frame) and _is_a_rounded_square(ground)):
            continue
        if math.dist(ground.box.middle, box.middle) > 0.5 or ground.box == box:
            continue
        is_ticked = tick and len(tick.points) == 3 and all(map(box.holds, tick.points))
        x, y = box.middle
        distances = [(not 0 < glyph.y - y < glyph.style.size, math.dist(glyph.box.middle, (x, y))) for glyph in glyphs]
        place = distances.index(min(distances))
        nearest, is_alone = glyphs[place], distances[place][0]
        baseline = box.bottom if is_alone else nearest.y
        sign = Glyph("☑" if is_ticked else "☐", box.left, baseline, box, box, nearest.style, False)
        glyphs.insert(place + (nearest.x < x), sign)
    return glyphs


def _is_a_rounded_square(shape: DrawnShape) -> bool:
    box = shape.box
    if not (6 < box.width < 20 and abs(box.width - box.height) < 1 and len(shape.points) > 8):
        return False
    return sum(math.dist(*side) > box.width / 2 for side in pairwise(shape.points)) == 4


def _seen(glyphs: list[Glyph], painting: Painting) -> Iterator[Glyph]:
    """Yield the letters that show, and the spaces except those of a piece of text that is all hidden."""
    for _, group in groupby(glyphs, lambda glyph: glyph.style.order):
        piece = list(group)
        shown = painting.shown(piece)
        if len(shown) == len(piece) or not all(glyph.is_blank for glyph in shown):
            yield from shown


def _without_overprints(glyphs: Iterator[Glyph]) -> Iterator[Glyph]:
    """Leave out a letter that is printed over itself, which is how some programs make it bold, and tiny letters."""
    places = defaultdict[tuple[str, int, int], list[Glyph]](list)  # a letter is in each square that it is near
    for glyph in glyphs:
        if glyph.style.size <= 1:
            continue
        near = min(0.1 * glyph.style.size, _SQUARE / 2)
        earlier = places.get((glyph.text, int(glyph.x // _SQUARE), int(glyph.y // _SQUARE)), ())
        close = [one for one in earlier if abs(one.x - glyph.x) < near and abs(one.y - glyph.y) < near]
        # The two letters of a ligature share one place.
        if all(one.style is glyph.style and one.box == glyph.box for one in close):
            for column in {int((glyph.x - near) // _SQUARE), int((glyph.x + near) // _SQUARE)}:
                for row in {int((glyph.y - near) // _SQUARE), int((glyph.y + near) // _SQUARE)}:
                    places[glyph.text, column, row].append(glyph)
            yield glyph


def _is_a_watermark(glyph: Glyph, painting: Painting) -> bool:
    style = glyph.style
    if _MOST_SKEW < style.angle % 90 < 90 - _MOST_SKEW or style.opacity <= _SHEER:
        return True
    return style.size >= _LARGE and not glyph.is_blank and (style.opacity < 0.6 or painting.contrast(glyph) <= _PALE)


def _large_pieces_across_text(glyphs: list[Glyph], usual_size: float) -> set[int]:
    """Return the order of each large piece of text that is printed across the usual text, as a stamp is."""
    large = [glyph for glyph in glyphs if glyph.style.size >= max(_LARGE, 2.5 * usual_size) and glyph.text.isalnum()]
    if not large:
        return set()
    usual = [glyph.box for glyph in glyphs if glyph.style.size < 1.5 * usual_size and not glyph.is_blank]
    left, top, right, bottom = np.array(usual).T
    crossed = Counter[tuple[bytes, float]]()
    for glyph in large:
        ink = glyph.extent
        inside = (left > ink.left) & (right < ink.right) & (top > ink.top) & (bottom < ink.bottom)
        crossed[glyph.style.font, glyph.style.size] += int(inside.sum())
    return {glyph.style.order for glyph in large if crossed[glyph.style.font, glyph.style.size] >= 5}


def _text_of_a_scan(drawing: Drawing, seen: list[Glyph], painting: Painting) -> list[Glyph]:
    """Return the letters that OCR has added to a picture of the page: unpainted ones, or those beneath the picture."""
    areas = (box.width * box.height for box in drawing.pictures)
    pictured, shown = sum(areas) / (drawing.width * drawing.height or 1), {glyph.style.order for glyph in seen}
    unseen = [glyph for glyph in drawing.glyphs if glyph.style.order not in shown and glyph.style.size > 1]
    added = [glyph for glyph in unseen if not glyph.style.is_painted or (pictured > 0.8 and len(seen) < 100)]
    if len(added) <= len(seen) or pictured < 0.25:
        return []
    pieces = {glyph.style.order for glyph in added if painting.is_scanned(glyph)}
    added = [glyph for glyph in added if glyph.style.order in pieces]
    for glyph in added:
        glyph.style.is_painted = False
    return added


def _struck_out(glyphs: list[Glyph], rules: list[Box]) -> set[int]:
    """Return the places of the letters through whose middle a line runs that begins and ends with them."""
    by_place = defaultdict[tuple[int, int], list[int]](list)
    for place, glyph in enumerate(glyphs):
        if abs(glyph.style.angle) < 1 and not glyph.is_blank:
            by_place[int(glyph.y // 10), int(glyph.x // 50)].append(place)
    struck = set[int]()
    for rule in (rule for rule in rules if rule.width > 4):
        rows = range(int(rule.top // 10), int(rule.top // 10) + 2)
        columns = range(int(rule.left // 50) - 1, int(rule.right // 50) + 1)
        nearby = (place for row in rows for column in columns for place in by_place.get((row, column), ()))
        crossed = [place for place in nearby if _runs_through(rule, glyphs[place])]
        covered = sum(glyphs[place].box.width for place in crossed)
        if 0.7 * covered < rule.width < covered / 0.7:
            struck.update(crossed)
    return struck


def _runs_through(rule: Box, glyph: Glyph) -> bool:
    is_at_half_height = 0.2 < (glyph.y - rule.top) / glyph.style.size < 0.5
    return is_at_half_height and rule.left < glyph.box.middle[0] < rule.right
