"""Whether a letter shows on its page.

The page is painted with its text and without. A letter that makes no difference can't be seen, whether it is white on
white, covered, clipped, outside the page, or in a layer that is switched off.

A font that is not in the file may be missing on this machine, and then none of its letters makes a difference. For
such a font, we look at the clipping paths and the layers instead.
"""

import ctypes
import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pypdfium2
import pypdfium2.raw as pdfium

from ascend_recipes.data.files.documents.pdf.drawing import Box, Drawing, Glyph, TextStyle, around, marks_of

_MOST_PIXELS = 3_000  # along a painted page's longer side
_FAINTEST = 10  # of 255: a smaller difference in colour is not seen
_BUILT_IN = (b"Helvetica", b"Arial", b"Times", b"Courier")

_Pixels = tuple[slice, slice]


class Painting:
    """A page as pixels, with its text and without."""

    def __init__(self, page: pypdfium2.PdfPage, drawing: Drawing) -> None:
        self._page = page
        self._scale = min(1.0, _MOST_PIXELS / max(drawing.width, drawing.height, 1))
        styles = list({glyph.style.order: glyph.style for glyph in drawing.glyphs}.values())
        whole = self._paint()
        for style in styles:
            pdfium.FPDFPageObj_SetIsActive(style.handle, False)
        self._background = self._paint()
        difference = np.maximum(whole, self._background) - np.minimum(whole, self._background)
        self._is_text = (difference[..., 0] | difference[..., 1] | difference[..., 2]) > _FAINTEST / 2
        self._last_cover = np.zeros(self._is_text.shape, np.int32)
        for order, box in drawing.covers:
            self._last_cover[self._pixels(box)] = order
        self._switched_off = _in_hidden_layers(page.pdf, [style for style in styles if not style.is_embedded])

    def shown(self, piece: list[Glyph]) -> list[Glyph]:
        """Return the letters of one piece of text that show, with its spaces."""
        style = piece[0].style
        if not style.is_painted or style.order in self._switched_off:
            return []
        shown = [glyph for glyph in piece if glyph.is_blank or self._shows(glyph)]
        if all(map(_is_surely_painted, shown)):
            return shown
        if self._is_in_a_hidden_group(piece):
            return []
        clips = list(_clips(style))
        return [glyph for glyph in shown if all(_overlap(clip, glyph.box) for clip in clips)]

    def contrast(self, glyph: Glyph, pixels: _Pixels | None = None) -> float:
        """Return how far a letter's colour is from what lies behind it, from 0 to 255."""
        behind = self._background[pixels or self._pixels(glyph.extent)]
        if not behind.size:
            return 0
        return glyph.style.opacity * int(np.abs(behind - np.array(glyph.style.colour, np.int16)).max())

    def is_scanned(self, glyph: Glyph) -> bool:
        """Whether an unseen letter stands for one in the background, as those do that OCR has added to a scan."""
        behind = self._background[self._pixels(glyph.box)]
        return bool(behind.size) and int(np.ptp(behind[..., 1])) > _FAINTEST

    def _paint(self) -> np.ndarray:
        bitmap = self._page.render(self._scale, draw_annots=False, may_draw_forms=False, rev_byteorder=True)
        return bitmap.to_numpy()[..., :3].copy()

    def _pixels(self, box: Box) -> _Pixels:
        left, top, right, bottom = [edge * self._scale if edge > 0 else 0 for edge in box]
        return slice(int(top), math.ceil(bottom)), slice(int(left), math.ceil(right))

    def _inner_pixels(self, box: Box) -> _Pixels:
        """Return a letter's pixels without those at its edges, which may lie outside a box of its own colour."""
        across, down = min(1, 0.45 * box.width), min(1, 0.45 * box.height)
        return self._pixels(Box(box.left + across, box.top + down, box.right - across, box.bottom - down))

    def _shows(self, glyph: Glyph) -> bool:
        style, pixels = glyph.style, self._pixels(glyph.extent)
        is_text = self._is_text[pixels]
        height, width = is_text.shape
        if not is_text.size:
            return False
        if min(height, width) < 3:  # a thin sign, such as a minus, may be painted a pixel from its place
            is_text = self._is_text[tuple(slice(max(0, side.start - 1), side.stop + 1) for side in pixels)]
        if _is_surely_painted(glyph) and not np.count_nonzero(is_text):
            return False
        # Other text may stand in the same place, so the colour and the covers count too. One pixel mostly settles it.
        row, column = pixels[0].start + height // 2, pixels[1].start + width // 2
        contrast_in_green = style.opacity * abs(self._background.item(row, column, 1) - style.colour[1])
        if contrast_in_green > _FAINTEST and self._last_cover.item(row, column) <= style.order:
            return True
        contrast = self.contrast(glyph, self._inner_pixels(glyph.extent))
        return contrast > _FAINTEST and self._last_cover[pixels].min() <= style.order

    def _is_in_a_hidden_group(self, piece: list[Glyph]) -> bool:
        """Whether a group's text has ink by itself, and none on the page. Pdfium does not name a group's own layer."""
        style = piece[0].style
        box = around(corner for glyph in piece for corner in (glyph.box[:2], glyph.box[2:]))
        if len(style.nesting) == 1 or self._is_text[self._pixels(box)].any():
            return False
        x, y, right, top = (ctypes.c_float() for _ in range(4))
        pdfium.FPDFPageObj_GetBounds(style.handle, x, y, right, top)
        scale = min(1.0, _MOST_PIXELS / max(right.value - x.value, top.value - y.value, 1))
        bitmap = pdfium.FPDFTextObj_GetRenderedBitmap(self._page.pdf, self._page, style.handle, scale)
        return bool(bitmap) and bool(pypdfium2.PdfBitmap.from_raw(bitmap).to_numpy()[..., 3].any())


