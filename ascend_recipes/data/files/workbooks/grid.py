"""A sheet's rows, with each merged cell in all the rows that it covers."""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from ascend_recipes.data.files.rows import MAX_CHARACTERS, TOO_LONG, BadRow, Embedded, Shown
from ascend_recipes.data.files.tables.marks import Marks, Merge, Place
from ascend_recipes.data.files.tables.splitting import Line

Texts = tuple[int, dict[int, str]]  # a row's number, and its texts by column


@dataclass
class Grid:
    """Iterates over the rows that hold text. `marks` are complete for each row by the time that it comes."""

    marks: Marks = field(default_factory=Marks)
    rows: Iterable[Texts] = ()
    merges: list[Merge] = field(default_factory=list)

    def add_picture(self, place: Place, files: Iterable[Callable[[], Embedded]] | None = None) -> None:
        """Mark a picture. Without `files`, it can't be read."""
        self.marks.pictures.setdefault(place.row, []).append(place)
        if files is not None:
            self.marks.files.setdefault(place, []).extend(files)

    def fill_the_cells_under_pictures(self) -> None:
        """Give each floating picture an empty cell, so that a row which holds nothing else is read too."""
        empty = Shown.of("", "", "General")
        by_row = sorted(self.marks.pictures.items())
        floating: list[Texts] = [(row, {one.column: empty for one in places}) for row, places in by_row]
        in_order: Iterable[Texts] = heapq.merge(floating, self.rows, key=lambda row: row[0])
        both = groupby(in_order, lambda row: row[0])
        self.rows = (
            (number, {column: text for _, texts in parts for column, text in texts.items()}) for number, parts in both
        )

    def __iter__(self) -> Iterator[Line]:
        starting = defaultdict(list)
        for merge in self.merges:
            starting[merge.top].append(merge)
        floating = self._floating_pictures_in_merges()
        under_way: list[_MergedCell] = []
        previous = 0
        for number, texts in self.rows:
            if under_way:
                last_covered = max(cell.merge.bottom for cell in under_way)
                for absent in range(previous + 1, min(number, last_covered + 1)):  # rows with no cell of their own
                    if repeated := self._enter(absent, {}, under_way):
                        yield _line(absent, repeated)
                under_way = [cell for cell in under_way if cell.merge.bottom >= number]
            for merge in starting.pop(number, ()):
                in_cell = [place for place in self.marks.pictures.get(number, ()) if place.column == merge.left]
                picture = in_cell[0] if in_cell else floating.get(merge)
                if merge.left in texts or picture:
                    under_way.append(_MergedCell(merge, texts.get(merge.left), picture))
            previous = number
            if self._enter(number, texts, under_way):
                yield _line(number, texts)

    def _enter(self, number: int, texts: dict[int, str], merged_cells: list["_MergedCell"]) -> dict[int, str]:
        """Put the merged cells that cover a row into its texts and its marks, and return the texts."""
        last_column = max(texts, default=0)
        for merge, text, picture in merged_cells:
            if merge.bottom < number:
                continue
            if picture and picture.row != number:
                self.marks.pictures.setdefault(number, []).append(picture)
            if text is not None:
                # Some programs keep the cells that a merged one covers, and no one sees those.
                for column in range(merge.left + 1, min(merge.right, last_column) + 1):
                    texts.pop(column, None)
                texts[merge.left] = text
                self.marks.merges.setdefault(number, []).append(merge)
        return texts

    def _floating_pictures_in_merges(self) -> dict[Merge, Place]:
        """Return a picture for each cell that is merged down and has one anywhere in its first column."""
        by_column = defaultdict(list)
        for row in sorted(self.marks.pictures):
            for place in self.marks.pictures[row]:
                by_column[place.column].append(place)
        found = {}
        for merge in self.merges:
            places = by_column.get(merge.left, [])
            first = bisect.bisect_left(places, Place(merge.top, merge.left))
            if first < len(places) and places[first].row <= merge.bottom:
                found[merge] = places[first]
                for other in places[first : bisect.bisect_right(places, Place(merge.bottom, merge.left))]:
                    if other != places[first] and other in self.marks.files:  # the first stands for all, in each row
                        self.marks.files[places[first]] += self.marks.files[other]
                        self.marks.files[other] = []
        return found


class Sheet(NamedTuple):
    title: str
    is_hidden: bool
    grid: Grid


class _MergedCell(NamedTuple):
    merge: Merge
    text: str | None
    picture: Place | None


def index_of_a_drawing(start: float, end: float) -> int:
    """Return the row or column in which a drawing lies, given its edges: 2.5 is the middle of the third.

    A picture that was dragged into a cell often reaches into those around it. A large one lies in the first that it
    covers by half.
    """
    return int((start + end) / 2) if start < end <= start + 1.5 else int(start + 0.5)


def _line(number: int, texts: dict[int, str]) -> Line:
    if sum(map(len, texts.values())) > MAX_CHARACTERS:
        return number, [max(texts.values(), key=len)], BadRow(TOO_LONG)
    cells = [""] * (max(texts) + 1)
    for column, text in texts.items():
        cells[column] = text
    return number, cells, None
