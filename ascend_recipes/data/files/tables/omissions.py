"""The notices about what a file's tables show, or hold unseen, and was not read: one for each kind of thing."""

from collections import Counter, defaultdict
from typing import NamedTuple

from ascend_recipes.base.console import count, printable, some

_PLACES_SHOWN = 5


class Omission(NamedTuple):
    noun: str
    notice: str  # with {} for the count


TITLE = Omission("row", "left out {} above the header")
EXPLANATION = Omission("row", "left out {} that explains the header")
HEADING = Omission("heading", "left out {} merged across the table")
TOTAL = Omission("row", "left out {} of totals or signatures")
HIDDEN_ROW = Omission("hidden row", "left out {}. To have them read, unhide them or clear the filter")
HIDDEN_COLUMN = Omission("hidden column", "left out {}. To have one read, unhide it or name it in --columns")
STRUCK_ROW = Omission("struck-through row", "left out {}")
STRUCK_TEXT = Omission("cell", "left out the struck-through text of {}")
BLANKED = Omission("cell", "read {} as empty, since the number format shows nothing")
UNFORMATTED = Omission("cell", "read {} as the plain number or date, since we can't show the number format")
PICTURE = Omission("picture", "left out {} outside the rows of data")
COVERED = Omission("picture", "left out {} that another one covers")
STRAY = Omission("picture", "left out {} outside the columns of pictures, such as a logo or a stamp")
DRAWING = Omission("drawing", "left out {}, such as a chart or a text box")


class Omissions:
    """Counts what is left out of one file, and keeps the first places of each kind."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.sheet = ""  # the one that is being read, if the file has several
        self._counts = Counter[Omission]()
        self._places = defaultdict[Omission, list[str]](list)

    def add(self, kind: Omission, place: object) -> None:
        """Count one thing. Its place is a row's number, a cell or a column's name."""
        self._counts[kind] += 1
        if len(self._places[kind]) <= _PLACES_SHOWN:
            where = f"row {place}" if isinstance(place, int) else str(place)
            self._places[kind].append(f"[{self.sheet}] {where}" if self.sheet else where)

    def hides_rows(self) -> bool:
        return bool(self._counts[HIDDEN_ROW] or self._counts[STRUCK_ROW])

    def notices(self) -> list[str]:
        notices = []
        for kind, number in self._counts.items():
            what, stop, remedy = kind.notice.format(count(number, kind.noun)).partition(". ")
            places = some(self._places[kind], _PLACES_SHOWN)
            notices.append(printable(f"{self.file}: {what} ({places}){stop}{remedy}."))
        return notices
