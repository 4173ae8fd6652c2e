"""Finding a row's pictures, checking them, and keeping each under the hash of its bytes.

A record names a picture only by that hash, so it stays the same when the files move, and changes when they do.
"""

import base64
import binascii
import contextlib
import hashlib
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlparse

from PIL import Image

from ascend_recipes.base import private
from ascend_recipes.base.commands import quoted
from ascend_recipes.base.console import UserError, printable
from ascend_recipes.data.files.rows import BadRow, Embedded
from ascend_recipes.data.pictures import decoding

FOLDER = "pictures"  # in a prepared folder
MOST_IN_A_ROW = 100
MISSING = "a picture's file is missing; a path starts at the data's folder, or at --image_dir"
NOT_FETCHED = "a picture is an address, which is never fetched; download it, and give its path"
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".pdf")

Source = str | bytes | Embedded  # a path, base64, a file's bytes, or a picture inside a workbook
Stored = dict[str, Any]  # a record's picture: its file's `digest`, its `page` from 0, and its upright `size`

_BASE64 = re.compile(r"data:[\w/+.-]*;base64,|(?=iVBORw0KGgo|/9j/)")  # as an address, or a bare PNG or JPEG
_ADDRESS = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_PAGE = re.compile(r"(.+)#(?:page=)?(\d{1,6})", re.DOTALL)


class OutsideTheFolder(UserError):
    """A row names a file that the user has not let us read."""


class PictureStore:
    """Puts pictures into `folder`: a link to each file of the user's, and a copy of any other.

    Paths may lead into the data's own folder and into `image_dirs`. Without a `folder`, pictures are only hashed.
    """

    def __init__(self, image_dirs: Sequence[str | Path] | None = None, folder: Path | None = None) -> None:
        self._image_dirs, self.folder = [Path(name).expanduser().resolve() for name in image_dirs or ()], folder
        self.questions: set[int] = set()  # the hash of each that some row asks about a picture
        self._digests: dict[tuple[Path, int, int], str] = {}  # by a file's path, size and time
        self._sizes: dict[tuple[str, int], list[int]] = {}  # by a digest and a page

    def add(self, source: Source, data_folder: Path) -> list[Stored]:
        """Return the pictures of a source: one, or the pages of a document. Raise `BadRow` if it can't be used."""
        name, page = source if isinstance(source, str) else "", None
        try:
            if _BASE64.match(name):
                source, name = _decoded(name), ""
            elif isinstance(source, Embedded):
                name = str(source)
                source = decoding.as_in_its_sheet(source)
            if isinstance(source, bytes):
                return self._keep(hashlib.sha256(source).hexdigest(), source, None)
            if (paged := _PAGE.fullmatch(name)) and not self.finds(name, data_folder):
                source, page = paged[1], int(paged[2])
            path = self._path_of(source, data_folder)
            return self._keep(self._digest_of(path), path, page)
        except BadRow as fault:
            raise BadRow(fault.reason, ": ".join(filter(None, [name[:200], fault.detail]))) from None

    def finds(self, name: str, data_folder: Path) -> bool:
        """Whether a name is that of a file which may be read."""
        return any(self._is_allowed(path, data_folder) and _is_a_file(path) for path in self._places(name, data_folder))

    def _path_of(self, name: str, data_folder: Path) -> Path:
        if _ADDRESS.match(name):
            raise BadRow(NOT_FETCHED)
        places = [path for path in self._places(name, data_folder) if _is_a_file(path)]
        if allowed := [path for path in places if self._is_allowed(path, data_folder)]:
            return allowed[0]
        if not places:
            raise BadRow(MISSING)
        raise OutsideTheFolder(
            printable(
                f"The picture {name} lies outside the data's folder. If the rows may use the files there, pass "
                f"--image_dir {quoted(places[0].parent)}"
            )
        )

    def _places(self, name: str, data_folder: Path) -> list[Path]:
        """Return where a name may lead, with every link followed."""
        name = unquote(urlparse(name).path) if name.startswith("file:") else name.strip('"')
        spellings, starts = dict.fromkeys([name, name.replace("\\", "/")]), (data_folder, *self._image_dirs, Path())
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # no file can have that name
            return [(start / Path(one).expanduser()).resolve() for one in spellings for start in starts]
        return []

    def _is_allowed(self, path: Path, data_folder: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in (data_folder.resolve(), *self._image_dirs))

    def _digest_of(self, path: Path) -> str:
        """Return the hash of a file. Many rows may name the pages of one large PDF, which is read once."""
        with _opened(path) as file:
            known_as = path, path.stat().st_size, path.stat().st_mtime_ns
            if known_as not in self._digests:
                self._digests[known_as] = _hash_of(file)
        return self._digests[known_as]

    def _keep(self, digest: str, source: Path | bytes, page: int | None) -> list[Stored]:
        if not self.folder:
            return [{"digest": digest, "page": page, "size": None}]
        with _opened(source) as file:
            pages = _chosen_pages(page, decoding.count_pages(file))
            for number in pages:
                if (digest, number) not in self._sizes:
                    self._sizes[digest, number] = list(decoding.checked_size(file, number))
        private.make_folder(self.folder)
        kept = self.folder / digest
        if isinstance(source, Path) and not kept.exists():
            kept.unlink(missing_ok=True)  # a link that a killed command has left
            kept.symlink_to(source)
        elif isinstance(source, bytes) and (kept.is_symlink() or not kept.exists()):
            kept.unlink(missing_ok=True)
            kept.write_bytes(source)
        return [{"digest": digest, "page": number, "size": self._sizes[digest, number]} for number in pages]


def _chosen_pages(page: int | None, pages: int) -> range:
    """Return the pages, from 0, that a row means by its `page`, which counts from 1. None is all of them."""
    if page is None and pages > MOST_IN_A_ROW:
        raise BadRow(f"a document has over {MOST_IN_A_ROW} pages; name one, as in scans.pdf#page=3")
    if page is not None and not 1 <= page <= pages:
        raise BadRow("a document lacks the page that the row names", f"it has {pages:,}")
    return range(pages) if page is None else range(page - 1, page)


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except (binascii.Error, ValueError):
        raise BadRow(decoding.DAMAGED, "its base64 is not whole") from None


def _is_a_file(path: Path) -> bool:
    with contextlib.suppress(OSError):  # as for a name that is too long
        return path.is_file()
    return False


@contextlib.contextmanager
def _opened(source: Path | bytes) -> Iterator[BinaryIO]:
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
    except OSError as error:
        raise BadRow("a picture's file can't be read; check its permissions", error.strerror or "") from None
    with file:
        yield file


def _hash_of(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


def require_unchanged(kept: Path) -> None:
    """Refuse a kept picture whose file has changed or gone since its row was read."""
    with contextlib.suppress(BadRow), _opened(kept) as file:
        if _hash_of(file) == kept.name:
            return
    raise UserError(
        printable(
            f"The picture {kept.resolve()} has changed or gone since its row was read. Put it back, and give the same "
            "command again."
        )
    )


def read(kept: Path, page: int) -> Image.Image:
    """Return the pixels of a kept picture."""
    require_unchanged(kept)
    try:
        with _opened(kept) as file:
            return decoding.as_seen(file, page)
    except BadRow as fault:
        raise UserError(printable(f"{kept.resolve()}: {fault}.")) from None
