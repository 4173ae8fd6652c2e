"""The limits on a file's size, by what reading its kind costs, and on how far a small file may expand."""

import gzip
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

from ascend_recipes.base.console import UserError, size

if TYPE_CHECKING:
    from ascend_recipes.data.files.tables import Line

MAX_EXPANSION = 300  # text packs to a third or a tenth, and rows that repeat a long system prompt to a hundredth
ALWAYS_ALLOWED_BYTES = 256 * 2**20  # up to here, only the limit of the file's kind counts
CELL_BYTES = 8  # what a cell costs to hold, even an empty one

SPLIT_IT = "Split it into several files, and give their folder"
_MIB, _GIB = 2**20, 2**30
_CHUNK_BYTES = 4 * _MIB


@dataclass(frozen=True)
class SizeLimit:
    """A kind of file, and the most bytes that one may have."""

    described: str
    most_bytes: int
    remedy: str = SPLIT_IT

    def require_size(self, name: str, file_bytes: int) -> None:
        if file_bytes > self.most_bytes:
            raise UserError(
                f"{name} has {size(file_bytes)}, and the limit for {self.described} is {size(self.most_bytes)}. "
                f"{self.remedy}."
            )


# Each of those that are held whole takes up to about 4 GiB of memory at its limit. docs/data.md has the figures.
STREAMED = SizeLimit("a file", 64 * _GIB)
GZIPPED = SizeLimit("a gzip file, unpacked,", 8 * _GIB)
WHOLE_JSON = SizeLimit("JSON that has a wrapper or a fault", 512 * _MIB, "Save it as JSONL, with one row on each line")
PACKAGE = SizeLimit("a PDF, a workbook, a Word file or gzipped Parquet", 2 * _GIB)
SHEETS = SizeLimit("a workbook's XML", 512 * _MIB, f"{SPLIT_IT}, or save it as CSV")
OLD_WORKBOOK = SizeLimit("an .xls workbook", 256 * _MIB, "Save it as CSV")
WORD_TEXT = SizeLimit("a Word file's XML", 64 * _MIB)
WEB_PAGE = SizeLimit("a web page", 32 * _MIB)
DOCUMENT_TEXT = SizeLimit("a text that pairs are made from", 256 * _MIB)


@dataclass
class Expansion:
    """Checks what one file expands to against its size on the disk."""

    name: str
    packed_bytes: int
    _cell_bytes: int = 0  # of all sheets so far

    def check(self, unpacked: int) -> None:
        if unpacked > ALWAYS_ALLOWED_BYTES and unpacked > MAX_EXPANSION * self.packed_bytes:
            raise UserError(
                f"{self.name} expands to over {size(ALWAYS_ALLOWED_BYTES)}, and to more than {MAX_EXPANSION} times its "
                "size, which is the limit. It is damaged, or nearly all repetition. If it is the right file, save its "
                "rows as plain JSONL or CSV."
            )

    def check_package(self, file: BinaryIO, kind: SizeLimit) -> None:
        """Refuse an .xlsx or .docx whose parts are too large. `zipfile` reads no more of one than its stated size."""
        with zipfile.ZipFile(file) as archive:
            parts = archive.infolist()
        self.check(sum(part.file_size for part in parts))
        is_never_read = ("/media/", "/embeddings/", "/fonts/")
        read = [part for part in parts if not any(folder in part.filename for folder in is_never_read)]
        kind.require_size(self.name, sum(part.file_size for part in read))

    def checked_lines(self, lines: Iterator["Line"]) -> Iterator["Line"]:
        """Yield a sheet's rows, and refuse the file once they hold too much. It stores a repeated text only once."""
        for line in lines:
            self._cell_bytes += sum(map(len, line[1])) + CELL_BYTES * len(line[1])
            self.check(self._cell_bytes)
            yield line


def unpacked_size(name: str, packed: BinaryIO) -> int:
    """Return the size of gzip data, checking it as it grows. The size that it states wraps at 4 GiB."""
    unpacked = 0
    with gzip.GzipFile(fileobj=packed, mode="rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            unpacked += len(chunk)
            Expansion(name, packed.tell()).check(unpacked)
            GZIPPED.require_size(name, unpacked)
    return unpacked


def out_of_memory(name: str) -> UserError:
    return UserError(f"{name} does not fit in this machine's memory. {SPLIT_IT}.")