def _is_surely_painted(glyph: Glyph) -> bool:
    """Whether every machine has the font for a letter."""
    return glyph.style.is_embedded or (glyph.style.font.startswith(_BUILT_IN) and " " <= glyph.text <= "~")


def _overlap(one: Box, other: Box) -> bool:
    return one.left < other.right and other.left < one.right and one.top < other.bottom and other.top < one.bottom


def _clips(style: TextStyle) -> Iterator[Box]:
    """Yield the box around each path that clips a piece of text, or a group that it is in."""
    x, y = ctypes.c_float(), ctypes.c_float()
    for part, matrix in style.nesting:
        clip = pdfium.FPDFPageObj_GetClipPath(part)
        for path in range(pdfium.FPDFClipPath_CountPaths(clip)):
            points = []
            for number in range(pdfium.FPDFClipPath_CountPathSegments(clip, path)):
                pdfium.FPDFPathSegment_GetPoint(pdfium.FPDFClipPath_GetPathSegment(clip, path, number), x, y)
                points.append(matrix.on_point(x.value, y.value))
            if points:
                yield around(points)


def _layers(style: TextStyle) -> list[Any]:
    return [mark for part, _ in style.nesting for meaning, mark in marks_of(part) if meaning == "layer"]


def _in_hidden_layers(document: pypdfium2.PdfDocument, styles: list[TextStyle]) -> set[int]:
    """Return the order of each piece of text whose layer is switched off.

    Pdfium tells that only by painting, so a spare page gets one black pixel in the layers of each piece.
    """
    layered = {style.order: layers for style in styles if (layers := _layers(style))}
    if not layered:
        return set()
    with closing(document.new_page(len(layered), 1)) as spare:
        for place, layers in enumerate(layered.values()):
            pixel = pdfium.FPDFPageObj_CreateNewRect(place, 0, 1, 1)
            pdfium.FPDFPath_SetDrawMode(pixel, pdfium.FPDF_FILLMODE_WINDING, False)
            for layer in layers:
                pdfium.FPDFPageObj_AddExistingMark(pixel, layer)
            pdfium.FPDFPage_InsertObject(spare, pixel)
        is_white = spare.render(may_draw_forms=False).to_numpy()[0, :, 0] > 127
    document.del_page(len(document) - 1)
    return {order for place, order in enumerate(layered) if is_white[place]}
