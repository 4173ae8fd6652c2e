"""Making rows of pictures that are given as files or folders, with no sheet."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ascend_recipes.base import private
from ascend_recipes.base.commands import quoted
from ascend_recipes.base.console import UserError, say, some
from ascend_recipes.data.files import sources
from ascend_recipes.data.files.file_rows import SUFFIXES, TEXT_SUFFIXES, suffix
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.pictures import decoding, store

_UNREAD = (".heic", ".heif")  # whose rows say how to save them


def find(names: list[str]) -> list[Path]:
    """Return the pictures that the names stand for, or none if they stand for rows. Refuse a mixture."""
    pictures, tables, others = _by_kind(names)
    if not pictures:
        return []
    sources.require_existing(names)
    if tables:
        pattern = f"{quoted(pictures[0].parent)}/*{quoted(pictures[0].suffix)}"
        raise UserError(
            f"There are both pictures and rows to answer. Name either the file of rows, {quoted(tables[0])}, or the "
            f"pictures, as in {pattern}"
        )
    if others:
        say(f"Left out, as no pictures: {some(others)}")
    return list(dict.fromkeys(picture.resolve() for picture in pictures))


def require_rows(names: list[str]) -> None:
    """Refuse pictures that come without any file of rows. A PDF alone may be a document."""
    pictures, tables, _ = _by_kind(names)
    if not tables and any(picture.suffix.lower() != ".pdf" for picture in pictures):
        raise UserError(
            f"{some(names)} has pictures, but no answers to learn. Give a sheet with a column of pictures or of their "
            "paths, and with what should be read from each. docs/pictures.md shows one."
        )


def _by_kind(names: list[str]) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the files that the names stand for: the pictures, those that hold rows, and the others."""
    paths = [Path(name).expanduser() for name in names if name]
    pictures, tables, others = list[Path](), list[Path](), list[Path]()
    for file in (file for path in paths for file in (sources.walk(path) if path.is_dir() else [path])):
        if file.suffix.lower() in (*store.SUFFIXES, *_UNREAD):
            pictures.append(file)
        else:
            (tables if suffix(file) in SUFFIXES and suffix(file) not in TEXT_SUFFIXES else others).append(file)
    return pictures, tables, others


def write(folder: Path, pictures: list[Path], by_page: bool) -> Path:
    """Write a file with a row for each picture or, `by_page`, for each page of it. Return its path."""
    listing = folder / "pictures.jsonl"
    with private.open_for_writing(listing) as out:
        out.writelines(json.dumps(row) + "\n" for picture in pictures for row in _rows_of(picture, by_page))
    return listing


def _rows_of(picture: Path, by_page: bool) -> Iterator[dict[str, Any]]:
    try:
        with picture.open("rb") as file:
            pages = decoding.count_pages(file) if by_page else 1
    except (BadRow, OSError):  # its row will say so
        pages = 1
    if pages > 1:
        yield from ({"picture": str(picture), "page": page} for page in range(1, pages + 1))
    else:
        yield {"picture": str(picture)}
