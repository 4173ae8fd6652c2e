"""A private copy of the input files, so that every pass reads the same rows whatever happens to the files."""

import hashlib
import io
import os
from pathlib import Path
from typing import IO, Any, BinaryIO

from ascend_recipes.data.files import opening

_CHUNK_BYTES = 2**20


class _Extent(io.RawIOBase):
    """A part of a file, as a file with a position of its own."""

    def __init__(self, store: IO[bytes], start: int, length: int) -> None:
        self._store, self._start, self._length, self._position = store, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = max(0, min(len(buffer), self._length - self._position))
        data = os.pread(self._store.fileno(), wanted, self._start + self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class InputCopy:
    """The bytes that some files had when the command started, one after another in `store`."""

    def __init__(self, paths: list[Path], store: IO[bytes]) -> None:
        self.paths, self._store = paths, store
        self.digests: dict[Path, str] = {}
        self._extents: dict[Path, tuple[int, int]] = {}  # the start and length of each file in the store
        for path in paths:
            start, digest = store.tell(), hashlib.sha256()
            with opening.as_stored(path) as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    store.write(chunk)
            self.digests[path], self._extents[path] = digest.hexdigest(), (start, store.tell() - start)
        store.flush()

    def open(self, path: Path) -> BinaryIO:
        return io.BufferedReader(_Extent(self._store, *self._extents[path]), _CHUNK_BYTES)

    def changed(self) -> list[Path]:
        """Return the files that are now different, or gone."""
        return [path for path in self.paths if _present_digest(path) != self.digests[path]]


def _present_digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
