"""Reading a file into rows. Its content decides how it is read; its name counts only when that leaves a doubt."""

import contextlib
import gzip
import io
import re
import zipfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from ascend_recipes.base.console import UserError, first_line, printable
from ascend_recipes.data.files import json_rows, limits, opening, passages, tables
from ascend_recipes.data.files.documents import formats
from ascend_recipes.data.files.opening import Content
from ascend_recipes.data.files.rows import Notify, Role, Row
from ascend_recipes.data.files.tables import table_rows
from ascend_recipes.data.files.wanted import HeaderError, Wanted
from ascend_recipes.data.files.workbooks import sheets

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".md", ".text")
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, *TEXT_SUFFIXES, ".xlsx", ".xlsm", ".xls", ".parquet", ".arrow")

_ZIP, _PARQUET, _ARROW = b"PK\x03\x04", b"PAR1", b"\xff\xff\xff\xff"
_NOT_DATA = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`, or download the file itself",
    rb"PK\x03\x04(?!(?s:.*)xl/workbook)": "a zip archive or a document. Unpack it, or save it as .xlsx or .docx",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "a picture. Give a sheet or JSONL that names it beside its answer",
    rb"Rar!|7z\xbc\xaf|\xfd7zXZ|BZh\d1AY|\x28\xb5\x2f\xfd|(?s:.{257})ustar": "an archive. Unpack it first",
}
_MARKUP = re.compile(r"\s*(<!--.*?-->\s*)?<(!doctype html|html|head|body|table|meta|\?xml)", re.IGNORECASE | re.DOTALL)


def suffix(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read(
    path: Path, columns: Wanted, encoding: str | None, notify: Notify, copy: BinaryIO | None = None
) -> Iterator[Row]:
    """Yield the rows of a file in any supported format. Refuse a file that is empty, damaged or not data.

    If `copy` is given, it is read in place of the file's present content.
    """
    with (
        opening.opened(path, copy) as content,
        contextlib.closing(_rows(path, content, columns, encoding, notify)) as rows,
    ):
        if (first := next(rows, None)) is None:
            raise UserError(f"{content.name} is empty: it holds no rows. Check that it was saved or copied completely.")
        yield first
        yield from rows


def document(path: Path, encoding: str | None, notify: Notify) -> Iterator[formats.Page]:
    """Yield the text of a Word, PDF, HTML, Markdown or plain text file. Refuse a file of any other kind."""
    with opening.opened(path) as content:
        name, data = content.name, _identifying_bytes(path, content)
        if formats.kind_of(data, suffix(path)):
            return _pages(path, content, data, encoding, notify)
        if data.startswith(sheets.OLD_OFFICE) and (verdict := sheets.why_not_a_workbook(data)):
            raise UserError(f"{name} is {verdict}.")
        if suffix(path) not in ("", *TEXT_SUFFIXES):
            raise UserError(f"{name} is no Word, PDF, HTML, Markdown or text file. If it is plain text, name it .txt.")
        if not (text := _whole_text(content, limits.DOCUMENT_TEXT, encoding, notify)).strip():
            raise UserError(f"{name} is empty. Check that it was saved or copied completely.")
        return iter([formats.Page(text)])


def _identifying_bytes(path: Path, content: Content) -> bytes:
    """Return all bytes of a file that is read whole, and else its first. Refuse one that they show to be no data."""
    data = content.start
    if data.startswith(sheets.OLD_OFFICE):
        data = content.whole(limits.OLD_WORKBOOK)
    elif data.startswith(_ZIP) or formats.kind_of(data, suffix(path)) == formats.PDF:
        data = content.whole(limits.PACKAGE)
    for signature, verdict in _NOT_DATA.items():
        if re.match(signature, data) and formats.kind_of(data, suffix(path)) != formats.WORD:
            raise UserError(f"{content.name} is {verdict}.")
    return data


def _whole_text(content: Content, kind: limits.SizeLimit, encoding: str | None, notify: Notify) -> str:
    kind.require_size(content.name, content.size)
    with opening.as_text(content.name, content.stream, encoding, notify) as stream:
        text = stream.read()
        text.encode()  # a document has no rows, of which a bad byte could cost just one
    return text


def _pages(path: Path, content: Content, data: bytes, encoding: str | None, notify: Notify) -> Iterator[formats.Page]:
    kind = formats.kind_of(data, suffix(path)) or ""
    if kind == formats.WORD:
        with contextlib.suppress(zipfile.BadZipFile):  # which its reader reports
            content.expansion.check_package(io.BytesIO(data), limits.WORD_TEXT)
    source = _whole_text(content, limits.WEB_PAGE, encoding, notify) if kind == formats.HTML else data
    return formats.pages(content.name, kind, source, notify)


def _rows(
    path: Path, content: Content, columns: Wanted, encoding: str | None, notify: Notify
) -> Generator[Row, None, None]:
    name, expansion = content.name, content.expansion
    if (
        content.start.startswith(_ZIP)
        and not isinstance(content.stream, gzip.GzipFile)
        and sheets.is_xlsx(content.stream)
    ):
        limits.PACKAGE.require_size(name, content.size)
        yield from _reporting_damage(
            name, "workbook", sheets.xlsx_rows(name, content.stream, expansion, columns, notify)
        )
        return
    data = _identifying_bytes(path, content)
    if formats.kind_of(data, suffix(path)):
        text = io.StringIO("".join(page.markdown for page in _pages(path, content, data, encoding, notify)))
        yield from _lines(name, text) if columns.splits_at_lines else passages.cut(name, text)
    elif data.startswith(_ZIP):
        rows = sheets.xlsx_rows(name, io.BytesIO(data), expansion, columns, notify)
        yield from _reporting_damage(name, "workbook", rows)
    elif data.startswith(sheets.OLD_OFFICE):
        yield from _reporting_damage(name, "workbook", sheets.xls_rows(name, data, expansion, columns, notify))
    elif data.startswith((_PARQUET, _ARROW)):
        yield from _arrow_rows(content, notify)
    else:
        with opening.as_text(name, content.stream, encoding, notify) as stream:
            yield from _text_rows(path, stream, columns, notify)


def _arrow_rows(content: Content, notify: Notify) -> Iterator[Row]:
    from ascend_recipes.data.files import arrow_rows  # slow to import

    name, stream, expansion = content.name, content.stream, content.expansion
    if content.start.startswith(_ARROW):
        return _reporting_damage(name, "Arrow file", arrow_rows.of_arrow(name, stream, expansion, notify))
    if isinstance(stream, gzip.GzipFile):  # Parquet is not read from front to back
        stream = io.BytesIO(content.whole(limits.PACKAGE))
    return _reporting_damage(name, "Parquet file", arrow_rows.of_parquet(name, stream, expansion, notify))


def _text_rows(path: Path, stream: TextIO, columns: Wanted, notify: Notify) -> Iterator[Row]:
    name, kind = printable(str(path)), suffix(path)
    start = stream.read(100_000)
    stream.seek(0)
    if not start.strip():
        return
    if _MARKUP.match(start):
        raise UserError(f"{name} is a web page or XML, not data. Download the raw file, or save it as .xlsx or CSV.")
    if start.count("\0") * 10 > len(start):
        raise UserError(f"{name} is binary, or UTF-16 without its mark. If it is text, try --encoding utf-16-le.")
    head = start.split("\n")[: tables.HEADER_WITHIN]
    if kind != ".md" and re.match(r'([\s\ufeff]|(#|//|```).*\n)*(\[\s*)*(\{\s*["}]|\]\s*$)', start):
        yield from json_rows.read(name, stream, columns)
    elif kind != ".md" and (delimiter := tables.find_delimiter(head, columns, kind not in TABLE_SUFFIXES)):
        lines = tables.split(stream, delimiter, keeps_spaces=columns.keeps_every_row, name=name)
        yield from table_rows.read(name, lines, columns, is_sheet=False, notify=notify)
    elif kind in JSON_SUFFIXES:
        yield from json_rows.read(name, stream, columns)
    elif kind in TABLE_SUFFIXES or _is_tab_separated(head):
        raise tables.unknown_header(name, tables.widest_split(head), columns)
    elif kind in ("", *TEXT_SUFFIXES):
        yield from (
            _lines(name, stream, columns.keeps_every_row) if columns.splits_at_lines else passages.cut(name, stream)
        )
    else:
        message = f"{name} is neither JSON nor a table with known columns. If it is plain text, name it .txt."
        raise HeaderError(message, (cells for _, cells, _ in tables.widest_split(head)))


def _is_tab_separated(head: list[str]) -> bool:
    """Whether the first lines all have the same number of tabs, and at least one.

    Excel saves "Unicode text" as .txt, and such a table must not be learnt as prose.
    """
    tabs = [line.strip().count("\t") for line in head[:-1] if line.strip()]
    return len(tabs) > 1 and min(tabs) == max(tabs) > 0


def _lines(name: str, stream: TextIO, keeps_blanks: bool = False) -> Iterator[Row]:
    """Yield each line of a list of questions as a row."""
    for number, line in enumerate(stream, 1):
        if line.strip():
            yield Row(name, number, {"text": line.strip()})
        elif keeps_blanks:
            yield Row(name, number, {}, role=Role.NO_DATA)


def _reporting_damage(name: str, kind: str, rows: Iterator[Row]) -> Iterator[Row]:
    try:
        yield from rows
    except (UserError, MemoryError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # on damaged input the libraries raise any error, and Rust's panic is no `Exception`
        raise UserError(f"{name} is a damaged {kind} ({first_line(error)}). Save or copy it again.") from None
