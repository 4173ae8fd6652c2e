"""A PDF's pages as Markdown, one at a time, without the headers and numbers that repeat in their margins."""

import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, groupby, islice
from typing import Any

import pdfplumber
from pdfminer.pdfdocument import PDFEncryptionError
from pdfplumber.utils.exceptions import PdfminerException

from common.base.console import UserError, count, some
from common.readers.documents import pdf_lines, text
from common.readers.documents.pdf_lines import Letter, Line

_SURVEYED = 20  # first pages, which tell the usual size of text and what repeats
_MARGIN = 0.1  # of the page's height, at its top and its foot
_PAGE_NUMBER = re.compile(r"[-—\s]*(page |第 ?)?#( ?(/|of) ?#| ?页.{0,8})?[-—\s]*", re.IGNORECASE)


def pages(name: str, data: bytes, notify: Callable[[str], None]) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each page that has any. Refuse an encrypted file, and a scan."""
    logging.getLogger("pdfminer").setLevel(logging.ERROR)  # it remarks on fonts and colours, page by page
    unread: list[int] = []
    read = ((page.page_number, page.height, _read(page, unread)) for page in _open(name, data))
    first = list(islice((page for page in read if page[2]), _SURVEYED))
    if not first:
        raise UserError(
            f"{name} is a scan, or its fonts hide their letters: it has no text to read. Run OCR on it first, or "
            "give the file that it was made from."
        )
    sizes = Counter[float]()
    for line in (line for _, _, lines in first for line in lines if line.size):
        sizes[line.size] += len(line.text)
    body_size = max(sizes, key=sizes.__getitem__, default=10)
    seen = Counter(mark for _, height, lines in first for mark in {_in_a_margin(line, height) for line in lines})
    repeated = {mark for mark, times in seen.items() if mark and times >= max(2, len(first) / 3)}
    for number, height, lines in chain(first, read):
        marks = [_in_a_margin(line, height) if line.size <= 1.12 * body_size else "" for line in lines]
        kept = [line for line, mark in zip(lines, marks, strict=True) if not _is_header_or_footer(mark, repeated)]
        yield number, pdf_lines.markdown(kept, body_size)
    if unread:
        notify(f"{name} has {count(len(unread), 'page')} with pictures and no text to read: {some(map(str, unread))}.")


def _open(name: str, data: bytes) -> list[Any]:
    try:
        document = pdfplumber.open(io.BytesIO(data))
    except PdfminerException as error:
        if isinstance(error.args[0], PDFEncryptionError):
            raise UserError(f"{name} is an encrypted PDF. Open it with its password, and save it without.") from None
        raise
    listed = document.pages
    document.doc.caching = False  # from here on, or it would keep every page's content
    return listed


def _read(page: Any, unread: list[int]) -> list[Line]:
    """Return a page's lines, with each ruled table as one. Add its number to `unread` if it shows what has no text."""
    letters = list(_without_overprints(letter for letter in page.chars if letter["upright"] and letter["size"] > 1))
    readable = [letter for letter in letters if not letter["text"].startswith("(cid:")]
    if 2 * len(readable) < len(letters):
        readable = []
    if not readable and (letters or page.images):
        unread.append(page.page_number)
    found = page.filter(_is_a_rule).find_tables() if readable else []
    ruled = [(table.bbox, _cells(table, readable)) for table in found]
    tables = [(box, cells) for box, cells in ruled if _holds_data(cells)]
    page.close()

    def place(letter: Letter) -> int:
        return next((number for number, (box, _) in enumerate(tables) if _is_inside(letter, box)), -1)

    lines, written = list[Line](), set[int]()
    for number, run in groupby(readable, place):
        if number < 0:
            lines += pdf_lines.lines_of(run)
        elif number not in written:
            written.add(number)
            lines.append(Line(text.table(tables[number][1])))
    return lines


def _without_overprints(letters: Iterator[Letter]) -> Iterator[Letter]:
    """Leave out a letter that is printed over itself, which is how some programs make it bold."""
    places: dict[tuple[str, int], list[Letter]] = {}
    for letter in letters:
        earlier = places.setdefault((letter["text"], round(letter["top"] / 50)), [])
        near = 0.1 * letter["size"]
        if not any(abs(one["x0"] - letter["x0"]) < near and abs(one["top"] - letter["top"]) < near for one in earlier):
            earlier.append(letter)
            yield letter


def _is_a_rule(shape: dict[str, Any]) -> bool:
    """Whether a shape may be a table's line. A filled box is only the shading behind some text."""
    if shape["object_type"] == "rect":
        return shape["stroke"] or min(shape["width"], shape["height"]) < 3
    return shape["object_type"] in ("line", "curve")


def _holds_data(cells: list[list[str]]) -> bool:
    """Whether ruled lines are a table, and no frame around a text or a figure."""
    return sum(sum(map(bool, row)) > 1 for row in cells) > 1


def _cells(table: Any, letters: list[Letter]) -> list[list[str]]:
    inside = [letter for letter in letters if _is_inside(letter, table.bbox)]

    def words(box: Any) -> str:
        lines = pdf_lines.lines_of(letter for letter in inside if box and _is_inside(letter, box))
        return "\n".join(line.text for line in lines)

    columns = zip(*([words(box) for box in row.cells] for row in table.rows), strict=True)
    return [list(row) for row in zip(*filter(any, columns), strict=True)]


def _is_inside(letter: Letter, box: tuple[float, float, float, float]) -> bool:
    left, top, right, bottom = box
    return left <= (letter["x0"] + letter["x1"]) / 2 < right and top <= (letter["top"] + letter["bottom"]) / 2 < bottom


def _in_a_margin(line: Line, height: float) -> str:
    """Return the line with # for its numbers if it stands at the page's top or foot, or else nothing."""
    is_in_the_body = _MARGIN < line.top / height < 1 - _MARGIN
    return "" if is_in_the_body or not line.size else re.sub(r"\d+", "#", line.text)


def _is_header_or_footer(mark: str, repeated: set[str]) -> bool:
    return mark in repeated or bool(_PAGE_NUMBER.fullmatch(mark))
