"""Making rows of pictures that are given as files or folders, with no sheet."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ascend_recipes.base import private
from ascend_recipes.base.console import UserError, say, some
from ascend_recipes.data.files import sources
from ascend_recipes.data.files.file_rows import SUFFIXES, TEXT_SUFFIXES
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.pictures import decoding, store


def find(names: list[str]) -> list[Path]:
    """Return the pictures that the names stand for, or none if they stand for rows, as a folder with a sheet does."""
    paths = [Path(name).expanduser() for name in names]
    files = [file for path in paths for file in (sources.walk(path) if path.is_dir() else [path])]
    pictures = [file for file in files if file.suffix.lower() in store.SUFFIXES and file.is_file()]
    others = sorted(set(files) - set(pictures))
    if not pictures or any(_is_a_table(file) for file in others):
        if named := [path for path in paths if path in pictures]:
            raise UserError(f"{named[0]} is a picture, and other files hold rows. Give a command for each kind.")
        return []
    sources.require_existing(names)
    if others:
        say(f"Left out, as no pictures: {some(others)}")
    return list(dict.fromkeys(picture.resolve() for picture in pictures))


def _is_a_table(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES and file.suffix.lower() not in TEXT_SUFFIXES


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
