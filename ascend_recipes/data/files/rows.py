"""What a reader yields, and the limits on one row."""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAX_CHARACTERS = 5_000_000  # a long novel, or more than a million tokens
MAX_DEPTH = 50
MAX_MESSAGES = 2_000

TOO_LONG = f"longer than {MAX_CHARACTERS:,} characters; split it into several rows"
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
ONLY_TEXT = "brings an image, audio or video; only text is trained"

WPS_PICTURE = re.compile(r'=@?(_xlfn\.)?DISPIMG\("')  # the text that WPS stores for a picture, also in CSV

Notify = Callable[[str], None]  # takes what a reader has to say about a file


class BadRow(Exception):
    """Why one row can't be used. Rows are counted by `reason`, so what varies between them goes into `detail`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason, self.detail = reason, detail


class Shown(str):
    """What Excel shows for a number, a date or a truth value. It remembers the value, to be written back with its type.

    An error, and a formula with no stored value, read as an empty text. Their value is "#N/A" or "=A1", as text.
    """

    value: Any
    number_format: str

    @classmethod
    def of(cls, text: str, value: Any, number_format: str) -> "Shown":
        shown = cls(text)
        shown.value, shown.number_format = value, number_format
        return shown

    @property
    def is_uncalculated(self) -> bool:
        return isinstance(self.value, str) and self.value.startswith("=")


@dataclass(frozen=True)
class Embedded:
    """A picture inside a workbook, and what the sheet does to it as it shows it."""

    content: bytes = field(repr=False)
    cropped: tuple[float, ...] = (0, 0, 0, 0)  # the shares that are cut off on the left, top, right and bottom
    mirrored: tuple[bool, ...] = (False, False)  # from left to right, and from top to bottom
    degrees: float = 0  # clockwise
    cell: str = ""

    def __str__(self) -> str:
        return f"the picture in cell {self.cell}"


PICTURE_SUFFIX = " (picture)"  # ends the name of a column that is known for pictures by what it holds


class PictureCell(list[str | Embedded]):
    """A table's cell in a column of pictures: those that lie in it, or else its text. It may have neither."""


class Role(enum.Enum):
    """What a row is to its table."""

    DATA = enum.auto()
    HEADER = enum.auto()
    NO_DATA = enum.auto()  # a title, a blank row, a total, or the header again


@dataclass(frozen=True)
class Row:
    """One row as a file holds it, before it is cleaned."""

    file: str
    line: int  # where it starts; in a workbook or a Parquet file, the row's number
    value: Any
    fault: BadRow | None = None  # if set, `value` is the text that could not be read, or such cells as there are
    sheet: str = ""  # in a workbook; `file` names it too if there are several
    number: int = 0  # in a table, as a spreadsheet counts: a CSV row is one, however many lines it takes
    # Only a reader that keeps every row gives these two.
    stored: dict[str, str] | None = None  # a table's cells by column, with nothing trimmed
    role: Role = Role.DATA
    folder: Path = Path()  # of its file, for a reader of pictures
