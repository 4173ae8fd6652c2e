"""What a sheet shows or hides beside its texts. Rows count from 1, and columns from 0."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_recipes.data.files.rows import Embedded, Shown


class Merge(NamedTuple):
    """The first and last row and column of a merged cell."""

    top: int
    bottom: int
    left: int
    right: int


class Place(NamedTuple):
    row: int
    column: int

    def __str__(self) -> str:
        """Return the cell's name, such as C7."""
        letters, rest = "", self.column + 1
        while rest:
            rest, letter = divmod(rest - 1, 26)
            letters = chr(ord("A") + letter) + letters
        return f"{letters}{self.row}"


@dataclass
class Marks:
    """The marks of one sheet. A row's own are here by the time that the row is read. A CSV file has none."""

    hidden_rows: set[int] = field(default_factory=set)  # also by a filter
    hidden_columns: set[int] = field(default_factory=set)
    merges: dict[int, list[Merge]] = field(default_factory=dict)  # by each row in which one stands
    pictures: dict[int, list[Place]] = field(default_factory=dict)  # likewise: one in a merged cell is in all its rows
    files: dict[Place, list[Callable[[], Embedded]]] = field(default_factory=dict)  # what reads each of those
    covered: list[Place] = field(default_factory=list)  # pictures that lie wholly under another
    spanning: dict[int, list[Place]] = field(default_factory=dict)  # by row, another row's pictures that fill it too
    overlapping: dict[int, Place] = field(default_factory=dict)  # by row, another row's picture that reaches into it
    drawings: list[Place] = field(default_factory=list)  # charts, text boxes and shapes


class Struck(Shown):
    """What is left of a cell without its struck-through text. Its value is the whole."""


class Blanked(Shown):
    """A cell whose number format, such as `;;;`, shows nothing of its value."""


class Unformatted(Shown):
    """A plain number or date, in place of a number format that we can't show."""
