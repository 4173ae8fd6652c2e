"""Telling a table's columns of pictures by what its first rows hold."""

from collections import Counter

from ascend_recipes.data.files.tables.marks import Marks
from ascend_recipes.data.files.tables.splitting import Line
from ascend_recipes.data.files.wanted import Wanted

_HEADING = "picture"


def names(head: list[Line], columns: Wanted, marks: Marks) -> list[str]:
    """Return the text above each column of pictures, or of their paths. A stamp over a few amounts makes none."""
    above, found = dict[int, str](), dict[int, str]()
    pictures, with_text = Counter[int](), set[int]()
    for number, cells, _ in head:
        with_pictures = {place.column for place in marks.pictures.get(number, ())}
        for column, cell in enumerate(map(str.strip, cells)):
            is_a_path = columns.names_a_picture(cell)
            if (column in with_pictures or is_a_path) and column in above:
                found.setdefault(column, above[column])
                pictures[column] += 1
                with_text |= {column} if cell and not is_a_path else set()
            elif cell and not columns.names_nothing(cell):
                above[column] = cell
    most = max(pictures.values(), default=0)
    return [name for column, name in found.items() if column not in with_text or 2 * pictures[column] > most]


def with_a_heading(head: list[Line], marks: Marks) -> list[Line]:
    """Return the first rows with a heading above each column that has pictures in most rows, and no text at all."""
    rows_by_column: dict[int, list[int]] = {}
    for position, (number, _, _) in enumerate(head):
        for column in {place.column for place in marks.pictures.get(number, ())}:
            rows_by_column.setdefault(column, []).append(position)
    head = list(head)
    for column, (first, *others) in rows_by_column.items():
        has_text = any("".join(cells[column : column + 1]).strip() for _, cells, _ in head)
        if first and others and not has_text and 2 * (1 + len(others)) > len(head) - first:
            number, cells, fault = head[first - 1]
            cells = cells + [""] * (column + 1 - len(cells))
            head[first - 1] = number, [*cells[:column], f"{_HEADING}{column + 1}", *cells[column + 1 :]], fault
    return head
