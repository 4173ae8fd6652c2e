"""What a PDF's page draws: letters, ruled lines and pictures. Places are in points from its top left corner."""

import ctypes
import math
from bisect import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import pypdfium2
import pypdfium2.raw as pdfium

UNREAD = "[?]"  # stands in the text for letters whose font hides their meaning

_THIN = 3  # points. A filled box that is no thicker is a line
_OUTLINED = (pdfium.FPDF_TEXTRENDERMODE_STROKE, pdfium.FPDF_TEXTRENDERMODE_STROKE_CLIP)
_BOLD_NAMES = (b"bold", b"black", b"medi", b"cmbx")
_DEEPEST = 30  # of drawings inside drawings


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def middle(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def holds(self, point: tuple[float, float], margin: float = 0) -> bool:
        x, y = point
        return self.left - margin <= x <= self.right + margin and self.top - margin <= y <= self.bottom + margin


# A part of the page, after the groups that it is in. Each has the matrix from where it is drawn to the page.
Nesting = tuple[tuple[Any, pypdfium2.PdfMatrix], ...]
Point = tuple[float, float]


class DrawnShape(NamedTuple):
    box: Box
    points: list[Point]
    is_closed: bool  # or filled


@dataclass(slots=True)
class TextStyle:
    """What the letters of one piece of text share."""

    handle: Any
    nesting: Nesting
    order: int  # of drawing
    is_marked_as_margin: bool  # as a watermark, a header or a footer
    size: float = 0
    angle: float = 0  # in degrees, against the clock
    font: bytes = b""
    is_bold: bool = False
    is_embedded: bool = False
    is_painted: bool = True
    colour: tuple[int, ...] = (0, 0, 0)
    opacity: float = 1


@dataclass(slots=True)
class Glyph:
    text: str  # empty if the font hides which letter it is
    x: float  # where it starts, on its baseline
    y: float
    box: Box  # as high as the font, and as wide as the room that it takes
    ink: Box
    style: TextStyle
    follows_a_gap: bool

    @property
    def is_blank(self) -> bool:
        return self.text.isspace()

    @property
    def extent(self) -> Box:
        """Its ink or, if this machine has no font to tell that, its room."""
        return self.ink if self.ink.width > 0.05 and self.ink.height > 0.05 else self.box


@dataclass
class Drawing:
    width: float
    height: float
    glyphs: list[Glyph] = field(default_factory=list)
    rules: list[Box] = field(default_factory=list)  # each without width or without height
    covers: list[tuple[int, Box]] = field(default_factory=list)  # opaque boxes, with their order of drawing
    shapes: list[DrawnShape] = field(default_factory=list)  # all that is drawn with lines or curves
    pictures: list[Box] = field(default_factory=list)
    has_a_diagram: bool = False  # of boxes and lines, which is known once tables have been looked for
    curves: int = 0  # how much is drawn that is neither a line nor a box, where a round bullet counts as one


class _Setting(NamedTuple):
    """What holds for a part of the page, with what it takes from the groups that it is in."""

    matrix: pypdfium2.PdfMatrix  # from its own places to the page's
    nesting: Nesting = ()
    opacity: float = 1  # of its groups
    is_marked_as_margin: bool = False
    is_plain: bool = True  # drawn whole and opaque, and in no layer that could be switched off


def drawing_of(page: pypdfium2.PdfPage) -> Drawing:
    """Return all that a page draws, whether or not it can be seen, with the letters in their order of drawing."""
    page.set_rotation(0)  # the letters tell which way is up
    left, bottom, right, top = page.get_bbox()
    drawing, styles = Drawing(right - left, top - bottom), dict[int, TextStyle]()
    to_page = pypdfium2.PdfMatrix(1, 0, 0, -1, -left, top)
    parts = (pdfium.FPDFPage_GetObject(page, number) for number in range(pdfium.FPDFPage_CountObjects(page)))
    for order, (part, kind, setting) in enumerate(_unpacked(parts, _Setting(to_page), 0)):
        if kind == pdfium.FPDF_PAGEOBJ_TEXT:
            style = TextStyle(part, setting.nesting, order, setting.is_marked_as_margin, opacity=setting.opacity)
            styles[ctypes.addressof(part.contents)] = style
            _give_a_width(part)
        elif kind == pdfium.FPDF_PAGEOBJ_IMAGE and not setting.is_marked_as_margin:
            drawing.pictures.append(Box(*setting.matrix.on_rect(0, 0, 1, 1)))
        elif kind == pdfium.FPDF_PAGEOBJ_PATH and not setting.is_marked_as_margin:
            _add_shape(drawing, part, setting.matrix, order, setting.is_plain)
    text = page.get_textpage()
    drawing.glyphs = list(_glyphs(text.raw, styles, left, top))
    text.close()
    if drawing.covers:
        _prefer_later_copies(styles.values(), [order for order, _ in drawing.covers])
    drawing.glyphs.sort(key=lambda glyph: glyph.style.order)
    return drawing


def _prefer_later_copies(styles: Iterable[TextStyle], covers: list[int]) -> None:
    """Let text that is drawn again after a cover stand for its copy, of which pdfium gives no letters."""
    by_bounds: dict[tuple[float, ...], TextStyle] = {}
    for style in styles:
        first = by_bounds.setdefault(_bounds(style.handle), style)
        if not style.size and bisect(covers, first.order) < bisect(covers, style.order):
            first.handle, first.nesting, first.order = style.handle, style.nesting, style.order


def _bounds(part: Any) -> tuple[float, ...]:
    edges = [ctypes.c_float() for _ in range(4)]
    pdfium.FPDFPageObj_GetBounds(part, *edges)
    return tuple(edge.value for edge in edges)


def _give_a_width(text: Any) -> None:
    """Keep pdfium from skipping a single letter, which has no width if neither the file nor this machine has its font.

    Its bounds are worked out again while it has an outline.
    """
    left, bottom, right, top = _bounds(text)
    is_empty = min(right - left, top - bottom) < 0.02
    if is_empty and pdfium.FPDFFont_GetIsEmbedded(pdfium.FPDFTextObj_GetFont(text)) != 1:
        mode = pdfium.FPDFTextObj_GetTextRenderMode(text)
        pdfium.FPDFTextObj_SetTextRenderMode(text, pdfium.FPDF_TEXTRENDERMODE_STROKE)
        pdfium.FPDFPageObj_SetStrokeWidth(text, 1)
        pdfium.FPDFPageObj_Transform(text, 1, 0, 0, 1, 0, 0)
        pdfium.FPDFTextObj_SetTextRenderMode(text, mode)


def _unpacked(parts: Iterator[Any], outer: _Setting, depth: int) -> Iterator[tuple[Any, int, _Setting]]:
    """Yield each part with its kind and its setting, and in the place of a group, the parts of that."""
    for part in parts:
        kind, marks = pdfium.FPDFPageObj_GetType(part), {meaning for meaning, _ in marks_of(part)}
        is_margin = outer.is_marked_as_margin or "margin" in marks
        setting = outer._replace(nesting=(*outer.nesting, (part, outer.matrix)), is_marked_as_margin=is_margin)
        if kind != pdfium.FPDF_PAGEOBJ_TEXT:  # whose letters bring their own places
            is_plain = outer.is_plain and "layer" not in marks and _is_whole_and_opaque(part)
            setting = setting._replace(matrix=_matrix(part).multiply(outer.matrix), is_plain=is_plain)
        if kind != pdfium.FPDF_PAGEOBJ_FORM:
            yield part, kind, setting
        elif depth < _DEEPEST:
            alpha = ctypes.c_uint(255)
            pdfium.FPDFPageObj_GetFillColor(part, ctypes.c_uint(), ctypes.c_uint(), ctypes.c_uint(), alpha)
            inner = (pdfium.FPDFFormObj_GetObject(part, one) for one in range(pdfium.FPDFFormObj_CountObjects(part)))
            yield from _unpacked(inner, setting._replace(opacity=outer.opacity * alpha.value / 255), depth + 1)


def marks_of(part: Any) -> Iterator[tuple[str, Any]]:
    """Yield each mark that puts a part in a "margin" or a "layer", after that word."""
    for number in range(pdfium.FPDFPageObj_CountMarks(part)):
        mark, buffer = pdfium.FPDFPageObj_GetMark(part, number), (ctypes.c_ushort * 32)()
        pdfium.FPDFPageObjMark_GetName(mark, buffer, ctypes.sizeof(buffer), ctypes.c_ulong())
        name = bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")
        has_a_subtype = pdfium.FPDFPageObjMark_GetParamValueType(mark, b"Subtype") != pdfium.FPDF_OBJECT_UNKNOWN
        if name == "Watermark" or (name == "Artifact" and has_a_subtype):  # Watermark, Header or Footer
            yield "margin", mark
        elif name == "OC":
            yield "layer", mark


def _is_whole_and_opaque(part: Any) -> bool:
    is_clipped = pdfium.FPDFClipPath_CountPaths(pdfium.FPDFPageObj_GetClipPath(part)) > 0
    return not is_clipped and not pdfium.FPDFPageObj_HasTransparency(part)


def _matrix(part: Any) -> pypdfium2.PdfMatrix:
    matrix = pdfium.FS_MATRIX()
    pdfium.FPDFPageObj_GetMatrix(part, matrix)
    return pypdfium2.PdfMatrix.from_raw(matrix)


def _add_shape(drawing: Drawing, part: Any, matrix: pypdfium2.PdfMatrix, order: int, is_plain: bool) -> None:
    """Add a path's level and upright lines. A filled box is shading, unless it is as thin as a line."""
    is_filled, is_stroked = ctypes.c_int(), ctypes.c_int()
    pdfium.FPDFPath_GetDrawMode(part, is_filled, is_stroked)
    outlines, thickness = _outlines(part, matrix), ctypes.c_float()
    pdfium.FPDFPageObj_GetStrokeWidth(part, thickness)
    if is_stroked.value and thickness.value * math.hypot(matrix.a, matrix.b) > 2 * _THIN:  # as a highlighter's
        return
    for points in outlines:
        sides = [around(ends) for ends in pairwise(points)]
        straight = [side for side in sides if min(side.width, side.height) < 0.5]
        box = around(points)
        drawing.shapes.append(DrawnShape(box, points, bool(is_filled.value) or math.dist(points[0], points[-1]) < 1))
        if min(box.width, box.height) < _THIN and len(points) <= 6:
            drawing.rules.append(_as_a_line(box))
        elif is_stroked.value:
            drawing.rules += map(_as_a_line, straight)
        elif is_plain and len(outlines) == 1 and len(straight) == len(sides) <= 5:
            drawing.covers.append((order, box))
        if len(straight) < len(sides):
            drawing.curves += 10 if len(points) > 20 else 1


def _outlines(part: Any, matrix: pypdfium2.PdfMatrix) -> list[list[Point]]:
    outlines: list[list[Point]] = []
    x, y = ctypes.c_float(), ctypes.c_float()
    for number in range(pdfium.FPDFPath_CountSegments(part)):
        segment = pdfium.FPDFPath_GetPathSegment(part, number)
        pdfium.FPDFPathSegment_GetPoint(segment, x, y)
        if not outlines or pdfium.FPDFPathSegment_GetType(segment) == pdfium.FPDF_SEGMENT_MOVETO:
            outlines.append([])
        outlines[-1].append(matrix.on_point(x.value, y.value))
    return outlines


def around(points: Iterable[Point]) -> Box:
    across, down = zip(*points, strict=True)
    return Box(min(across), min(down), max(across), max(down))


def _as_a_line(box: Box) -> Box:
    x, y = box.middle
    return Box(box.left, y, box.right, y) if box.width > box.height else Box(x, box.top, x, box.bottom)


def _glyphs(text: Any, styles: dict[int, TextStyle], left: float, top: float) -> Iterator[Glyph]:
    x, y, ink_left, ink_right, ink_bottom, ink_top = (ctypes.c_double() for _ in range(6))
    room, follows_a_gap, first_half = pdfium.FS_RECTF(), False, ""
    for number in range(pdfium.FPDFText_CountChars(text)):
        letter = chr(min(pdfium.FPDFText_GetUnicode(text, number), 0x10FFFF))
        part = pdfium.FPDFText_GetTextObject(text, number)
        style = styles.get(ctypes.addressof(part.contents)) if part else None
        if not style or (letter.isspace() and pdfium.FPDFText_IsGenerated(text, number)):
            follows_a_gap = letter == " "
            continue
        if "\ud800" <= letter < "\udc00":  # a rare character comes in two halves
            first_half = letter
            continue
        if "\udc00" <= letter < "\ue000":
            letter = (first_half + letter).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if letter < " " and pdfium.FPDFText_IsHyphen(text, number):
            letter = "-"
        elif pdfium.FPDFText_HasUnicodeMapError(text, number):
            letter = ""
        if not style.size:
            _describe(style, text, number)
        pdfium.FPDFText_GetCharOrigin(text, number, x, y)
        pdfium.FPDFText_GetLooseCharBox(text, number, room)
        pdfium.FPDFText_GetCharBox(text, number, ink_left, ink_right, ink_bottom, ink_top)
        box = Box(room.left - left, top - room.top, room.right - left, top - room.bottom)
        ink = Box(ink_left.value - left, top - ink_top.value, ink_right.value - left, top - ink_bottom.value)
        yield Glyph(letter, x.value - left, top - y.value, box, ink, style, follows_a_gap)
        follows_a_gap, first_half = False, ""


def _describe(style: TextStyle, text: Any, number: int) -> None:
    """Fill in a style from the first letter that has it."""
    matrix, size = pdfium.FS_MATRIX(), pdfium.FPDFText_GetFontSize(text, number)
    pdfium.FPDFText_GetMatrix(text, number, matrix)
    style.size = abs(size * (matrix.a * matrix.d - matrix.b * matrix.c)) / (math.hypot(matrix.a, matrix.b) or 1)
    style.angle = math.degrees(math.atan2(size * matrix.b, size * matrix.a))
    font, name = pdfium.FPDFTextObj_GetFont(style.handle), ctypes.create_string_buffer(128)
    pdfium.FPDFFont_GetBaseFontName(font, name, len(name))
    style.font, style.is_embedded = name.value, pdfium.FPDFFont_GetIsEmbedded(font) == 1
    mode = pdfium.FPDFTextObj_GetTextRenderMode(style.handle)
    is_thickened = mode == pdfium.FPDF_TEXTRENDERMODE_FILL_STROKE  # as Word makes a Chinese font bold
    style.is_bold = is_thickened or any(word in name.value.lower() for word in _BOLD_NAMES)
    style.is_painted = mode != pdfium.FPDF_TEXTRENDERMODE_INVISIBLE
    red, green, blue, alpha = (ctypes.c_uint(start) for start in (0, 0, 0, 255))
    get_colour = pdfium.FPDFText_GetStrokeColor if mode in _OUTLINED else pdfium.FPDFText_GetFillColor
    get_colour(text, number, red, green, blue, alpha)
    style.colour, style.opacity = (red.value, green.value, blue.value), min(style.opacity, alpha.value / 255)
