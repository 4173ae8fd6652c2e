"""Opening a file as a stream of its bytes, unpacked if it is gzipped, and as a stream of its text."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import charset_normalizer

from ascend_recipes.base.console import UserError, first_line, printable
from ascend_recipes.data.files import limits
from ascend_recipes.data.files.rows import Notify

_ENCODINGS = ["utf_8", "utf_16", "gb18030", "cp1252"]
_RARER_ENCODINGS = ["big5", "cp932"]  # in a few words, these can't be told from GB18030
_A_FEW_WORDS = 80  # bytes
_START_BYTES = 2**10
_CHUNK_BYTES = 2**20
_LOWEST_INNER_BYTE = 0x30  # in any of those encodings, a lower byte ends its character


@dataclass(frozen=True)
class Content:
    """What a file holds. `start` is its first bytes, which tell its kind."""

    name: str
    stream: BinaryIO
    size: int
    start: bytes
    expansion: limits.Expansion

    def whole(self, kind: limits.SizeLimit) -> bytes:
        """Return all bytes, for a reader that needs them at once. Refuse more than a file of that kind may have."""
        kind.require_size(self.name, self.size)
        self.stream.seek(0)
        return self.stream.read()


@contextlib.contextmanager
def opened(path: Path, copy: BinaryIO | None = None) -> Iterator[Content]:
    """Yield the content of a file, or of its `copy`. Refuse one that is too large, or that changes meanwhile."""
    name = printable(str(path))
    try:
        with contextlib.nullcontext(copy) if copy else as_stored(path) as stored:
            yield _unpacked(name, stored)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{name} is a damaged gzip file ({first_line(error)}). Copy or download it again.") from None
    except MemoryError:
        raise limits.out_of_memory(name) from None


@contextlib.contextmanager
def as_stored(path: Path) -> Iterator[BinaryIO]:
    """Yield a file's bytes as they are on the disk."""
    name = printable(str(path))
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"{name} can't be read: {error.strerror}. Check its path and permissions.") from None
    with file:
        if not file.seekable():  # a pipe
            yield io.BytesIO(file.read())
            return
        before = os.fstat(file.fileno())
        limits.STREAMED.require_size(name, before.st_size)
        yield file
        after = os.fstat(file.fileno())
        if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise UserError(f"{name} changed while it was read. Wait until it is saved, and give the command again.")


def _unpacked(name: str, stream: BinaryIO) -> Content:
    size = stream.seek(0, os.SEEK_END)
    expansion = limits.Expansion(name, size)
    stream.seek(0)
    is_gzipped = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    if is_gzipped:
        size = limits.unpacked_size(name, stream)
        stream.seek(0)
        stream = cast(BinaryIO, gzip.GzipFile(fileobj=stream, mode="rb"))
    start = stream.read(_START_BYTES)
    stream.seek(0)
    return Content(name, stream, size, start, expansion)


@contextlib.contextmanager
def as_text(name: str, stream: BinaryIO, encoding: str | None, notify: Notify) -> Iterator[TextIO]:
    """Yield the bytes as a text stream, in `encoding` or else in the encoding that is detected."""
    encoding = encoding or _detected_encoding(name, _sample(stream), notify)
    stream.seek(0)
    codec = "utf-8-sig" if encoding in ("utf_8", "utf-8") else encoding
    text = io.TextIOWrapper(stream, codec, errors="surrogateescape")  # a bad byte costs only its row
    try:
        yield text
    except UnicodeError as error:
        raise UserError(f"{name} is not in the encoding given ({first_line(error)}). Try another --encoding.") from None
    finally:
        text.detach()  # or it would close the stream, which is not its own


def text_of_file(path: Path, encoding: str | None, notify: Notify) -> str:
    """Return the text of a small file, such as a config. Raises `OSError` if it can't be read."""
    with path.expanduser().open("rb") as file, as_text(str(path), io.BytesIO(file.read()), encoding, notify) as text:
        return text.read()


def _sample(stream: BinaryIO) -> bytes:
    """Return the first part of a file that is not plain ASCII, and so can show its encoding."""
    stream.seek(0)
    sample = stream.read(_CHUNK_BYTES)
    while sample.isascii() and (following := stream.read(_CHUNK_BYTES)):
        sample = following
    whole = bytearray(sample + stream.read(_CHUNK_BYTES))  # what is not ASCII may have only just begun
    while whole and whole[-1] >= _LOWEST_INNER_BYTE and (pair := stream.read(2)):  # two at a time, for UTF-16
        whole += pair
    return bytes(whole)


def _detected_encoding(name: str, sample: bytes, notify: Notify) -> str:
    candidates = _ENCODINGS if len(sample) < _A_FEW_WORDS else _ENCODINGS + _RARER_ENCODINGS
    matches = charset_normalizer.from_bytes(sample, cp_isolation=candidates, threshold=1.0, preemptive_behaviour=False)
    if not matches:
        raise UserError(
            f"{name} is not text in UTF-8, GB18030 or another usual encoding. If it is text, give --encoding."
        )
    # The library ranks by how natural the text looks, which now and then puts valid UTF-8 second.
    if any("utf_8" in match.could_be_from_charset for match in matches):
        return "utf_8"
    notify(f"{name} is not UTF-8, and was read as {matches[0].encoding}. If its text looks wrong, give --encoding.")
    return matches[0].encoding
