"""Telling a document by its content, and reading it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ascend_recipes.base.commands import missing_extra
from ascend_recipes.base.console import UserError, count, first_line
from ascend_recipes.data.files.rows import Notify

PDF, WORD, HTML = "PDF", "Word document", "web page"
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
SUFFIXES = (".docx", ".pdf", *HTML_SUFFIXES)
_LIBRARIES = {PDF: ("pypdfium2",), WORD: (), HTML: ("selectolax", "cssselect2")}


@dataclass(frozen=True)
class Page:
    markdown: str
    number: int | None = None  # only a PDF has pages


def kind_of(data: bytes, suffix: str) -> str | None:
    """Return what kind of document a file is, or None.

    A web page counts only under its own suffix. Under another, it is what a failed download left.
    """
    if data.startswith(b"%PDF") or (suffix == ".pdf" and b"%PDF" in data[:1024]):
        return PDF
    if data.startswith(b"PK\x03\x04"):
        has_a_workbook = b"xl/workbook" in data and suffix != ".docx"  # each may have the other embedded
        return WORD if b"word/document" in data and not has_a_workbook else None
    return HTML if suffix in HTML_SUFFIXES else None


def pages(name: str, kind: str, content: bytes | str, notify: Notify) -> Iterator[Page]:
    """Yield a document's text. A web page's `content` is decoded already. Refuse one that has no text."""
    if missing := missing_extra("documents", *_LIBRARIES[kind]):
        raise UserError(f"{name} is a {kind}, and reading it {missing}")
    has_text = False
    try:
        for page in _pages(name, kind, content, notify):
            has_text = has_text or bool(re.search(r"\w", page.markdown))
            yield page
    except (UserError, MemoryError):
        raise
    except Exception as error:  # on damaged input the libraries raise any error
        raise UserError(f"{name} is a damaged {kind} ({first_line(error)}). Save or copy it again.") from None
    if not has_text:
        remedy = (
            "If a script writes its text, print it to a PDF" if kind == HTML else "If it holds scans, run OCR on it"
        )
        raise UserError(f"{name} is a {kind} with no text. {remedy}.")


def _pages(name: str, kind: str, content: bytes | str, notify: Notify) -> Iterator[Page]:
    if isinstance(content, bytes) and kind == PDF:
        from ascend_recipes.data.files.documents.pdf import document

        yield from (Page(text, number) for number, text in document.markdown_pages(name, content, notify))
    else:
        yield Page(_markdown(name, content, notify))


def _markdown(name: str, content: bytes | str, notify: Notify) -> str:
    """Return the text of a Word file or, given as text, of a web page. Report what it leaves out."""
    from ascend_recipes.data.files.documents.markup import blocks, word

    left_out: Counter[str] = Counter()
    try:
        if isinstance(content, bytes):
            found = word.read(content, left_out)
        else:
            from ascend_recipes.data.files.documents.markup import web_page

            found = web_page.read(content, left_out)
    except RecursionError:
        raise UserError(f"{name} nests its parts hundreds deep. Open it, and print it to a PDF.") from None
    except blocks.TooMuchRepetitionError:
        raise UserError(
            f"{name} has a table whose merged cells, repeated in each row and column, would be hundreds of times its "
            "size. Move their long text out of the table, or split it."
        ) from None
    markdown = blocks.markdown(found, left_out)
    if counts := [count(number, kind) for kind, number in left_out.most_common() if number]:
        notify(f"Left out of {name}: {', '.join(counts)}.")
    return markdown
