"""Writing a new workbook row by row, so that a disk which fills up raises one plain `OSError`."""

import contextlib
import errno
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from openpyxl import Workbook
from openpyxl.writer.excel import ExcelWriter

_END_OF_A_SHEET = b"</worksheet>"


@contextlib.contextmanager
def new(path: Path) -> Iterator[Workbook]:
    """Yield a write-only workbook, and save it at `path` when the block ends."""
    book = Workbook(write_only=True)
    with _temporary_files_beside(path):
        try:
            yield book
            for sheet in book.worksheets:
                sheet.close()
                _require_whole(Path(sheet._writer.out))
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:  # `book.save` leaves it open on an error
                ExcelWriter(book, archive).write_data()
        except BaseException as error:
            _abandon(book)
            if type(error).__name__ == "SerialisationError":  # of lxml, which openpyxl uses if it is installed
                code = getattr(errno, str(error).removeprefix("IO_"), errno.EIO)
                raise OSError(code, os.strerror(code), str(path)) from None
            raise


@contextlib.contextmanager
def _temporary_files_beside(path: Path) -> Iterator[None]:
    """Keep openpyxl's drafts of the sheets on the output's disk. The system's folder for them is often small."""
    usual = tempfile.tempdir
    with tempfile.TemporaryDirectory(dir=path.parent) as tempfile.tempdir:
        try:
            yield
        finally:
            tempfile.tempdir = usual


def _require_whole(draft: Path) -> None:
    """Raise if a sheet's draft lacks its end. lxml says nothing when its last write fails."""
    with draft.open("r+b", buffering=0) as file:
        file.seek(max(0, draft.stat().st_size - len(_END_OF_A_SHEET)))
        if file.read() != _END_OF_A_SHEET:
            file.write(_END_OF_A_SHEET)  # fails in the same way, and tells why
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(draft))


def _abandon(book: Workbook) -> None:
    """Close the sheets' streams. Left open, each would print a traceback when it is collected."""
    for sheet in book.worksheets:
        for stream in (sheet._rows, sheet._writer):
            if stream:
                with contextlib.suppress(Exception):
                    stream.close()
