"""Cutting plain text into rows."""

import io
from collections.abc import Iterator
from typing import TextIO

from ascend_recipes.data.files.rows import Row

_USUAL = 4_000  # characters that make a row, which then ends at the next blank line
_SHORTEST = 500
_ENOUGH_ROWS = 20  # to hold a twentieth of the text out


class _Passage(Row):
    """A row whose ends we chose, and not the user."""


def cut(name: str, stream: TextIO) -> Iterator[Row]:
    """Cut plain text into rows, so that some can be held out. Only spaces at the ends of lines are lost."""
    passage, first, after_blank = "", 1, False
    for number, line in enumerate(stream, 1):
        if line.strip() and len(passage) >= (_USUAL if after_blank else 5 * _USUAL):
            yield _Passage(name, first, {"text": passage})
            passage, first = "", number
        passage, after_blank, start = passage + line.rstrip() + "\n", not line.strip(), 0
        while len(passage) - start > 50 * _USUAL:  # a text with no line breaks
            yield _Passage(name, first, {"text": passage[start : start + 25 * _USUAL]})
            start, first = start + 25 * _USUAL, number
        passage = passage[start:]
    yield _Passage(name, first, {"text": passage.rstrip() + "\n"})


def shorter_if_few(rows: Iterator[Row]) -> Iterator[Row]:
    """Yield the rows. If they are only a few passages, cut them shorter, or one would be too much to hold out."""
    held, characters = [], 0
    for row in rows:
        held.append(row)
        characters += len(row.value["text"]) if isinstance(row, _Passage) else 0
        if not isinstance(row, _Passage) or characters >= _ENOUGH_ROWS * _USUAL:
            yield from held
            yield from rows
            return
    for row in held:
        yield from _parts_of(row, max(_SHORTEST, characters // _ENOUGH_ROWS))


def _parts_of(passage: Row, length: int) -> Iterator[Row]:
    """Yield a passage in parts of about that many characters, which end with a line."""
    text, part, first = passage.value["text"], "", passage.line
    left = len(text)
    for number, line in enumerate(io.StringIO(text), passage.line):
        if line.strip() and len(part) >= length and 2 * left >= length:
            yield Row(passage.file, first, {"text": part})
            part, first = "", number
        part, left = part + line, left - len(line)
    yield Row(passage.file, first, {"text": part})
