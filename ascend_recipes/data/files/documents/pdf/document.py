"""A PDF's pages as Markdown, and a notice of all that is not read."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise

import pypdfium2
import pypdfium2.raw as pdfium

from ascend_recipes.base.console import UserError, count, printable, some
from ascend_recipes.data.files import limits
from ascend_recipes.data.files.documents.pdf import figures, headings, navigation, paragraphs, visible
from ascend_recipes.data.files.documents.pdf.drawing import Box, Drawing, drawing_of
from ascend_recipes.data.files.documents.pdf.layout import PageContent, lines_and_tables
from ascend_recipes.data.files.documents.pdf.paragraphs import Bookmark
from ascend_recipes.data.files.documents.pdf.tables import continued, unruled
from ascend_recipes.data.files.documents.pdf.tables.table import lines_in
from ascend_recipes.data.files.rows import Notify

_PICTURE = "picture"
_DRAWING = "page with drawings or drawn letters"
_LABEL = "letter in a diagram or chart"
_NOTE = "comment or stamp"
_NO_TEXT = "page with no text to read"
_BLANK = "page that is blank or damaged"
_SCANNED = "scanned page"
_PLURALS = {
    _PICTURE: "pictures",
    _DRAWING: "pages with drawings or drawn letters",
    _LABEL: "letters in diagrams or charts",
    _NOTE: "comments or stamps",
    _NO_TEXT: "pages with no text to read",
    _BLANK: "pages that are blank or damaged",
    visible.WATERMARK: "letters of watermarks or of slanted text",
    visible.MARKED: "letters that the file marks as watermarks, headers or footers",
    visible.UNKNOWN: "letters whose font hides their meaning",
    visible.STRUCK: "struck-out letters",
}
_NOTES = (pdfium.FPDF_ANNOT_TEXT, pdfium.FPDF_ANNOT_FREETEXT, pdfium.FPDF_ANNOT_STAMP, pdfium.FPDF_ANNOT_INK)
MOST_PAGES = 5_000  # the lines of all pages are held in memory
_SMALLEST_PICTURE = 2  # points. A thinner one is a line
_CURVES_OF_A_DRAWING = 30  # fewer are bullets, or rounded corners


def markdown_pages(name: str, data: bytes, notify: Notify) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each page that has any. Refuse a scan, an encrypted file and a very long one."""
    left_out = defaultdict[str, Counter[int]](Counter)  # for each kind, how many on each page
    with closing(_open(name, data)) as document:
        if len(document) > MOST_PAGES:
            raise UserError(
                f"{name} has {len(document):,} pages, and the limit for a PDF is {MOST_PAGES:,}. {limits.SPLIT_IT}."
            )
        pages = [_read_page(document, number, left_out) for number in range(1, len(document) + 1)]
        bookmarks = list(_bookmarks(document))
    read = sum(len(line.text) for page in pages for item in page.items for line in lines_in(item))
    if not read and left_out[_LABEL]:
        raise UserError(f"{name} has no text but the labels of its diagrams or charts. Describe them in a text file.")
    if read <= left_out[visible.UNKNOWN].total():
        raise UserError(
            f"{name} is a scan, or its fonts hide their letters: it has no text to read. Run OCR on it first, or "
            "give the file that it was made from."
        )
    running = navigation.remove_running_lines(pages)
    navigation.remove_contents(pages)
    for page in pages:
        page.items = unruled.with_tables(page.items)
    continued.join(pages)
    for page in pages:
        page.items = list(unruled.without_frames(page.items))
    if parts := _parts_of_the_notice(left_out, running):
        notify(printable(f"Left out of {name}: {'; '.join(parts)}."))
    if scanned := left_out[_SCANNED]:
        notify(
            f"{name} has {count(len(scanned), _SCANNED)} whose text comes from the file's own OCR, with the mistakes "
            f"that it made: {some(scanned)}. Check the numbers and the tables there."
        )
    blocks = headings.blocks_with_headings(pages, bookmarks)
    for its_blocks, following in reversed(list(pairwise(blocks))):
        paragraphs.finish_the_last(its_blocks, following)
    for number, its_blocks in enumerate(blocks, 1):
        if text := "".join(f"{part}\n\n" for part in map(paragraphs.markdown, its_blocks) if part):
            yield number, text


def _open(name: str, data: bytes) -> pypdfium2.PdfDocument:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
            raise UserError(f"{name} is an encrypted PDF. Open it with its password, and save it without.") from None
        raise
    if document.get_formtype() == pdfium.FORMTYPE_ACRO_FORM:
        document.init_forms()  # which draws the values that the file leaves to its reader
    return document


def _read_page(document: pypdfium2.PdfDocument, number: int, left_out: dict[str, Counter[int]]) -> PageContent:
    """Read a page, and count in `left_out` what it shows beside the text that is read."""
    unread = Counter({_NOTE: _draw_form_fields(document, number)})
    with closing(document[number - 1]) as page:
        drawing = drawing_of(page)
        glyphs = visible.readable(page, drawing, unread)
    items = lines_and_tables(glyphs, drawing)
    if labels := figures.labels(glyphs, items, drawing):
        unread[_LABEL] = sum(not glyphs[place].is_blank for place in labels)
        drawing.has_a_diagram = True
        items = lines_and_tables([glyph for place, glyph in enumerate(glyphs) if place not in labels], drawing)
    if any(not glyph.style.is_painted for glyph in glyphs):
        left_out[_SCANNED][number] = 1
    unread[_PICTURE] = sum(_is_a_picture(box, drawing) for box in drawing.pictures)
    unread[_DRAWING] = drawing.has_a_diagram or drawing.curves >= _CURVES_OF_A_DRAWING
    if not items:  # pdfium gives a page whose content it can't read as a blank one
        unread[_NO_TEXT if unread.total() else _BLANK] = 1
    for kind, times in (+unread).items():
        left_out[kind][number] = times
    return PageContent(number, (drawing.height, drawing.width), items)


def _draw_form_fields(document: pypdfium2.PdfDocument, number: int) -> int:
    """Make the values of a page's form fields a part of its text, in memory. Return how many comments it has."""
    notes = fields = 0
    with closing(document[number - 1]) as page:
        for place in reversed(range(pdfium.FPDFPage_GetAnnotCount(page))):
            annotation = pdfium.FPDFPage_GetAnnot(page, place)
            kind = pdfium.FPDFAnnot_GetSubtype(annotation)
            is_shown = not pdfium.FPDFAnnot_GetFlags(annotation) & (
                pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
            )
            pdfium.FPDFPage_CloseAnnot(annotation)
            notes += is_shown and kind in _NOTES
            if is_shown and kind == pdfium.FPDF_ANNOT_WIDGET:
                fields += 1
            else:
                pdfium.FPDFPage_RemoveAnnot(page, place)
        if fields:
            pdfium.FPDFPage_Flatten(page, pdfium.FLAT_NORMALDISPLAY)
    return notes


def _is_a_picture(box: Box, drawing: Drawing) -> bool:
    width = min(box.right, drawing.width) - max(box.left, 0)
    height = min(box.bottom, drawing.height) - max(box.top, 0)
    return min(width, height) >= _SMALLEST_PICTURE


def _bookmarks(document: pypdfium2.PdfDocument) -> Iterator[Bookmark]:
    for bookmark in document.get_toc():
        target = bookmark.get_dest()
        if target and (index := target.get_index()) is not None:
            try:
                yield Bookmark(bookmark.level + 1, bookmark.get_title(), index + 1)
            except UnicodeError:  # a title that was cut in the middle of a character
                continue


def _parts_of_the_notice(left_out: dict[str, Counter[int]], running: list[str]) -> list[str]:
    parts = []
    for kind, plural in _PLURALS.items():
        if on_pages := left_out.get(kind):
            amount = f"1 {kind}" if on_pages.total() == 1 else f"{on_pages.total():,} {plural}"
            parts.append(f"{amount} ({'page' if len(on_pages) == 1 else 'pages'} {some(on_pages)})")
    if running:
        parts.append(f'{count(len(running), "line")} of running headers or footers, such as "{running[0][:60]}"')
    return parts
